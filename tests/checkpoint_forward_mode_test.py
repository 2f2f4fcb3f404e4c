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

X = np.linspace(0.1, 1.3, 6, dtype=np.float32)


def chain(x):
  return jnp.sin(checkpoint_name(jnp.sin(jnp.sin(x)), "act"))


def penalty(f):
  return lambda x: jax.jvp(f, (x,), (x,))[1].sum()


@jtu.with_config(jax_remat3=False)
class CheckpointForwardModeTest(jtu.JaxTestCase):

  @parameterized.parameters(
      (None, 0), (jax.checkpoint_policies.save_only_these_names("act"), 1))
  def test_gradient_of_a_jvp_keeps_the_checkpoint(self, policy, num_saved):
    f = penalty(jax.checkpoint(chain, policy=policy))
    _, pullback = jax.vjp(f, jnp.asarray(X))
    self.assertLen(jax.tree.leaves(pullback.opaque_residuals), num_saved)
    self.assertAllClose(jax.grad(f)(X), jax.grad(penalty(chain))(X))

  def test_zero_tangents_stay_symbolic(self):
    f = jax.checkpoint(lambda x, y: (jnp.sin(x), jnp.exp(y)))
    jaxpr = jax.make_jaxpr(lambda x: jax.jvp(lambda x: f(x, X), (x,), (x,)))(X)
    self.assertEqual(str(jaxpr).count("mul"), 1)


@jtu.with_config(jax_remat3=True)
class CheckpointForwardModeRemat3Test(CheckpointForwardModeTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
