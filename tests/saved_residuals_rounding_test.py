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
from jax._src.ad_checkpoint import saved_residuals
import jax.numpy as jnp

jax.config.parse_flags_with_absl()


def rounded(x, mantissa_bits=7):
  return lax.reduce_precision(x, 8, mantissa_bits)


@jtu.with_config(jax_remat3=False)
class SavedResidualsRoundingTest(jtu.JaxTestCase):

  @parameterized.named_parameters(
      ("value_and_copy", lambda x: x * rounded(x)),
      ("two_copies", lambda x: rounded(x) * rounded(x, 5)),
      ("copy_of_a_literal", lambda x: x * rounded(0.3)))
  def test_each_residual_is_listed(self, f):
    x = jnp.ones(3)
    listed = [aval.shape for aval, _ in saved_residuals(f, x)]
    saved = jax.eval_shape(lambda x: jax.vjp(f, x)[1], x)
    self.assertCountEqual(listed, [r.shape for r in jax.tree.leaves(saved)])


@jtu.with_config(jax_remat3=True)
class SavedResidualsRoundingRemat3Test(SavedResidualsRoundingTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
