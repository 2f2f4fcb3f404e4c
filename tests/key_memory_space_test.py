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

import jax
from jax._src import test_util as jtu

jax.config.parse_flags_with_absl()


class KeyMemorySpaceTest(jtu.JaxTestCase):

  def test_type_is_the_same_inside_and_outside_jit(self):
    to_host = lambda key: jax.device_put(key, jax.memory.Space.Host)
    key = jax.random.key(0)
    self.assertEqual(jax.typeof(to_host(key)),
                     jax.make_jaxpr(to_host)(key).out_avals[0])
    self.assertEqual(jax.typeof(key).memory_space, jax.memory.Space.Device)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
