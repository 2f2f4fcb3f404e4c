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

"""Reads what a traced program saves, recomputes and needs at its peak."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
import sysconfig
from typing import Any

from jax._src import ad_util
from jax._src import api
from jax._src import config
from jax._src import core
from jax._src import source_info_util
from jax._src import traceback_util
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow.binomial_sweeps import Reversals
from jax._src.remat import policies
from jax._src.remat.ir import jaxprs
from jax._src.remat.ir import marks
from jax._src.remat.model import costs
from jax._src.remat.model import peak
from jax._src.remat.model import problem
from jax._src.remat.offload import bytes_per_device
from jax._src.remat.report import provenance
from jax._src.remat.report.formats import MemoryReport, Residual, Segment
from jax._src.tree_util import tree_leaves, tree_map

traceback_util.register_exclusion(__file__)
source_info_util.register_exclusion(__file__)


def memory_report(f: Callable, /, *args: Any, **kwargs: Any) -> MemoryReport:
  """Reports the memory that differentiating ``f`` takes, without running it.

  The figures are for the gradient in all arguments, per device. They are read
  from the traced program, whatever checkpoints and policies it has.

  Args:
    f: the function to examine.
    *args: its arguments. Arrays may be given as :class:`jax.ShapeDtypeStruct`.
      Values that are not arrays are held fixed.
    **kwargs: its keyword arguments, likewise.

  Returns:
    A report that prints as a table. Its attributes are ``saved_bytes``,
    ``host_bytes``, ``peak_bytes``, ``recomputed_flops``, ``residuals``,
    ``segments`` and ``unused_names``.

  >>> import jax
  >>> from jax.ad_checkpoint import memory_report
  >>> f = jax.checkpoint(lambda x: jax.nn.gelu(x @ x),
  ...                    policy=jax.checkpoint_policies.dots_saveable)
  >>> x = jax.ShapeDtypeStruct((1024, 1024), "float32")
  >>> memory_report(f, x).saved_bytes
  4194304
  """
  if not callable(f):
    raise TypeError(f"`f` must be the function to examine, but got {f!r}.")
  with config.debug_key_reuse(False):
    jaxpr, (saved, _), _ = provenance.trace_arrays(_step, f, args, kwargs)
    num_saved = len(tree_leaves(saved))
    residuals = _residuals(jaxpr, jaxpr.outvars[:num_saved])
    step = pe.prune_jaxpr_outputs(
        jaxpr, [i >= num_saved for i in range(len(jaxpr.outvars))])
    step = pe.lower_jaxpr2(step) if step.is_high else step
    step, _ = pe.dce_jaxpr(step, True, instantiate=True)
  return MemoryReport(
      residuals=residuals, segments=tuple(_segments(step, 1, ())),
      peak_bytes=peak.estimate(step),
      unused_names=_unused_names(jaxpr, {r.name for r in residuals}))


def _step(f: Callable, *args: Any) -> Any:
  out, pullback = api.vjp(f, *args)
  # As under a squared loss, each output is its own cotangent if it can be.
  def cotangent(y: Any) -> Any:
    aval = core.typeof(y)
    same = core.typematch(aval, aval.to_ct_aval())
    return y if same else ad_util.zeros_like_aval(aval.to_ct_aval())
  return tree_leaves(pullback), pullback(tree_map(cotangent, out))


def _source(path: Sequence[core.JaxprEqn]) -> str:
  """The innermost line that is the user's own, rather than a library's."""
  frames = [
      frame for eqn in reversed(path)
      for frame in source_info_util.user_frames(eqn.source_info.traceback)
  ]
  libraries = sysconfig.get_path("purelib"), sysconfig.get_path("stdlib")
  own = [f for f in frames if not f.file_name.startswith(libraries)]
  return next((f"{f.file_name}:{f.start_line} ({f.function_name})"
               for f in own or frames), "")


def _residuals(jaxpr: core.Jaxpr, saved: Sequence[core.Atom]
               ) -> tuple[Residual, ...]:
  arguments, found = set(jaxpr.invars), []
  for v in dict.fromkeys(x for x in saved if isinstance(x, core.Var)):
    if v not in arguments:
      name, path, _ = provenance.origin(jaxpr, v)
      found.append(
          Residual(
              name=None if name is None else str(name),
              nbytes=bytes_per_device(v.aval), source=_source(path),
              aval=v.aval, operation=_operation(path),
              on_host=getattr(v.aval, "memory_space",
                              None) == core.MemorySpace.Host))
  return tuple(sorted(found, key=lambda r: -r.nbytes))


def _operation(path: Sequence[core.JaxprEqn]) -> str:
  if not path:
    return "input or constant"
  name = path[-1].primitive.name
  return "scan carry" if name == "scan" else name


def _is_recomputed(eqn: core.JaxprEqn) -> bool:
  return marks.is_recomputed(eqn.source_info.name_stack)


def _runs(eqn: core.JaxprEqn, trips: int) -> list[tuple[core.Jaxpr, int]]:
  """What ``eqn`` calls and how often, when it runs ``trips`` times itself."""
  called = jaxprs.called(eqn)
  if eqn.primitive.name == "cond" and (
      found := marks.find(Reversals, eqn.source_info.name_stack)):
    return list(zip(called, [trips - found[-1].steps, found[-1].steps]))
  return [(jaxpr, trips * eqn.params.get("length", 1)) for jaxpr in called]


def _recomputed(eqn: core.JaxprEqn, trips: int
                ) -> tuple[int, list[core.JaxprEqn]]:
  """The flops that ``eqn`` recomputes, and a path to the first of them."""
  if _is_recomputed(eqn):
    return trips * int(problem.total(eqn, costs.flops)), [eqn]
  totals, path = [], []
  for jaxpr, runs in _runs(eqn, trips):
    parts = [_recomputed(inner, runs) for inner in jaxpr.eqns]
    totals.append(sum(flops for flops, _ in parts))
    path = path or max(parts, key=lambda p: (p[0] > 0, bool(p[1])),
                       default=(0, []))[1]
  return sum(totals), path and [eqn, *path]


def _segments(jaxpr: core.Jaxpr, trips: int, outer: tuple[core.JaxprEqn, ...]
              ) -> Iterator[Segment]:
  for eqn in jaxpr.eqns:
    if eqn.params.get("differentiated") or _is_recomputed(eqn) or (
        eqn.primitive.name == "checkpointed_scan"):
      flops, path = _recomputed(eqn, 1)
      if path:
        yield Segment(_source([*outer, *path]), trips * flops, trips)
    else:
      ways = [list(_segments(inner, runs, (*outer, eqn)))
              for inner, runs in _runs(eqn, trips)]
      if eqn.primitive.name == "cond":
        ways = [max(ways, key=lambda w: sum(s.recomputed_flops for s in w))]
      yield from (segment for way in ways for segment in way)


def _unused_names(jaxpr: core.Jaxpr, saved: set[str | None]
                  ) -> tuple[Hashable, ...]:
  wanted, used = set(), set(saved)
  for eqn in map(pe.as_policies_see, jaxprs.all_eqns(jaxpr)):
    if eqn.primitive.name == "remat2":
      wanted.update(name for p in policies.parts(eqn.params["policy"])
                    if isinstance(p, policies.Policy)
                    for name in p.wanted_names)
    # An inner checkpoint saves its values while an outer one recomputes.
    if _is_recomputed(eqn):
      inner = [e for j in jaxprs.called(eqn) for e in jaxprs.all_eqns(j)]
      used.update(str(e.params["name"])
                  for e in map(pe.as_policies_see, [eqn, *inner])
                  if policies.is_name(e.primitive))
  return tuple(sorted((n for n in wanted if str(n) not in used), key=str))
