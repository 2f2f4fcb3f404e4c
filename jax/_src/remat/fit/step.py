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

"""``fit_memory``: a whole step within a limit, as the compiler counts it.

A fitted step calls the user's own, in a context that ``jit`` looks for when it
misses its cache. So any wrapper of ``jit`` works, and a later call takes the
fast path as it is.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
import contextlib
import dataclasses
import functools
import types
from typing import Any

from jax._src import config
from jax._src import core
from jax._src import pjit
from jax._src import source_info_util
from jax._src import stages
from jax._src import traceback_util
from jax._src.remat import peak_budget
from jax._src.remat.fit import trials
from jax._src.remat.fit.gradients import GradientBudget
from jax._src.remat.ir import sizes
from jax._src.remat.report import recomputation
from jax._src.remat.report import usage
from jax._src.remat.report.formats import MemoryReport, Residual

traceback_util.register_exclusion(__file__)
source_info_util.register_exclusion(__file__)

_fitted_step = config.fitted_step._obj


@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class FitReport(MemoryReport):
  device_bytes: int  # Arguments, results and temporaries, as compiled.
  limit_bytes: int
  offloaded_bytes: int

  @property
  def host_bytes(self) -> int:
    return self.offloaded_bytes

  def _totals(self) -> list[tuple[str, str]]:
    used = " of ".join(map(sizes.text, (self.device_bytes, self.limit_bytes)))
    return [*super()._totals(), ("Compiled, with arguments and results", used)]


def fit_memory(step: Any = None, device_bytes: int | str | None = None, *,
               host_bytes: int | str = 0, chunk: bool = True) -> Any:
  """Makes a jitted step fit in memory, with as little recomputation as it can.

  Every gradient in the step is planned, and the compiler confirms that its
  arguments, results and temporaries fit on each device. That takes at most five
  compilations for each signature. A step that fits as it is, and recomputes
  nothing, is left as it is.

  Args:
    step: a function from :func:`jax.jit`, or from a wrapper of it such as
      ``nnx.jit`` or ``eqx.filter_jit``. Leave it out to get a decorator.
    device_bytes: the limit on each device, as a number or as text such as
      ``"32 GiB"``. The default is 95% of what the device reports.
    host_bytes: the host memory that a plan may use for each device.
    chunk: whether a plan may compute a large value in slices, so that it is
      never whole. Sums then change their order.

  Returns:
    A function that is called as ``step`` is. Its methods ``trace``, ``lower``
    and ``report`` take the same arguments, or only their shapes. Each raises
    :class:`jax.errors.MemoryLimitError` if no plan fits.

  >>> import jax
  >>> import jax.numpy as jnp
  >>> from jax.ad_checkpoint import fit_memory
  >>> @fit_memory(device_bytes="4 MiB")
  ... @jax.jit
  ... def step(w, x):
  ...   return w - jax.grad(lambda w: jnp.tanh(x @ w).mean())(w)
  >>> w, x = jnp.ones((8, 1024)), jnp.ones((4096, 8))
  >>> step.report(w, x).device_bytes <= 4 * 2**20
  True
  """
  limits = trials.Limits(
      None if device_bytes is None
      else sizes.parse(device_bytes, "device_bytes"),
      sizes.parse(host_bytes, "host_bytes"), peak_budget.checked_chunk(chunk))
  wrap = functools.partial(FittedStep, limits=limits)
  return wrap if step is None else wrap(step)


class _Fitter:
  """Answers ``jit``'s question of what to run for some arguments."""

  def __init__(self, limits: trials.Limits) -> None:
    self._limits = limits
    self._fits: dict[Hashable, tuple[trials.Trial, Any, int]] = {}
    self._stand_in: GradientBudget | None = None
    self._stood_in: set[core.Jaxpr] = set()
    self.latest: Any = None

  def _first(self, trace: trials.Trace) -> trials.Trial:
    """The step as written, if its gradient can be taken without a budget."""
    if self._stand_in:  # A trace that fails is not cached, so this goes first.
      if (traced := trace(self._stand_in)).jaxpr in self._stood_in:
        return trials.Trial(self._stand_in, traced)
    with contextlib.suppress(ValueError):  # Any other cause is raised below.
      return trials.Trial(None, trace(None))
    self._stand_in = self._stand_in or trials.stand_in()
    traced = trace(self._stand_in)
    self._stood_in.add(traced.jaxpr)
    return trials.Trial(self._stand_in, traced)

  def infer_params(self, fun: Callable, info: Any, args: Any, kwargs: Any
                   ) -> Any:
    jitted = types.SimpleNamespace(_fun=fun, _jit_info=info)
    def under(budget: GradientBudget | None, f: Callable, *a: Any, **k: Any
              ) -> Any:
      with config.fitted_step(None), config.gradient_budget(budget):
        return f(*a, **k)
    trace = lambda budget: under(budget, pjit.jit_trace, jitted, *args,
                                 **kwargs)
    first = self._first(trace)
    resolved = first.traced.lojax.finalize()
    key = first.traced.jaxpr, resolved.in_shardings, resolved.in_layouts
    if key not in self._fits:
      search = trials.Search(first, trace, self._limits)
      self._fits[key] = search.best(), search.device, search.limit
    self.latest = self._fits[key]
    return under(self.latest[0].budget, pjit._infer_params, fun, info, args,
                 kwargs)


class FittedStep:

  def __init__(self, step: Any, limits: trials.Limits) -> None:
    if isinstance(step, FittedStep):
      step = step._step
    if not (callable(step) and callable(getattr(step, "lower", None))):
      hint = " For a decorator, write `device_bytes=`." * (not callable(step))
      raise TypeError(
          "fit_memory takes a step from `jax.jit`, `nnx.jit` or "
          f"`eqx.filter_jit`, but got {step!r}.{hint}")
    functools.update_wrapper(self, step, updated=())
    self._step: Any = step
    self._fitter = _Fitter(limits)

  def _fitting(self, method: Callable, args: Any, kwargs: Any) -> Any:
    if not core.trace_state_clean():
      raise ValueError(
          "A step from fit_memory was called inside `jit` or another "
          "transformation, where it is not compiled by itself and its limit "
          "cannot hold. Apply fit_memory to the outermost `jit`.")
    with config.fitted_step(self._fitter):
      return method(*args, **kwargs)

  def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
    if core.trace_state_strong_ref.value is not core.eval_trace:
      return self._fitting(self._step, args, kwargs)
    # A `with` would add a third to the time of the smallest dispatch.
    previous = _fitted_step.swap_local(self._fitter)
    try:
      return self._step(*args, **kwargs)
    finally:
      _fitted_step.set_local(previous)

  def __get__(self, instance: Any, owner: Any = None) -> Any:
    return self if instance is None else types.MethodType(self, instance)

  def lower(self, /, *args: Any, **kwargs: Any) -> Any:
    """As the step's own ``lower``, for the plan that fits these arguments."""
    return self._fitting(self._step.lower, args, kwargs)

  def trace(self, /, *args: Any, **kwargs: Any) -> stages.Traced:
    """As the step's own ``trace``, for the plan that fits these arguments."""
    if callable(trace := getattr(self._step, "trace", None)):
      return self._fitting(trace, args, kwargs)
    self.lower(*args, **kwargs)
    return self._fitter.latest[0].traced

  def report(self, /, *args: Any, **kwargs: Any) -> FitReport:
    """Describes the plan that fits these arguments, without running it.

    It is a report as from ``memory_report``, with the compiler's figure as
    ``device_bytes`` and the limit as ``limit_bytes``.
    """
    self.lower(*args, **kwargs)
    trial, device, limit = self._fitter.latest
    used = usage.of(trial.jaxpr, device)
    residuals = [
        Residual(None, v.nbytes, v.source, v.aval, v.operation, False, v.scope)
        for plan in used.plans for v in plan.kept]
    return FitReport(
        residuals=tuple(sorted(residuals, key=lambda r: -r.nbytes)),
        segments=tuple(recomputation.segments(trial.jaxpr)),
        peak_bytes=used.peak_bytes, unused_names=(), live=used.live,
        chunked=tuple(c for plan in used.plans for c in plan.chunked),
        device_bytes=trial.device_bytes, limit_bytes=limit,
        offloaded_bytes=trial.host_bytes
        or sum(p.host_bytes for p in used.plans))
