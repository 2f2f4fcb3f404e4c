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

"""Plans the inside of a ``scan``, ``cond``, ``shard_map`` or ``jit``."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator, Sequence
import contextlib
import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from jax._src import config
from jax._src import core
from jax._src import flattree as ft
from jax._src import shard_map
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow.binomial import Schedule
from jax._src.lax.control_flow.checkpointed_scan import checkpointed_scan_p
from jax._src.mesh import use_abstract_mesh
from jax._src.remat.ir import jaxprs
from jax._src.remat.plan import tradeoff
from jax._src.remat.plan.segments import nbytes
from jax._src.remat.solve import chain
from jax._src.util import partition_list

_MAX_PLANS = 48
_SWEEP_CARRIES = 6  # What a checkpointed scan holds beside its checkpoints.


class Body(Protocol):
  """The ways to checkpoint one of a nest's jaxprs."""
  options: list[list[chain.Option]]
  forward_cost: float

  def build(self, options: Sequence[chain.Option]) -> core.Jaxpr: ...


class Inside(NamedTuple):
  """The detail of an option for a nest. A segment's is a `tradeoff.Plan`."""
  nest: Nest
  plan: int
  checkpoints: int | None = None


class Nest:
  """The ways to run one equation, each with a plan for its bodies.

  ``plan_body`` takes a jaxpr, and which of its inputs are varied and free.
  Branches are planned as one chain, since a ``cond`` keeps room for what each
  of them saves.
  """

  def __init__(self, eqn: core.JaxprEqn, varied: Sequence[bool],
               peak_bytes: int, plan_body: Callable[..., Body]) -> None:
    bodies = jaxprs.bodies(eqn)
    self.trips = eqn.params.get("length", 1)
    in_carry = [False] * len(varied)
    if eqn.primitive.name == "scan":
      groups = enumerate(eqn.params["ft_in"].unpack())
      in_carry = [i == 1 for i, group in groups for _ in range(len(group))]
    varied = [nz or (c and any(varied) and tradeoff.has_tangent(a))
              for nz, c, a in zip(varied, in_carry, bodies[0].in_avals)]
    free = [not c for c in in_carry]
    with _context_inside(eqn):
      self._chains = [plan_body(body, varied, free) for body in bodies]
    self._plans = chain.plans(
        [row for inner in self._chains for row in inner.options],
        peak_bytes, _MAX_PLANS, trips=max(self.trips, 1))
    self._built: dict[int, list[core.Jaxpr]] = {}
    self.forward_cost = sum(inner.forward_cost for inner in self._chains)

    carry = nbytes(partition_list(in_carry, bodies[0].invars)[1])
    # Saved bytes, peak with those, cost and detail.
    self.choices: list[tuple[float, float, float, Inside]] = []
    for i, plan in enumerate(self._plans):
      saved, peak = self.trips * (carry + plan.kept), plan.peak
      if eqn.primitive.name == "scan":  # Each segment copies out its rows.
        peak = saved + max((o.peak for o in plan.options), default=0)
      self.choices.append(
          (saved, peak, self.trips * plan.cost, Inside(self, i)))
    if self.trips > 4 and not bodies[0].effects:
      lean = self._plans[0]
      counts = np.geomspace(math.log2(self.trips), self.trips // 2, 16)
      for n in np.unique(counts.astype(int)).tolist():
        runs = self.trips + Schedule(self.trips, n).num_actions
        self.choices.append((0, (n + _SWEEP_CARRIES) * carry + lean.peak,
                             self.trips * lean.cost + runs * self.forward_cost,
                             Inside(self, 0, n)))

  def planned(self, eqn: Any, plan: int, checkpoints: int | None
              ) -> core.JaxprEqn:
    if plan not in self._built:
      with _context_inside(eqn):
        self._built[plan] = list(self._build(self._plans[plan]))
    eqn = jaxprs.with_bodies(eqn, self._built[plan])
    if checkpoints is None:
      return eqn
    return eqn.replace(primitive=checkpointed_scan_p,
                       params=dict(eqn.params, checkpoints=checkpoints))

  def _build(self, plan: chain.Plan) -> Iterator[core.Jaxpr]:
    options = iter(plan.options)
    for inner in self._chains:
      own: list[chain.Option] = []
      remaining = len(inner.options)
      while remaining:
        own.append(next(options))
        remaining -= own[-1].span
      yield _without_consts(inner.build(own))


def _without_consts(jaxpr: core.Jaxpr) -> core.Jaxpr:
  """Inlining brings constants out, and a nest's body can have none."""
  if not jaxpr.consts:
    return jaxpr
  return pe.trace_to_jaxpr_nocache(
      lambda *args: core.eval_jaxpr_p.bind(*args, call_jaxpr=jaxpr),
      ft.flatten_args(*jaxpr.in_avals), jaxpr.debug_info)[0]


@contextlib.contextmanager
def _context_inside(eqn: core.JaxprEqn) -> Generator[None]:
  with eqn.ctx.manager, contextlib.ExitStack() as stack:
    if eqn.primitive is shard_map.shard_map_p:
      axes = eqn.params["mesh"], eqn.params["newly_manual_axes"]
      stack.enter_context(shard_map._extend_axis_env(*axes))
      stack.enter_context(use_abstract_mesh(shard_map._as_manual_mesh(*axes)))
      stack.enter_context(config._check_vma(eqn.params["check_vma"]))
    yield
