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

from absl.testing import absltest, parameterized
import numpy as np

import jax
from jax import lax
from jax._src import test_util as jtu
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

policies = jax.checkpoint_policies
HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
X = np.linspace(0.1, 1.3, 12, dtype=np.float32).reshape(4, 3)
W = np.linspace(-0.5, 0.5, 45, dtype=np.float32).reshape(5, 3, 3)
CARRIES = policies.offload_inputs(lambda aval: aval.shape == X.shape)


def layer(w, carry, gated=True):
  return jnp.tanh(carry @ w) * (carry if gated else 1)


def stack(call):
  return lambda w, x: lax.scan(lambda c, w: (call(w, c), None), x, w)[0].sum()


def shapes_in(space, f):
  residuals = jax.make_jaxpr(lambda *a: jax.vjp(f, *a)[1])(W, X).out_avals
  return sorted(r.shape for r in residuals if r.memory_space == space)


@jtu.with_config(jax_remat3=False)
class OffloadInputsTest(jtu.JaxTestCase):

  @parameterized.product(
      options=[dict(offload_argnums=1), dict(offload_argnames="carry"),
               dict(policy=CARRIES)], by_keyword=[False, True])
  def test_carry_is_only_on_the_host(self, options, by_keyword):
    f = jax.checkpoint(layer, static_argnames="gated", **options)
    g = stack((lambda w, c: f(w, gated=True, carry=c)) if by_keyword else f)
    self.assertEqual(shapes_in(HOST, g), [(5, 4, 3)])
    self.assertEqual(shapes_in(DEVICE, g), [(5, 3, 3)])
    self.assertAllClose(jax.grad(g)(W, X), jax.grad(stack(layer))(W, X))

  def test_with_a_saving_policy(self):
    both = policies.save_from_both_policies(policies.dots_saveable, CARRIES)
    g = stack(jax.checkpoint(layer, policy=both))
    self.assertEqual(shapes_in(HOST, g), [(5, 4, 3)])
    self.assertEqual(shapes_in(DEVICE, g), [(5, 3, 3), (5, 4, 3)])

  def test_selection_sees_the_shape_as_written(self):
    f = jax.vmap(jax.checkpoint(layer, policy=CARRIES), (0, None))
    self.assertEqual(shapes_in(HOST, f), [(4, 3)])

  def test_outer_checkpoint_offloads_only_its_own_inputs(self):
    inner = stack(jax.checkpoint(layer, offload_argnums=1))
    g = jax.checkpoint(inner, offload_argnums=1)
    self.assertEqual(shapes_in(HOST, g), [(4, 3)])
    second = lambda f: jax.grad(lambda w: jax.grad(f)(w, X).sum())(W)
    self.assertAllClose(second(g), second(stack(layer)), atol=1e-5)

  def test_unread_input_does_not_move(self):
    f = jax.checkpoint(lambda x: 2 * x, offload_argnums=0)
    self.assertEqual(shapes_in(HOST, lambda w, x: f(x)), [])

  @parameterized.parameters(
      (dict(offload_argnames="cary"), "cary.*offload_argnames"),
      (dict(offload_argnums=3), "offload_argnums"),
      (dict(offload_argnums="carry"), "offload_argnums"),
      (dict(offload_argnames="carry", static_argnums=1), "static.*offload_arg"))
  def test_bad_option_is_named(self, options, message):
    with self.assertRaisesRegex((TypeError, ValueError), message):
      jax.checkpoint(layer, **options)(W[0], X)

  def test_select_must_be_callable(self):
    with self.assertRaisesRegex(TypeError, "select"):
      policies.offload_inputs(0)


@jtu.with_config(jax_remat3=True)
class OffloadInputsRemat3Test(OffloadInputsTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
