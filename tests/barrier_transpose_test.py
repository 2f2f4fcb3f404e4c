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
from jax import lax
from jax._src import test_util as jtu
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

X = np.linspace(0.1, 1.3, 4, dtype=np.float32)


class BarrierTransposeTest(jtu.JaxTestCase):

  def test_constant_stays_constant(self):
    f = lambda t: jnp.multiply(*lax.optimization_barrier((X, t)))
    self.assertAllClose(jax.linear_transpose(f, X)(X), (X * X,))

  @parameterized.product(remat3=[False, True], jit=[False, True])
  def test_transpose_of_a_checkpoints_pullback(self, remat3, jit):
    def pushed(f):
      pullback = jax.vjp(f, X)[1]
      transposed = jax.linear_transpose(
          jax.jit(lambda ct: pullback(ct)) if jit else pullback, X)
      return transposed((X,))
    f = lambda x: jnp.sin(jnp.cumsum(jnp.sin(x)) * x)
    with jtu.global_config_context(jax_remat3=remat3):
      self.assertAllClose(pushed(jax.checkpoint(f)), pushed(f), rtol=1e-5)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
