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
import contextlib
import dataclasses
import itertools
import math
from typing import Any, NamedTuple
import warnings

import numpy as np

from jax._src import config
from jax._src import core
from jax._src import flattree as ft
from jax._src import shard_map
from jax._src.ad_checkpoint import remat_p
from jax._src.interpreters import ad
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow.binomial import Schedule
from jax._src.lax.control_flow.checkpointed_scan import checkpointed_scan_p
from jax._src.mesh import use_abstract_mesh
from jax._src.remat import budget
from jax._src.remat import chain
from jax._src.remat import jaxprs
from jax._src.remat import links
from jax._src.remat import tradeoff
from jax._src.remat.footprint import Footprint
from jax._src.remat.segment_budget import SegmentBudget
from jax._src.remat.segments import mask, nbytes
from jax._src.util import partition_list, weakref_lru_cache

_PLANS_PER_NEST = 48

Barriers = bool | tuple[bool, ...]  # As `prevent_cse`, for a jaxpr's inputs.


@dataclasses.dataclass(frozen=True, repr=False)
class PeakBudget(budget.Budget):
  peak_bytes: int

  def jvp(self, jaxpr: core.Jaxpr, primals: Sequence[Any],
          tangents: Sequence[Any], barriers: Barriers
          ) -> tuple[list[Any], list[Any]]:
    """Differentiates ``jaxpr`` as a sequence of checkpoints that should fit."""
    nonzeros = tuple(type(t) is not ad.Zero for t in tangents)
    planned, estimate = _plan(jaxpr, nonzeros, barriers, self)
    if estimate > self.peak_bytes:
      warnings.warn(
          f"No plan for {jaxpr.debug_info.func_src_info} is estimated to fit "
          f"{self!r}. Using the plan with the least estimate: {estimate:.0f} "
          f"bytes ({estimate / 2**20:.1f} MiB).", stacklevel=2)
    outs = ad.jvp(core.jaxpr_as_fun(planned), ft.flatten_list(primals),
                  ft.flatten_list(tangents), instantiate=False,
                  transform_stack=False)
    return list(outs[0]), list(outs[1])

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
  nests: dict[Hashable, _Nest]


class _Inside(NamedTuple):
  """The detail of an option for a nest. That of a segment is bytes to save."""
  nest: _Nest
  plan: int
  checkpoints: int | None = None


class _Chain:
  """The options that start at each link of a jaxpr."""

  def __init__(self, planner: _Planner, jaxpr: core.Jaxpr,
               varied: Sequence[bool], free: Sequence[bool], barriers: Barriers
               ) -> None:
    self._planner, self._barriers = planner, barriers
    self._links = links.Links(planner.solved, jaxpr, varied, free)
    self.forward_cost = sum(link.tradeoff.forward_cost
                            for link in self._links.all if link.tradeoff)
    self.options = [[*self._nest_options(i), *self._segment_options(i)]
                    for i in range(len(self._links.all))]

  def _barriers_for(self, operands: Sequence[core.Atom]) -> Barriers:
    if isinstance(self._barriers, bool):
      return self._barriers
    bare, _ = partition_list(self._barriers, self._links.jaxpr.invars)
    return tuple(not b for b in mask(operands, set(bare)))

  def _option(self, first: int, last: int, saved: float, peak: float,
              cost: float, detail: Any) -> chain.Option:
    run = range(first, last + 1)
    return chain.Option(len(run), saved + self._links.handed_on(run), peak, cost,
                        detail)

  def _segment_options(self, first: int) -> Iterator[chain.Option]:
    every, passing = self._links.all, self._links.passing
    if (found := every[first].tradeoff) is None:
      return
    for saved, busiest, cost in found.plans:
      yield self._option(first, first, saved, busiest.estimate + passing(first),
                         cost, saved)
    # Several links recomputed as one keep nothing between them.
    held, peak, cost = Footprint(), 0, 0.
    longest = 2 * math.isqrt(len(every)) + 2
    for last in range(first, min(first + longest, len(every))):
      span, found = last - first + 1, every[last].tradeoff
      if found is None or (lean := found.plans[0]).saved_bytes:
        break
      peak = max(peak, held.plus(lean.busiest).estimate + passing(last))
      if span > 1 and (span < 7 or span % (1 << span.bit_length() - 2) == 0):
        yield self._option(first, last, 0, peak, cost + lean.cost, 0)
      handed_on = Footprint(self._links.handed_on(range(last, last + 1)))
      held = held.plus(found.recomputed).plus(handed_on)
      cost += found.forward_cost

  def _nest_options(self, link: int) -> Iterator[chain.Option]:
    if (eqn := self._links.all[link].nest) is None:
      return
    operands, nests = jaxprs.operands(eqn), self._planner.nests
    varied = mask(operands, self._links.varied)
    barriers = self._barriers_for(operands)
    key = self._planner.solved.sharing.operation(eqn), varied, barriers
    if (nest := nests.get(key)) is None:
      nest = nests[key] = _Nest(self._planner, eqn, varied, barriers)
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
      if isinstance(option.detail, _Inside):
        nest, plan, checkpoints = option.detail
        eqns.append(nest.planned(self._links.all[run[0]].nest, plan,
                                 checkpoints))
      else:
        policy = SegmentBudget(self._planner.solved.cost, option.detail,
                               window=0)
        eqns.append(call.eqn(
            remat_p, jaxpr=call.body, policy=policy, differentiated=False,
            prevent_cse=self._barriers_for(call.invars)))
    return self._links.jaxpr.replace(eqns=eqns)


class _Nest:
  """Plans for the inside of a ``scan``, ``cond``, ``shard_map`` or ``jit``.

  Branches are planned as one chain, since a ``cond`` keeps room for what each
  of them saves.
  """

  def __init__(self, planner: _Planner, eqn: core.JaxprEqn,
               varied: Sequence[bool], barriers: Barriers) -> None:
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
      self._chains = [_Chain(planner, body, varied, free, barriers)
                      for body in bodies]
    self._plans = chain.plans(
        [row for inner in self._chains for row in inner.options],
        planner.peak_bytes, _PLANS_PER_NEST, trips=max(self.trips, 1))
    self._built: dict[int, list[core.Jaxpr]] = {}
    self.forward_cost = sum(inner.forward_cost for inner in self._chains)

    carry = nbytes(partition_list(in_carry, bodies[0].invars)[1])
    # Saved bytes, peak with those, cost and detail.
    self.choices: list[tuple[float, float, float, _Inside]] = []
    for i, plan in enumerate(self._plans):
      saved, peak = self.trips * (carry + plan.kept), plan.peak
      if eqn.primitive.name == "scan":  # Each segment copies out its rows.
        peak = saved + max((o.peak for o in plan.options), default=0)
      self.choices.append(
          (saved, peak, self.trips * plan.cost, _Inside(self, i)))
    if self.trips > 4 and not bodies[0].effects:
      lean = self._plans[0]
      counts = np.geomspace(math.log2(self.trips), self.trips // 2, 16)
      for n in np.unique(counts.astype(int)).tolist():
        runs = self.trips + Schedule(self.trips, n).num_actions
        self.choices.append((0, (n + 3) * carry + lean.peak,
                             self.trips * lean.cost + runs * self.forward_cost,
                             _Inside(self, 0, n)))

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
def _context_inside(eqn: core.JaxprEqn) -> Iterator[None]:
  with eqn.ctx.manager, contextlib.ExitStack() as stack:
    if eqn.primitive is shard_map.shard_map_p:
      axes = eqn.params["mesh"], eqn.params["newly_manual_axes"]
      stack.enter_context(shard_map._extend_axis_env(*axes))
      stack.enter_context(use_abstract_mesh(shard_map._as_manual_mesh(*axes)))
      stack.enter_context(config._check_vma(eqn.params["check_vma"]))
    yield
