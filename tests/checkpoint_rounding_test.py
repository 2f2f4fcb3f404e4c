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

from absl.testing import absltest

import jax
from jax._src import test_util as jtu
import jax.numpy as jnp

jax.config.parse_flags_with_absl()


@jtu.with_config(jax_remat3=False)
class CheckpointRoundingTest(jtu.JaxTestCase):

  def test_each_saved_result_is_rounded_before_its_first_use(self):
    def f(x):
      a, b = jnp.split(x, 2)
      return jnp.sin(a) * jnp.sin(b)
    g = jax.checkpoint(f, policy=lambda prim, *_, **__: prim.name == "split")
    jaxpr = jax.make_jaxpr(lambda x: jax.vjp(g, x))(jnp.ones(4, jnp.bfloat16))
    self.assertEqual([eqn.primitive.name for eqn in jaxpr.eqns[:4]],
                     ["split", "reduce_precision", "reduce_precision", "sin"])


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
