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

"""Tests with Flax, which no topic may import: it needs the last of them."""

from absl.testing import absltest
from flax import nnx
import numpy as np

import jax
from jax.ad_checkpoint import fit_memory


class FlaxTest(absltest.TestCase):

  def test_advice_on_frozen_weights_can_be_followed_from_outside(self):
    model = nnx.Linear(512, 512, rngs=nnx.Rngs(0))
    x = jax.random.normal(jax.random.key(0), (2, 512))
    library = lambda: nnx.jit(lambda model, x: model(x))
    with self.assertRaisesRegex(jax.errors.MemoryLimitError,
                                "returns 1.0 MiB .* unchanged.*graph_updates"):
      fit_memory(library(), "1.5 MiB")(model, x)
    with nnx.set_graph_updates(False):
      step = library()
    np.testing.assert_allclose(fit_memory(step, "1.5 MiB")(model, x), model(x),
                               atol=1e-5)


if __name__ == "__main__":
  absltest.main()
