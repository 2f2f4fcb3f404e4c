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

"""Chooses which values to save, for the least recomputation within a budget.

This sees only numbers. A plan is a cut in the graph of the computation: each
value that the backward pass needs is either saved, at the price of its bytes,
or recomputed, which makes its operation's inputs needed in turn.

1. At a fixed price per byte, the best plan is a minimum cut. We search on the
   price until two neighboring plans bracket the budget.
2. Those two are spliced along the program, at the last place that fits.
3. A window of operations around the splice is solved exactly, as an integer
   program. A problem that fits in the window is solved to optimality.

Work is bounded by counts and never by the clock, so that every host of a job
reaches the same plan.
"""

from __future__ import annotations

from collections.abc import Sequence
import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import numpy as np

WINDOW = 300
_MAX_PRICES = 32
_MAX_BRANCHES = 2000
# Gaps between plans, as shares of the whole range of size times that of cost.
_WIDE_GAP, _NARROW_GAP = 0.1, 0.001
_SMALL_GAIN = 0.02  # As a share of the whole range of cost.
_UNCUTTABLE = 2**30  # SciPy's capacities are 32-bit.


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
  """Values and operations are numbered, the operations in program order."""
  size: np.ndarray      # Per value; inf if it cannot be saved.
  producer: np.ndarray  # Per value; -1 if it is always at hand.
  cost: np.ndarray      # Per operation; inf if it cannot be repeated.
  reads: np.ndarray     # Rows of (operation, value).
  needed: np.ndarray    # The values that the backward pass reads.

  @functools.cached_property
  def edges(self) -> tuple[np.ndarray, np.ndarray]:
    """What needs what. Nodes are the values, the operations, source and sink.

    The edges from values to their producers come last.
    """
    n = len(self.size)
    reads = np.unique(self.reads.reshape(-1, 2), axis=0)
    needed = np.unique(self.needed)
    made = np.flatnonzero(self.producer >= 0)
    return (np.concatenate([np.full(len(needed), self.source), n + reads[:, 0],
                            made]),
            np.concatenate([needed, reads[:, 1], n + self.producer[made]]))

  @property
  def source(self) -> int:
    return len(self.size) + len(self.cost)


class Plan(NamedTuple):
  saved: np.ndarray       # A mask of the values.
  recomputed: np.ndarray  # A mask of the operations.
  size: float
  cost: float


def _matrix(problem: Problem, data: Any, rows: Any, columns: Any) -> Any:
  from scipy import sparse  # Too slow to import along with JAX.
  return sparse.csr_array(
      (data, (rows.astype(np.int32), columns.astype(np.int32))),
      shape=(problem.source + 2,) * 2)


def _reachable(problem: Problem, matrix: Any) -> np.ndarray:
  from scipy.sparse import csgraph
  mask = np.zeros(problem.source + 2, bool)
  mask[csgraph.breadth_first_order(matrix, problem.source,
                                   return_predecessors=False)] = True
  return mask


def evaluate(problem: Problem, allowed: np.ndarray) -> Plan:
  """Recomputes what is needed of ``allowed``, and saves the rest."""
  n = len(problem.size)
  rows, columns = problem.edges
  keep = np.concatenate([np.ones(n, bool), allowed])[columns]
  live = _reachable(
      problem, _matrix(problem, np.ones(keep.sum()), rows[keep], columns[keep]))
  recomputed = live[n:problem.source]
  saved = live[:n] & ~np.append(recomputed, True)[problem.producer]
  return Plan(saved, recomputed, problem.size[saved].sum(),
              problem.cost[recomputed].sum())


def _min_cut(problem: Problem, size: np.ndarray, cost: np.ndarray, bound: float
             ) -> Plan:
  """Minimizes the sum of these weights, known to be at most ``bound``."""
  from scipy.sparse import csgraph
  n, sink = len(size), problem.source + 1
  rows, columns = problem.edges
  size = size[problem.producer >= 0]
  weights = np.concatenate([np.full(len(rows) - len(size), np.inf), size, cost])
  scaled = np.ceil(weights * (_UNCUTTABLE / 2 / (bound or 1)))
  capacity = _matrix(problem,
                     np.minimum(scaled, _UNCUTTABLE - 1).astype(np.int32),
                     np.concatenate([rows, n + np.arange(len(cost))]),
                     np.concatenate([columns, np.full(len(cost), sink)]))
  slack = capacity - csgraph.maximum_flow(capacity, problem.source, sink).flow
  slack.eliminate_zeros()
  return evaluate(problem, _reachable(problem, slack)[n:problem.source])


def _only_limits(weights: np.ndarray) -> np.ndarray:
  return np.where(np.isinf(weights), np.inf, 0.)


def smallest(problem: Problem) -> Plan:
  """A plan that saves as few bytes as possible."""
  plan = evaluate(problem, np.isfinite(problem.cost))
  if not plan.size:
    return plan
  return _min_cut(problem, problem.size, _only_limits(problem.cost), plan.size)


def _cheapest(problem: Problem) -> Plan:
  """The smallest among the plans that recompute as little as possible."""
  unavoidable = problem.cost == 0
  stuck = np.isinf(problem.size) & (problem.producer >= 0)
  unavoidable[problem.producer[stuck]] = True
  return smallest(dataclasses.replace(
      problem, cost=np.where(unavoidable, problem.cost, np.inf)))


def _between(problem: Problem, lean: Plan, rich: Plan) -> Plan | None:
  """A plan below the line through these two, if there is one."""
  if rich.size <= lean.size or lean.cost <= rich.cost:
    return None
  price = (lean.cost - rich.cost) / (rich.size - lean.size)
  total = lean.cost + price * lean.size
  plan = _min_cut(problem, price * problem.size, problem.cost, total)
  below = plan.cost + price * plan.size < total * (1 - 1e-9)
  return plan if below and lean.size < plan.size < rich.size else None


def frontier(problem: Problem, limit: int) -> list[Plan]:
  """Up to ``limit`` good plans of different sizes, the smallest first."""
  plans = [smallest(problem), _cheapest(problem)]
  area = lambda gap: (gap[1].size - gap[0].size) * (gap[0].cost - gap[1].cost)
  gaps = [(plans[0], plans[1])]
  whole = area(gaps[0])
  while gaps and len(plans) < limit:
    gaps.sort(key=area)
    lean, rich = gap = gaps.pop()
    if area(gap) <= _NARROW_GAP * whole:
      break
    plan = _between(problem, lean, rich)
    if plan is None and area(gap) > _WIDE_GAP * whole:
      # Equal steps have one price, which takes all of them or none.
      plan, _ = _splice(problem, lean, rich, (lean.size + rich.size) / 2)
    if plan and lean.size < plan.size < rich.size:
      plans.append(plan)
      gaps += [(lean, plan), (plan, rich)]
  return sorted(plans, key=lambda plan: (plan.size, plan.cost))


def _keeping(problem: Problem, saved: np.ndarray) -> np.ndarray:
  """The operations that may be recomputed if these values are to be saved."""
  return np.isfinite(problem.cost) & ~np.isin(np.arange(len(problem.cost)),
                                              problem.producer[saved])


def gap_fillers(problem: Problem, plans: Sequence[Plan]) -> list[Plan]:
  """Plans that take one step of a `frontier` and skip some before it.

  No price leads to them, but they are the best at budgets within a large step.
  """
  steps = [rich.saved & ~lean.saved for lean, rich in itertools.pairwise(plans)]
  found = [evaluate(problem, _keeping(problem, plan.saved | step))
           for i, step in enumerate(steps) for plan in plans[:i]]
  margin = _SMALL_GAIN * (plans[0].cost - plans[-1].cost)
  fillers: list[Plan] = []
  for plan in sorted(found, key=lambda p: (p.size, p.cost)):
    if all(plan.cost < other.cost - margin or plan.size < other.size
           for other in [*plans, *fillers]):
      fillers.append(plan)
  return fillers


def _splice(problem: Problem, lean: Plan, rich: Plan, budget: float
            ) -> tuple[Plan, int]:
  """Follows ``rich`` for as long as the budget allows, and then ``lean``."""
  best, low, high = lean, 0, len(problem.cost)
  # Where a plan needs nothing, let it recompute what the other part asks for.
  allowed = [p.recomputed | _keeping(problem, p.saved) for p in (rich, lean)]
  while high - low > 1:
    middle = (low + high) // 2
    plan = evaluate(problem,
                    np.concatenate([allowed[0][:middle], allowed[1][middle:]]))
    if plan.size <= budget:
      best, low = min(best, plan, key=lambda p: p.cost), middle
    else:
      high = middle
  return best, low


def _refine(problem: Problem, plan: Plan, free: np.ndarray, budget: float
            ) -> Plan:
  """The best plan that differs from ``plan`` only in ``free`` operations."""
  from scipy import optimize, sparse
  n, m = len(problem.size), len(problem.cost)
  rows, columns = problem.edges
  wanted = (columns < n) & (np.append(problem.producer, np.full(m, -1))[columns]
                            >= 0)
  reader, value = rows[wanted], columns[wanted]
  # saved[value] + recomputed[its producer] >= recomputed[its reader]
  k = np.arange(len(value))
  covered = sparse.csr_array(
      (np.repeat([1., 1., -1.], len(k)),
       (np.tile(k, 3),
        np.concatenate([value, n + problem.producer[value], reader]))),
      shape=(len(k), n + m + 1))
  finite = lambda x: np.where(np.isinf(x), 0., x)
  size = np.concatenate([finite(problem.size) / (budget or 1), np.zeros(m + 1)])
  bounds = optimize.Bounds(
      np.concatenate([np.zeros(n), plan.recomputed & ~free, [1]]),
      np.concatenate([problem.size <= budget, plan.recomputed | free, [1]]))
  scale = 1e4 / (problem.cost[free].sum() or 1)
  # The solver's tolerance can let it overstep the budget by a hair.
  for limit in (1, 1 - 1e-5):
    result = optimize.milp(
        np.concatenate([np.zeros(n), finite(problem.cost) * scale * free, [0]]),
        integrality=np.concatenate([np.zeros(n), free, [0]]), bounds=bounds,
        constraints=[optimize.LinearConstraint(covered, lb=0),
                     optimize.LinearConstraint(size, ub=limit)],
        options=dict(node_limit=_MAX_BRANCHES))
    if result.x is None:
      break
    if (found := evaluate(problem, result.x[n:-1] > 0.5)).size <= budget:
      return min(plan, found, key=lambda p: (p.cost, p.size))
  return plan


def solve(problem: Problem, budget: float, window: int = WINDOW) -> Plan:
  """The cheapest plan found within ``budget``, or else the smallest plan."""
  lean, rich = smallest(problem), _cheapest(problem)
  if rich.size <= budget:
    return rich
  if lean.size > budget:
    return lean
  candidates = np.flatnonzero(
      evaluate(problem, np.isfinite(problem.cost)).recomputed)
  for _ in range(_MAX_PRICES):
    if (plan := _between(problem, lean, rich)) is None:
      break
    if plan.size == budget:  # Best at its price, with no byte left to spend.
      return plan
    lean, rich = (plan, rich) if plan.size <= budget else (lean, plan)
  plan, splice = _splice(problem, lean, rich, budget)
  if not window:
    return plan
  start = np.clip(np.searchsorted(candidates, splice) - window // 2,
                  0, max(len(candidates) - window, 0))
  free = np.zeros(len(problem.cost), bool)
  free[candidates[start:start + window]] = True
  return _refine(problem, plan, free, budget)
