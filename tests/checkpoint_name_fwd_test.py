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
from jax._src import config
from jax._src import test_util as jtu
from jax.ad_checkpoint import checkpoint_name_fwd
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

SAVE = jax.checkpoint_policies.save_only_these_names("act")
OFFLOAD = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[], names_which_can_be_offloaded=["act"],
    offload_src="device", offload_dst="pinned_host")


def wave(x):
  return jnp.sin(checkpoint_name_fwd(jnp.sin(x), "act"))


@jtu.with_config(jax_remat3=False)
class CheckpointNameFwdTest(jtu.JaxTestCase):

  @parameterized.product(policy=[SAVE, OFFLOAD],
                         wrap=[lambda f: f, jax.jit, jax.checkpoint])
  def test_gradient_outside_a_rule(self, policy, wrap):
    f = jax.checkpoint(wrap(wave), policy=policy)
    self.assertAllClose(jax.grad(f)(1.), jax.grad(wave)(1.))
    if policy is SAVE:  # checkpoint_offload_test.py has the other.
      self.assertAllClose(jax.grad(jax.grad(f))(1.),
                          jax.grad(jax.grad(wave))(1.))

  def test_inside_a_rule_nothing_is_recomputed(self):
    sin = jax.custom_vjp(lambda x: jnp.sin(x))
    sin.defvjp(lambda x: (jnp.sin(x), checkpoint_name_fwd(jnp.cos(x), "act")),
               lambda c, ct: (c * ct,))
    with config.custom_vjp3(True):
      f = jax.checkpoint(sin, policy=SAVE)
      self.assertNotIn("cos", str(jax.make_jaxpr(jax.vjp(f, 1.)[1])(1.)))
      jtu.check_grads(f, (1.,), order=2, modes=["rev"])


@jtu.with_config(jax_remat3=True)
class CheckpointNameFwdRemat3Test(CheckpointNameFwdTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
