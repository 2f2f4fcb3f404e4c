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

"""The policy that plans one checkpoint around a whole model for a peak."""

from __future__ import annotations

from collections.abc import Sequence
import dataclasses
from typing import Any
import warnings

import numpy as np

from jax._src import core
from jax._src.remat import budget
from jax._src.remat.apply import steps
from jax._src.remat.ir import sizes
from jax._src.remat.model import device as device_lib
from jax._src.remat.model import platforms
from jax._src.remat.model.live import Live
from jax._src.remat.plan import search
from jax._src.remat.plan.links import Setting, Solved
from jax._src.remat.plan.plan import Summary
from jax._src.util import weakref_lru_cache


@dataclasses.dataclass(frozen=True, repr=False)
class PeakBudget(budget.Budget):
  peak_bytes: int
  # The defaults also serve pickles from before these options.
  host_bytes: int = 0
  chunk: bool = True
  platform: str | None = None

  def before_jvp(self, jaxpr: core.Jaxpr, nonzeros: tuple[bool, ...],
                 prevent_cse: steps.Barriers) -> core.Jaxpr:
    planned, summary = _planned(jaxpr, nonzeros, prevent_cse, self,
                                platforms.resolve(self.platform))
    name = jaxpr.debug_info.func_src_info
    if summary.peak_bytes > self.peak_bytes:
      warnings.warn(
          f"No plan for {name} is estimated to fit {self!r}. Using the plan "
          f"with the least estimate: {summary.peak_bytes} bytes "
          f"({sizes.text(summary.peak_bytes)}). "
          + advice(summary.live, "peak_bytes", self.host_bytes, self.chunk),
          stacklevel=2)
    if summary.host_bytes > self.host_bytes > 0:
      warnings.warn(
          f"The checkpoints in {name} offload {sizes.text(summary.host_bytes)} "
          f"by themselves, which is over the `host_bytes` of {self!r}.",
          stacklevel=2)
    return planned


def advice(live: Sequence[Live], option: str, host_bytes: int, chunk: bool
           ) -> str:
  """What is in the way of a smaller plan, and what to try."""
  if not (values := [v for v in live if v.sites]):
    return f"Raise `{option}`."
  tries = [f"raise `{option}`", *["allow `chunk`"] * (not chunk),
           *["allow `host_bytes`"] * (not host_bytes),
           "make that value smaller, as with a smaller batch or more shards"]
  return (f"The largest value at the peak is {values[0]}. To fit, "
          f"{', or '.join(tries)}.")


def checked_chunk(chunk: Any) -> bool:
  if chunk is not None and not isinstance(chunk, (bool, np.bool_)):
    raise TypeError(f"`chunk` must be True or False, but got {chunk!r}. The "
                    "plan chooses the number of chunks.")
  return chunk is None or bool(chunk)


def parse(peak_bytes: Any, host_bytes: Any, chunk: Any, platform: Any, cost: Any
          ) -> PeakBudget | None:
  """Checks the options of a peak budget, also when there is none."""
  platforms.check(platform)
  options = sizes.parse(host_bytes, "host_bytes"), checked_chunk(chunk)
  if peak_bytes is not None:
    return PeakBudget(cost, sizes.parse(peak_bytes, "peak_bytes"), *options,
                      platform)
  if options[0] or chunk:
    raise ValueError(f"`{'chunk' if chunk else 'host_bytes'}` needs "
                     "`peak_bytes`. Other budgets only save and recompute.")
  return None


@weakref_lru_cache
def _planned(jaxpr: core.Jaxpr, nonzeros: tuple[bool, ...],
             barriers: steps.Barriers, policy: PeakBudget,
             platform: platforms.Platform) -> tuple[core.Jaxpr, Summary]:
  setting = Setting(device_lib.running(platform, jaxpr), nonzeros,
                    (True,) * len(nonzeros), counts_gradients=False)
  solved = Solved(policy.cost)
  plan = search.best_plan(jaxpr, setting, solved, policy.peak_bytes,
                          policy.host_bytes, policy.chunk)
  solved.memo.clear()
  return steps.planned(plan, barriers, platform), plan.summary
