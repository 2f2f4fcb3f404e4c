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
import numpy as np

import jax
from jax import lax
from jax._src import config
from jax._src import test_util as jtu
from jax.experimental import checkify, io_callback
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

X = np.array([0.3, 0.7], np.float32)
ticks = []


def tick(i):
  """Gives another number each time, so that a second call would show."""
  ticks.append(int(i))
  return np.float32(len(ticks) / 7)


def logs(x, i):
  jax.debug.callback(tick, i, ordered=True)
  return jnp.sin(x)


def reads(x, i):
  scale = io_callback(tick, jax.ShapeDtypeStruct((), X.dtype), i, ordered=True)
  return jnp.sin(x * scale)


def logs_everywhere(x, i):
  with_jvp, with_vjp = jax.custom_jvp(logs), jax.custom_vjp(logs)
  with_jvp.defjvp(lambda p, t: (with_jvp(*p), 2 * jnp.cos(p[0]) * t[0]))
  with_vjp.defvjp(lambda x, i: (with_vjp(x, i), x),
                  lambda x, ct: (2 * jnp.cos(x) * ct, None))
  x = lax.cond(i % 2 == 0, jax.jit(logs), lambda x, _: x * x, x, i)
  return with_vjp(with_jvp(x, i + 10), i + 20)


def reads_everywhere(x, i):
  ref = jax.new_ref(x)
  ref[...] *= reads(x, i)
  x = lax.cond(i % 2 == 0, jax.jit(reads), lambda x, _: x * x, ref[...], i)
  x = jax.checkpoint(jnp.cos)(x)
  return lax.fori_loop(0, 2, lambda j, x: reads(x, j), x)


def loss(layer, w, checkpoints=None):
  step = lambda x, i: (layer(w * x, i), None)
  return lax.scan(step, w, jnp.arange(5), checkpoints=checkpoints)[0].sum()


def transposed(f):
  return lambda w: jax.linear_transpose(jax.linearize(f, w)[1], w)(X[0])


def twice(f):
  return jax.grad(lambda w: (jax.grad(f)(w) ** 2).sum())


@jtu.thread_unsafe_test_class()
class ScanCheckpointsEffectsTest(jtu.JaxTestCase):

  def run_once(self, f):
    ticks.clear()
    result = jax.block_until_ready(jax.jit(f)(X))
    jax.effects_barrier()
    return result, list(ticks)

  @parameterized.parameters(
      (logs_everywhere, twice, False, True),
      (logs_everywhere, jax.grad, True, False),
      (logs_everywhere, jax.grad, True, True),
      (reads_everywhere, jax.grad, False, False),
      (reads, transposed, False, False))
  def test_effects_happen_once_and_in_order(self, layer, derivative, inside,
                                            remat3):
    self.enter_context(config.remat3(remat3))
    plain = functools.partial(loss, layer)
    ours = functools.partial(plain, checkpoints=2)
    ours = jax.checkpoint(ours) if inside else ours
    got, seen = self.run_once(derivative(ours))
    want, expected = self.run_once(derivative(plain))
    self.assertEqual(seen, expected)
    self.assertAllClose(got, want, rtol=1e-4)

  def test_only_the_results_of_effects_are_stacked(self):
    def f(x):
      return lax.scan(lambda x, i: (reads_everywhere(x, i), None), x,
                      jnp.arange(50), checkpoints=2)[0]
    x = np.ones(1000, np.float32)
    saved = jax.tree.leaves(jax.eval_shape(lambda: jax.vjp(f, x)[1]))
    self.assertLess(sum(x.size for x in saved), 4 * x.size)

  def test_refs_from_outside(self):
    def f(w, **options):
      total, count, rows = map(jax.new_ref, (w, 0, jnp.stack([w] * 5)))
      def step(x, row):
        total[...] += x * row[...]
        count[...] += 1
        row[...] = x
        return jnp.sin(x * total[...] / count[...].astype(x.dtype)), None
      x, _ = lax.scan(step, w, rows, **options)
      return (x + total[...] + rows[...].sum(0)).sum(), count[...]
    got, want = (jax.jit(jax.grad(functools.partial(f, **o), has_aux=True))(X)
                 for o in (dict(checkpoints=2), {}))
    self.assertAllClose(got, want, rtol=1e-4)

  def test_counter_from_outside_the_gradient(self):
    def run(**options):
      count = jax.new_ref(jnp.float32(1))
      def step(x, _):
        count[...] += 1
        return jnp.sin(x * count[...]), None
      f = lambda x: lax.scan(step, x, length=3, **options)[0].sum()
      return jax.jit(jax.grad(f))(X), count[...]
    self.assertAllClose(run(checkpoints=2), run(), rtol=1e-4)

  def test_custom_rule_beside_a_ref_in_a_call(self):
    doubled = jax.custom_jvp(lambda x: x)
    doubled.defjvps(lambda t, *_: 2 * t)
    def f(x, **options):
      total = jax.new_ref(x)
      @jax.jit
      def step(x, _):
        total[...] += x
        return jnp.sin(doubled(x)), None
      return (lax.scan(step, x, length=3, **options)[0] + total[...]).sum()
    self.assertAllClose(jax.grad(f)(X, checkpoints=2), jax.grad(f)(X),
                        rtol=1e-4)

  def test_checkify_of_a_gradient(self):
    def checks(x, i):
      checkify.check(i < 3, "step {}", i)
      return jnp.sin(x)
    grad = jax.grad(functools.partial(loss, checks, checkpoints=2))
    self.assertIn("step 3", jax.jit(checkify.checkify(grad))(X)[0].get())


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
