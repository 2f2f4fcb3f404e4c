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
from jax.ad_checkpoint import checkpoint_name
import jax.numpy as jnp

jax.config.parse_flags_with_absl()


@jtu.with_config(jax_remat3=False)
class CheckpointComplexTest(jtu.JaxTestCase):

  @parameterized.named_parameters(
      ("product", jax.checkpoint_policies.dots_saveable),
      ("name", jax.checkpoint_policies.save_only_these_names("act")))
  def test_saved_complex_value(self, policy):
    f = lambda z: jnp.abs(jnp.sin(checkpoint_name(z @ z, "act"))).sum()
    z = jnp.full((2, 2), 0.3 + 0.2j, jnp.complex64)
    self.assertAllClose(jax.jit(jax.grad(jax.checkpoint(f, policy=policy)))(z),
                        jax.grad(f)(z))


@jtu.with_config(jax_remat3=True)
class CheckpointComplexRemat3Test(CheckpointComplexTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
