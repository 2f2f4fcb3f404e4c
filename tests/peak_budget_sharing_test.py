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

import functools

from absl.testing import absltest, parameterized
import hypothesis as hp
import hypothesis.strategies as st
import numpy as np

import jax
from jax import lax
from jax._src import hijax
from jax._src import test_util as jtu
from jax._src.remat.ir import jaxprs
from jax._src.remat.plan import tradeoff
from jax.ad_checkpoint import checkpoint_name
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

X = np.cos(np.arange(128, dtype=np.float32)).reshape(16, 8)
AMPLE = jax.checkpoint_policies.memory_budget(peak_bytes=2**30)


def weights(depth):
  values = np.sin(np.arange(depth * 256, dtype=np.float32))
  return values.reshape(depth, 8, 32) / 4


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def scale_tangent(scale, x):
  return x
scale_tangent.defjvp(lambda scale, p, t: (p[0], scale * t[0]))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def scale_cotangent(scale, x):
  return x
scale_cotangent.defvjp(lambda scale, x: (x, None),
                       lambda scale, _, ct: (scale * ct,))


def closure_in_jvp(n, x):
  f = jax.custom_jvp(lambda x: x)
  f.defjvp(lambda p, t: (p[0], n * t[0]))
  return f(x)


def closure_in_jvps(n, x):
  f = jax.custom_jvp(lambda x: x)
  f.defjvps(lambda t, ans, x: n * t)
  return f(x)


def times_residual(residual, ct):
  return residual * ct,


def closure_in_fwd(n, x):
  f = jax.custom_vjp(lambda x: x)
  f.defvjp(lambda x: (x, jnp.float32(n)), times_residual)
  return f(x)


def closure_in_gradient(n, x):
  return jax.custom_gradient(lambda x: (x, lambda ct: n * ct))(x)


class ScaleTangent(hijax.HiPrim):

  def __init__(self, aval, scale):
    self.in_avals, self.out_aval, self.params = (aval,), aval, dict(scale=scale)
    super().__init__()

  def expand(self, x):
    return x

  def jvp(self, primals, tangents):
    return self(*primals), self.scale * tangents[0]

  lin, linearized = hijax.linearize_from_jvp
  vjp_fwd, vjp_bwd_retval = hijax.vjp_from_jvp


# Each is `f(n, x)`: layers with another `n` differ in that alone.
ALIKE = dict(
    literal=lambda n, x: x * n,
    bfloat16=lambda n, x: (x.astype(jnp.bfloat16) * n).astype(x.dtype),
    folded_key=lambda n, x: x * jax.random.uniform(
        jax.random.fold_in(jax.random.key(0, impl="rbg"), n)),
    relu=lambda n, x: jax.nn.relu(x),
    batched_relu=lambda n, x: jax.vmap(jax.nn.relu)(x),
    named=lambda n, x: checkpoint_name(x, "hidden"),
    same_primitive=lambda n, x: ScaleTangent(jax.typeof(x), 2.)(x),
    same_jvp=lambda n, x: scale_tangent(2., x),
    same_vjp=lambda n, x: scale_cotangent(2., x),
    same_loop=lambda n, x: lax.scan(
        lambda h, row: (jnp.sin(h + row),) * 2, x[0], x)[1])
UNLIKE = dict(
    power=lambda n, x: x ** n,
    table=lambda n, x: x * np.full(32, n, np.float32),
    in_jit=lambda n, x: jax.jit(lambda x: x * n)(x),
    in_loop=lambda n, x: lax.map(lambda row: row * n, x),
    in_branch=lambda n, x: lax.cond(x[0, 0] < 9, lambda: x * n, lambda: x),
    primitive=lambda n, x: ScaleTangent(jax.typeof(x), n)(x),
    static_jvp=scale_tangent, static_vjp=scale_cotangent,
    array_jvp=lambda n, x: scale_tangent(np.full(32, n, np.float32), x),
    closure_in_jvp=closure_in_jvp, closure_in_jvps=closure_in_jvps,
    closure_in_fwd=closure_in_fwd, closure_in_gradient=closure_in_gradient)
LAYERS = ALIKE | UNLIKE


def stack(layers):
  def model(ups, x):
    for i, (name, n) in enumerate(layers):
      up = ups[i]
      x = x + LAYERS[name](n, jnp.tanh(x @ up)) @ up.T / 9
    return x
  return model


def gradient(f):
  return jax.jit(jax.grad(lambda *args: jnp.sin(f(*args)).sum(), (0, 1)))


@jtu.with_config(jax_remat3=False, jax_numpy_rank_promotion="allow")
class SharingTest(jtu.JaxTestCase):

  def assertSameGradient(self, layers, transform=lambda f: f, policy=AMPLE):
    model, args = stack(layers), (weights(len(layers)), X)
    self.assertAllClose(
        gradient(transform(jax.checkpoint(model, policy=policy)))(*args),
        gradient(transform(model))(*args), rtol=1e-2, atol=1e-2)

  @parameterized.parameters(*LAYERS)
  def test_each_layer_keeps_its_own_derivative(self, name):
    self.assertSameGradient([(name, n) for n in (1, 2, 3, 2)])

  @parameterized.parameters("relu", "static_jvp", "static_vjp",
                            "closure_in_jvps")
  def test_rules_are_told_apart_after_batching(self, name):
    def batched(f):
      return lambda ups, x: jax.vmap(f, (None, 0))(ups, x.reshape(2, 8, 8))
    self.assertSameGradient([(name, n) for n in (1, 2, 3, 2)], batched)

  @jtu.ignore_warning(message="No plan")
  def test_random_stacks(self):
    @hp.settings(derandomize=True, deadline=None, database=None, max_examples=5)
    @hp.given(st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=2),
              st.lists(st.integers(1, 3), min_size=2, max_size=4),
              st.integers(0, 60))
    def check(names, numbers, activations):
      policy = jax.checkpoint_policies.memory_budget(
          peak_bytes=activations * X.nbytes, chunk=False)
      self.assertSameGradient([(name, n) for n in numbers for name in names],
                              policy=policy)
    check()

  def trace(self, name, depth, policy=AMPLE):
    model = stack([(name, n) for n in range(1, depth + 1)])
    return gradient(jax.checkpoint(model, policy=policy)).trace(
        weights(depth), X).jaxpr

  @parameterized.parameters(*ALIKE, "static_vjp", "closure_in_jvp", "in_jit")
  @jtu.thread_unsafe_test()
  def test_repeated_layers_are_solved_once(self, name):
    def solves(depth):
      with absltest.mock.patch.object(tradeoff, "solve",
                                      wraps=tradeoff.solve) as solve:
        self.trace(name, depth)
      return solve.call_count
    self.assertEqual(solves(12), solves(6))

  @parameterized.product(name=list(ALIKE), peak_bytes=(0, 2**30))
  @jtu.ignore_warning(message="No plan")
  def test_repeated_layers_are_differentiated_once(self, name, peak_bytes):
    policy = jax.checkpoint_policies.memory_budget(peak_bytes=peak_bytes,
                                                   chunk=False)
    def distinct_products(depth):
      return sum(eqn.primitive.name == "dot_general"
                 for eqn in jaxprs.all_eqns(self.trace(name, depth, policy)))
    self.assertLess(distinct_products(24), 24)

  def test_linear_part_is_split_again_for_other_unknowns(self):
    def transposed(wrap):
      def tangent(x):  # Linear in what was a primal when it was first split.
        f = wrap(lambda ups: sum(x @ jnp.tanh(u) @ jnp.sin(u.T) for u in ups))
        return jax.linearize(f, weights(3))[1](weights(3)[::-1])
      return jax.jit(jax.linear_transpose(tangent, X))(X)
    self.assertAllClose(
        transposed(functools.partial(jax.checkpoint, policy=AMPLE)),
        transposed(lambda f: f), rtol=1e-4, atol=1e-4)

  def test_layers_keep_their_names(self):
    def model(ups, x):
      for i, up in enumerate(ups):
        with jax.named_scope(f"layer{i}"):
          x = x + jnp.tanh(x @ up) @ up.T
      return x
    # For a CPU, each segment is a call, and only the call has the layer's name.
    policy = jax.checkpoint_policies.memory_budget(
        peak_bytes=42 * X.nbytes, chunk=False, platform="gpu")
    hlo = gradient(jax.checkpoint(model, policy=policy)).lower(
        list(weights(24)), X).compile().as_text()
    recomputed = [x for x in hlo.splitlines() if "rematted_computation" in x]
    for i in range(24):
      self.assertIn(f"layer{i}", "".join(recomputed))


@jtu.with_config(jax_remat3=True)
class SharingRemat3Test(SharingTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
