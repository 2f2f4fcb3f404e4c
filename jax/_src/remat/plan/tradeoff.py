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

"""The ways to trade memory for recomputation within one piece of a function."""

from __future__ import annotations

from collections.abc import Sequence
import dataclasses
import functools
from typing import Any, NamedTuple

import numpy as np

from jax._src import api
from jax._src import config
from jax._src import core
from jax._src import dtypes
from jax._src import flattree as ft
from jax._src.interpreters import ad
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.eval_jaxpr import eval_jaxpr_jvp
from jax._src.remat.model import peak
from jax._src.remat.model import problem as problem_lib
from jax._src.remat.model.footprint import Footprint
from jax._src.remat.model.graph import Graph
from jax._src.remat.solve import solver
from jax._src.util import merge_lists, partition_list

_MAX_PLANS = 12

# With no other rule, it is linearized as a checkpoint is, and fills the caches
# that the segments will read.
_call_via_jvp_p = core.Primitive("call_via_jvp")
_call_via_jvp_p.multiple_results = True
ad.primitive_jvps[_call_via_jvp_p] = functools.partial(eval_jaxpr_jvp,
                                                       core.eval_jaxpr_p)


class Plan(NamedTuple):
  saved_bytes: int
  busiest: Footprint  # With what is saved, and the cotangents that come in.
  cost: float
  window: int = 0  # What `solver.solve` needs to find this plan again.


@dataclasses.dataclass(frozen=True, eq=False)
class Tradeoff:
  """What is known of one piece, whatever surrounds it."""
  plans: list[Plan]  # The first saves least.
  recomputed: Footprint  # What the first holds, as its tangents start.
  forward_cost: float
  varied: list[bool]  # Which of its results have tangents.


def has_tangent(aval: Any) -> bool:
  return getattr(aval.to_tangent_aval(), "dtype", None) != dtypes.float0


def solve(jaxpr: core.Jaxpr, varied: Sequence[bool], free: Sequence[bool],
          cost: problem_lib.CostFn | None, in_loop: bool) -> Tradeoff:
  """``free`` marks the inputs whose gradients are not temporary memory.

  Unrolled layers fill a budget by taking different plans. The steps of a loop
  all take the same, so they get more to choose from.
  """
  try:
    step, varied_out = _trace_gradient(jaxpr, varied)
  except (NotImplementedError, ValueError):
    # Forward mode can do without. Reverse mode will raise this again.
    return _forward_only(jaxpr, cost)
  graph = Graph(step)
  cotangents = graph.inputs[len(varied):]
  problem = problem_lib.build(
      graph, [False] * len(varied) + [True] * len(cotangents), cost)
  tangents = graph.dependents(cotangents)
  backward = np.array([not tangents.isdisjoint(op.outputs) for op in graph.ops],
                      bool)
  outside = {x for x, f in zip(graph.outputs, partition_list(varied, free)[1])
             if f and x is not None}
  def profile(plan: solver.Plan, loaded: list[int]) -> peak.Profile:
    saved = np.flatnonzero(plan.saved).tolist()
    return peak.profile(
        graph, np.flatnonzero(backward | plan.recomputed).tolist(), outside,
        [*saved, *loaded], saved=() if in_loop else saved)  # Rows are copied.

  plans = solver.frontier(problem, _MAX_PLANS)
  fillers = solver.gap_fillers(problem, plans) if in_loop else []
  return Tradeoff(
      [Plan(int(p.size), profile(p, cotangents).busiest, p.cost, window)
       for group, window in [(plans, 0), (fillers, solver.WINDOW)]
       for p in group],
      profile(plans[0], []).at(int(backward.argmax()) if backward.any() else 0),
      problem.cost[np.isfinite(problem.cost)].sum(), varied_out)


def _trace_gradient(jaxpr: core.Jaxpr, varied: Sequence[bool]
                    ) -> tuple[core.Jaxpr, list[bool]]:
  """Both passes as one jaxpr, and which of ``jaxpr``'s results are varied."""
  wanted = [has_tangent(a) for a in jaxpr.out_avals]
  nonzeros: list[bool] = []
  def step(args: list[Any], cts: list[Any]) -> Any:
    fixed, primals = partition_list(varied, args)
    def f(*primals: Any) -> Any:
      call = _call_via_jvp_p if any(varied) else core.eval_jaxpr_p
      outs = call.bind(*merge_lists(varied, fixed, primals), call_jaxpr=jaxpr)
      return partition_list(wanted, outs)[1]
    _, pullback = api.vjp(f, *primals)
    nonzeros.extend(pullback.out_nzs)  # pyrefly: ignore[missing-attribute]
    return pullback(cts)
  cts = [a.to_ct_aval() for a in partition_list(wanted, jaxpr.out_avals)[1]]
  with config.debug_key_reuse(False):
    traced, _ = pe.trace_to_jaxpr_nocache(
        step, ft.flatten_args(jaxpr.in_avals, cts), jaxpr.debug_info)
  return traced, merge_lists(wanted, [False] * wanted.count(False), nonzeros)


def _forward_only(jaxpr: core.Jaxpr, cost: problem_lib.CostFn | None
                  ) -> Tradeoff:
  graph = Graph(jaxpr)
  busiest = peak.profile(graph, range(len(graph.ops)), ()).busiest
  total = sum(problem_lib.eqn_cost(eqn, cost) for eqn in jaxpr.eqns)
  return Tradeoff([Plan(0, busiest, total)], busiest, total,
                  [has_tangent(a) for a in jaxpr.out_avals])
