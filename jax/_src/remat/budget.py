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

"""The policy that plans what to save, and the step that applies its plan."""

from __future__ import annotations

from collections.abc import Sequence
import dataclasses
import math
import numbers
from typing import Any

import numpy as np

from jax._src import core
from jax._src import source_info_util
from jax._src.interpreters import partial_eval as pe
from jax._src.lax import lax
from jax._src.remat import offload
from jax._src.remat import policies
from jax._src.remat.ir import jaxprs
from jax._src.remat.model import problem as problem_lib
from jax._src.remat.model.graph import Graph, Scope
from jax._src.remat.solve import solver
from jax._src.util import weakref_lru_cache


@dataclasses.dataclass(frozen=True, repr=False)
class Budget(policies.Policy):
  """A policy that looks at the whole function, not at single equations."""
  cost: problem_lib.CostFn | None
  combinable = False

  def __post_init__(self) -> None:
    if self.cost is not None and not callable(self.cost):
      raise TypeError("`cost` must be a function `cost(prim, *avals, **params)`"
                      f", but got {self.cost!r}.")

  def __call__(self, prim: core.Primitive, *avals: Any, **params: Any) -> Any:
    raise ValueError(
        f"{self!r} plans a whole function, so it cannot be asked about one "
        "equation. Pass it directly as `policy=`, not from inside another "
        "policy. Under jax_remat3, the function must not use `defremat`, a "
        "hijax primitive without a `jvp`, or its own ref to differentiated "
        "values.")

  def marked(self, jaxpr: core.Jaxpr, unknowns: Sequence[bool]) -> core.Jaxpr:
    """``jaxpr`` with the values to save marked. The rest is recomputed."""
    return jaxpr

  def before_split(self, jaxpr, unknowns):
    return self.marked(jaxpr, unknowns), self.split_policy

  def _describe(self, option: str, value: Any) -> str:
    cost = f", cost={getattr(self.cost, '__name__', self.cost)}"
    return f"memory_budget({option}={value}{cost * bool(self.cost)})"


@dataclasses.dataclass(frozen=True, repr=False)
class SavedBudget(Budget):
  saved_bytes: int | None = None
  fraction: float | None = None
  window: int = solver.WINDOW

  def marked(self, jaxpr: core.Jaxpr, unknowns: Sequence[bool]) -> core.Jaxpr:
    return _plan(jaxpr, tuple(unknowns), self)

  def __repr__(self) -> str:
    option = "saved_bytes" if self.fraction is None else "fraction"
    return self._describe(option, getattr(self, option))


def saved_budget(saved_bytes: Any, fraction: Any, cost: Any) -> SavedBudget:
  if fraction is None:
    if isinstance(saved_bytes, float) and 0 < saved_bytes < 1:
      raise ValueError(f"`saved_bytes` is {saved_bytes}, less than one byte. "
                       "Did you mean `fraction`?")
    return SavedBudget(cost, offload.byte_count(saved_bytes, "saved_bytes"))
  if isinstance(fraction, bool) or not isinstance(fraction, numbers.Real):
    raise TypeError(f"`fraction` must be a number, but got {fraction!r}.")
  if not 0 <= float(fraction) <= 1:
    raise ValueError(f"`fraction` must be from 0 to 1, but got {fraction}.")
  return SavedBudget(cost, fraction=float(fraction))


@weakref_lru_cache
def _plan(jaxpr: core.Jaxpr, unknowns: tuple[bool, ...], policy: SavedBudget
          ) -> core.Jaxpr:
  graph = Graph(jaxpr)
  problem = problem_lib.build(graph, unknowns, policy.cost)
  limit = policy.saved_bytes
  if limit is None:
    assert policy.fraction is not None
    limit = math.floor(
        policy.fraction * problem_lib.bytes_without_checkpoint(graph, problem))
  plan = solver.solve(problem, limit, policy.window)
  if plan.size > limit:
    raise ValueError(
        f"{policy!r} allows {limit} bytes, but {plan.size:.0f} bytes are the "
        "results of effects, which cannot be recomputed.")
  marked = _mark(graph.scope, plan.saved, problem_lib.forward_only(graph), {})
  return marked.replace()  # The result must not be the cache's weak key.


def _mark(scope: Scope, saved: np.ndarray, forward_only: set[int],
          marked: dict[Any, core.Jaxpr]) -> core.Jaxpr:
  jaxpr = scope.jaxpr
  chosen = tuple(v for v, node in scope.defined.items() if saved[node])
  once = tuple(i for i, op in scope.ops.items() if op in forward_only)
  calls = {i: tuple(_mark(s, saved, forward_only, marked) for s in scopes)
           for i, scopes in scope.calls.items()}
  calls = {i: bodies for i, bodies in calls.items()
           if bodies != tuple(inner.jaxpr for inner in scope.calls[i])}
  if not (chosen or once or calls):
    return jaxpr
  # Calls that are planned alike go on sharing a jaxpr, and so its caches.
  if (key := (jaxpr, chosen, once, *calls.items())) not in marked:
    eqns = [jaxprs.with_bodies(pe.as_policies_see(eqn), calls[i])
            if i in calls else eqn for i, eqn in enumerate(jaxpr.eqns)]
    for i in once:
      eqns[i] = eqns[i].replace(primitive=_once_p, params=dict(
          primitive=eqns[i].primitive, params=tuple(eqns[i].params.items())))
    producers = jaxprs.producers(jaxpr)
    def unary(prim: core.Primitive, v: core.Var) -> core.JaxprEqn:
      source = (producers[v].source_info if v in producers
                else source_info_util.new_source_info())
      return core.new_jaxpr_eqn([v], [core.Var(v.aval)], prim, {},
                                core.no_effects, source,
                                producers[v].ctx if v in producers else None)
    jaxpr = jaxpr.replace(eqns=eqns)
    # Readers get a copy of the saved value, so that no call has to pass it on.
    for prim in lax.copy_p, _saved_p:
      jaxpr = jaxprs.interpose(jaxpr, {v: unary(prim, v) for v in chosen})
    marked[key] = jaxpr
  return marked[key]


# It exists only between planning and the split, which turns it into a residual.
_saved_p = core.Primitive("remat_saved")
_saved_p.def_abstract_eval(lambda x: x)
Budget.split_policy = policies.Marked(_saved_p)


def _split_saved(saveable: Any, unks_in: Any, inst_in: Any, eqn: core.JaxprEqn
                 ) -> pe.PartialEvalCustomResult:
  identity = eqn.replace(primitive=lax.copy_p)
  if any(unks_in):
    return None, identity, [True], [True], []
  # Both passes must read the same value, also when it is inside a call.
  if params := offload.rounding_params(eqn.outvars[0].aval):
    identity = eqn.replace(primitive=lax.reduce_precision_p, params=params)
  return identity, None, [False], [False], []

pe.partial_eval_jaxpr_custom_rules[_saved_p] = _split_saved


# Wraps an equation until the split, which puts it in the forward pass alone.
_once_p = core.Primitive("remat_once")
_once_p.multiple_results = True


def _split_once(saveable: Any, unks_in: Any, inst_in: Any, eqn: core.JaxprEqn
                ) -> pe.PartialEvalCustomResult:
  eqn = eqn.replace(primitive=eqn.params["primitive"],
                    params=dict(eqn.params["params"]))
  if any(unks_in):
    rule = pe.partial_eval_jaxpr_custom_rules[eqn.primitive]
    return rule(saveable, unks_in, inst_in, eqn)
  no = [False] * len(eqn.outvars)
  return eqn, None, no, no, []

pe.partial_eval_jaxpr_custom_rules[_once_p] = _split_once
