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

_MAX_PATHS = 512


class Option(NamedTuple):
  """One way to run ``span`` consecutive links of the chain."""
  span: int
  kept: float  # Bytes that stay while later links run, forward and backward.
  peak: float  # Bytes in use during its own backward pass.
  cost: float
  detail: Any = None
  host: float = 0  # Bytes that it keeps on the host.


class Path(NamedTuple):
  peak: float
  kept: float
  cost: float
  host: float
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


def paths(options: Sequence[Sequence[Option]], budget: float, limit: int,
          trips: int = 1, host_budget: float = 0) -> list[Path]:
  """The path of least peak, then up to ``limit`` cheaper ones that fit.

  ``options[i]`` are those that start at link ``i``. If the chain is the body of
  a loop, what its other ``trips`` keep must fit too. The last path is the best.
  """
  n = len(options)
  # Per start, for each path from there on: its peak, kept bytes, cost and host
  # bytes, and its first option with the path that it goes on with.
  figures, choices = {n: np.zeros((4, 1))}, {}
  def best(found: np.ndarray, limit: int) -> np.ndarray:
    peak = found[0] + (trips - 1) * found[1]
    if found[3].any():
      peak[found[3] > max(host_budget / trips, found[3].min())] = np.inf
    return _best(peak, found[2], budget, limit)

  for i in reversed(range(n)):
    rests = [figures[i + option.span] for option in options[i]]
    counts = np.array([rest.shape[1] for rest in rests])
    peak, kept, cost, host = np.repeat(np.array(
        [(o.peak, o.kept, o.cost, o.host) for o in options[i]]).T, counts, 1)
    found = np.concatenate(rests, axis=1)
    np.maximum(peak, kept + found[0], out=found[0])
    found[1] += kept
    found[2] += cost
    found[3] += host
    chosen = best(found, _MAX_PATHS)
    starts = counts.cumsum() - counts
    first = np.searchsorted(starts, chosen, side="right") - 1
    figures[i], choices[i] = found[:, chosen], (first, chosen - starts[first])

  def follow(k: int) -> Path:
    peak, kept, cost, host = figures[0][:, k]
    i, chosen = 0, []
    while i < n:
      j, k = (int(column[k]) for column in choices[i])
      chosen.append(options[i][j])
      i += chosen[-1].span
    return Path(peak, kept, cost, host, chosen)
  return [follow(k) for k in best(figures[0], limit)]
