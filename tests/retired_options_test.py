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

import subprocess
import sys

from absl.testing import absltest, parameterized

import jax
from jax._src import core
from jax._src import test_util as jtu
from jax.interpreters import mlir

jax.config.parse_flags_with_absl()

FLAGS = "jax_accurate_default_erfc", "jax_use_simplified_jaxpr_constants"


@jtu.thread_unsafe_test_class()  # Flags are global.
class RetiredOptionsTest(jtu.JaxTestCase):

  @parameterized.parameters(*FLAGS)
  def test_flag_warns_only_if_it_cannot_be_honored(self, flag):
    with self.assertWarnsRegex(FutureWarning, f"{flag}=False has no effect"):
      jax.config.update(flag, False)
    with self.assertNoWarnings():
      jax.config.update(flag, True)
    self.assertTrue(getattr(jax.config, flag))

  def test_flag_in_the_environment(self):
    program = (f"import os; os.environ['{FLAGS[0].upper()}'] = '0'; import jax")
    done = subprocess.run([sys.executable, "-c", program], check=True,
                          capture_output=True, text=True)
    self.assertIn("has no effect", done.stderr)

  def test_collective_rule_beside_a_lowering(self):
    prim, rule = core.Primitive("same"), lambda *_, **__: None
    prim.def_abstract_eval(lambda x: x)
    mlir.register_lowering(prim, lambda ctx, x: [x],
                           shard_map_collective_rule=rule)
    self.assertIs(core.collective_rules.pop(prim), rule)
    self.assertEqual(jax.jit(prim.bind)(3.), 3)

  def test_flax_can_look_up_pytree_types(self):
    from jax._src.tree_util import _registry
    self.assertEqual([t in _registry for t in (dict, int)], [True, False])


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
