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
from jax._src import test_util as jtu
from jax._src.lax.control_flow.binomial import Schedule
from jax.experimental import checkify
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

jax.config.parse_flags_with_absl()
jtu.request_cpu_devices(2)

W = np.linspace(-0.6, 0.7, 9, dtype=np.float32).reshape(3, 3)
H = np.linspace(0.1, 0.5, 6, dtype=np.float32).reshape(2, 3)


def inputs(length):
  return np.sin(np.arange(length, dtype=np.float32))


def rnn(wrap=lambda step: step, **options):
  def loss(w, h, xs):
    def step(carry, x):
      h = jax.nn.relu(carry["h"] @ w + x) + jnp.tanh(carry["h"]) / 2
      h /= (1 + carry["i"] % 2).astype(h.dtype)
      return dict(h=h, i=carry["i"] + 1), (h * x, carry["i"], h)
    carry, (ys, _, _) = lax.scan(wrap(step), dict(h=h, i=0), xs, **options)
    return (carry["h"] ** 2).sum() + jnp.sin(ys.cumsum(0)).sum()
  return loss


def everything(f):
  return jax.value_and_grad(f, (0, 1, 2))


def in_w(transform):
  return lambda f: lambda w, h, xs: transform(lambda w: f(w, h, xs))(w)


def looped(f):
  return lambda w: lax.scan(lambda w, _: (w * jnp.cos(f(w)), None), w,
                            length=2)[0].sum()


TRANSFORMS = dict(
    jvp=in_w(lambda f: lambda w: jax.jvp(f, (w,), (w,))),
    linearize=in_w(lambda f: lambda w: jax.linearize(f, w)[1](w)),
    hessian=in_w(jax.hessian),
    grad_of_grad=in_w(lambda f: jax.grad(lambda w: (jax.grad(f)(w)**2).sum())),
    grad_of_jvp=in_w(lambda f: jax.grad(lambda w: jax.jvp(f, (w,), (w,))[1])),
    grad_of_vmap=in_w(lambda f: jax.grad(lambda w: jax.vmap(f)
                                         (jnp.stack([w, -w])).sum())),
    vmap_of_grad=in_w(lambda f: lambda w: jax.vmap(jax.grad(f))
                      (jnp.stack([w, -w]))),
    in_checkpoint=lambda f: everything(jax.checkpoint(f)),
    in_saving_checkpoint=lambda f: everything(
        jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable)),
    in_scan=in_w(lambda f: jax.grad(looped(f))), in_cond=in_w(
        lambda f: jax.grad(lambda w: lax.cond(w[0, 0] < 0, f, jnp.sum, w))))


@functools.cache
def fewest_advances(length, slots):
  """By trying every place for the next checkpoint."""
  if length == 1 or slots == 1:
    return length * (length - 1) // 2
  return min(k + fewest_advances(length - k, slots - 1)
             + fewest_advances(k, slots) for k in range(1, length))


@hp.settings(derandomize=True, deadline=None, database=None)
@hp.given(st.integers(1, 60), st.integers(1, 12))
def check_schedule(length, slots):
  schedule = Schedule(length, slots)
  state, marks = schedule.start()
  reversed_steps = []
  for _ in range(schedule.num_actions):
    if state.position == state.end:
      reversed_steps.append(int(state.position))
    state, store = schedule.step(state, marks, np)
    if store:
      marks[state.top] = state.position
  assert reversed_steps == list(reversed(range(length)))
  assert len(marks) <= slots
  assert schedule.num_actions == fewest_advances(length, slots) + 1


@jtu.with_config(jax_remat3=False)
class ScanCheckpointsTest(jtu.JaxTestCase):

  def assertSame(self, transform, *args, checkpoints=3, **options):
    got = jax.jit(transform(rnn(checkpoints=checkpoints, **options)))(*args)
    self.assertAllClose(got, jax.jit(transform(rnn(**options)))(*args),
                        rtol=1e-3, atol=1e-4)

  def test_schedule_is_optimal(self):
    check_schedule()

  @parameterized.parameters((0, 2), (1, 1), (7, 1), (7, 50), (23, np.int64(3)))
  def test_lengths(self, length, checkpoints):
    self.assertSame(everything, W, H, inputs(length), checkpoints=checkpoints)

  @parameterized.parameters(dict(reverse=True), dict(unroll=4),
                            dict(wrap=jax.checkpoint))
  def test_options(self, **options):
    self.assertSame(everything, W, H, inputs(13), **options)

  @parameterized.named_parameters(TRANSFORMS.items())
  def test_transformation(self, transform):
    self.assertSame(transform, W, H, inputs(9))

  @parameterized.parameters(lambda f: f, jax.checkpoint)
  def test_body_runs_as_seldom_as_possible(self, wrap):
    calls = []
    counted = jax.custom_jvp(lambda x: jax.pure_callback(
        lambda x: calls.append(1) or x, x, x))
    counted.defjvp(lambda p, t: (counted(*p), t[0]))
    loss = lambda h: lax.scan(lambda h, _: (jnp.sin(counted(h)), None), h,
                              length=40, checkpoints=4)[0].sum()
    jax.block_until_ready(jax.jit(jax.grad(wrap(loss)))(H))
    self.assertLen(calls, fewest_advances(40, 4) + 40 + 1)

  @parameterized.parameters("grad_of_vmap", "in_checkpoint", "grad_of_jvp",
                            "grad_of_grad", "in_scan")
  def test_memory_does_not_grow_with_length(self, name):
    def size(length):
      def loss(w, h, xs):
        return lax.scan(lambda h, _: (jnp.sin(h @ w), None), h, length=length,
                        checkpoints=8)[0].sum()

      step = jax.jit(TRANSFORMS[name](loss)).lower(W, np.ones((999, 3), "f"),
                                                   0.)
      return step.compile().memory_analysis().temp_size_in_bytes
    self.assertLess(size(10**5), 1.1 * size(100))

  def test_saves_n_carries(self):
    f = lambda h: lax.scan(lambda h, _: (jnp.sin(h), None), h, length=50,
                           checkpoints=4)[0]
    saved = jax.tree.leaves(jax.vjp(f, jnp.asarray(H))[1].opaque_residuals)
    self.assertEqual(sum(x.nbytes for x in saved), 4 * H.nbytes)

  def test_key_carry_and_the_reuse_checker(self):
    def loss(h, key, reuse=False, **options):
      def step(carry, _):
        key, sub = jax.random.split(carry[1])
        noise = jax.random.uniform(sub, (), H.dtype)
        return (jnp.sin(carry[0] * noise), sub if reuse else key), None
      return lax.scan(step, (h, key), length=9, **options)[0][0].sum()
    step = lambda **options: jax.jit(jax.grad(
        functools.partial(loss, **options)))(H, jax.random.key(0))
    with jax.debug_key_reuse(True):
      self.assertAllClose(step(checkpoints=2), step())
      with self.assertRaises(jax.errors.KeyReuseError):
        step(checkpoints=2, reuse=True)

  @jtu.with_explicit_mesh((2,), ("i",))
  def test_sharded_carry(self, mesh):
    args = W, jax.device_put(H, P("i")), inputs(9)
    self.assertSame(everything, *args)
    def per_shard(f):
      return everything(
          jax.shard_map(lambda *a: lax.psum(f(*a), "i"),
                        in_specs=(P(), P("i"), P()), out_specs=P()))
    self.assertSame(per_shard, *args)

  def test_not_differentiated_it_is_the_plain_scan(self):
    text = lambda **options: jax.jit(rnn(**options)).lower(
        W, H, inputs(9)).as_text()
    self.assertEqual(text(checkpoints=3), text())

  def test_effects_run_forward_and_are_refused_backward(self):
    def total(x):
      ref = jax.new_ref(jnp.zeros_like(x))
      def step(x, _):
        ref[...] += x
        return x * 2, None
      lax.scan(step, x, length=3, checkpoints=2)
      return ref[...]
    self.assertEqual(jax.jit(total)(1.), 7)
    with self.assertRaisesRegex(NotImplementedError, "checkpoints.*effects"):
      jax.grad(total)(1.)

  def test_checkify(self):
    f = lambda x: lax.scan(lambda x, _: (jnp.log(x), None), x, length=3,
                           checkpoints=2)[0]
    error, _ = checkify.checkify(f, checkify.nan_checks)(jnp.float32(2))
    self.assertIn("nan", error.get())

  @parameterized.parameters(0, -1, 2.5, "many", True)
  def test_bad_count(self, checkpoints):
    with self.assertRaisesRegex((TypeError, ValueError),
                                "checkpoints.*positive"):
      rnn(checkpoints=checkpoints)(W, H, inputs(4))

  def test_too_many_steps_are_refused(self):
    f = lambda x: lax.scan(lambda x, _: (jnp.sin(x), None), x, length=10**6,
                           checkpoints=1)[0]
    with self.assertRaisesRegex(ValueError, "Raise `checkpoints`"):
      jax.grad(f)(1.)


@jtu.with_config(jax_remat3=True)
class ScanCheckpointsRemat3Test(ScanCheckpointsTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
