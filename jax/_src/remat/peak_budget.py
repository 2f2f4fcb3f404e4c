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
import math
from typing import Any, NamedTuple
import warnings

import numpy as np

from jax._src import api
from jax._src import config
from jax._src import core
from jax._src import dtypes
from jax._src import flattree as ft
from jax._src.ad_checkpoint import remat_p
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow.checkpointed_scan import checkpointed_scan_p
from jax._src.lax.control_flow.binomial import Schedule
from jax._src.remat import budget
from jax._src.remat import chain
from jax._src.remat import peak
from jax._src.remat import problem as problem_lib
from jax._src.remat import segments
from jax._src.remat import solver
from jax._src.remat.graph import Graph
from jax._src.remat.offload import bytes_per_device
from jax._src.util import merge_lists, partition_list, weakref_lru_cache

_PLANS_PER_PIECE = 12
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


class _Profile(NamedTuple):
  """What is known of one piece, whatever surrounds it."""
  plans: list[tuple[int, int, float]]  # Saved bytes, working bytes and cost.
  recomputed_bytes: int  # With nothing saved, as its tangents start.
  forward_cost: float


class _Loop(NamedTuple):
  body: _Chain
  plan: chain.Plan
  checkpoints: int | None = None


def _nbytes(variables: Sequence[core.Atom]) -> int:
  return sum(bytes_per_device(v.aval) for v in variables)


def _has_tangent(aval: Any) -> bool:
  return getattr(aval.to_tangent_aval(), "dtype", None) != dtypes.float0


def _profile(jaxpr: core.Jaxpr, varied: Sequence[bool], free: Sequence[bool],
             cost: problem_lib.CostFn | None) -> _Profile:
  """``free`` marks the inputs whose gradients are not temporary memory."""
  wanted = [_has_tangent(a) for a in jaxpr.out_avals]
  def step(args: list[Any], cts: list[Any]) -> Any:
    fixed, primals = partition_list(varied, args)
    def f(*primals: Any) -> Any:
      outs = core.jaxpr_as_fun(jaxpr)(*merge_lists(varied, fixed, primals))
      return partition_list(wanted, outs)[1]
    return api.vjp(f, *primals)[1](cts)
  cts = [a.to_ct_aval() for a in partition_list(wanted, jaxpr.out_avals)[1]]
  with config.debug_key_reuse(False):
    traced, _ = pe.trace_to_jaxpr_nocache(
        step, ft.flatten_args(jaxpr.in_avals, cts), jaxpr.debug_info)

  graph = Graph(traced)
  unknowns = [False] * len(varied) + [True] * len(cts)
  problem = problem_lib.build(graph, unknowns, cost)
  tangents = graph.dependents(graph.inputs[len(varied):])
  backward = np.array([not tangents.isdisjoint(op.outputs) for op in graph.ops],
                      bool)
  outside = {x for x, f in zip(graph.outputs, partition_list(varied, free)[1])
             if f and x is not None}
  plans = solver.frontier(problem, _PLANS_PER_PIECE)
  profiles = [
      peak.profile(graph,
                   np.flatnonzero(backward | p.recomputed).tolist(), outside)
      for p in plans
  ]
  return _Profile(
      [(int(p.size), int(used.max(initial=0)), p.cost)
       for p, used in zip(plans, profiles)],
      int(profiles[0][backward.argmax()]) if backward.any() else 0,
      problem.cost[np.isfinite(problem.cost)].sum())


class _Planner:
  """What the pieces of one function share."""

  def __init__(self, policy: PeakBudget) -> None:
    self.policy = policy
    self.profiles: dict[Hashable, _Profile] = {}
    self._bodies: dict[Hashable, tuple[core.Jaxpr, list[Any]]] = {}

  def share(self, piece: segments.Piece, like: core.Jaxpr
            ) -> tuple[Hashable, core.Jaxpr]:
    """A key for the piece's shape, and one jaxpr for all pieces like it."""
    identities: list[Any] = []
    shape = segments.fingerprint(piece, identities)
    key = shape, *map(id, identities)
    if (entry := self._bodies.get(key)) is None:
      scope = len(_common_scope(piece).stack)
      eqns = [_outside_scope(eqn, scope) for eqn in piece.eqns]
      entry = self._bodies[key] = (segments.assemble(like, piece.invars,
                                                     piece.outvars,
                                                     eqns), identities)
    return shape, entry[0]


def _common_scope(piece: segments.Piece) -> Any:
  """The part of the name stack that tells one layer from the next."""
  first, *others = (eqn.source_info.name_stack for eqn in piece.eqns)
  stacks = [s.stack for s in (first, *others) if s.stack] or [()]
  length = next((i for i, scopes in enumerate(zip(*stacks))
                 if len(set(scopes)) > 1), min(map(len, stacks)))
  return type(first)(stacks[0][:length])


def _outside_scope(eqn: core.JaxprEqn, length: int) -> core.JaxprEqn:
  source = eqn.source_info
  return eqn.replace(
      source_info=source.replace(name_stack=source.name_stack[length:]))


class _Chain:
  """A jaxpr as a chain of links, with the options that start at each."""

  def __init__(self, planner: _Planner, jaxpr: core.Jaxpr,
               varied: Sequence[bool], free: Sequence[bool]) -> None:
    self.planner = planner
    self.jaxpr = jaxpr = segments.inline_wrappers(jaxpr)
    self.cuts = segments.Cuts(jaxpr)
    self.varied = {v for v, nz in zip(jaxpr.invars, varied) if nz}
    for eqn in jaxpr.eqns:
      if any(x in self.varied for x in eqn.invars if isinstance(x, core.Var)):
        self.varied.update(v for v in eqn.outvars if _has_tangent(v.aval))
    self.free = {v for v, f in zip(jaxpr.invars, free) if f}
    self.results = {v for v in jaxpr.outvars if isinstance(v, core.Var)}
    self.forward_cost = 0.
    self._segments: dict[tuple[int, int], Any] = {}
    links = range(len(self.cuts.positions) - 1)
    self.profiles = [self._link_profile(i) for i in links]
    self.options = [self._options(i) for i in links]

  def _segment(self, link: int, span: int
               ) -> tuple[segments.Piece, Hashable, core.Jaxpr]:
    if (link, span) not in self._segments:
      positions = self.cuts.positions
      piece = self.cuts.piece(positions[link], positions[link + span])
      self._segments[link, span] = piece, *self.planner.share(piece, self.jaxpr)
    return self._segments[link, span]

  def _masks(self, atoms: Sequence[core.Atom]) -> list[tuple[bool, ...]]:
    return [tuple(isinstance(x, core.Var) and x in group for x in atoms)
            for group in (self.varied, self.free)]

  def _link_profile(self, link: int) -> _Profile | None:
    piece, shape, jaxpr = self._segment(link, 1)
    if [eqn.primitive.name for eqn in piece.eqns] == ["scan"]:
      return None
    varied, free = self._masks(piece.invars)
    profiles = self.planner.profiles
    if (profile := profiles.get(key := (shape, varied, free))) is None:
      profile = profiles[key] = _profile(jaxpr, varied, free,
                                         self.planner.policy.cost)
    self.forward_cost += profile.forward_cost
    return profile

  def _handed_on(self, links: range) -> int:
    """The bytes that these links leave for later ones to read."""
    stop = self.cuts.positions[links.stop]
    return _nbytes([
        v for link in links for v in self._segment(link, 1)[0].outvars
        if self.cuts.last_use[v] >= stop and v not in self.results
    ])

  def _cotangents(self, link: int) -> int:
    return int(self.cuts.live[self.cuts.positions[link + 1]])

  def _option(self, links: range, saved: float, working: float, cost: float,
              detail: Any) -> chain.Option:
    return chain.Option(len(links), saved + self._handed_on(links),
                        saved + working, cost, detail)

  def _options(self, link: int) -> list[chain.Option]:
    if (profile := self.profiles[link]) is None:
      return self._loop_options(link)
    options = [self._option(range(link, link + 1), saved,
                            working + self._cotangents(link), cost, saved)
               for saved, working, cost in profile.plans]
    # Several links recomputed as one keep nothing between them.
    held = working = cost = 0.
    longest = 2 * math.isqrt(len(self.profiles)) + 2
    for span, profile in enumerate(self.profiles[link:link + longest], 1):
      last = link + span - 1
      if profile is None or profile.plans[0][0]:
        break
      _, own, own_cost = profile.plans[0]
      working = max(working, held + own + self._cotangents(last))
      if span > 1 and (span < 5 or span % (1 << span.bit_length() - 2) == 0):
        options.append(self._option(range(link, last + 1), 0, working,
                                    cost + own_cost, 0))
      held += profile.recomputed_bytes + self._handed_on(range(last, last + 1))
      cost += profile.forward_cost
    return options

  def _loop_options(self, link: int) -> list[chain.Option]:
    eqn, = self._segment(link, 1)[0].eqns
    jaxpr, length = eqn.params["jaxpr"], eqn.params["length"]
    in_carry = [
        group == 1
        for group, members in enumerate(eqn.params["ft_in"].unpack())
        for _ in range(len(members))
    ]
    varied, _ = self._masks(eqn.invars)
    varied = [nz or (c and any(varied) and _has_tangent(a))
              for nz, c, a in zip(varied, in_carry, jaxpr.in_avals)]
    body = _Chain(self.planner, jaxpr, varied, [not c for c in in_carry])
    self.forward_cost += length * body.forward_cost
    carry = _nbytes(partition_list(in_carry, jaxpr.invars)[1])
    # The gradients of operands that are not the function's own arguments.
    outside = self._cotangents(link) + _nbytes([
        x for x, nz, free in zip(eqn.invars, *self._masks(eqn.invars))
        if nz and not free])
    links = range(link, link + 1)
    plans = chain.plans(body.options, self.planner.policy.peak_bytes,
                        _PLANS_PER_LOOP, trips=max(length, 1))
    options = [self._option(links, length * (carry + plan.kept),
                            max(plan.peak - plan.kept, 0) + outside,
                            length * plan.cost, _Loop(body, plan))
               for plan in plans]
    if length > 4 and not jaxpr.effects:
      lean = plans[0]
      counts = np.geomspace(math.log2(length), length // 2, 16).astype(int)
      for n in np.unique(counts).tolist():
        runs = length + Schedule(length, n).num_actions
        options.append(
            self._option(links, 0, (n + 3) * carry + lean.peak + outside,
                         length * lean.cost + runs * body.forward_cost,
                         _Loop(body, lean, n)))
    return options

  def build(self, plan: chain.Plan) -> core.Jaxpr:
    eqns, link = [], 0
    for option in plan.options:
      piece, _, body = self._segment(link, option.span)
      link += option.span
      if isinstance(option.detail, _Loop):
        eqns.append(_planned_loop(piece.eqns[0], option.detail))
        continue
      policy = budget.SavedBudget(self.planner.policy.cost, option.detail,
                                  window=0)
      first = piece.eqns[0]
      eqns.append(
          core.new_jaxpr_eqn(
              piece.invars, piece.outvars, remat_p,
              dict(jaxpr=body, prevent_cse=True, differentiated=False,
                   policy=policy if option.detail or body.effects else None),
              core.eqn_effects(body, piece.invars),
              first.source_info.replace(name_stack=_common_scope(piece)),
              first.ctx))
    return self.jaxpr.replace(eqns=eqns)


def _planned_loop(eqn: core.JaxprEqn, loop: _Loop) -> core.JaxprEqn:
  body = loop.body.build(loop.plan)
  if body.consts:  # Inlining brought them out, and a loop's body can have none.
    body, _ = pe.trace_to_jaxpr_nocache(
        lambda *args: core.eval_jaxpr_p.bind(*args, call_jaxpr=body),
        ft.flatten_args(*body.in_avals), body.debug_info)
  eqn = eqn.replace(params=dict(eqn.params, jaxpr=body))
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
