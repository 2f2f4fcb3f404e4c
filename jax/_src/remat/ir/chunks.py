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

"""Runs a region of a program in chunks, so that its values are never whole.

The chunks are the steps of a ``scan``, and one shorter call if they do not
divide the axis: padding could make NaNs. A chunk takes its part of every shard
of the axis, so no data moves between devices. Sums over chunks, the gradients
of whole operands among them, are kept in at least 32 bits.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
import dataclasses
from functools import partial
from typing import Any, cast

from jax._src import ad_util
from jax._src import api
from jax._src import core
from jax._src import custom_derivatives
from jax._src import dtypes
from jax._src.ad_checkpoint import remat_p
from jax._src.lax import lax
from jax._src.lax import slicing
from jax._src.lax.control_flow import loops
from jax._src.remat.ir import call_axes
from jax._src.remat.ir.axes import Axis, Dims
from jax._src.remat.ir.call_axes import widened
from jax._src.util import merge_lists, partition_list


@dataclasses.dataclass(frozen=True, eq=False)
class Region:
  """Equations that one axis passes through. None in ``results`` is a sum."""
  jaxpr: core.Jaxpr
  along: dict[int, Axis]
  operands: Dims
  results: Dims
  shards: int
  units: int  # The most slices into which each shard of the axis can be cut.

  def sizes(self, count: int) -> list[int]:
    """The units in each of ``count`` chunks, and in a shorter last one."""
    size = -(-self.units // count)
    return [size, *filter(None, [self.units % size])]

  def count(self, wanted: int) -> int:
    """How many chunks there are in the end."""
    return -(-self.units // self.sizes(wanted)[0])

  def body(self, size: int) -> core.Jaxpr:
    length = lambda whole: whole // self.units * size
    avals = [call_axes.sliced_aval(a, d, length)
             for a, d in zip(self.jaxpr.in_avals, self.operands)]
    return call_axes.trace(
        partial(call_axes.evaluate, self.jaxpr, self.along, length), avals,
        self.jaxpr)


def _types(avals: Sequence[core.AbstractValue]) -> Sequence[core.ShapedArray]:
  return cast(Sequence[core.ShapedArray], avals)


def _convert(x: Any, dtype: Any) -> Any:
  same = core.typeof(x).dtype == dtype
  return x if same else lax.convert_element_type(x, dtype)


def _regroup(x: Any, dim: int, old: int, new: Sequence[int]) -> Any:
  """Reshapes ``old`` dimensions from ``dim`` on. The first stays sharded."""
  aval = core.typeof(x)
  spec = aval.sharding.spec
  sharding = None if not any(spec.partitions) else aval.sharding.update(
      spec=spec.update(partitions=(*spec.partitions[:dim + 1],
                                   *[None] * (len(new) - 1),
                                   *spec.partitions[dim + old:])))
  return lax.reshape(x, (*aval.shape[:dim], *new, *aval.shape[dim + old:]),
                     out_sharding=sharding)


def _move(x: Any, source: int, target: int) -> Any:
  order = [d for d in range(x.ndim) if d != source]
  return lax.transpose(x, (*order[:target], source, *order[target:]))


def _split(x: Any, dim: int, region: Region, size: int) -> tuple[Any, Any]:
  """The full chunks of ``x``, stacked, and what is left."""
  shards, count = region.shards, region.units // size
  per_shard = core.typeof(x).shape[dim] // shards
  length = per_shard // region.units * size
  x, rest = _regroup(x, dim, 1, (shards, per_shard)), None
  if left := per_shard - count * length:
    rest = slicing.slice_in_dim(x, per_shard - left, None, axis=dim + 1)
    rest = _regroup(rest, dim, 2, [shards * left])
    x = slicing.slice_in_dim(x, 0, per_shard - left, axis=dim + 1)
  x = _move(_regroup(x, dim + 1, 1, (count, length)), dim + 1, 0)
  return _regroup(x, dim + 1, 2, [shards * length]), rest


def _join(stack: Any, rest: Any, dim: int, shards: int) -> Any:
  count, length = stack.shape[0], stack.shape[dim + 1] // shards
  x = _move(_regroup(stack, dim + 1, 1, (shards, length)), 0, dim + 1)
  x = _regroup(x, dim + 1, 2, [count * length])
  if rest is not None:
    rest = _regroup(rest, dim, 1, (shards, rest.shape[dim] // shards))
    x = lax.concatenate([x, rest], dim + 1)
  return _regroup(x, dim, 2, [shards * x.shape[dim + 1]])


def _over_chunks(region: Region, count: int, bodies: Sequence[core.Jaxpr],
                 results: Dims, args: Sequence[Any], call: Callable
                 ) -> list[Any]:
  """Runs ``call(body, in_loop, *operands)`` on each chunk, and joins them."""
  is_sliced = [d is not None for d in region.operands]
  is_sum = [d is None for d in results]
  whole, _ = partition_list(is_sliced, args)
  size = region.sizes(count)[0]
  parts = [_split(x, d, region, size)
           for x, d in zip(args, region.operands) if d is not None]

  def step(body: core.Jaxpr, in_loop: bool, sums: Any, slices: Any) -> Any:
    outs = call(body, in_loop, *merge_lists(is_sliced, whole, slices))
    ys, terms = partition_list(is_sum, outs)
    return [lax.add(s, _convert(t, s.dtype)) for s, t in zip(sums, terms)], ys

  zeros = [ad_util.zeros_like_aval(a.update(dtype=widened(a.dtype),
                                            weak_type=False))
           for a in partition_list(is_sum, _types(bodies[0].out_avals))[1]]
  sums, stacks = loops.scan(partial(step, bodies[0], True), zeros,
                            [stack for stack, _ in parts],
                            length=region.units // size)
  rests = [None] * len(stacks)
  if len(bodies) > 1:
    # Without the barrier, the last chunk could be live beside the others.
    sums, stacks, slices = lax.optimization_barrier(
        (sums, stacks, [rest for _, rest in parts]))
    sums, rests = step(bodies[1], False, sums, slices)
  dims = [d for d in results if d is not None]
  return merge_lists(is_sum, [_join(*a, region.shards)
                              for a in zip(stacks, rests, dims)], sums)


def _as_declared(region: Region, outs: Sequence[Any]) -> list[Any]:
  return [x if core.typeof(x) == a else
          lax._convert_element_type(x, a.dtype, a.weak_type)
          for x, a in zip(outs, _types(region.jaxpr.out_avals))]


def recomputing(region: Region, count: int, *args: Any) -> list[Any]:
  """The region's results. Each chunk is recomputed in the backward pass."""
  # A scan adds up the gradient of a whole operand in that operand's type.
  args = tuple(x if d is not None else _convert(x, widened(a.dtype))
               for x, d, a in zip(args, region.operands,
                                  _types(region.jaxpr.in_avals)))
  def call(body: core.Jaxpr, in_loop: bool, *xs: Any) -> list[Any]:
    def narrowed(*xs: Any) -> list[Any]:
      return core.jaxpr_as_fun(body)(
          *(_convert(x, a.dtype) for x, a in zip(xs, _types(body.in_avals))))
    jaxpr = call_axes.trace(narrowed, [core.typeof(x) for x in xs], body)
    return remat_p.bind(*xs, jaxpr=jaxpr, prevent_cse=not in_loop,
                        differentiated=False, policy=None)
  bodies = [region.body(size) for size in region.sizes(count)]
  return _as_declared(
      region, _over_chunks(region, count, bodies, region.results, args, call))


def accumulating(region: Region, count: int, bodies: Sequence[core.Jaxpr],
                 *args: Any) -> list[Any]:
  """The same, when only the first result, a scalar sum, has a derivative.

  Its gradient is taken in the same pass over the chunks, and is scaled when the
  cotangent is known, so nothing is recomputed.
  """
  call = lambda body, _, *xs: core.jaxpr_as_fun(body)(*xs)

  @custom_derivatives.custom_jvp
  def chunks(*args: Any) -> list[Any]:
    return _as_declared(
        region, _over_chunks(region, count, bodies, region.results, args, call))

  @partial(chunks.defjvp, symbolic_zeros=True)
  def chunks_jvp(primals: Any, tangents: Any) -> Any:
    varied = [type(t) is not ad_util.SymbolicZero and t.dtype != dtypes.float0
              for t in tangents]
    pick = lambda xs: partition_list(varied, xs)[1]
    outs = _over_chunks(
        region, count,
        [call_axes.trace(partial(_with_gradient, body, varied), body.in_avals,
                         body) for body in bodies],
        (*region.results, *pick(region.operands)), primals, call)
    gradients, outs = outs[len(region.results):], _as_declared(region, outs)
    zeros = [ad_util.SymbolicZero(core.typeof(x).to_tangent_aval())
             for x in outs]
    wide = widened(outs[0].dtype)
    terms = [_convert(lax.reduce_sum(lax.mul(g, _convert(t, g.dtype)),
                                     tuple(range(g.ndim))), wide)
             for g, t in zip(gradients, pick(tangents))]
    if terms:
      zeros[0] = _convert(sum(terms[1:], terms[0]), outs[0].dtype)
    return outs, zeros
  return chunks(*args)


def _with_gradient(body: core.Jaxpr, varied: Sequence[bool], *args: Any
                   ) -> list[Any]:
  fixed, primals = partition_list(varied, args)
  def loss(*primals: Any) -> Any:
    first, *rest = core.jaxpr_as_fun(body)(*merge_lists(varied, fixed, primals))
    return first, rest
  value, pullback, rest = api.vjp(loss, *primals, has_aux=True)
  return [value, *rest, *pullback(lax.full_like(value, 1))]
