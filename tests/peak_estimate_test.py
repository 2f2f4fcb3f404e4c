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

import jax
from jax import lax
from jax._src import test_util as jtu
from jax._src import test_warning_util
from jax._src.remat.model import peak, platforms
from jax._src.remat.model.device import Device
from jax._src.remat.model.footprint import Footprint
from jax._src.remat.model.graph import Graph
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

MIB = 2**20
TPU = Device(platforms.TPU)


def array(*shape):
  return jax.ShapeDtypeStruct(shape, "float32")


def step(f):
  return jax.jit(jax.grad(lambda *args: (f(*args) ** 2).sum()))


def estimate(f, *args):
  return peak.whole(step(f).trace(*args).lojax.jaxpr, TPU).peak.estimate


def arguments(mib):
  """``up`` and ``x``, whose product is a hidden buffer of ``mib``."""
  return array(8, 1024), array(mib * 256, 8)


def hidden_buffers(f, mib):
  return estimate(f, *arguments(mib)) / (mib * MIB)


def layer(activation):
  return lambda up, x: jnp.dot(activation(x @ up), up.T)


def loaded_buffers(activation, mib, waited):
  """The estimate for a layer's last product, given the activations."""
  graph = Graph(jax.make_jaxpr(layer(activation))(*arguments(mib)))
  hidden = graph.ops[-1].inputs[:1]
  profile = peak.profile(graph, TPU, [len(graph.ops) - 1], graph.outputs,
                         graph.outputs, hidden, saved=hidden if waited else ())
  return round(profile.peak.estimate / (mib * MIB))


def opaque(x):
  f = jax.custom_vjp(lambda a: jnp.tanh(a @ a.T) @ a)
  f.defvjp(lambda a: (f(a), a), lambda a, ct: (ct * a,))
  return f(x)


def from_nothing(x):
  table = jnp.cos(jnp.arange(len(x) ** 2, dtype=x.dtype).reshape(len(x), -1))
  return x * jnp.sort(table)[:, :8]


def blocks(up, x):
  for _ in range(6):
    x = x + layer(jax.nn.gelu)(up, x)
  return x


def steps(up, x, **options):
  return lax.scan(lambda x, _: (x + layer(jnp.tanh)(up, x), None), x, length=12,
                  **options)[0]


@jtu.with_config(jax_remat3=False)
class PeakEstimateTest(jtu.JaxTestCase):

  @parameterized.product(
      f=[blocks, steps, lambda *args: steps(*args, checkpoints=3),
         lambda up, x: opaque(layer(jnp.sin)(up, x)),
         lambda up, x: from_nothing(layer(jnp.sin)(up, x))], mib=[60, 200])
  def test_budget_is_met_or_warns(self, f, mib):
    policy = jax.checkpoint_policies.memory_budget(peak_bytes=mib * MIB)
    with test_warning_util.record_warnings() as warned:
      lowered = step(jax.checkpoint(f, policy=policy)).lower(*arguments(16))
    used = lowered.compile().memory_analysis().temp_size_in_bytes
    self.assertLess(used, float("inf") if warned else 1.15 * mib * MIB)
    if warned:  # The estimate errs on the safe side, within reason.
      self.assertGreater(used, 0.3 * mib * MIB)

  # No compiler for a TPU can be had, so these hold the rules found with one.

  @parameterized.named_parameters(
      ("all_on_chip", [40, 30, 20], 910),
      ("as_many_as_fit", [60, 50, 30], 910),
      ("small_ones_are_not_counted_on", [40, 4, 4], 960),
      ("crowded", [50] * 4, 1000),
      ("too_large", [200, 30], 1030))
  def test_room_on_the_chip(self, working, expected):
    footprint = Footprint.of(platforms.TPU, 1000 * MIB,
                             [n * MIB for n in working])
    self.assertEqual(footprint.estimate, expected * MIB)

  def test_gradient_of_an_activation_is_counted_in_place(self):
    gelu = jax.checkpoint(layer(jax.nn.gelu))
    self.assertEqual(int(hidden_buffers(gelu, 256)), 1)
    # Its gradient needs a sum over the product first.
    softmax = jax.checkpoint(layer(jax.nn.softmax))
    self.assertEqual(int(hidden_buffers(softmax, 256)), 2)

  def test_large_saved_softmax_leaves_a_hole(self):
    self.assertEqual(loaded_buffers(jax.nn.softmax, 256, waited=True), 2)
    self.assertEqual(loaded_buffers(jnp.exp, 256, waited=True), 1)
    self.assertEqual(loaded_buffers(jax.nn.softmax, 32, waited=True), 1)

  def test_value_that_waited_is_not_on_the_chip(self):
    self.assertEqual(loaded_buffers(jnp.exp, 32, waited=True), 1)
    self.assertEqual(loaded_buffers(jnp.exp, 32, waited=False), 0)

  def test_inside_of_a_checkpointed_scan_is_counted(self):
    def rollout(up, x):
      step = lambda x, _: (layer(jnp.sin)(up, x), None)
      return lax.scan(step, x, length=100, checkpoints=4)[0]
    self.assertBetween(hidden_buffers(rollout, 256), 1, 3)

  def test_each_checkpoint_of_a_scan_is_counted_once(self):
    def carries(checkpoints):
      def rollout(x):
        return lax.scan(lambda x, _: (jnp.sin(x), None), x, length=100,
                        checkpoints=checkpoints)[0]
      return estimate(rollout, array(256, MIB // 4)) / (256 * MIB)
    self.assertBetween(carries(24) - carries(4), 20, 24)


@jtu.with_config(jax_remat3=True)
class PeakEstimateRemat3Test(PeakEstimateTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
