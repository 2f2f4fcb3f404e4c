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

"""From the buffers that are live together to the memory that they take."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from jax._src.remat.model.platforms import Platform


class Footprint(NamedTuple):
  platform: Platform
  nbytes: int = 0
  largest: tuple[int, ...] = ()  # The working buffers that matter, descending.

  @classmethod
  def of(cls, platform: Platform, nbytes: int, working: Iterable[int]
         ) -> Footprint:
    sizes, chip = sorted(working, reverse=True), platform.chip
    others = [n for n in sizes[1:] if chip and n >= chip.smallest]
    return cls(platform, nbytes, (*sizes[:1], *others))

  def plus(self, other: Footprint) -> Footprint:
    return Footprint.of(self.platform, self.nbytes + other.nbytes,
                        self.largest + other.largest)

  @property
  def estimate(self) -> int:
    platform, chip = self.platform, self.platform.chip
    largest, *others = self.largest or [0]
    if not chip or largest > chip.largest:
      return self.nbytes + int(platform.slack * largest)
    if sum(n > chip.total / 2 for n in self.largest) > chip.turns:
      return self.nbytes
    on_chip = largest
    for nbytes in others:
      if on_chip + nbytes <= chip.total:
        on_chip += nbytes
    return self.nbytes - on_chip
