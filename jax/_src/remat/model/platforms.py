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

"""What each compiler does with memory, and what time costs on its devices.

The figures come from comparing with XLA's buffer assignment. Costs are in the
unit of ``costs.py``.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from jax._src import config
from jax._src import mesh
from jax._src import xla_bridge

_MIB = 2**20


class Chip(NamedTuple):
  """Memory on the chip, which holds working buffers and is not counted."""
  largest: int  # The largest buffer that goes there.
  total: int
  turns: int  # More that fit only one at a time leave gaps, which undo it.
  smallest: int  # Counting on many smaller ones would gain little.


class Platform(NamedTuple):
  name: str
  # Whether a product computes its elementwise operands as it reads them.
  fuses_products: bool
  # Whether a fused loop may hold reductions, random bits and repeated
  # transcendental functions, and may overwrite its operand.
  fuses_freely: bool
  # Whether a product that sums over the batch copies its operands first.
  transposes: bool
  # Whether a loop's step has copies of its carry and of its rows' gradients.
  copies_rows: bool
  # Whether the buffers that loops fill are made as soon as the program starts.
  allocates_early: bool
  # Whether barriers are gone by the time that operations are put in order.
  needs_fences: bool
  # Changes of layout and holes in the heap, as shares of the largest working
  # buffer: anywhere, and in addition inside a loop.
  slack: float
  loop_slack: float
  launch_cost: float  # Of starting one operation.
  host_cost: float  # The work that hides moving one byte to the host.
  chip: Chip | None = None

  def in_loop(self) -> Platform:
    return self._replace(slack=self.slack + self.loop_slack, loop_slack=0)


CPU = Platform(
    "cpu", fuses_products=False, fuses_freely=False, transposes=True,
    copies_rows=True, allocates_early=False, needs_fences=True,
    slack=1.5, loop_slack=0.25, launch_cost=1e5, host_cost=math.inf)
GPU = Platform(
    "gpu", fuses_products=False, fuses_freely=True, transposes=False,
    copies_rows=True, allocates_early=True, needs_fences=False,
    slack=0.75, loop_slack=1.25, launch_cost=1e8, host_cost=2048)
TPU = Platform(
    "tpu", fuses_products=True, fuses_freely=True, transposes=False,
    copies_rows=False, allocates_early=False, needs_fences=False,
    slack=0.15, loop_slack=0, launch_cost=1e8, host_cost=2048,
    chip=Chip(64 * _MIB, 96 * _MIB, turns=3, smallest=8 * _MIB))
PLATFORMS = {p.name: p for p in (CPU, GPU, TPU)}

# The platform of budgets that name none, while a report is made for it.
assumed = config.make_user_context(None)


def check(name: Any) -> None:
  if name is not None and not (isinstance(name, str) and name in PLATFORMS):
    raise ValueError("`platform` must be one of "
                     f"{', '.join(map(repr, PLATFORMS))}, but got {name!r}.")


def of_backend(name: str) -> Platform:
  """Accelerators other than TPUs go through XLA's passes for GPUs."""
  return PLATFORMS.get(name, GPU)


def resolve(name: str | None) -> Platform:
  described = mesh.get_abstract_mesh().abstract_device
  chosen = (name or assumed.value or (described and described.platform)
            or config.default_device.value or xla_bridge.default_backend())
  return of_backend(chosen if isinstance(chosen, str) else chosen.platform)
