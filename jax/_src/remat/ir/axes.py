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

An `Axis` names one dimension in some operands and results. Slicing those
operands along it gives the same slices of those results. If no result has it,
the primitive sums over it, and slices give partial sums. A primitive or a
dimension with no rule must be whole: nothing is guessed.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
import math
from typing import Any, NamedTuple

from jax._src import core

Dims = tuple[int | None, ...]  # One for each value, or None if it is whole.


class Axis(NamedTuple):
  operands: Dims
  results: Dims
  # For a call: the axis in each equation of its bodies, and a number that the
  # lengths of the dimensions in there are all multiples of.
  inner: tuple[dict[int, Axis], ...] = ()
  units: int = 0

  @property
  def summed(self) -> bool:
    return all(d is None for d in self.results)


Rule = Callable[..., Iterable[Axis]]  # Takes an equation and its parameters.
RULES: dict[str, Rule] = {}

ELEMENTWISE = """
    abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e
    bessel_i1e bitcast_convert_type cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2
    expm1 floor fma ge gt imag integer_pow is_finite le lgamma log log1p log2
    logistic lt max min mul name ne neg nextafter not one_minus_square or
    population_count pow pvary real reduce_precision rem reshard round rsqrt
    select_n sharding_constraint shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh sqrt square stage stop_gradient sub tan
    tanh xor""".split()


def of(eqn: core.JaxprEqn) -> list[Axis]:
  """The axes of a primitive that holds no jaxpr."""
  rule = RULES.get(eqn.primitive.name)
  return list(rule(eqn, **eqn.params)) if rule else []


def _rule(*names: str) -> Callable[[Rule], Rule]:
  def register(rule: Rule) -> Rule:
    RULES.update(dict.fromkeys(names, rule))
    return rule
  return register


def shape(x: core.Atom) -> tuple[int, ...]:
  return getattr(x.aval, "shape", ())


def _others(x: core.Atom, dims: Iterable[int]) -> list[int]:
  return sorted(set(range(len(shape(x)))) - set(dims))


def _apart_from(eqn: core.JaxprEqn, dims: Iterable[int]) -> Iterator[Axis]:
  """For values that agree in all but ``dims``, or are broadcast."""
  result = shape(eqn.outvars[0])
  for d in _others(eqn.outvars[0], dims):
    yield Axis(tuple(d if shape(x)[d:d + 1] == (result[d],) else None
                     for x in eqn.invars), (d,) * len(eqn.outvars))


@_rule(*ELEMENTWISE)
def _elementwise(eqn: core.JaxprEqn, **_: Any) -> Iterable[Axis]:
  ranks = {len(shape(x)) for x in (*eqn.invars, *eqn.outvars)}
  return _apart_from(eqn, ()) if len(ranks - {0}) == 1 else ()


_rule("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum", "split",
      "top_k")(lambda eqn, axis, **_: _apart_from(eqn, [axis]))
_rule("concatenate", "sort")(
    lambda eqn, dimension, **_: _apart_from(eqn, [dimension]))
_rule("rev")(lambda eqn, dimensions: _apart_from(eqn, dimensions))
_rule("iota")(lambda eqn, dimension, **_: _apart_from(eqn, [dimension]))
_rule("pad")(lambda eqn, padding_config: _apart_from(
    eqn, [d for d, padding in enumerate(padding_config) if any(padding)]))


@_rule("slice", "dynamic_slice", "tile")
def _where_unchanged(eqn: core.JaxprEqn, **_: Any) -> Iterable[Axis]:
  pairs = zip(shape(eqn.invars[0]), shape(eqn.outvars[0]))
  return _apart_from(eqn, [d for d, (a, b) in enumerate(pairs) if a != b])


@_rule("reduce_window_max", "reduce_window_min", "reduce_window_sum")
def _window(eqn: core.JaxprEqn, window_dimensions: Any, window_strides: Any,
            padding: Any, base_dilation: Any, **_: Any) -> Iterable[Axis]:
  rows = zip(window_dimensions, window_strides, base_dilation, padding)
  return _apart_from(
      eqn, [d for d, (*ones, pads) in enumerate(rows)
            if ones != [1, 1, 1] or any(pads)])


def _dropping(eqn: core.JaxprEqn, dims: Sequence[int]) -> Iterator[Axis]:
  for out, d in enumerate(_others(eqn.invars[0], dims)):
    yield Axis((d,), (out,) * len(eqn.outvars))


_rule("argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or",
      "reduce_prod")(lambda eqn, axes, **_: _dropping(eqn, axes))
_rule("squeeze")(lambda eqn, dimensions: _dropping(eqn, dimensions))
_rule("unstack")(lambda eqn, axis: _dropping(eqn, [axis]))


@_rule("reduce_sum")
def _sum(eqn: core.JaxprEqn, axes: Sequence[int], **_: Any) -> Iterable[Axis]:
  return *_dropping(eqn, axes), *(Axis((int(d),), (None,)) for d in axes)


@_rule("stack")
def _stack(eqn: core.JaxprEqn, axis: int) -> Iterator[Axis]:
  for d, out in enumerate(_others(eqn.outvars[0], [axis])):
    yield Axis((d,) * len(eqn.invars), (out,))


@_rule("transpose")
def _transpose(eqn: core.JaxprEqn, permutation: Any) -> Iterable[Axis]:
  return (Axis((int(d),), (out,)) for out, d in enumerate(permutation))


@_rule("broadcast_in_dim")
def _broadcast(eqn: core.JaxprEqn, broadcast_dimensions: Any, **_: Any
               ) -> Iterable[Axis]:
  before, after = shape(eqn.invars[0]), shape(eqn.outvars[0])
  source = {out: d for d, out in enumerate(broadcast_dimensions)
            if before[d] == after[out]}
  return (Axis((source.get(out),), (out,)) for out in range(len(after)))


@_rule("reshape")
def _reshape(eqn: core.JaxprEqn, dimensions: Any, **_: Any) -> Iterable[Axis]:
  """Dimensions with as much before them are cut at the same fractions."""
  def starts(x: core.Atom) -> dict[int, int]:
    return {math.prod(shape(x)[:d]): d for d, n in enumerate(shape(x)) if n > 1}
  before, after = starts(eqn.invars[0]), starts(eqn.outvars[0])
  return (Axis((before[n],), (after[n],)) for n in before
          if n and n in after and dimensions is None)


@_rule("dot_general")
def _dot(eqn: core.JaxprEqn, dimension_numbers: Any, **_: Any
         ) -> Iterable[Axis]:
  contracted, batch = dimension_numbers
  lhs, rhs = (_others(x, [*c, *b])
              for x, c, b in zip(eqn.invars, contracted, batch))
  kept = [*zip(*batch), *((d, None) for d in lhs), *((None, d) for d in rhs)]
  return (*(Axis(dims, (out,)) for out, dims in enumerate(kept)),
          *(Axis(dims, (None,)) for dims in zip(*contracted)))


@_rule("conv_general_dilated")
def _conv(eqn: core.JaxprEqn, dimension_numbers: Any, batch_group_count: int,
          feature_group_count: int, **_: Any) -> Iterator[Axis]:
  lhs, rhs, out = dimension_numbers
  if batch_group_count == 1:
    yield Axis((lhs[0], None), (out[0],))
    if feature_group_count == 1:
      yield Axis((None, rhs[0]), (out[1],))
      yield Axis((lhs[1], rhs[1]), (None,))


@_rule("gather")
def _gather(eqn: core.JaxprEqn, dimension_numbers: Any, slice_sizes: Any,
            **_: Any) -> Iterator[Axis]:
  numbers, operand = dimension_numbers, eqn.invars[0]
  paired = dict(zip(numbers.start_indices_batching_dims,
                    numbers.operand_batching_dims))
  for d, out in enumerate(_others(eqn.outvars[0], numbers.offset_dims)):
    yield Axis((paired.get(d), d), (out,))
  sliced = _others(operand, [*numbers.collapsed_slice_dims, *paired.values()])
  for d, out in zip(sliced, numbers.offset_dims):
    if slice_sizes[d] == shape(operand)[d] and d not in numbers.start_index_map:
      yield Axis((d, None), (out,))


# The parameters that hold a length for each dimension of the first operand, or
# of the first result.
_OPERAND_SHAPES = {"slice": "limit_indices", "dynamic_slice": "slice_sizes",
                   "gather": "slice_sizes"}
_RESULT_SHAPES = {"broadcast_in_dim": "shape", "iota": "shape",
                  "reshape": "new_sizes"}


def sliced_params(eqn: core.JaxprEqn, axis: Axis,
                  length: Callable[[int], int]) -> dict[str, Any]:
  """The parameters for a slice, in which a dimension has ``length(whole)``."""
  name, params = eqn.primitive.name, dict(eqn.params)
  for table, dims in [(_OPERAND_SHAPES, axis.operands),
                      (_RESULT_SHAPES, axis.results)]:
    if key := table.get(name):
      # The slice of a gather is 1 along a dimension that it is batched over.
      params[key] = tuple(length(n) if d == dims[0] and n > 1 else n
                          for d, n in enumerate(params[key]))
  return params
