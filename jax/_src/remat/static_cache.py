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

"""Caches traces by the values of static arguments, without keeping them alive.

``jax.checkpoint`` takes any object as static, so hashing is not enough: a
dict may be edited between calls, and a module may hold a model's weights.
Containers and unhashable objects are keyed by their contents, and other
objects are referred to weakly. An entry goes when its function does, or any
such object.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
import dataclasses
import hashlib
import types
from typing import Any
import weakref

import numpy as np

from jax._src import core
from jax._src import traceback_util
from jax._src.typing import Array
from jax._src.util import weakref_lru_cache

traceback_util.register_exclusion(__file__)

Trace = tuple[core.Jaxpr, Sequence[Any], Any]  # jaxpr, consts, output types

_MAX_TRACES_PER_FUNCTION = 2048
_ATOMS = frozenset([type(None), bool, int, str, bytes])


class _Uncacheable(Exception):
  pass


def _is_hashable(x: Any) -> bool:
  try:
    hash(x)
  except Exception:  # Not every __hash__ that refuses raises a TypeError.
    return False
  return True


def _fingerprint(x: Any, anchors: list[Any], seen: dict[int, tuple[int, Any]]
                 ) -> Hashable:
  """A key for ``x``'s present value, valid while all ``anchors`` are alive."""
  kind = type(x)
  if kind in _ATOMS:
    return kind, x
  if isinstance(x, (float, complex, np.generic)):
    return kind, repr(x)  # Tells -0.0 from 0.0, and equates NaNs.
  if isinstance(x, core.Tracer):
    raise _Uncacheable
  if isinstance(x, Array):
    anchors.append(x)
    return kind, id(x)
  if isinstance(x, np.ndarray) and not x.dtype.hasobject:
    anchors.append(x)
    return kind, x.dtype, x.shape, hashlib.blake2b(x.tobytes()).digest()

  if id(x) in seen:  # Modules often refer back to their parents.
    return seen[id(x)][0]
  if isinstance(x, (tuple, list, set, frozenset)):
    parts = list(x)
  elif isinstance(x, dict):
    parts = list(x.items())
  elif isinstance(x, types.MethodType):  # A new object at every look-up.
    parts = [x.__func__, x.__self__]
  elif not _is_hashable(x):
    parts = _contents(x)
  elif dataclasses.is_dataclass(kind) and kind.__eq__ is not object.__eq__:
    parts = _contents(x)  # Often built anew for each call.
  elif kind.__weakrefoffset__:
    anchors.append(x)
    return kind, weakref.ref(x)
  else:
    return kind, x
  if state := getattr(x, "__dict__", None):
    parts.append(state)
  if kind is not tuple:
    seen[id(x)] = len(seen), x
  return kind, tuple(_fingerprint(part, anchors, seen) for part in parts)


def _contents(x: Any) -> list[Any]:
  """What an object holds apart from its ``__dict__``."""
  if isinstance(x, Mapping):
    return list(x.items())
  if isinstance(x, Sequence):
    return list(x)
  if hasattr(x, "__dict__"):
    return []
  if dataclasses.is_dataclass(x):
    return [getattr(x, field.name) for field in dataclasses.fields(x)]
  raise _Uncacheable


class _Traces(dict):
  """A dict that can be referred to weakly."""


@weakref_lru_cache
def _traces_of(fun: Callable) -> _Traces:
  return _Traces()


def _detach(const: Any, anchors: list[Any]) -> Any:
  """``const``, in a form that does not hold on to a static array."""
  for x in anchors:
    if const is x and isinstance(x, Array):
      return weakref.ref(x)
    if (isinstance(const, np.ndarray) and isinstance(x, np.ndarray)
        and np.may_share_memory(const, x)):
      return const.copy()
  return const


def cached_trace(fun: Callable, statics: Sequence[Any], key: Hashable,
                 trace: Callable[[], Trace]) -> Trace:
  """Returns ``trace()``, or its earlier result for the same other arguments."""
  anchors: list[Any] = []
  try:
    key = key, _fingerprint(tuple(statics), anchors, {})
  except (_Uncacheable, RecursionError):
    key = None
  if key is None:
    return trace()

  traces = _traces_of(fun)
  if (entry := traces.get(key)) is None:
    jaxpr, consts, out_avals = trace()
    owner = weakref.ref(traces)
    forget = lambda _: (owner() or {}).pop(key, None)
    entry = (jaxpr, [_detach(c, anchors) for c in consts], out_avals,
             [weakref.ref(x, forget) for x in anchors])
    if len(traces) >= _MAX_TRACES_PER_FUNCTION:
      traces.pop(next(iter(traces)), None)
    traces[key] = entry
  jaxpr, consts, out_avals, _ = entry
  consts = [c() if type(c) is weakref.ref else c for c in consts]
  return jaxpr, consts, out_avals
