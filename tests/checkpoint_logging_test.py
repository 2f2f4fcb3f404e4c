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
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

policies = jax.checkpoint_policies


@jtu.with_config(jax_remat3=False)
@jtu.thread_unsafe_test_class()  # Logging is global.
class CheckpointLoggingTest(jtu.JaxTestCase):

  @parameterized.product(
      [dict(policy=None, expected=r"inputs with shapes:\n  float32\[2,3\]"),
       *(dict(policy=p, expected=r"intermediates:\n(.*\n)*.*32(<host>)?\[2,2\]")
         for p in (policies.dots_saveable, policies.everything_saveable,
                   policies.offload_dot_with_no_batch_dims("device",
                                                           "pinned_host")))],
      transform=[jax.vjp, jax.linearize])
  def test_residuals_are_logged_on_request(self, policy, expected, transform):
    f = jax.checkpoint(lambda x: jnp.sin(x @ x.T), policy=policy)
    with self.assertNoLogs("jax._src.ad_checkpoint", "WARNING"):
      transform(f, jnp.ones((2, 3)))
    with (config.log_checkpoint_residuals(True),
          self.assertLogs("jax._src.ad_checkpoint", "WARNING") as logs):
      transform(f, jnp.ones((2, 3)))
    self.assertRegex("".join(logs.output), expected)


@jtu.with_config(jax_remat3=True)
class CheckpointLoggingRemat3Test(CheckpointLoggingTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
