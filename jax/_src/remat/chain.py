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

"""Chooses how to checkpoint a chain of segments within a peak of memory.

This sees only numbers. While a segment's backward pass runs, memory holds what
every earlier segment keeps, and that segment's own peak. Dynamic programming
from the end of the chain gives the cheapest choices for each overall peak, as
in Rockmate (Zhao et al., 2023).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_MAX_PLANS = 512


class Option(NamedTuple):
  """One way to run ``span`` consecutive links of the chain."""
  span: int
  kept: float  # Bytes that stay while later links run, forward and backward.
  peak: float  # Bytes in use during its own backward pass.
  cost: float
  detail: Any = None


class Plan(NamedTuple):
  peak: float
  kept: float
  cost: float
  options: list[Option]


def _best(peak: np.ndarray, cost: np.ndarray, budget: float, limit: int
          ) -> np.ndarray:
  """The least peak, then up to ``limit`` ever cheaper choices that fit."""
  order = np.lexsort((cost, peak))
  ordered = cost[order]
  order = order[np.r_[True, ordered[1:] < np.minimum.accumulate(ordered)[:-1]]]
  least, fit = order[:1], order[1:][peak[order[1:]] <= budget]
  if len(fit) > limit:
    step = np.linspace(peak[fit[0]], peak[fit[-1]], limit)
    fit = fit[np.unique(np.searchsorted(peak[fit], step, side="right") - 1)]
  return np.concatenate([least, fit])


def plans(options: Sequence[Sequence[Option]], budget: float, limit: int,
          trips: int = 1) -> list[Plan]:
  """The plan of least peak, then up to ``limit`` cheaper ones that fit.

  ``options[i]`` are those that start at link ``i``. If the chain is the body of
  a loop, what its other ``trips`` keep must fit too. The last plan is the best.
  """
  n = len(options)
  # Per start, for each plan from there on: its peak, kept bytes and cost, its
  # first option, and which plan it goes on with.
  table: dict[int, Any] = {n: np.zeros((5, 1))}
  def best(found: np.ndarray, limit: int) -> np.ndarray:
    return _best(found[0] + (trips - 1) * found[1], found[2], budget, limit)

  for i in reversed(range(n)):
    columns = []
    for j, option in enumerate(options[i]):
      peak, kept, cost, *_ = table[i + option.span]
      columns.append([np.maximum(option.peak, option.kept + peak),
                      option.kept + kept, option.cost + cost,
                      np.full(len(cost), j), np.arange(len(cost))])
    found = np.concatenate(columns, axis=1)
    table[i] = found[:, best(found, _MAX_PLANS)]

  def follow(k: int) -> Plan:
    peak, kept, cost = table[0][:3, k]
    i, chosen = 0, []
    while i < n:
      j, k = map(int, table[i][3:, k])
      chosen.append(options[i][j])
      i += chosen[-1].span
    return Plan(peak, kept, cost, chosen)
  return [follow(k) for k in best(table[0], limit)]
