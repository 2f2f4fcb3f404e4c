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
import numpy as np

import jax
from jax._src import test_util as jtu
from jax.ad_checkpoint import checkpoint_name
import jax.numpy as jnp
from jax.scipy.sparse.linalg import gmres

jax.config.parse_flags_with_absl()

X = np.linspace(0.1, 1.3, 4, dtype=np.float32)


@jtu.with_config(jax_remat3=False)
class CheckpointTransposeTest(jtu.JaxTestCase):

  def test_linear_transpose(self):
    f = lambda x: jnp.cumsum(checkpoint_name(jnp.sin(X) * x, "act"))
    for g in jax.checkpoint(f), jax.checkpoint(jax.checkpoint(f)):
      self.assertAllClose(jax.linear_transpose(g, X)(X),
                          jax.linear_transpose(f, X)(X))

  def test_gradient_through_gmres(self):
    def loss(wrap, d):
      matvec = wrap(lambda x: (2 + d) * x + 0.1 * jnp.roll(x, 1))
      return gmres(matvec, X)[0].sum()
    self.assertAllClose(jax.grad(loss, 1)(jax.checkpoint, X),
                        jax.grad(loss, 1)(lambda f: f, X), rtol=1e-4)

  def test_checkpointed_jvp_rule(self):
    f = jax.custom_jvp(lambda x: jnp.sin(x))
    f.defjvp(jax.checkpoint(lambda p, t: (jnp.sin(p[0]), jnp.cos(p[0]) * t[0])))
    jtu.check_grads(f, (X,), order=2)


@jtu.with_config(jax_remat3=True)
class CheckpointTransposeRemat3Test(CheckpointTransposeTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
