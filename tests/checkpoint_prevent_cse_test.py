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
from jax._src import test_util as jtu
import jax.numpy as jnp

jax.config.parse_flags_with_absl()


@jtu.with_config(jax_remat3=False)
class CheckpointPreventCseTest(jtu.JaxTestCase):

  @parameterized.product(flags=[(True, True), (True, False), (False, False)])
  def test_inner_checkpoint_that_gets_residuals(self, flags):
    f = lambda x, w: jnp.sin(x @ w).sum()
    g = jax.checkpoint(jax.checkpoint(f, prevent_cse=flags),
                       policy=jax.checkpoint_policies.dots_saveable)
    x = jnp.full((2, 2), 0.3)
    self.assertAllClose(jax.jit(jax.grad(g, (0, 1)))(x, x),
                        jax.grad(f, (0, 1))(x, x))


@jtu.with_config(jax_remat3=True)
class CheckpointPreventCseRemat3Test(CheckpointPreventCseTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
