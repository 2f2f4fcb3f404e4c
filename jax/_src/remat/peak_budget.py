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

from collections.abc import Hashable, Sequence
import dataclasses
import itertools
import math
from typing import Any, NamedTuple
import warnings

import numpy as np

from jax._src import core
from jax._src import flattree as ft
from jax._src.ad_checkpoint import remat_p
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow.binomial import Schedule
from jax._src.lax.control_flow.checkpointed_scan import checkpointed_scan_p
from jax._src.remat import budget
from jax._src.remat import chain
from jax._src.remat import segments
from jax._src.remat import sharing
from jax._src.remat import tradeoff
from jax._src.remat.segment_budget import SegmentBudget
from jax._src.remat.segments import mask, nbytes
from jax._src.util import partition_list, weakref_lru_cache

_PLANS_PER_LOOP = 48


@dataclasses.dataclass(frozen=True, repr=False)
class PeakBudget(budget.Budget):
  peak_bytes: int

  def segmented(self, jaxpr: core.Jaxpr,
                nonzeros: Sequence[bool]) -> core.Jaxpr:
    """``jaxpr`` as a sequence of checkpoints that is estimated to fit."""
    planned, estimate = _plan(jaxpr, tuple(nonzeros), self)
    if estimate > self.peak_bytes:
      warnings.warn(
          f"No plan for {jaxpr.debug_info.func_src_info} is estimated to fit "
          f"{self!r}. Using the plan with the least estimate: {estimate:.0f} "
          f"bytes ({estimate / 2**20:.1f} MiB).", stacklevel=2)
    return planned

  def __repr__(self) -> str:
    return self._describe("peak_bytes", self.peak_bytes)


@dataclasses.dataclass
class _LoopBody:
  chain: _Chain
  plans: list[chain.Plan]
  built: dict[int, core.Jaxpr] = dataclasses.field(default_factory=dict)


class _Loop(NamedTuple):
  body: _LoopBody
  plan: int
  checkpoints: int | None = None


class _Link(NamedTuple):
  eqns: list[core.JaxprEqn]
  handed_on: list[core.Var]  # What later links read, apart from results.
  tradeoff: tradeoff.Tradeoff | None  # None for a loop.


@dataclasses.dataclass
class _Planner:
  """What the pieces of one function share."""
  policy: PeakBudget
  sharing: sharing.Sharing = dataclasses.field(default_factory=sharing.Sharing)
  tradeoffs: dict[Hashable, tradeoff.Tradeoff] = dataclasses.field(
      default_factory=dict)
  loops: dict[Hashable, _LoopBody] = dataclasses.field(default_factory=dict)


class _Chain:
  """A jaxpr as a chain of links, with the options that start at each."""

  def __init__(self, planner: _Planner, jaxpr: core.Jaxpr,
               varied: Sequence[bool], free: Sequence[bool]) -> None:
    self.planner = planner
    self.jaxpr = jaxpr = segments.inline_wrappers(jaxpr)
    self.cuts = segments.Cuts(jaxpr)
    self.varied = {v for v, nz in zip(jaxpr.invars, varied) if nz}
    self.free = {v for v, f in zip(jaxpr.invars, free) if f}
    self.results = {v for v in jaxpr.outvars if isinstance(v, core.Var)}
    self.forward_cost = 0.
    slices, pieces = [], []
    for start, stop in itertools.pairwise(self.cuts.positions):
      rest, own = _split_off_slices(jaxpr.eqns[start:stop])
      slices.append(own)
      pieces.append(self.cuts.piece(rest, stop))
    calls = planner.sharing.calls(pieces, jaxpr)
    # So that the first layer, whose input is free, is solved with the others.
    self.free_operands: dict[Hashable, Any] = {}
    for own, call in zip(slices, calls):
      self.free.update([e.outvars[0] for e in own if e.invars[0] in self.free])
      self.free_operands[call.shape] = np.logical_and(
          self.free_operands.get(call.shape, True),
          mask(call.invars, self.free))
    self.links = list(map(self._link, slices, pieces, calls,
                          self.cuts.positions[1:]))
    self.options = [self._options(i) for i in range(len(self.links))]

  def _link(self, slices: list[core.JaxprEqn], piece: segments.Piece,
            call: sharing.Call, stop: int) -> _Link:
    self.varied.update(
        [e.outvars[0] for e in slices if e.invars[0] in self.varied])
    handed_on = [
        v for v in (*(e.outvars[0] for e in slices), *piece.outvars)
        if self.cuts.last_use.get(v, -1) >= stop and v not in self.results]
    varied = mask(call.invars, self.varied)
    free = tuple(self.free_operands[call.shape].tolist())
    if not slices and [e.primitive.name for e in piece.eqns] == ["scan"]:
      self.varied.update(v for v in piece.outvars
                         if any(varied) and tradeoff.has_tangent(v.aval))
      return _Link(list(piece.eqns), handed_on, None)
    known = self.planner.tradeoffs
    if (found := known.get(key := (call.shape, varied, free))) is None:
      found = known[key] = tradeoff.solve(call.body, varied, free,
                                          self.planner.policy.cost)
    self.varied.update(itertools.compress(call.outvars, found.varied))
    self.forward_cost += found.forward_cost
    return _Link([*slices, call.eqn(core.eval_jaxpr_p, call_jaxpr=call.body)],
                 handed_on, found)

  def _masks(self, atoms: Sequence[core.Atom]) -> list[tuple[bool, ...]]:
    return [mask(atoms, self.varied), mask(atoms, self.free)]

  def _handed_on(self, links: range) -> int:
    """The bytes that these links leave for later ones to read."""
    stop = self.cuts.positions[links.stop]
    return nbytes([v for link in links for v in self.links[link].handed_on
                   if self.cuts.last_use[v] >= stop])

  def _cotangents(self, link: int) -> int:
    return int(self.cuts.live[self.cuts.positions[link + 1]])

  def _option(self, links: range, saved: float, working: float, cost: float,
              detail: Any) -> chain.Option:
    return chain.Option(len(links), saved + self._handed_on(links),
                        saved + working, cost, detail)

  def _options(self, link: int) -> list[chain.Option]:
    if (found := self.links[link].tradeoff) is None:
      return self._loop_options(link)
    options = [self._option(range(link, link + 1), saved,
                            working + self._cotangents(link), cost, saved)
               for saved, working, cost in found.plans]
    # Several links recomputed as one keep nothing between them.
    held = working = cost = 0.
    longest = 2 * math.isqrt(len(self.links)) + 2
    for last in range(link, min(link + longest, len(self.links))):
      span, found = last - link + 1, self.links[last].tradeoff
      if found is None or found.plans[0][0]:
        break
      _, own, own_cost = found.plans[0]
      working = max(working, held + own + self._cotangents(last))
      if span > 1 and (span < 5 or span % (1 << span.bit_length() - 2) == 0):
        options.append(self._option(range(link, last + 1), 0, working,
                                    cost + own_cost, 0))
      held += found.recomputed_bytes + self._handed_on(range(last, last + 1))
      cost += found.forward_cost
    return options

  def _loop_options(self, link: int) -> list[chain.Option]:
    eqn, = self.links[link].eqns
    jaxpr, length = eqn.params["jaxpr"], eqn.params["length"]
    in_carry = [
        group == 1
        for group, members in enumerate(eqn.params["ft_in"].unpack())
        for _ in range(len(members))
    ]
    varied, _ = self._masks(eqn.invars)
    varied = [nz or (c and any(varied) and tradeoff.has_tangent(a))
              for nz, c, a in zip(varied, in_carry, jaxpr.in_avals)]
    key = self.planner.sharing.operation(eqn), *varied
    if (body := self.planner.loops.get(key)) is None:
      inner = _Chain(self.planner, jaxpr, varied, [not c for c in in_carry])
      body = self.planner.loops[key] = _LoopBody(inner, chain.plans(
          inner.options, self.planner.policy.peak_bytes, _PLANS_PER_LOOP,
          trips=max(length, 1)))
    self.forward_cost += length * body.chain.forward_cost
    carry = nbytes(partition_list(in_carry, jaxpr.invars)[1])
    # The gradients of operands that are not the function's own arguments.
    outside = self._cotangents(link) + nbytes([
        x for x, nz, free in zip(eqn.invars, *self._masks(eqn.invars))
        if nz and not free])
    links = range(link, link + 1)
    options = [self._option(links, length * (carry + plan.kept),
                            max(plan.peak - plan.kept, 0) + outside,
                            length * plan.cost, _Loop(body, i))
               for i, plan in enumerate(body.plans)]
    if length > 4 and not jaxpr.effects:
      lean = body.plans[0]
      counts = np.geomspace(math.log2(length), length // 2, 16).astype(int)
      for n in np.unique(counts).tolist():
        runs = length + Schedule(length, n).num_actions
        options.append(
            self._option(links, 0, (n + 3) * carry + lean.peak + outside,
                         length * lean.cost + runs * body.chain.forward_cost,
                         _Loop(body, 0, n)))
    return options

  def build(self, plan: chain.Plan) -> core.Jaxpr:
    ends = [0, *itertools.accumulate(option.span for option in plan.options)]
    pieces = [
        self.cuts.piece([e for link in self.links[i:j] for e in link.eqns],
                        self.cuts.positions[j])
        for i, j in itertools.pairwise(ends)]
    calls = self.planner.sharing.calls(pieces, self.jaxpr, keep_scopes=True)
    eqns = []
    for option, piece, call in zip(plan.options, pieces, calls):
      if isinstance(option.detail, _Loop):
        eqns.append(_planned_loop(piece.eqns[0], option.detail))
        continue
      eqns.append(call.eqn(
          remat_p, jaxpr=call.body, prevent_cse=True, differentiated=False,
          policy=SegmentBudget(self.planner.policy.cost, option.detail, window=0)))
    return self.jaxpr.replace(eqns=eqns)


def _split_off_slices(eqns: list[core.JaxprEqn]
                      ) -> tuple[list[core.JaxprEqn], list[core.JaxprEqn]]:
  """Layers that take different rows of an array are alike after that."""
  made = {v for eqn in eqns for v in eqn.outvars}
  of_input = [eqn.primitive.name == "slice"
              and isinstance(x := eqn.invars[0], core.Var) and x not in made
              for eqn in eqns]
  return (eqns, []) if all(of_input) else partition_list(of_input, eqns)


def _planned_loop(eqn: core.JaxprEqn, loop: _Loop) -> core.JaxprEqn:
  built = loop.body.built
  if loop.plan not in built:
    body = built[loop.plan] = loop.body.chain.build(loop.body.plans[loop.plan])
    if body.consts:  # Inlining brought them out, and a loop's body has none.
      built[loop.plan], _ = pe.trace_to_jaxpr_nocache(
          lambda *args: core.eval_jaxpr_p.bind(*args, call_jaxpr=body),
          ft.flatten_args(*body.in_avals), body.debug_info)
  eqn = eqn.replace(params=dict(eqn.params, jaxpr=built[loop.plan]))
  if loop.checkpoints is None:
    return eqn
  return eqn.replace(primitive=checkpointed_scan_p,
                     params=dict(eqn.params, checkpoints=loop.checkpoints))


@weakref_lru_cache
def _plan(jaxpr: core.Jaxpr, nonzeros: tuple[bool, ...], policy: PeakBudget
          ) -> tuple[core.Jaxpr, float]:
  whole = _Chain(_Planner(policy), jaxpr, nonzeros,
                 [True] * len(nonzeros))
  plan = chain.plans(whole.options, policy.peak_bytes, limit=2)[-1]
  return whole.build(plan), plan.peak
