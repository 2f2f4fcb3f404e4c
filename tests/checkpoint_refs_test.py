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

X = np.float32(0.3)


def read(ref, x):
  return jnp.sin(x * ref[...])


def read_and_write(ref, x):
  y = read(ref, x)
  ref[...] += 1
  return read(ref, y)


def in_a_while_loop(ref, x):
  def step(total):
    ref[...] += 1
    return total + ref[...]
  return jnp.sin(x * lax.while_loop(lambda total: total < 6, step, X))


BODIES = dict(
    read=read, write=read_and_write, while_loop=in_a_while_loop,
    jit=jax.jit(read_and_write), checkpoint=jax.checkpoint(read_and_write),
    cond=lambda ref, x: lax.cond(x > 0, read_and_write, read, ref, x),
    scan=lambda ref, x: lax.scan(lambda x, _: (read_and_write(ref, x), None), x,
                                 length=3)[0])


@jtu.with_config(jax_remat3=False)
class CheckpointRefsTest(jtu.JaxTestCase):

  def assertSameAsPlain(self, body, transform=jax.grad, **ref_options):
    def run(wrap):
      ref = jax.new_ref(jnp.float32(2), **ref_options)
      def loss(x):
        y = wrap(lambda x: body(ref, x))(x)
        ref[...] += 1
        return y
      return jax.jit(transform(loss))(X), ref[...]
    self.assertAllClose(run(jax.checkpoint), run(lambda f: f), rtol=1e-5)

  @parameterized.product(body=list(BODIES), grad=[True, False])
  def test_read_as_in_the_forward_pass_and_written_once(self, body, grad):
    self.assertSameAsPlain(BODIES[body], grad=grad)

  def test_second_derivative(self):
    self.assertSameAsPlain(read_and_write, lambda f: jax.grad(jax.grad(f)))

  def test_ref_that_carries_a_tangent(self):
    def loss(wrap, x):
      ref = jax.new_ref(x * 2)
      def f(x):
        ref[...] = jnp.sin(ref[...] * x)
        return ref[...] * x
      return wrap(f)(x) * ref[...]
    self.assertAllClose(jax.grad(loss, 1)(jax.checkpoint, X),
                        jax.grad(loss, 1)(lambda f: f, X))

  def test_branch_whose_only_result_is_a_write(self):
    def loss(wrap, x):
      ref = jax.new_ref(x * 2)
      def write():
        ref[...] = jnp.sin(ref[...] * x)
      wrap(lambda: lax.cond(x > 0, write, lambda: None))()
      return ref[...]
    self.assertAllClose(jax.grad(loss, 1)(jax.checkpoint, X),
                        jax.grad(loss, 1)(lambda f: f, X))

  def test_pullback_can_be_called_twice(self):
    ref = jax.new_ref(jnp.float32(2))
    _, pullback = jax.vjp(jax.checkpoint(lambda x: read_and_write(ref, x)), X)
    self.assertEqual(pullback(X), pullback(X))

  def test_ref_that_is_only_written_is_not_saved(self):
    ref = jax.new_ref(jnp.zeros(100))
    def f(x):
      ref[...] += 1
      return jnp.sin(x)
    _, pullback = jax.vjp(jax.checkpoint(f), X)
    self.assertNotIn((100,), map(np.shape, jax.tree.leaves(pullback)))

  def test_backward_rule_writes_to_the_ref_itself(self):
    stash = jax.custom_vjp(lambda ref, x: x)
    def backward(ref, ct):
      ref[...] = ct
      return None, ct
    stash.defvjp(lambda ref, x: (x, ref), backward)
    ref = jax.new_ref(jnp.float32(0))
    f = jax.checkpoint(lambda ref, x: 3 * stash(ref, jnp.sin(x)))
    jax.grad(f, 1)(ref, jnp.float32(1))
    self.assertEqual(ref[...], 3)


@jtu.with_config(jax_remat3=True)
class CheckpointRefsRemat3Test(CheckpointRefsTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
