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

"""From the buffers that are live together to the device memory that they take.

The constants come from comparing with the TPU compiler.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

# It keeps working buffers up to this size in on-chip memory,
ON_CHIP_BUFFER = 64 * 2**20
# and this much of them in all.
_ON_CHIP_TOTAL = 96 * 2**20
# More than this many that fit only one at a time leave gaps, which undo it.
_TURNS = 3
# Counting on it for many small ones would gain little, and be wrong elsewhere.
_SMALL_BUFFER = 8 * 2**20
# With a larger buffer, changes of layout add about this share of it.
_OVERHEAD = 0.15


class Footprint(NamedTuple):
  nbytes: int = 0
  largest: tuple[int, ...] = ()  # The working buffers that matter, descending.

  @classmethod
  def of(cls, nbytes: int, working: Iterable[int]) -> Footprint:
    sizes = sorted(working, reverse=True)
    return cls(nbytes, (*sizes[:1], *(n for n in sizes[1:]
                                      if n >= _SMALL_BUFFER)))

  def plus(self, other: Footprint) -> Footprint:
    return Footprint.of(self.nbytes + other.nbytes,
                        self.largest + other.largest)

  @property
  def estimate(self) -> int:
    on_chip, *others = self.largest or [0]
    if on_chip > ON_CHIP_BUFFER:
      return self.nbytes + int(_OVERHEAD * on_chip)
    if sum(n > _ON_CHIP_TOTAL / 2 for n in self.largest) > _TURNS:
      return self.nbytes
    for nbytes in others:
      if on_chip + nbytes <= _ON_CHIP_TOTAL:
        on_chip += nbytes
    return self.nbytes - on_chip
