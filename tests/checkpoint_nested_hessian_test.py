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
from jax._src import test_util as jtu
from jax.ad_checkpoint import checkpoint_name
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

X = np.linspace(0.1, 1.3, 3, dtype=np.float32)


@jtu.with_config(jax_remat3=True)
class CheckpointNestedHessianTest(jtu.JaxTestCase):

  @parameterized.parameters(jax.jacfwd, jax.jacrev)
  def test_name_saved_from_an_inner_checkpoint(self, jacobian):
    def second(wrap):
      inner = wrap(lambda x: jnp.sin(checkpoint_name(x * x, "a")))
      return jacobian(jax.grad(wrap(lambda x: jnp.sin(inner(x)).sum())))(X)
    policy = jax.checkpoint_policies.save_only_these_names("a")
    self.assertAllClose(second(lambda f: jax.checkpoint(f, policy=policy)),
                        second(lambda f: f), rtol=1e-5)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
