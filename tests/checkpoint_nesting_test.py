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

import re

from absl.testing import absltest

import jax
from jax._src import test_util as jtu
import jax.numpy as jnp

jax.config.parse_flags_with_absl()


def lowered(depth):
  f = jax.named_scope("innermost")(jnp.sin)
  for _ in range(depth):
    f = jax.checkpoint(lambda x, f=f: jnp.sin(f(x)))
  return jax.jit(jax.grad(f)).lower(1.).as_text(debug_info=True)


@jtu.with_config(jax_remat3=False)
class CheckpointNestingTest(jtu.JaxTestCase):

  def test_name_stack_grows_gently(self):
    longest = lambda text: max(map(len, re.findall(r'loc\("([^"]*)"', text)))
    self.assertLess(longest(lowered(10)), 4 * longest(lowered(5)))

  def test_scope_is_kept(self):
    self.assertRegex(lowered(3), r"rematted_computation.*innermost.*cos")


@jtu.with_config(jax_remat3=True)
class CheckpointNestingRemat3Test(CheckpointNestingTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
