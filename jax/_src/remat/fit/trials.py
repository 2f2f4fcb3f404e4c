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

"""Searches for the budget with which a whole step fits, as compiled.

What the arguments and results leave of the limit is the first budget. Each
compiled figure then corrects the estimate: the next budget is interpolated
between the trials that fitted and those that did not. The compiled need is not
monotonic in the budget, so the best trial that fitted is kept.

The last trial of a search that has found nothing is always the smallest plan.
Its need is therefore a limit that works.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
import dataclasses
import functools
import hashlib
import logging
from typing import Any, NamedTuple

from jax._src import config
from jax._src import core
from jax._src import distributed
from jax._src import stages
from jax._src.errors import MemoryLimitError
from jax._src.named_sharding import NamedSharding
from jax._src.remat import peak_budget
from jax._src.remat.fit.gradients import GradientBudget
from jax._src.remat.ir import sizes
from jax._src.remat.model import device as device_lib
from jax._src.remat.model import platforms
from jax._src.remat.plan.links import Solved
from jax._src.remat.plan.plan import Summary
from jax._src.remat.report import recomputation
from jax._src.remat.report import usage

logger = logging.getLogger("jax.ad_checkpoint")

MAX_COMPILATIONS = 5
RESERVE = 0.05  # Of a device's memory, for other arrays and for fragmentation.
_MAX_BUDGETS = 8
_FULL = 0.97  # The share of the room beyond which another trial gains little.
# A step that is estimated at this many times its room is not compiled, since on
# a GPU autotuning would allocate its buffers.
_HOPELESS = 3
_HARMLESS_BYTES = 2**32
_DOUBT = 1.15  # How far above the least estimate to start, if that is too much.
_WAIT_MS = 3_600_000  # For the slowest process to compile.


class Limits(NamedTuple):
  device_bytes: int | None
  host_bytes: int
  chunk: bool


@dataclasses.dataclass(eq=False)
class Trial:
  budget: GradientBudget | None  # None for the step as it was written.
  traced: stages.Traced
  device_bytes: int = 0
  host_bytes: int = 0

  @functools.cached_property
  def jaxpr(self) -> core.Jaxpr:
    return usage.executed(self.traced.jaxpr)

  @functools.cached_property
  def plans(self) -> Sequence[Summary]:
    return usage.plans(self.jaxpr) if self.budget else ()

  @functools.cached_property
  def recomputed_flops(self) -> int:
    return sum(s.recomputed_flops for s in recomputation.segments(self.jaxpr))

  @property
  def estimate(self) -> int:
    return max((plan.peak_bytes for plan in self.plans), default=0)

  @property
  def figures(self) -> Any:
    return [(p.peak_bytes, p.kept_bytes, p.host_bytes, p.recomputed_flops)
            for p in self.plans]


# Traces the step, with its gradients under a budget or as they are.
Trace = Callable[[GradientBudget | None], stages.Traced]


def stand_in() -> GradientBudget:
  """For a step whose plain ``while_loop`` has no gradient without a budget."""
  return GradientBudget(2**50, 0, False, device_lib.Device(platforms.CPU),
                        False, Solved(None))


class Search:
  """``plain`` is the step as written, or else as traced with a `stand_in`."""

  def __init__(self, plain: Trial, trace: Trace, limits: Limits) -> None:
    self._plain, self._trace, self._limits = plain, trace, limits
    self._lowered = self._plain.traced.lower()
    self._devices = list(self._lowered._lowering._device_list or ())  # type: ignore
    if not self._devices:
      raise ValueError("fit_memory needs devices to compile for, and an "
                       "abstract mesh has none. Describe them with "
                       "`jax.experimental.topologies`.")
    self.device = device_lib.running(
        platforms.of_backend(self._devices[0].platform), self._plain.jaxpr,
        _shardings(self._plain.traced))
    self.limit = (self._available() if limits.device_bytes is None
                  else limits.device_bytes)
    jaxpr = self._plain.jaxpr
    donated = collections.Counter(
        self.device.nbytes(a) for a, d in zip(
            jaxpr.in_avals, self._plain.traced.lojax._params["donated_invars"])
        if d)
    results = collections.Counter(map(self.device.nbytes, jaxpr.out_avals))
    fresh = sum((results - donated).elements())
    self._fixed = sum(map(self.device.nbytes, jaxpr.in_avals)) + fresh
    self._room = max(self.limit - self._fixed, 0)
    # Results that are not donated can hold the gradients in the meantime.
    self._counts_gradients = sum(donated.elements()) > fresh
    self._solved = Solved(None)
    self._compiled: list[Trial] = []
    self._may_have_inner_gradient = True

  def best(self) -> Trial:
    plain = self._plain
    lean = platforms.TPU._replace(chip=None, slack=0)  # It fuses the most.
    least = usage.of(plain.jaxpr,
                     dataclasses.replace(self.device, platform=lean))
    if not plain.budget and self._may_compile(least.peak_bytes):
      self._compile(plain)
      if self._fits(plain) and not plain.recomputed_flops:
        return plain
    if not (has_gradient := self._try_budgets()):
      self._compile(plain)
    self._solved.memo.clear()
    # These two are tried whatever the limit is, if they could be needed.
    certain = [t for t in self._compiled if t is plain]
    if has_gradient and not any(map(self._fits, self._compiled)):
      # No earlier trial may sway this one.
      self._solved, self._may_have_inner_gradient = Solved(None), True
      certain.append(self._compile(self._planned(0), afresh=True))
      self._solved.memo.clear()
    if fitting := list(filter(self._fits, self._compiled)):
      return min(fitting, key=lambda t: (t.recomputed_flops, bool(t.budget),
                                         -t.device_bytes))
    raise self._error(min(certain, key=lambda t: t.device_bytes))

  def _may_compile(self, estimate: int) -> bool:
    """Only the compiler knows how much it fuses, so it is asked when it can."""
    return (self.device.platform is platforms.CPU
            or estimate <= max(_HOPELESS * self._room, _HARMLESS_BYTES))

  def _try_budgets(self) -> bool:
    """Returns whether the step has a gradient to plan."""
    budget, fitted, failed = self._room, None, None
    for _ in range(_MAX_BUDGETS):
      safe = any(map(self._fits, self._compiled))
      if len(self._compiled) >= MAX_COMPILATIONS - (not safe):
        break
      trial = self._planned(budget)
      if not trial.plans:
        return False
      if trial.estimate > _HOPELESS * self._room:
        break
      if trial.estimate > budget and not (failed or fitted):
        # The last bytes cost the most, and the estimate errs on the safe side.
        trial = self._planned(budget := int(_DOUBT * trial.estimate))
      trial = self._compile(trial)
      used = max(trial.device_bytes - self._fixed, 1)
      level = min(trial.estimate, budget)
      if not self._fits(trial):
        if failed and trial.estimate > budget and used == failed[1]:
          break  # There is no smaller plan.
        failed = level, used
      elif not trial.recomputed_flops or (
          used >= _FULL * self._room and trial.estimate <= budget):
        break
      else:
        fitted = budget, level, used
      budget = self._next_budget(fitted, failed)
      if not budget:
        break
    return True

  def _next_budget(self, fitted: Any, failed: Any) -> int | None:
    """From the highest budget that fitted, and the lowest plan that did not."""
    room = self._room
    if not fitted:
      estimate, used = failed
      misses = sum(bool(t.budget) for t in self._compiled)
      # The error may be a share or a constant. Each miss leaves more in hand.
      guess = min(estimate * room / used, estimate - (used - room))
      return int(max(guess * (1 - 0.01 * misses**2), estimate / 4))
    budget, estimate, used = fitted
    if not failed:
      guess = min(estimate * room / used, estimate + 1.5 * (room - used))
      return int(guess) if guess > 1.01 * budget else None
    if failed[0] <= 1.01 * budget:
      return None
    share = (room - used) / max(failed[1] - used, 1)
    guess = estimate + (failed[0] - estimate) * min(max(0.9 * share, 0.4), 0.9)
    return int(max(guess, budget + (failed[0] - budget) / 4))

  def _planned(self, peak_bytes: int) -> Trial:
    budget = GradientBudget(peak_bytes, self._limits.host_bytes,
                            self._limits.chunk, self.device,
                            self._counts_gradients, self._solved)
    trial = Trial(budget, self._trace(budget))
    if trial.estimate <= peak_bytes or not self._may_have_inner_gradient:
      return trial
    budget = dataclasses.replace(budget, inner=dataclasses.replace(
        budget, peak_bytes=peak_bytes // 4, host_bytes=0))
    nested = Trial(budget, self._trace(budget))
    self._may_have_inner_gradient = nested.figures != trial.figures
    return min(trial, nested, key=lambda t: t.estimate)

  def _fits(self, trial: Trial) -> bool:
    return trial.device_bytes <= self.limit and (
        trial.host_bytes <= self._limits.host_bytes
        or not self._limits.host_bytes)

  def _compile(self, trial: Trial, afresh: bool = False) -> Trial:
    """``trial`` with the compiler's figures, or an earlier one much like it."""
    for earlier in () if afresh else self._compiled:
      if earlier.figures == trial.figures:
        return earlier
    lowered = trial.traced.lower() if trial.budget else self._lowered
    memory = lowered.compile().memory_analysis()
    if memory is None:
      raise RuntimeError("fit_memory needs the compiler's memory analysis, and "
                         f"{self._devices[0].platform} gives none.")
    trial.device_bytes, trial.host_bytes = map(max, zip(*self._gather(
        f"trial {len(self._compiled)} for {self.limit}",
        memory.argument_size_in_bytes + memory.output_size_in_bytes
        - memory.alias_size_in_bytes + memory.temp_size_in_bytes,
        memory.host_temp_size_in_bytes)))
    self._compiled.append(trial)
    logger.log(
        logging.WARNING if config.log_compiles.value else logging.INFO,
        "fit_memory: %s, compilation %d: %s needs %s of %s, and recomputes "
        "%.3g flops", trial.traced.fun_name, len(self._compiled),
        f"a plan for {sizes.text(trial.estimate)}" if trial.budget
        else "the step as written", sizes.text(trial.device_bytes),
        sizes.text(self.limit), trial.recomputed_flops)
    return trial

  def _available(self) -> int:
    def stated(device: Any) -> int:
      try:
        return (device.memory_stats() or {}).get("bytes_limit", 0)
      except RuntimeError:  # The device is only described.
        return 0
    here = distributed.global_state.process_id
    own = min(map(stated,
                  [d for d in self._devices if d.process_index == here]),
              default=0)
    if not (limit := min(self._gather("limit", own))[0]):
      raise ValueError(
          f"The device {self._devices[0]} does not report its memory. Give "
          "fit_memory a limit, such as `device_bytes='16 GiB'`.")
    return int(limit * (1 - RESERVE))

  def _gather(self, name: str, *numbers: int) -> list[tuple[int, ...]]:
    """These numbers from each process, so that all take the same decisions."""
    state = distributed.global_state
    processes = sorted({d.process_index for d in self._devices})
    if state.client is None or len(processes) == 1:
      return [numbers]
    step = hashlib.sha256(
        f"{self._limits} {self._lowered.as_text()}".encode()).hexdigest()
    key = lambda process: f"fit_memory/{step}/{name}/{process}"
    state.client.key_value_set(key(state.process_id),
                               " ".join(map(str, numbers)),
                               allow_overwrite=True)
    return [tuple(map(int, state.client.blocking_key_value_get(
        key(process), _WAIT_MS).split())) for process in processes]

  def _error(self, trial: Trial) -> MemoryLimitError:
    needs = (
        f"{trial.traced.fun_name} does not fit in {sizes.text(self.limit)} "
        f"on each device. It fits in {sizes.text(trial.device_bytes)} "
        f"(`least_bytes` is {trial.device_bytes}), of which its arguments "
        f"and results take {sizes.text(self._fixed)}. ")
    if trial.host_bytes > self._limits.host_bytes > 0:
      needs += (f"It also needs {sizes.text(trial.host_bytes)} on the host, "
                "which is over `host_bytes`. ")
    if self._fixed > self.limit:
      needs += "Those alone are too much: donate or shard them. "
    used = usage.of(trial.jaxpr, self.device)
    advice = peak_budget.advice(used.live, "device_bytes",
                                self._limits.host_bytes, self._limits.chunk)
    return MemoryLimitError(needs + advice, trial.device_bytes)


def _shardings(traced: stages.Traced) -> list[Any]:
  """Of each input: what the step asks for, or else what the argument has."""
  lo = traced.lojax
  return [asked if isinstance(asked, NamedSharding) else given.sharding
          for asked, given in zip(lo._params["in_shardings"],
                                  lo._meta_tys_flat)]
