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
from jax.ad_checkpoint import checkpoint_name
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

policies = jax.checkpoint_policies
X = np.linspace(0.1, 1.3, 6, dtype=np.float32)
EXCEPT = policies.save_anything_except_these_names("act")


@jtu.with_config(jax_remat3=False)
class ExclusionTest(jtu.JaxTestCase):

  def saves(self, produce, policy, value):
    def f(x):
      y = checkpoint_name(produce(x), "act")
      return jnp.exp(y * y)
    y, pullback = jax.vjp(jax.checkpoint(f, policy=policy), X)
    self.assertAllClose(pullback(y), jax.vjp(f, X)[1](y), rtol=1e-5)
    return any(r.shape == X.shape and np.allclose(r, value)
               for r in jax.tree.leaves(pullback))

  @parameterized.product(
      produce=[jnp.sin, jax.jit(lambda x: jnp.sin(x)),
               lambda x: checkpoint_name(jnp.sin(x), "other"),
               lambda x: lax.cond(x[0] > 0, jnp.sin, jnp.negative, x),
               lambda x: lax.map(jnp.sin, x)],
      policy=[EXCEPT, policies.offload(EXCEPT),
              policies.save_from_both_policies(EXCEPT, policies.dots_saveable)])
  def test_name_is_excluded_and_the_rest_saved(self, produce, policy):
    self.assertFalse(self.saves(produce, policy, np.sin(X)))
    self.assertTrue(self.saves(produce, policy, np.exp(np.sin(X) ** 2)))

  def test_other_policy_can_still_save_it(self):
    both = policies.save_from_both_policies(
        EXCEPT, lambda prim, *_, **__: prim.name == "sin")
    self.assertTrue(self.saves(jnp.sin, both, np.sin(X)))

  def test_nothing_else_is_recomputed(self):
    f = jax.checkpoint(lambda x: jnp.sin(jnp.sin(x)), policy=EXCEPT)
    self.assertNotRegex(str(jax.make_jaxpr(jax.vjp(f, X)[1])(X)), " (sin|cos) ")


@jtu.with_config(jax_remat3=True)
class ExclusionRemat3Test(ExclusionTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
