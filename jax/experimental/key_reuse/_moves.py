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

"""Rules for the primitives that move keys without drawing from them."""

from __future__ import annotations

from collections.abc import Callable
import dataclasses
import math
from typing import Any

import numpy as np

from jax._src import core
from jax.experimental.key_reuse._interpreter import (
    Cell, Checker, Unknown, as_term, evaluate, fresh, resolve, rule, shape_of)
from jax.experimental.key_reuse._lineage import Keys, choose, move

Eqn = core.JaxprEqn


def _mover(*names: str) -> Callable:
  """Registers a rule that needs every shape to be known."""
  def register(f: Callable) -> Callable:
    @rule(*names)
    def checked(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
      avals: list[Any] = [v.aval for v in (*eqn.invars, *eqn.outvars)]
      if all(core.is_constant_shape(aval.shape) for aval in avals):
        return f(checker, eqn, args)
      first, last = avals[0], avals[-1]
      if first.dtype == last.dtype and core.definitely_equal(
          first.size, last.size) and shape_of(first) == shape_of(last):
        return [args[0]] * len(eqn.outvars)
      return [fresh(v.aval) for v in eqn.outvars]
    return f
  return register


def _out_shape(eqn: Eqn) -> tuple[int, ...]:
  return shape_of(eqn.outvars[0].aval)


@rule("name", "optimization_barrier", "device_put", "remat_transfer", "pvary",
      "pbroadcast", "preduced", "with_memory_space_constraint")
def _identity(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  return args


@rule("debug_print", "pure_callback", "io_callback", "inspect_sharding",
      "dce_sink", "empty", "empty2", "empty_ref", "free_ref", "to_edtype",
      "from_edtype", "custom_lin", "call_hi_primitive_linearized")
def _uses_nothing(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  return [fresh(v.aval) for v in eqn.outvars]


@rule("ppermute", "all_to_all", "all_gather", "all_gather_invariant")
def _between_devices(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  return [x.pick(Unknown(), shape_of(v.aval)) if isinstance(x, Keys) else x
          for x, v in zip(args, eqn.outvars)]


@_mover("reshape", "squeeze")
def _reshape(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  order = eqn.params["dimensions"] if eqn.primitive.name == "reshape" else None
  return [move(lambda x: (x if order is None else x.transpose(order))
               .reshape(_out_shape(eqn)), args[0])]


@_mover("broadcast_in_dim")
def _broadcast(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  keys, shape = args[0], _out_shape(eqn)
  sizes = dict(zip(eqn.params["broadcast_dimensions"], keys.shape))
  padded = [sizes.get(axis, 1) for axis in range(len(shape))]
  return [move(lambda x: np.broadcast_to(x.reshape(padded), shape), keys,
               broadcasts=math.prod(shape) > math.prod(keys.shape))]


@_mover("transpose")
def _transpose(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  return [move(lambda x: x.transpose(eqn.params["permutation"]), *args)]


@_mover("rev")
def _reverse(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  return [move(lambda x: np.flip(x, eqn.params["dimensions"]), *args)]


@_mover("tile")
def _tile(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  return [move(lambda x: np.tile(x, eqn.params["reps"]), *args, repeats=True)]


@_mover("concatenate", "stack")
def _join(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  join = np.stack if eqn.primitive.name == "stack" else np.concatenate
  axis = eqn.params.get("axis", eqn.params.get("dimension"))
  result = move(lambda *xs: join(xs, axis), *args)
  checker.handed_on.extend((keys, keys) for keys in args)
  return [result]


@_mover("slice")
def _slice(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  starts, limits = eqn.params["start_indices"], eqn.params["limit_indices"]
  strides = eqn.params["strides"] or [1] * len(starts)
  result = move(lambda x: x[tuple(map(slice, starts, limits, strides))], *args)
  checker.handed_on.append((args[0], result))
  return [result]


@_mover("split", "unstack")
def _split(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  parts: Any = range(len(eqn.outvars))
  if eqn.primitive.name == "split":
    ends = np.cumsum(eqn.params["sizes"])
    parts = map(slice, [0, *ends], ends)
  before = (slice(None),) * eqn.params["axis"]
  return [
      move(lambda x, part=part: x[(*before, part)], *args) for part in parts
  ]


@_mover("select_n")
def _select(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  which, cases = resolve(args[0]), args[1:]
  if not isinstance(which, np.ndarray) or all(x is cases[0] for x in cases):
    return [choose(as_term(which), cases, checker.site)]
  chosen = np.broadcast_to(which, cases[0].shape).astype(np.intp)[None]
  return [move(lambda *xs: np.take_along_axis(np.stack(xs), chosen, 0)[0],
               *cases)]


def _window(starts: list[Any], sizes: Any, shape: Any) -> tuple[slice, ...]:
  starts = [min(max(int(i), 0), d - n) for i, n, d in zip(starts, sizes, shape)]
  return tuple(slice(i, i + n) for i, n in zip(starts, sizes))


def _by_running(eqn: Eqn, args: list[Any]) -> Keys:
  """Runs the primitive itself, on the positions of the keys."""
  params = {**eqn.params, **{k: None for k in ("out_sharding", "fill_value")
                             if k in eqn.params}}
  def run(*arrays: np.ndarray) -> np.ndarray:
    ends = np.cumsum([x.size for x in arrays])
    positions = (np.arange(end - x.size, end, dtype=np.int32).reshape(x.shape)
                 for x, end in zip(arrays, ends))
    moved = evaluate(eqn.primitive, *(
        next(positions) if isinstance(x, Keys) else x for x in args), **params)
    return np.concatenate([x.ravel() for x in arrays]).take(moved, mode="clip")
  return move(run, *(x for x in args if isinstance(x, Keys)), repeats=True)


@_mover("dynamic_slice", "dynamic_update_slice", "gather", "scatter", "pad")
def _indexed(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  name, keys = eqn.primitive.name, args[0]
  args = [x if isinstance(x, Keys) else resolve(x) for x in args]
  indices = [x for x in args if not isinstance(x, Keys)]
  if all(isinstance(x, np.ndarray) for x in indices):
    if name == "dynamic_slice":
      window = _window(indices, _out_shape(eqn), keys.shape)
      return [move(lambda x: x[window], keys)]
    return [_by_running(eqn, args)]
  if name in ("dynamic_slice", "gather"):
    index = name, str(eqn.params), *map(as_term, indices)
    return [keys.pick(index, _out_shape(eqn))]
  # Any element may now be the new key, which counts as used where it came from.
  checker.apply_signature(eqn, args)
  for block in keys.blocks.all:
    block.picked = None
  return [dataclasses.replace(keys, picks=None)]


@rule("new_ref")
def _new_ref(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  return [Cell(args[0])]


@rule("get", "swap", "freeze")
def _access(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  cell, shape = args[0], _out_shape(eqn)
  whole = cell.keys.shape == shape
  old = cell.keys if whole else Keys.fresh(shape)
  if eqn.primitive.name == "swap":
    cell.keys = args[1] if whole else Keys.fresh(cell.keys.shape)
  return [old]
