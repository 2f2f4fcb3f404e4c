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

jax.config.parse_flags_with_absl()


class OrderedEffectsMemoryTest(jtu.JaxTestCase):

  def test_ordered_callback_beside_a_transfer(self):
    seen = []
    def f(x):
      jax.debug.callback(seen.append, x, ordered=True)
      return x + 1, jax.device_put(x, jax.memory.Space.Host)
    outs = jax.jit(f)(np.float32(2))
    jax.effects_barrier()
    self.assertEqual([*seen, *map(float, outs)], [2, 3, 2])
    self.assertEqual([x.sharding.memory_kind for x in outs],
                     ["device", "pinned_host"])


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
