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

from functools import partial

from absl.testing import absltest, parameterized
import hypothesis as hp
import hypothesis.strategies as st
import numpy as np

import jax
from jax import lax
from jax._src import core
from jax._src import test_util as jtu
from jax._src.remat.ir import axes, call_axes, chunks
import jax.numpy as jnp

jax.config.parse_flags_with_absl()


def with_rule(tangent):
  f = jax.custom_jvp(jnp.sin)
  f.defjvp(lambda p, t: (f(*p), tangent(*p, *t)))
  return f


def window(reducer, init):
  return lambda x: lax.reduce_window(x, init, reducer, (1, 2, 1), (1, 1, 1),
                                     "VALID")


def rows(x):
  return (np.arange(x.size).reshape(x.shape) * 7 % x.shape[2]).astype("int32")


# Each makes the operands of one equation from a three-dimensional array, and
# says how many axes it has.
CASES = dict(
    sin=(lax.sin, 3), select=(lambda x: lax.select(rows(x) > 0, x, -x), 3),
    broadcast_operand=(lambda x: lax.add(x, x[:1]), 3),
    broadcast=(lambda x: lax.broadcast_in_dim(x, (4, *x.shape), (1, 2, 3)), 4),
    transpose=(lambda x: lax.transpose(x, (2, 0, 1)), 3),
    merge=(lambda x: lax.collapse(x, 0, 2), 2),
    part=(lambda x: lax.reshape(x, (2, x.shape[0] // 2, *x.shape[1:])), 3),
    squeeze=(lambda x: lax.squeeze(x[:, :1], [1]), 2),
    stack=(lambda x: jnp.stack([x, -x], 1), 3),
    unstack=(lambda x: jnp.unstack(x, axis=1), 2),
    concatenate=(lambda x: lax.concatenate([x, -x], 1), 2),
    split=(lambda x: lax.split(x, (1, x.shape[2] - 1), 2), 2),
    tile=(lambda x: lax.tile(x, (1, 2, 1)), 2),
    pad=(lambda x: lax.pad(x, 0.5, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]), 2),
    slice=(lambda x: lax.slice_in_dim(x, 1, None, axis=1), 2),
    dynamic_slice=(lambda x: lax.dynamic_slice_in_dim(x, 1, 2, 2), 2),
    rev=(lambda x: lax.rev(x, [0]), 2), sort=(lambda x: lax.sort(x, 1), 2),
    top_k=(lambda x: lax.top_k(x, 2), 2),
    iota=(lambda x: lax.broadcasted_iota(x.dtype, x.shape, 1), 2),
    sum=(lambda x: lax.reduce_sum(x, (0, 2)), 3),
    **{f.__name__: (partial(f, axes=(1,)), 2)
       for f in (lax.reduce_max, lax.reduce_min, lax.reduce_prod)},
    **{f.__name__: (lambda x, f=f: f(x > 0, (1,)), 2)
       for f in (lax.reduce_and, lax.reduce_or)},
    **{f.__name__: (partial(f, axis=1, index_dtype="int32"), 2)
       for f in (lax.argmax, lax.argmin)},
    **{f.__name__: (partial(f, axis=1), 2) for f in (
        lax.cumsum, lax.cumprod, lax.cummax, lax.cummin, lax.cumlogsumexp)},
    window_sum=(window(lax.add, 0.), 2),
    window_max=(window(lax.max, -np.inf), 2),
    window_min=(window(lax.min, np.inf), 2),
    dot=(lambda x: lax.dot_general(x, -x, (((0,), (0,)), ((2,), (2,)))), 4),
    conv=(lambda x: lax.conv(x, x[..., :2], (1,), "SAME"), 3),
    take=(lambda x: x.at[rows(x)[0] % 2].get(mode="clip"), 4),
    take_along=(lambda x: jnp.take_along_axis(x, rows(x), 2), 3),
    jit=(jax.jit(lambda x: x - x.mean(1, keepdims=True)), 2),
    checkpoint=(jax.checkpoint(lambda x: x * jnp.cumsum(x, 0)), 2),
    cond=(lambda x: lax.cond(True, jnp.sin, lambda x: x[::-1], x), 2),
    scan=(lambda x: lax.scan(lambda c, r: (c * r, c + r), x[0], x), 2),
    scan_that_swaps=(lambda x: lax.scan(
        lambda c, _: (c.swapaxes(1, 2), None), x[:, :4, :4], length=3)[0], 1),
    custom_jvp=(with_rule(lambda x, t: jnp.cos(x) * t), 3),
    rule_mixes=(with_rule(lambda x, t: t - t.mean(0, keepdims=True)), 2),
    custom_vjp=(jax.custom_gradient(lambda x: (x, lambda ct: ct)), 0))


def last_equation(f, x):
  """It, as a jaxpr of its own, and its operands."""
  whole = jax.make_jaxpr(f)(x)
  eqn = whole.eqns[-1]
  args = core.jaxpr_as_fun(
      whole.replace(outvars=eqn.invars,
                    debug_info=whole.debug_info.with_unknown_names()))(x)
  eqn = eqn.replace(invars=[core.Var(v.aval) for v in eqn.invars],
                    outvars=[core.Var(v.aval) for v in eqn.outvars])
  return core.Jaxpr((), eqn.invars, eqn.outvars, [eqn],
                    debug_info=whole.debug_info.with_unknown_names()), args


def region_of(jaxpr, axis, shards=1):
  lengths = [v.aval.shape[d] for v, d in zip(
      [*jaxpr.invars, *jaxpr.outvars], axis.operands + axis.results)
             if d is not None]
  units = int(np.gcd.reduce([*lengths, axis.units]))
  return chunks.Region(jaxpr, {0: axis}, axis.operands, axis.results, shards,
                       units // shards)


def with_gradient(f, args):
  def run(*args):
    outs, pullback = jax.vjp(f, *args)
    return outs, [g for g in pullback([
        jnp.cos(y) if y.dtype == "float32" else np.zeros(y.shape, jax.float0)
        for y in outs]) if g.dtype == "float32"]
  return jax.jit(run, compiler_options=dict(
      xla_backend_optimization_level=0))(*args)


@jtu.with_config(jax_numpy_rank_promotion="allow")
class ChunkedRegionsTest(jtu.JaxTestCase):

  @parameterized.named_parameters((k, *v) for k, v in CASES.items())
  def test_axes_against_the_whole_primitive(self, f, num_axes):
    @hp.settings(derandomize=True, deadline=None, database=None, max_examples=1)
    @hp.given(st.randoms(use_true_random=False), st.permutations([4, 6, 10]))
    def check(random, shape):
      x = np.random.default_rng(0).normal(size=shape).astype("float32")
      jaxpr, args = last_equation(f, x)
      found = call_axes.of(jaxpr.eqns[0])
      self.assertLen(found, num_axes)
      regions = [region_of(jaxpr, axis, random.choice([2, 1]))
                 for axis in found]
      count = random.choice([3, 2, 5])
      got = with_gradient(lambda *a: [
          y for r in regions for y in chunks.recomputing(r, count, *a)], args)
      want = with_gradient(
          lambda *a: core.jaxpr_as_fun(jaxpr)(*a) * len(regions), args)
      self.assertAllClose(got, want, rtol=1e-4, atol=1e-4)
    check()

  def test_every_rule_has_a_case(self):
    x = np.ones((4, 6, 10), "float32")
    tested = {eqn.primitive.name for f, _ in CASES.values()
              for eqn in jax.make_jaxpr(f)(x).eqns}
    self.assertEmpty(set(axes.RULES) - set(axes.ELEMENTWISE) - tested)

  def test_elementwise_primitives_keep_elements_apart(self):
    x = np.linspace(0.1, 0.9, 12, dtype="float32").reshape(4, 3)
    tested = 0
    for name in axes.ELEMENTWISE:
      f = getattr(lax, name, None) or getattr(lax, f"bitwise_{name}", None)
      for args in [x], [x, x[::-1]], [rows(x[None])[0]] * 2, [x, x, x]:
        try:
          want = jax.eval_shape(f, *args)
        except (TypeError, ValueError, AttributeError):
          continue
        want, half = f(*args), f(*(a[2:] for a in args))
        self.assertAllClose(half, want[2:], rtol=1e-5)
        tested += 1
        break
    self.assertGreater(tested, 50)

  def test_gradient_in_the_same_pass(self):
    x, y = np.random.default_rng(0).normal(size=(2, 7)).astype("float32")
    jaxpr, _ = last_equation(lambda x: lax.dot(x, x), x)
    region = region_of(jaxpr, *call_axes.of(jaxpr.eqns[0]))
    bodies = [region.body(size) for size in region.sizes(3)]
    chunked = lambda *a: chunks.accumulating(region, 3, bodies, *a)[0]
    for order in jax.grad, jax.hessian, lambda f: jax.jacrev(jax.grad(f)):
      self.assertAllClose(*(order(lambda x, f=f: jnp.sin(f(x * x, x * y)))(x)
                            for f in (chunked, lax.dot)), rtol=1e-4, atol=1e-5)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
