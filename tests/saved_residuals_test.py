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
from jax.ad_checkpoint import checkpoint_name, print_saved_residuals
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

policies = jax.checkpoint_policies


def wave(x):
  return jnp.sin(checkpoint_name(jnp.sin(x @ x), "act"))


def loop(f):
  return lambda x: lax.scan(lambda c, _: (f(c), None), x, length=5)[0]


def branch(f):
  return lambda x: lax.cond(x[0, 0] > 0, f, jnp.negative, x)


@jtu.with_config(jax_remat3=False)
class SavedResidualsTest(jtu.JaxTestCase):

  def listing(self, f, *args):
    with jtu.capture_stdout() as output:
      print_saved_residuals(f, jnp.eye(3), *args)
    return output()

  @parameterized.product(
      [dict(policy=policies.save_only_these_names("act"), what="named 'act'"),
       dict(policy=policies.dots_saveable, what="output of dot_general")],
      wrap=[lambda f: f, jax.jit, loop, branch, lambda f: loop(branch(f))])
  def test_offloaded_value(self, policy, what, wrap):
    f = jax.checkpoint(wrap(wave), policy=policies.offload(policy))
    self.assertRegex(self.listing(f),
                     rf"<host>.* {what} from .*residuals_test.py:\d+.*\(wave\)")

  def test_named_result_of_a_jit(self):
    f = jax.checkpoint(jax.jit(wave),
                       policy=policies.save_only_these_names("act"))
    self.assertIn("output of jitted function 'wave', named 'act' from",
                  self.listing(f))

  def test_offloaded_input(self):
    f = loop(jax.checkpoint(wave, offload_argnums=0))
    self.assertIn("<host>[5,3,3] named 'x'", self.listing(f))

  @parameterized.parameters("sin", True, 0.5, jnp.float32)
  def test_static_argument(self, mode):
    f = jax.checkpoint(lambda x, m: jnp.sin(x) if m else x, static_argnums=1)
    self.assertRegex(self.listing(f, mode), r"\[3,3\] from the argument x")

  def test_number_is_still_traced_when_it_can_be(self):
    listing = self.listing(lambda x, y: x[0, 0] + lax.sin(y), 2.)
    self.assertIn("output of cos", listing)


@jtu.with_config(jax_remat3=True)
class SavedResidualsRemat3Test(SavedResidualsTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
