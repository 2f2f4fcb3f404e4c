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

"""The axes along which a primitive can run on slices, as in an ``einsum``.

An `Axis` names one dimension in some operands. Slicing those along it gives
the same slice of each result that has the axis. A result that lacks it is
partial, and says how its parts are combined. A dimension with no rule must be
whole: nothing is guessed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._jax import config, dtypes

# Parts are combined by the primitive with one of these names,
ADD, MUL, MAX, MIN, AND, OR, XOR = "add mul max min and or xor".split()
SAME = "same"  # or are all equal,
ONTO = "onto"  # or each takes the place of the next one's first operand.
BEST = "best"  # They are the winners of a search, which is run on them again.


class Operation(Protocol):
  """An application of a primitive. Its values have a shape and a dtype."""
  inputs: Sequence[Any]
  outputs: Sequence[Any]
  params: Mapping[str, Any]
  context: Any


class Axis(NamedTuple):
  operands: tuple[int | None, ...]
  results: tuple[int | str, ...]
  positional: bool = False  # Whether a slice must know where it lies.


Rule = Callable[..., Iterable[Axis]]  # Takes an `Operation` and its parameters.


def _others(x: Any, dims: Iterable[int]) -> list[int]:
  dims = {d % len(x.shape) for d in dims}
  return [d for d in range(len(x.shape)) if d not in dims]


def apart_from(op: Operation, dims: Iterable[int]) -> Iterator[Axis]:
  """For values that agree in all but ``dims``, or are broadcast."""
  shape = op.outputs[0].shape
  for d in _others(op.outputs[0], dims):
    length = lambda x, d=d: x.shape[d] if d < len(x.shape) else 1
    if all(length(v) == shape[d] for v in op.outputs) and all(
        length(x) in (1, shape[d]) for x in op.inputs):
      yield Axis(tuple(d if x.shape[d:d + 1] == (shape[d],) else None
                       for x in op.inputs), (d,) * len(op.outputs))


def elementwise(op: Operation, **_: Any) -> Iterable[Axis]:
  ranks = {len(x.shape) for x in (*op.inputs, *op.outputs)}
  return apart_from(op, ()) if len(ranks - {0}) == 1 else ()


def along(parameter: str) -> Rule:
  """For a primitive that mixes only the dimensions in this parameter."""
  def rule(op: Operation, **params: Any) -> Iterable[Axis]:
    dims = params[parameter]
    return apart_from(op, dims if isinstance(dims, Iterable) else [dims])
  return rule


def leading(op: Operation, **_: Any) -> Iterable[Axis]:
  """For keys and bit casts, where one side has more trailing dimensions."""
  rank = min(len(x.shape) for x in (*op.inputs, *op.outputs))
  return apart_from(op, range(rank, len(op.outputs[0].shape)))


def batched(trailing: int) -> Rule:
  """For linear algebra, whose first operand ends in so many own dimensions."""
  def rule(op: Operation, **_: Any) -> Iterable[Axis]:
    return (Axis((d,) * len(op.inputs), (d,) * len(op.outputs))
            for d in range(len(op.inputs[0].shape) - trailing))
  return rule


def triangular_solve(op: Operation, left_side: bool, **_: Any
                     ) -> Iterable[Axis]:
  free = len(op.outputs[0].shape) - (1 if left_side else 2)
  return *batched(2)(op), Axis((None, free), (free,))


def fft(op: Operation, fft_lengths: Sequence[int], **_: Any) -> Iterable[Axis]:
  return batched(len(fft_lengths))(op)


def pad(op: Operation, padding_config: Any, **_: Any) -> Iterable[Axis]:
  return apart_from(op, [d for d, p in enumerate(padding_config) if any(p)])


def where_unchanged(op: Operation, strides: Any = None, **_: Any
                    ) -> Iterable[Axis]:
  """For slices and updates: the dimensions in which all arrays are alike."""
  shapes = [x.shape for x in (*op.inputs, *op.outputs) if x.shape]
  if len(set(map(len, shapes))) > 1:
    return ()
  return apart_from(op, [d for d, lengths in enumerate(zip(*shapes))
                         if len(set(lengths)) > 1
                         or strides and strides[d] > 1])


def window(op: Operation, window_dimensions: Any, window_strides: Any,
           padding: Any, base_dilation: Any = None, **_: Any) -> Iterable[Axis]:
  rows = zip(window_dimensions, window_strides,
             base_dilation or [1] * len(padding), padding)
  return apart_from(op, [d for d, (*ones, pads) in enumerate(rows)
                         if ones != [1, 1, 1] or any(pads)])


def dropping(parameter: str, combine: str | None = None) -> Rule:
  """For a primitive that removes the dimensions in this parameter."""
  def rule(op: Operation, **params: Any) -> Iterator[Axis]:
    dims = params[parameter]
    dims = dims if isinstance(dims, Iterable) else [dims]
    on = lambda d: tuple(d if x.shape else None for x in op.inputs)
    for out, d in enumerate(_others(op.inputs[0], dims)):
      yield Axis(on(d), (out,) * len(op.outputs))
    if combine:
      yield from (Axis((int(d),), (combine,)) for d in dims)
  return rule


def arg_extremum(op: Operation, **params: Any) -> Iterable[Axis]:
  return (*dropping("axes")(op, **params),
          Axis(tuple(params["axes"]), (BEST,), True))


def top_k(op: Operation, axis: int, **_: Any) -> Iterable[Axis]:
  return *apart_from(op, [axis]), Axis((axis,), (BEST, BEST), True)


def cudnn_attention(op: Operation, layout: int, dropout_rate: float,
                    **_: Any) -> Iterator[Axis]:
  """Its log-sum-exp and its bias have their heads second, in any layout."""
  n, heads = len(op.inputs), 1 if layout == 1 else 2
  if dropout_rate or n not in (10, 13) or any(x.size for x in op.inputs[6:10]):
    return
  bias, lengths = op.inputs[3].shape, op.inputs[4].size
  for dim, second in (0, 0), (heads, 1):
    of_bias = second if len(bias) == 4 and bias[second] > 1 else None
    results = (dim, second) if n == 10 else (
        dim, dim, dim, ADD if of_bias is None else of_bias)
    yield Axis((dim, dim, dim, of_bias,
                *[0 if lengths and not dim else None] * 2,
                *[None] * 4, second, dim, dim)[:n], results[:len(op.outputs)])


def fill(op: Operation, dim: int | None = None, **_: Any) -> Iterable[Axis]:
  return (Axis((0 if d == dim else None,), (d,))
          for d in range(len(op.outputs[0].shape)))


def stack(op: Operation, axis: int, **_: Any) -> Iterator[Axis]:
  for d, out in enumerate(_others(op.outputs[0], [axis])):
    yield Axis((d,) * len(op.inputs), (out,))


def transpose(op: Operation, permutation: Any, **_: Any) -> Iterable[Axis]:
  return (Axis((int(d),), (out,)) for out, d in enumerate(permutation))


def broadcast(op: Operation, broadcast_dimensions: Any, **_: Any
              ) -> Iterable[Axis]:
  before, after = op.inputs[0].shape, op.outputs[0].shape
  source = {out: d for d, out in enumerate(broadcast_dimensions)
            if before[d] == after[out]}
  return (Axis((source.get(out),), (out,)) for out in range(len(after)))


def reshape(op: Operation, dimensions: Any = None, **_: Any) -> Iterable[Axis]:
  """Dimensions with as much before them are cut at the same fractions."""
  def starts(shape: Sequence[int]) -> dict[int, int]:
    return {math.prod(shape[:d]): d for d, n in enumerate(shape) if n > 1}
  before, after = starts(op.inputs[0].shape), starts(op.outputs[0].shape)
  return (Axis((before[n],), (after[n],)) for n in before
          if n and n in after and dimensions is None)


def iota(op: Operation, dimension: int, **_: Any) -> Iterable[Axis]:
  return (Axis((), (d,), d == dimension)
          for d in range(len(op.outputs[0].shape)))


def new_keys(op: Operation, **_: Any) -> Iterable[Axis]:
  """``unsafe_rbg``, for one, makes a whole batch of keys from the first."""
  is_each_alone = op.outputs[0].dtype._impl.name in ("threefry2x32", "rbg")
  return leading(op) if is_each_alone else ()


def random_bits(op: Operation, num_streams: int = 1, **_: Any
                ) -> Iterator[Axis]:
  """With partitionable Threefry, an element depends on its index alone."""
  key, result = op.inputs[0], op.outputs[0]
  if key.dtype._impl.name != "threefry2x32":
    return  # The others draw for a whole batch of keys at once.
  yield from leading(op)
  with op.context.manager:
    by_index = config.threefry_partitionable.value and num_streams == 1
  for d in range(len(key.shape), len(result.shape)) if by_index else ():
    yield Axis((None,), (d,), True)


def bits_at(op: Operation, placed: tuple[int, ...], **_: Any) -> Iterator[Axis]:
  """Its operands are keys, and the positions along each ``placed`` axis."""
  rank = len(op.inputs[0].shape)
  for d in range(len(op.outputs[0].shape)):
    yield Axis((d if d < rank else None,
                *(0 if d == p else None for p in placed)), (d,),
               d >= rank and d not in placed)


def dot(op: Operation, dimension_numbers: Any, **_: Any) -> Iterable[Axis]:
  contracted, batch = dimension_numbers
  lhs, rhs = (_others(x, [*c, *b])
              for x, c, b in zip(op.inputs, contracted, batch))
  kept = [*zip(*batch), *((d, None) for d in lhs), *((None, d) for d in rhs)]
  combine = OR if op.outputs[0].dtype == bool else ADD
  return (*(Axis(dims, (out,)) for out, dims in enumerate(kept)),
          *(Axis(dims, (combine,)) for dims in zip(*contracted)))


def ragged_dot(op: Operation, ragged_dot_dimension_numbers: Any,
               group_offset: Any, **_: Any) -> Iterator[Axis]:
  numbers = ragged_dot_dimension_numbers
  contracted, batch = numbers.dot_dimension_numbers
  if len(op.inputs[2].shape) > 1 or batch[0] or group_offset is not None:
    return
  ragged, = numbers.lhs_ragged_dimensions
  kept = [*((d, None) for d in _others(op.inputs[0], contracted[0])),
          *((None, d) for d in _others(
              op.inputs[1], [*contracted[1], *numbers.rhs_group_dimensions]))]
  # A ragged contraction has a result for each group, which comes first.
  for out, dims in enumerate(kept, ragged in contracted[0]):
    yield Axis((*dims, None), (out,), dims[0] == ragged)
  for dims in zip(*contracted):
    yield Axis((*dims, None), (ADD,), dims[0] == ragged)


def conv(op: Operation, dimension_numbers: Any, batch_group_count: int,
         feature_group_count: int, **_: Any) -> Iterator[Axis]:
  lhs, rhs, out = dimension_numbers
  if batch_group_count == 1:
    yield Axis((lhs[0], None), (out[0],))
  if feature_group_count == 1:
    yield Axis((lhs[1], rhs[1]), (ADD,))
  if batch_group_count == feature_group_count == 1:
    yield Axis((None, rhs[0]), (out[1],))


def gather(op: Operation, dimension_numbers: Any, slice_sizes: Any, **_: Any
           ) -> Iterator[Axis]:
  numbers, operand = dimension_numbers, op.inputs[0]
  paired = dict(zip(numbers.start_indices_batching_dims,
                    numbers.operand_batching_dims))
  for d, out in enumerate(_others(op.outputs[0], numbers.offset_dims)):
    yield Axis((paired.get(d), d), (out,))
  sliced = _others(operand, [*numbers.collapsed_slice_dims, *paired.values()])
  for d, out in zip(sliced, numbers.offset_dims):
    if slice_sizes[d] == operand.shape[d] and d not in numbers.start_index_map:
      yield Axis((d, None), (out,))
  for d in numbers.collapsed_slice_dims:  # One slice has each element.
    if d in numbers.start_index_map and dtypes.issubdtype(operand.dtype,
                                                          np.number):
      yield Axis((d, None), (ADD,), True)


def scatter(commutes: bool) -> Rule:
  def rule(op: Operation, dimension_numbers: Any, mode: Any, **_: Any
           ) -> Iterator[Axis]:
    numbers, (operand, _indices, updates) = dimension_numbers, op.inputs
    paired = dict(zip(numbers.scatter_indices_batching_dims,
                      numbers.operand_batching_dims))
    for d, update in enumerate(_others(updates, numbers.update_window_dims)):
      if d in paired:
        yield Axis((paired[d], d, update), (paired[d],))
      elif commutes:
        yield Axis((None, d, update), (ONTO,))
    windows = _others(operand,
                      [*numbers.inserted_window_dims, *paired.values()])
    for d, update in zip(windows, numbers.update_window_dims):
      if (updates.shape[update] == operand.shape[d]
          and d not in numbers.scatter_dims_to_operand_dims):
        yield Axis((d, None, update), (d,))
    for d in numbers.inserted_window_dims:  # A slice drops the others' updates.
      if mode.name != "CLIP" and d in numbers.scatter_dims_to_operand_dims:
        yield Axis((d, None, None), (d,), True)
  return rule


def declared(op: Operation, axes: tuple[Axis, ...], **_: Any) -> Iterable[Axis]:
  return axes


def named(operands: Sequence[Sequence[str]], results: Sequence[Sequence[str]]
          ) -> tuple[Axis, ...]:
  """From a name for each dimension, or ``_`` for one that must be whole."""
  names = dict.fromkeys(n for dims in operands for n in dims if n != "_")
  return tuple(
      Axis(tuple(dims.index(n) if n in dims else None for dims in operands),
           tuple(dims.index(n) if n in dims else ADD for dims in results))
      for n in names
      if all(dims.count(n) < 2 for dims in (*operands, *results)))
