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

"""Plans one checkpoint around a whole model for a peak of memory.

Recomputing a model in one block brings all its values back at once. So the
function is cut into segments, and each becomes a checkpoint of its own, with
its own budget of saved bytes. Each distinct piece is solved once for a range of
budgets, and ``chain.py`` picks among those.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
import dataclasses
import functools
import itertools
import math
from typing import Any, NamedTuple
import warnings

from jax._src import core
from jax._src import flattree as ft
from jax._src.ad_checkpoint import remat_p
from jax._src.interpreters import ad
from jax._src.remat import budget
from jax._src.remat.ir import jaxprs
from jax._src.remat.model.footprint import Footprint
from jax._src.remat.plan import links
from jax._src.remat.plan import tradeoff
from jax._src.remat.plan.nests import Inside, Nest
from jax._src.remat.plan.segments import mask, nbytes
from jax._src.remat.segment_budget import SegmentBudget
from jax._src.remat.solve import chain
from jax._src.util import partition_list, weakref_lru_cache

Barriers = bool | tuple[bool, ...]  # As `prevent_cse`, for a jaxpr's inputs.


@dataclasses.dataclass(frozen=True, repr=False)
class PeakBudget(budget.Budget):
  peak_bytes: int

  def before_jvp(self, jaxpr, nonzeros, barriers):
    planned, estimate = _plan(jaxpr, nonzeros, barriers, self)
    if estimate > self.peak_bytes:
      warnings.warn(
          f"No plan for {jaxpr.debug_info.func_src_info} is estimated to fit "
          f"{self!r}. Using the plan with the least estimate: {estimate:.0f} "
          f"bytes ({estimate / 2**20:.1f} MiB).", stacklevel=2)
    return planned

  def __repr__(self) -> str:
    return self._describe("peak_bytes", self.peak_bytes)


@weakref_lru_cache
def _plan(jaxpr: core.Jaxpr, nonzeros: tuple[bool, ...], barriers: Barriers,
          policy: PeakBudget) -> tuple[core.Jaxpr, float]:
  planner = _Planner(policy.peak_bytes, links.Solved(policy.cost), {})
  whole = _Chain(planner, jaxpr, nonzeros, [True] * len(nonzeros), barriers)
  plan = chain.plans(whole.options, policy.peak_bytes, limit=2)[-1]
  return whole.build(plan.options), plan.peak


class _Planner(NamedTuple):
  peak_bytes: int
  solved: links.Solved
  nests: dict[Hashable, Nest]


def _after(held: Footprint, link: tradeoff.Tradeoff, handed_on: int
           ) -> tuple[int, Footprint]:
  """The peak of a link that is recomputed after ``held``, and what is held."""
  return (held.plus(link.plans[0].busiest).estimate,
          held.plus(link.recomputed).plus(Footprint(handed_on)))


class _Chain:
  """The options that start at each link of a jaxpr."""

  def __init__(self, planner: _Planner, jaxpr: core.Jaxpr,
               varied: Sequence[bool], free: Sequence[bool], barriers: Barriers,
               in_loop: bool = False) -> None:
    self._planner, self._barriers, self._in_loop = planner, barriers, in_loop
    self._links = links.Links(planner.solved, jaxpr, varied, free, in_loop)
    self._bare = (set() if isinstance(barriers, bool)
                  else set(partition_list(barriers, jaxpr.invars)[0]))
    self._after = functools.cache(_after)  # Layers repeat.
    self.forward_cost = sum(link.tradeoff.forward_cost
                            for link in self._links.all if link.tradeoff)
    self.options = [[*self._nest_options(i), *self._segment_options(i)]
                    for i in range(len(self._links.all))]

  def _barriers_for(self, operands: Sequence[core.Atom]) -> Barriers:
    if isinstance(self._barriers, bool):
      return self._barriers
    return tuple(not b for b in mask(operands, self._bare))

  def _option(self, first: int, last: int, saved: float, peak: float,
              cost: float, detail: Any) -> chain.Option:
    run = range(first, last + 1)
    kept = saved + self._links.handed_on(run)
    return chain.Option(len(run), kept, peak, cost, detail)

  def _segment_options(self, first: int) -> Iterator[chain.Option]:
    every = self._links.all
    if (found := every[first].tradeoff) is None:
      return
    for plan in found.plans:
      peak = plan.busiest.estimate + every[first].passing
      yield self._option(first, first, plan.saved_bytes, peak, plan.cost, plan)
    # Several links recomputed as one keep nothing between them.
    held, peak, cost = Footprint(), 0, 0.
    longest = 2 * math.isqrt(len(every)) + 2
    for last in range(first, min(first + longest, len(every))):
      span, found = last - first + 1, every[last].tradeoff
      if found is None or (lean := found.plans[0]).saved_bytes:
        break
      estimate, held = self._after(
          held, found, self._links.handed_on(range(last, last + 1)))
      peak = max(peak, estimate + every[last].passing)
      if span > 1 and (span < 7 or span % (1 << span.bit_length() - 2) == 0):
        yield self._option(first, last, 0, peak, cost + lean.cost, lean)
      cost += found.forward_cost

  def _nest_options(self, link: int) -> Iterator[chain.Option]:
    if (eqn := self._links.all[link].nest) is None:
      return
    operands, nests = jaxprs.operands(eqn), self._planner.nests
    varied = mask(operands, self._links.varied)
    barriers = self._barriers_for(operands)
    in_loop = self._in_loop or eqn.params.get("length", 1) > 1
    key = self._planner.solved.sharing.operation(eqn), varied, barriers, in_loop
    if (nest := nests.get(key)) is None:
      nest = nests[key] = Nest(
          eqn, varied, self._planner.peak_bytes,
          functools.partial(_Chain, self._planner, barriers=barriers,
                            in_loop=in_loop))
    if self._links.all[link].tradeoff is None:
      self.forward_cost += nest.trips * nest.forward_cost
    # The gradients of operands that are not the function's own arguments.
    outside = self._links.cotangents(link) + nbytes([
        x for x, nz in zip(operands, varied)
        if nz and x not in self._links.free])
    for saved, peak, cost, inside in nest.choices:
      yield self._option(link, link, saved, peak + outside, cost, inside)

  def build(self, options: Sequence[chain.Option]) -> core.Jaxpr:
    ends = itertools.accumulate(option.span for option in options)
    runs = [range(end - o.span, end) for o, end in zip(options, ends)]
    eqns = []
    for option, run, (before, call) in zip(options, runs,
                                           self._links.joined(runs)):
      eqns.extend(before)
      if isinstance(option.detail, Inside):
        nest, plan, checkpoints = option.detail
        eqns.append(nest.planned(self._links.all[run[0]].nest, plan,
                                 checkpoints))
      else:
        policy = SegmentBudget(self._planner.solved.cost,
                               option.detail.saved_bytes,
                               window=option.detail.window)
        eqns.append(call.eqn(
            remat_p, jaxpr=call.body, policy=policy, differentiated=False,
            prevent_cse=self._barriers_for(call.invars)))
    return self._links.jaxpr.replace(eqns=eqns)
