# Copyright 2026 The JAX Authors.
#
# Licensed under the Apache License, Version 2.0 (the "License");
# you may not use this file except in compliance with the License.
# You may obtain a copy of the License at
#
#     https://www.apache.org/licenses/LICENSE-2.0
#
# Unless required by applicable law or agreed to in writing, software
# distributed under the License is distributed on an "AS IS" BASIS,
# WITHOUT WARRANTIES OR CONDITIONS OF ANY KIND, either express or implied.
# See the License for the specific language governing permissions and
# limitations under the License.

"""The ways to run some links, as the search weighs them.

A way is the detail of a `chain.Option`. Many are made and few are chosen, so
each works out its step and its values only when it is asked.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from jax._src import core
from jax._src.remat.model.live import Live
from jax._src.remat.plan import plan
from jax._src.remat.plan.links import Setting, Solved
from jax._src.remat.plan.sharing import Call
from jax._src.remat.plan.tradeoff import Choice
from jax._src.remat.solve import chain


class Outcome(NamedTuple):
  step: plan.Step
  kept: Sequence[Live]
  working: Sequence[Live]
  chunked: Sequence[plan.Chunked] = ()


class InSegment(NamedTuple):
  choice: Choice
  flops: int
  offloaded: tuple[core.Var, ...] = ()
  # What runs in place of the links' own equations, and its chunked regions.
  eqns: list[core.JaxprEqn] | None = None
  chunked: Sequence[plan.Chunked] = ()

  def outcome(self, call: Call, _: core.JaxprEqn | None) -> Outcome:
    return Outcome(plan.Segment(call, self.choice.fates, self.offloaded),
                   self.choice.kept, self.choice.working, self.chunked)


class OnItsOwn(NamedTuple):
  """For a link of one equation, which gets no checkpoint around it."""
  flops: int
  describe: Callable[[core.JaxprEqn], Outcome]
  offloaded: tuple[core.Var, ...] = ()
  eqns: None = None

  def outcome(self, _: Call, nest: core.JaxprEqn) -> Outcome:
    return self.describe(nest)


class Chain(Protocol):
  """The options for one jaxpr, and the plan that a path through them is."""
  options: list[list[chain.Option]]
  forward_cost: float
  forward_flops: int

  def follow(self, options: Sequence[chain.Option]) -> plan.Plan: ...


class Search(NamedTuple):
  """The limits of one search, and how wide it is."""
  solved: Solved
  peak_bytes: float
  host_bytes: int
  chunks: bool
  # Whether to try what helps only if little else fits.
  thorough: bool
  make_chain: Callable[[Search, core.Jaxpr, Setting], Chain]

  def chain(self, jaxpr: core.Jaxpr, setting: Setting) -> Chain:
    return self.solved.once((self, jaxpr, setting),
                            lambda: self.make_chain(self, jaxpr, setting))


def recomputed_flops(path: chain.Path) -> int:
  return sum(option.detail.flops for option in path.options)
