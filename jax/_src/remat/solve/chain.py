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
  lowest = np.flatnonzero(peak == peak.min())
  least, fit = lowest[cost[lowest].argmin()], np.flatnonzero(peak <= budget)
  if len(fit) > limit:  # Keep the cheapest in each of `limit` ranges of peaks.
    peaks, costs = peak[fit] - peak[least], cost[fit]
    width = peaks[costs.argmin()] / limit or 1
    ranges = np.minimum(peaks / width, limit - 1).astype(int)
    cheapest = np.full(limit, np.inf)
    np.minimum.at(cheapest, ranges, costs)
    fit = fit[costs == cheapest[ranges]]
  order = np.append(least, fit[np.lexsort((cost[fit], peak[fit]))])
  ordered = cost[order]
  cheaper = ordered[1:] < np.minimum.accumulate(ordered)[:-1]
  return order[np.append(True, cheaper)]


def plans(options: Sequence[Sequence[Option]], budget: float, limit: int,
          trips: int = 1) -> list[Plan]:
  """The plan of least peak, then up to ``limit`` cheaper ones that fit.

  ``options[i]`` are those that start at link ``i``. If the chain is the body of
  a loop, what its other ``trips`` keep must fit too. The last plan is the best.
  """
  n = len(options)
  # Per start, for each plan from there on: its peak, kept bytes and cost, and
  # its first option with the plan that it goes on with.
  figures, choices = {n: np.zeros((3, 1))}, {}
  def best(found: np.ndarray, limit: int) -> np.ndarray:
    return _best(found[0] + (trips - 1) * found[1], found[2], budget, limit)

  for i in reversed(range(n)):
    rests = [figures[i + option.span] for option in options[i]]
    counts = np.array([rest.shape[1] for rest in rests])
    peak, kept, cost = np.repeat(
        np.array([(o.peak, o.kept, o.cost) for o in options[i]]).T, counts, 1)
    found = np.concatenate(rests, axis=1)
    np.maximum(peak, kept + found[0], out=found[0])
    found[1] += kept
    found[2] += cost
    chosen = best(found, _MAX_PLANS)
    starts = counts.cumsum() - counts
    first = np.searchsorted(starts, chosen, side="right") - 1
    figures[i], choices[i] = found[:, chosen], (first, chosen - starts[first])

  def follow(k: int) -> Plan:
    peak, kept, cost = figures[0][:, k]
    i, chosen = 0, []
    while i < n:
      j, k = (int(column[k]) for column in choices[i])
      chosen.append(options[i][j])
      i += chosen[-1].span
    return Plan(peak, kept, cost, chosen)
  return [follow(k) for k in best(figures[0], limit)]
