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
from jax._src.remat.model import peak
from jax._src.remat.model.footprint import Footprint
from jax._src.remat.model.graph import Graph
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

MIB = 2**20


def array(*shape):
  return jax.ShapeDtypeStruct(shape, "float32")


def estimate(f, *args):
  step = jax.jit(jax.grad(lambda *args: (f(*args) ** 2).sum()))
  return peak.estimate(step.trace(*args).lojax.jaxpr)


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
  profile = peak.profile(graph, [len(graph.ops) - 1], graph.outputs, hidden,
                         saved=hidden if waited else ())
  return round(profile.busiest.estimate / (mib * MIB))


@jtu.with_config(jax_remat3=False)
class PeakEstimateTest(jtu.JaxTestCase):

  @parameterized.named_parameters(
      ("all_on_chip", [40, 30, 20], 910),
      ("as_many_as_fit", [60, 50, 30], 910),
      ("small_ones_are_not_counted_on", [40, 4, 4], 960),
      ("crowded", [50] * 4, 1000),
      ("too_large", [200, 30], 1030))
  def test_room_on_the_chip(self, working, expected):
    footprint = Footprint.of(1000 * MIB, [n * MIB for n in working])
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
