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

"""A use of every primitive in the planner's table, for `forced_programs.py`.

A case takes a `Scope` and an array of it, and returns any arrays. It draws its
axes, parameters and further operands from the scope.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

import jax
from jax import lax
from jax._src import ad_util
from jax._src.lax import lax as lax_internal
from jax._src.lax import linalg
from jax._src.lax import windowed_reductions
from jax._src.random import threefry2x32
from jax.ad_checkpoint import checkpoint_name, declare_axes
from jax.experimental import pallas as pl
from jax.experimental.layout import Layout, with_layout_constraint
import jax.numpy as jnp


class Case(NamedTuple):
  run: object
  rank: int  # The least that its array may have.
  has_derivative: bool
  weight: float


CASES = {}


def case(rank=0, has_derivative=True, weight=1.):
  def register(run):
    CASES[run.__name__] = Case(run, rank, has_derivative, weight)
    return run
  return register


def _functions(names):
  return [getattr(lax, name) for name in names.split()]


def _fraction(x):
  """Within the domain of every function of one real number but ``acosh``."""
  return 0.5 + 0.4 * jnp.sin(x)


def _integers(x, high):
  return (abs(jnp.sin(x)) * 97).astype("int32") % high


# Element by element.

@case(weight=8)
def smooth(s, x):
  return s.choice([jnp.sin, jnp.tanh, jnp.cos])(x)


@case(weight=8)
def arithmetic(s, x):
  y = s.like(s.choice([x.shape, x.shape, x.shape[1:], ()]))
  return s.choice([jnp.add, jnp.add, jnp.subtract, jnp.multiply])(
      *s.shuffled([x, y]))


@case(weight=3)
def unary(s, x):
  return [f(_fraction(x)) for f in s.some(5, _functions("""
      abs acos acospi asin asinh asinpi atan atanh atanpi bessel_i0e bessel_i1e
      cbrt cosh cospi digamma erf erf_inv erfc exp exp2 exp2m1 expm1 lgamma log
      log1p log2 log2p1 logistic neg one_minus_square rsqrt sinh sinpi sqrt
      square stop_gradient tan""") + [
          lambda x: lax.acosh(x + 1), lambda x: lax.tanpi(x / 4),
          lambda x: x**3, jnp.copy, lambda x: checkpoint_name(x, "x"),
          lambda x: lax.polynomial(x, [x, x, x])])]


@case(weight=2)
def binary(s, x):
  """They never tie, as there the last bit would decide the slope of ``min``."""
  x, y = _fraction(x), 0.9 * _fraction(s.like(x.shape))
  return [f(x, y) for f in s.some(3, _functions(
      "atan2 atan2pi div max min pow") + [
          ad_util.add_jaxvals, lambda x, y: lax.fma(x, y, x),
          lambda x, y: lax.fmuladd(x, y, y),
          lambda x, y: lax.clamp(y, x, y + 1),
          lambda x, y: lax.conj(lax.complex(x, y))])]


@case(has_derivative=False)
def special(s, x):
  x, y = _fraction(x), _fraction(s.like(x.shape))
  return s.choice(_functions("igamma igammac igamma_grad_a nextafter") + [
      lambda x, y: lax.betainc(x, y, x), lambda x, y: lax.zeta(x + 2, y),
      lambda x, y: lax.polygamma(1., y)])(x, y)


@case(has_derivative=False)
def rounding(s, x):
  return [f(3 * x) for f in s.some(3, _functions(
      "ceil floor is_finite round sign") + [
          lambda x: lax.reduce_precision(x, 8, 3),
          lambda x: lax.bitcast_convert_type(lax.round(x), np.uint8)])]


@case(has_derivative=False, weight=2)
def integer(s, x):
  i, j = _integers(x, 17), _integers(s.like(x.shape), 5) + 1
  ordered = lambda p: lambda i, j: p.bind(i.astype(x.dtype), j.astype(x.dtype))
  return [f(i, j) for f in s.some(4, _functions("""
      bitwise_and bitwise_or bitwise_xor eq ge gt le lt ne mulhi rem shift_left
      shift_right_arithmetic shift_right_logical""") + [
          *map(ordered, (lax.eq_to_p, lax.le_to_p, lax.lt_to_p)),
          lambda i, j: lax.clz(i) + lax.population_count(~j)])]


@case(weight=2)
def masked(s, x):
  mask = (s.like(x.shape) > 0.1 if x.ndim < 2 or s.chance(0.4) else
          jnp.tri(*x.shape[-2:], s.choice([0, 1, -2]), dtype=bool))
  return jnp.where(mask, x, s.choice([0., 0., -1.]))


@case()
def narrow(s, x):
  """Whole numbers, so that no order of sums rounds them."""
  i = (_integers(x, 3) - 1).astype(s.choice(["bfloat16", "float16", "int8"]))
  return i.sum(s.axis(i)) if i.ndim else i


# Moves.

@case(rank=2, weight=3)
def transpose(s, x):
  return x.transpose(s.shuffled(range(x.ndim)))


@case(rank=1, weight=5)
def within_blocks(s, x):
  blocks = s.split(x, d := s.axis(x))
  mix = s.choice([jax.nn.softmax, jnp.cumsum, jnp.flip])
  return mix(blocks, d + 1).reshape(x.shape)


@case(rank=1, weight=3)
def reshape(s, x):
  d = s.axis(x)
  return s.choice([
      lambda: s.split(x, d), lambda: jnp.expand_dims(x, d).squeeze(d),
      lambda: x.reshape(*x.shape[:d], -1), lambda: x.reshape(x.shape[::-1]),
      lambda: lax.reshape(x, x.shape[::-1], s.shuffled(range(x.ndim)))])()


@case(weight=3)
def broadcast(s, x):
  d, y = s.choice(range(x.ndim + 1)), s.like((s.size(),))
  return jnp.expand_dims(x, d) * y.reshape(-1, *[1] * (x.ndim - d))


@case(rank=1)
def iota(s, x):
  return x * jnp.cos(lax.broadcasted_iota(x.dtype, x.shape, s.axis(x)))


@case(rank=1, weight=2)
def window(s, x):
  n = x.shape[d := s.axis(x)]
  start = s.choice(range(min(n, 3)))
  return lax.slice_in_dim(x, start, max(n - s.choice([0, 1, 2]), start + 1),
                          s.choice([1, 1, 2, 3]), d)


@case(rank=1, weight=2)
def pad(s, x):
  config = [(0, 0, 0)] * x.ndim
  low = s.choice([0, 1, 2, -1])
  # XLA aborts on a sharded axis that is both cropped and dilated.
  config[s.axis(x)] = (low, s.choice([1, 2, 0]),
                       low >= 0 and s.choice([0, 0, 1]) or 0)
  return lax.pad(x, s.choice([x.dtype.type(0), s.like(())]), config)


@case(rank=1, weight=3)
def rearrange(s, x):
  d, y = s.axis(x), s.like(x.shape)
  return s.choice([
      lambda: jnp.concatenate([x, y, x][:s.choice([2, 3])], d),
      lambda: jnp.stack([x, y], d), lambda: jnp.unstack(x, axis=d)[:2],
      lambda: jnp.split(x, [1], d), lambda: lax.rev(x, [d]),
      lambda: jnp.roll(x, s.choice([1, -2]), d), lambda: x.repeat(2, d),
      lambda: x.at[(*[slice(None)] * d, slice(1, None))].set(
          lax.slice_in_dim(y, 0, -1, axis=d)),
      lambda: jax.image.resize(
          x, [n * (1 + (i == d)) for i, n in enumerate(x.shape)],
          s.choice(["nearest", "linear"])),
      lambda: lax.tile(x, [1 + (i == d) for i in range(x.ndim)])])()


@case(rank=1, weight=2)
def dynamic_window(s, x):
  d, at = s.axis(x), _integers(s.like(()), 5)
  part = lax.dynamic_slice_in_dim(x, at, s.choice([1, x.shape[d]]), d)
  return s.choice([part, lax.dynamic_update_slice_in_dim(
      s.like(x.shape), part, at + 1, d)])


@case(weight=4)
def several_at_once(s, x):
  f = s.choice([jax.device_put, jax.device_put, lax.optimization_barrier])
  return f((x, s.choice([x, s.pick(x.ndim), s.pick(x.ndim)])))


@case(rank=1)
def placement(s, x):
  if s.mesh:
    return s.constrained(x)
  if s.chance(0.5):
    return with_layout_constraint(x, Layout(tuple(s.shuffled(range(x.ndim)))))
  return jax.device_put(jax.device_put(x, jax.memory.Space.Host),
                        jax.memory.Space.Device)


@case(has_derivative=False, weight=0.3)
def nothing_read(s, x):
  lax.after_all(lax.create_token())
  blank = s.choice([
      lambda: lax.empty(x.shape, x.dtype),
      lambda: lax.broadcast(lax_internal.empty2(
          x.dtype, memory_space=jax.memory.Space.Device), x.shape),
      lambda: lax.rng_uniform(x.dtype.type(0), x.dtype.type(1), x.shape)])()
  return lax.dynamic_update_slice(blank, x, [0] * x.ndim)


# Reductions.

@case(rank=1, weight=6)
def mean(s, x):
  return s.choice([jnp.mean, jnp.sum])(
      x, s.some(s.choice([1, 1, 2]), range(x.ndim)), keepdims=s.chance(0.3))


@case(rank=1, weight=3)
def reduce(s, x):
  return s.choice([jnp.max, jnp.max, jnp.min, jax.nn.softmax, jax.nn.logsumexp,
                   lambda x, d: jnp.prod(1 + jnp.sin(x) / 8, d)])(x, s.axis(x))


@case(rank=1, has_derivative=False, weight=3)
def search(s, x):
  d, k = s.axis(x), s.choice([1, 2])
  x = s.choice([x, lax.round(x)])  # With ties.
  return s.choice([
      lambda: x.argmax(d), lambda: x.argmin(d), lambda: (x > 0).all(d),
      lambda: (x > 1).any(d), lambda: lax.reduce_xor(_integers(x, 9), [d]),
      lambda: lax.reduce(x, x.dtype.type(0), lambda a, b: a + b + 0 * b, [d]),
      lambda: lax.top_k(x, k, axis=d), lambda: lax.top_k(x, k),
      lambda: lax.approx_max_k(x, 1, d), lambda: lax.sort((x, -x), d)])()


@case(rank=1)
def cumulative(s, x):
  return s.choice(_functions("cumlogsumexp cummax cummin cumprod cumsum"))(
      jnp.sin(x), s.axis(x), reverse=s.chance(0.3))


@case(rank=1)
def fourier(s, x):
  return s.choice([jnp.fft.rfft, jnp.fft.fft])(x) / x.shape[-1]


def _pooling(s, x):
  d = s.axis(x)
  on = lambda n, other=1: tuple(n if i == d else other for i in range(x.ndim))
  return on(s.choice([2, 3])), on(s.choice([1, 2])), on(
      s.choice([(0, 0), (1, 1), (0, 1)]), (0, 0))


@case(rank=1, weight=2)
def pool(s, x):
  start, how = s.choice([(0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)])
  return lax.reduce_window(x, x.dtype.type(start), how, *_pooling(s, x))


@case(rank=1, has_derivative=False)
def pool_in_other_ways(s, x):
  window, zero = _pooling(s, x), x.dtype.type(0)
  maximum = lambda x: lax.reduce_window(x, zero - np.inf, lax.max, *window)
  return s.choice([
      lambda: lax.reduce_window(x, zero, lambda a, b: a + b + 0 * b, *window),
      lambda: jax.jvp(maximum, (x,), (s.like(x.shape),)),
      lambda: jax.vjp(maximum, x)[1](maximum(x)),
      lambda: windowed_reductions._select_and_scatter(
          x, lax.ge, *window, maximum(x), zero, lax.add)])()


# Matrix multiplications and convolutions.

@case(rank=1, weight=8)
def matmul(s, x):
  summed, *batch = s.some(s.choice([1, 1, 2]), range(x.ndim))
  dims = s.shuffled([summed, *batch, *[None] * s.choice([0, 1, 1, 1])])
  y = s.like(tuple(s.size() if d is None else x.shape[d] for d in dims))
  numbers = ([summed], [dims.index(summed)]), (batch, [*map(dims.index, batch)])
  if s.chance(0.5):
    x, y, numbers = y, x, tuple(pair[::-1] for pair in numbers)
  return lax.dot_general(x, y, numbers) / 4


@case(rank=1, weight=2)
def convolution(s, x):
  groups, spatial = s.choice([1, 1, 2]), s.choice([1, 1, 2])
  x = s.like((s.choice([1, 2]), *x.shape[:1], *[3] * (spatial - 1), 2 * groups))
  kernel = s.like((*[s.choice([1, 2, 3])] * spatial, 2, 2 * s.choice([1, 2])))
  each = lambda *ways: [s.choice(ways) for _ in range(spatial)]
  space = "HW"[:spatial]
  return lax.conv_general_dilated(
      x, kernel, each(1, 1, 2), each((0, 0), (1, 1), (2, 0)), each(1, 1, 1, 2),
      each(1, 1, 2), (f"N{space}C", f"{space}IO", f"N{space}C"), groups) / 4


@case()
def ragged_matmul(s, x):
  rows, inner = s.size(), s.size()
  sizes = np.array([1, 0, rows - 1 - s.chance(0.3)], np.int32)
  return lax.ragged_dot(s.like((rows, inner)), s.like((3, inner, s.size())),
                        sizes) / 4


@case(rank=1, has_derivative=False, weight=1.5)
def linear_algebra(s, x):
  b = s.like((*x.shape[:1], 3, 3))
  a = jnp.sin(b) / 4 + jnp.diag(jnp.arange(2, 8, 2, dtype=x.dtype))
  qr = lambda: linalg.geqrf(a)
  return s.choice([
      *(functools.partial(f, a) for f in (
          linalg.cholesky, linalg.hessenberg, linalg.lu, linalg.qr,
          linalg.tridiagonal, lambda a: linalg.eigh(a)[1],
          lambda a: linalg.svd(a)[1], lambda a: linalg.eig(a)[0].sum(-1),
          lambda a: jnp.linalg.trace(linalg.schur(a)[0]))),
      lambda: linalg.householder_product(*qr()), lambda: linalg.ormqr(*qr(), b),
      lambda: linalg.geqp3(a, jnp.zeros(a.shape[:-1], "int32")),
      lambda: linalg.lu_pivots_to_permutation(linalg.lu(a)[1], 3),
      lambda: linalg.symmetric_product(a, b),
      lambda: linalg.cholesky_update(jnp.triu(a[0]), b[0, 0]),
      lambda: linalg.triangular_solve(a, b, left_side=s.chance(0.5)),
      lambda: linalg.tridiagonal_solve(
          *(0 * a[..., 0] + d for d in (0, 3, 0)), b)])()


# Indexing. Some indices are out of bounds.

@case(rank=1, weight=3)
def gather(s, x):
  d, mode = s.axis(x), s.choice(["clip", "fill"])
  at = lambda shape: _integers(s.like(shape), x.shape[d] + 1)
  if s.chance(0.5):
    return jnp.take(x, at((s.size(),)), d, mode=mode, fill_value=0.5)
  return jnp.take_along_axis(x, at((*x.shape[:d], 2, *x.shape[d + 1:])), d,
                             mode, 0.5)


@case(rank=1, weight=3)
def scatter(s, x):
  at = _integers(s.like((n := s.size(),)), len(x) + 1)
  how = s.choice(["add", "add", "add", "subtract", "max", "min", "mul", "set"])
  if how in ("set", "mul"):
    at = np.array(s.some(n, range(len(x))))
  update = getattr(s.choice([x, jnp.zeros_like(x)]).at[at], how)
  return update(s.like((len(at), *x.shape[1:])), unique_indices=how == "mul",
                mode=s.choice(["drop", "clip"]))


# Random numbers.

@case(has_derivative=False, weight=6)
def random(s, x):
  impl = s.choice(["threefry2x32", "threefry2x32", "rbg", "unsafe_rbg"])
  mapped = s.choice(range(x.ndim + 1))

  def draw(seed):
    key = jax.random.key(seed, impl=impl)
    for _ in range(s.choice([0, 1, 2])):
      key = s.choice([
          lambda key: jax.random.split(key, 3)[1],
          lambda key: jax.random.fold_in(key, seed), jax.random.clone,
          lambda key: jax.random.wrap_key_data(jax.random.key_data(key),
                                               impl=impl)])(key)
    return key if s.chance(0.6) else jax.random.bits(
        key, x.shape[mapped:], s.choice(["uint32", "uint8"]))
  for _ in range(mapped):
    draw = jax.vmap(draw)
  return draw(_integers(s.like(x.shape[:mapped]), 99))


@case(has_derivative=False, weight=0.5)
def raw_bits(s, x):
  words = _integers(x, 99).astype("uint32")
  if s.chance(0.5):
    return threefry2x32.threefry2x32_p.bind(words, words, words, words + 1)
  return lax.rng_bit_generator(jnp.arange(4, dtype="uint32"), x.shape)


@case(rank=1)
def dropout(s, x):
  return x * jax.random.bernoulli(jax.random.key(s.size()), 0.7, x.shape)


# Kernels, and effects.

def _double(x):
  def body(x_ref, out_ref):
    out_ref[...] = 2 * x_ref[...]
  return pl.pallas_call(body, jax.ShapeDtypeStruct(x.shape, x.dtype),
                        interpret=True)(x)


@case(rank=1, has_derivative=False)
def kernel(s, x):
  if s.chance(0.3):
    return _double(x)
  return declare_axes(lambda a, b: (_double(jnp.sort(a)), a.T @ b / 4),
                      "n _, n _ -> n _, _ _", summed="n")(
                          s.like((len(x), s.size())), s.like((len(x), 2)))


@case(has_derivative=False, weight=0.5)
def effect(s, x):
  jax.debug.callback(functools.partial(s.log, math.prod(x.shape)), x,
                     ordered=not s.mesh and s.chance(0.5))
  return x


@case(rank=1, weight=0.5)
def reference(s, x):
  ref = jax.new_ref(x)
  ref[0] += s.like(x.shape[1:])
  return ref[...]


# Within a `shard_map`.

def collective(s, x, name):
  """Of an array that differs between the devices of this axis."""
  count = lax.axis_size(name)
  rows = jnp.broadcast_to(x, (count, *x.shape))
  if s.is_explicit and s.chance(0.5):
    parts = lambda x: lax.pcast(x, name, to="unreduced")
    return s.choice([
        lambda: lax.psum(parts(x), name),
        lambda: lax.psum_scatter(parts(rows), name),
        lambda: lax.pcast(lax.all_gather(x, name, to="reduced"), name,
                          to="varying")])()
  return s.choice([
      lambda: lax.pmean(x, name), lambda: x + lax.axis_index(name),
      lambda: lax.pmax(lax.stop_gradient(x), name),
      lambda: lax.pmin(lax.stop_gradient(x), name),
      lambda: lax.ppermute(x, name, [(i, (i + 1) % count)
                                     for i in range(count)]),
      lambda: lax.all_gather(x, name, to=s.choice(["varying", "invarying"])),
      lambda: lax.all_to_all(rows, name, 0, 0),
      lambda: lax.psum_scatter(rows, name)])()
