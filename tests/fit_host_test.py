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

"""Steps whose weights and state are on the host, whatever wraps the update."""

from absl.testing import absltest, parameterized
import numpy as np
import optax

import jax
from jax import lax
from jax._src import test_util as jtu
from jax._src.planner.backends.gpu import Gpu
from jax._src.planner.driver.traced_step import TracedStep
from jax._src.planner.transforms import plan
from jax._src.planner.transforms import steps
from jax._src.planner.transforms import stream
from jax.ad_checkpoint import fit_memory, init_on_host
import jax.extend
import jax.numpy as jnp

from fit_programs import assert_same, normal

jax.config.parse_flags_with_absl()

ADAM = optax.adamw(1e-2)


def loss(params, x):
  layer = lambda x, w: (x + jnp.tanh(x @ w), None)
  return (lax.scan(layer, x @ params["first"], params["layers"])[0]**2).mean()


def in_micro_batches(params, x):
  def add(total, x):
    return jax.tree.map(jnp.add, total, jax.grad(loss)(params, x)), None
  return lax.scan(add, jax.tree.map(jnp.zeros_like, params),
                  x.reshape(2, -1, x.shape[1]))[0]


def training(optimizer):
  def step(params, state, x):
    updates, state = optimizer.update(jax.grad(loss)(params, x), state, params)
    return optax.apply_updates(params, updates), state
  return step


def weights():
  return dict(first=normal(0, 8, 64), layers=normal(1, 16, 64, 64) / 8)


def kinds(tree):
  return {x.sharding.memory_kind for x in jax.tree.leaves(tree) if x.ndim}


class HostTest(jtu.JaxTestCase):

  @parameterized.named_parameters(
      ("accumulated", optax.MultiSteps(ADAM, 2)),
      ("skipped", optax.apply_if_finite(ADAM, 3)),
      ("nested", optax.apply_if_finite(optax.MultiSteps(optax.chain(
          optax.clip_by_global_norm(0.1), ADAM), 2), 3)))
  @jax.numpy_dtype_promotion("standard")
  def test_training_agrees_with_the_plain_step(self, optimizer):
    plain = jax.jit(training(optimizer))
    want = weights(), optimizer.init(weights())
    got = init_on_host(weights), init_on_host(optimizer.init, weights())
    fitted = fit_memory(jax.jit(training(optimizer), donate_argnums=(0, 1)),
                        "2 MiB", host_bytes="8 MiB")
    for i in range(5):
      x = normal(i, 4, 8)
      if i == 2 and hasattr(want[1], "last_finite"):
        x *= np.nan
      want, got = plain(*want, x), fitted(*got, x)
    self.assertEqual(kinds(got), {"pinned_host"})
    self.assertTrue(np.isfinite(got[0]["layers"]).all())
    assert_same(jax.tree.map(np.asarray, got), want)

  def test_branch_with_a_while_loop_is_not_run(self):
    def step(x, ok):
      grow = lambda: lax.while_loop(lambda y: y[0] < 8, lambda y: 2 * y, x)
      return lax.cond(ok, grow, lambda: x + 1)
    zeros = init_on_host(lambda: jnp.zeros(4))
    self.assertArraysEqual(fit_memory(jax.jit(step), "1 MiB")(zeros, False),
                           np.ones(4, "float32"))

  def test_streamed_loop_keeps_the_results(self):
    args = weights(), normal(2, 4, 8)
    step = TracedStep(jax.jit(in_micro_batches).trace(*args), [0, 1])
    program = step.prepared()
    scan, = (op for op in program.ops if op.bodies)
    values = stream.constants(program, scan) + stream.carries(scan)
    self.assertLen(values, 4)
    program = steps.rewritten(program, [
        plan.Stream(scan.name, tuple(v.name for v in values))])
    self.assertEqual([x.on_host for x in program.op_named[scan.name].inputs],
                     [True] * 4 + [False])
    # XLA for a GPU would drop zeros that were sent to the host whole.
    self.assertFalse(any(v.on_host for op in program.ops for v in op.outputs
                         if op.primitive == "remat_transfer"))
    got = step.running(Gpu().lowered(program, step.frame, True))
    assert_same(jax.tree.map(np.asarray, jax.jit(jax.extend.core.jaxpr_as_fun(
        got.jaxpr))(*init_on_host(weights).values(), args[1])),
                in_micro_batches(*args))


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
