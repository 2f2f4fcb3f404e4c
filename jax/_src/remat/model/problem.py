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

"""From the graph of a differentiated function to the solver's numbers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
import dataclasses
import math
import numbers

import numpy as np

from jax._src import core
from jax._src.interpreters import partial_eval as pe
from jax._src.remat import policies
from jax._src.remat.ir import jaxprs
from jax._src.remat.model import costs
from jax._src.remat.model.graph import Graph, Op
from jax._src.remat.solve import solver
from jax._src.state.types import AbstractRef, AccumEffect, WriteEffect

CostFn = Callable[..., float]

_ASSUMED_WHILE_TRIPS = 16


def _inner_jaxprs(eqn: core.JaxprEqn) -> list[core.Jaxpr]:
  """The jaxprs that make up all of ``eqn``'s work, if any do."""
  names = ("call_hi_primitive", "composite", "compute_on", "cond", "custom_",
           "eval_jaxpr", "jit", "program_order", "remat", "scan", "shard_map",
           "while", "xla_metadata_call", "checkpointed_scan")
  return jaxprs.called(eqn) if eqn.primitive.name.startswith(names) else []


def total(eqn: core.JaxprEqn, measure: Callable[[core.JaxprEqn], float]
          ) -> float:
  """The sum of ``measure`` over the primitives that ``eqn`` runs."""
  if not (inner := _inner_jaxprs(eqn)):
    return measure(eqn)
  totals = [sum(total(pe.as_policies_see(e), measure) for e in jaxpr.eqns)
            for jaxpr in inner]
  if eqn.primitive.name == "while":
    return _ASSUMED_WHILE_TRIPS * sum(totals)
  combine = max if eqn.primitive.name == "cond" else sum
  return eqn.params.get("length", 1) * combine(totals)


def eqn_cost(eqn: core.JaxprEqn, cost: CostFn | None) -> float:
  def ask(eqn: core.JaxprEqn) -> float:
    assert cost is not None
    answer = cost(eqn.primitive, *(x.aval for x in eqn.invars), **eqn.params)
    if not (isinstance(answer, numbers.Real) and 0 <= answer < math.inf):
      raise ValueError(
          "The `cost` function of `memory_budget` must return a finite number "
          f"that is not negative, but for {eqn.primitive} it gave {answer!r}.")
    return float(answer)
  return total(eqn, ask if cost else costs.default_cost)


def has_effects(op: Op) -> bool:
  harmless = core.NamedAxisEffect, core.InternalMutableArrayEffect
  effects = op.eqn.effects if op.eqn else ()
  return not all(isinstance(e, harmless) for e in effects)


def written_refs(jaxpr: core.Jaxpr) -> list[core.Var]:
  """The inputs that are refs, and that ``jaxpr`` writes to."""
  written = {e.input for e in jaxpr.effects
             if isinstance(e, (WriteEffect, AccumEffect))}
  return [v for v in jaxpr.invars if v in written]


def _may_change(aval: core.AbstractValue) -> bool:
  return isinstance(aval, AbstractRef) and not aval.kind.reread


def forward_only(graph: Graph) -> set[int]:
  """The operations on outside refs that running again would get wrong."""
  refs = {x for x in graph.inputs if _may_change(graph.values[x].aval)}
  return {i for i, op in enumerate(graph.ops)
          if op.eqn and op.eqn.primitive in pe.partial_eval_jaxpr_custom_rules
          and not refs.isdisjoint(op.inputs)}


def _runs_only_once(op: Op) -> bool:
  if not op.eqn or not has_effects(op):
    return False
  return op.eqn.primitive not in pe.partial_eval_jaxpr_custom_rules or any(
      _may_change(x.aval) and not x.aval.kind.grad for x in op.eqn.invars)


def _needed(graph: Graph, tangents: set[int], once: set[int]) -> list[int]:
  """The primal values that tangents, or effects that are replayed, read."""
  producer = {x: op for op in graph.ops for x in op.outputs}
  stack = [x for x in graph.outputs if x in tangents]
  for i, op in enumerate(graph.ops):
    if op.eqn and pe.has_effects(op.eqn) and not (
        i in once and tangents.isdisjoint(op.inputs)):
      stack.extend(op.inputs)
  seen = set(stack)
  while stack:
    if (x := stack.pop()) in tangents and x in producer:
      new = set(producer[x].inputs) - seen
      seen |= new
      stack.extend(new)
  return sorted(seen - tangents)  # type: ignore


def build(graph: Graph, unknowns: Sequence[bool], cost: CostFn | None
          ) -> solver.Problem:
  """``unknowns`` marks the inputs that only the backward pass has."""
  tangents = graph.dependents(x for x, u in zip(graph.inputs, unknowns) if u)
  producer = np.full(len(graph.values), -1)
  op_costs = np.zeros(len(graph.ops))
  once = forward_only(graph).union(
      i for i, op in enumerate(graph.ops) if _runs_only_once(op))
  reads = []
  for i, op in enumerate(graph.ops):
    if not (primals := [x for x in op.outputs if x not in tangents]):
      continue
    producer[primals] = i
    reads += [(i, x) for x in op.inputs if x not in tangents]
    if i in once:
      op_costs[i] = np.inf
    elif op.eqn:
      op_costs[i] = op.trips * eqn_cost(op.eqn, cost)
  size = [v.stacked_bytes if isinstance(v.aval, core.ShapedArray) else np.inf
          for v in graph.values]
  return solver.Problem(np.array(size, float), producer, op_costs,
                        np.array(reads, int).reshape(-1, 2),
                        np.array(_needed(graph, tangents, once), int))


def bytes_without_checkpoint(graph: Graph, problem: solver.Problem) -> float:
  """What would be saved with this checkpoint removed, and inner ones kept."""
  def is_recomputed(op: Op) -> bool:
    if not op.eqn or any(np.isinf(problem.size[op.outputs])):
      return True
    inner = [
        e.params["policy"] for e in op.inside if e.primitive.name == "remat2"
    ]
    return bool(inner) and (
        not inner[0] or not getattr(inner[0], "combinable", True)
        or policies.ask(inner[0], op.eqn) is pe.Recompute)
  free = np.array([is_recomputed(op) for op in graph.ops], bool)
  return solver.smallest(dataclasses.replace(
      problem, cost=np.where(free, problem.cost, np.inf))).size
