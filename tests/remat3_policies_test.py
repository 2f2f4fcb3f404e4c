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
from jax._src import config
from jax._src import test_util as jtu
from jax.ad_checkpoint import checkpoint_name
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

policies = jax.checkpoint_policies
X = np.linspace(0.1, 1.3, 6, dtype=np.float32)
SAVE_ACT = policies.save_only_these_names("act")


def save_primitive(name):
  return lambda prim, *_, **__: prim.name == name


def sine_with_jvp_rule():
  f = jax.custom_jvp(lambda x: jnp.sin(x))
  f.defjvp(lambda p, t: (jnp.sin(p[0]),
                         checkpoint_name(jnp.cos(p[0]), "act") * t[0]))
  return f


def sine_with_vjp_rule(symbolic_zeros=False):
  f = jax.custom_vjp(lambda x: jnp.sin(x))
  def fwd(x):
    x = x.value if symbolic_zeros else x
    return jnp.sin(x), checkpoint_name(jnp.cos(x), "act")
  f.defvjp(fwd, lambda c, ct: (c * ct,), symbolic_zeros=symbolic_zeros)
  return f


@jtu.with_config(jax_remat3=True)
class Remat3PoliciesTest(jtu.JaxTestCase):

  def assertSavesCosine(self, f):
    y, pullback = jax.vjp(f, X)
    saved, = jax.tree.leaves(pullback.opaque_residuals)
    self.assertAllClose(saved, np.cos(X))
    self.assertAllClose(pullback(y)[0], np.cos(X) * np.sin(X))

  @parameterized.product(
      make=[sine_with_jvp_rule, sine_with_vjp_rule,
            lambda: sine_with_vjp_rule(symbolic_zeros=True)],
      hijax_rules=[False, True], wrap=[lambda f: f, jax.jit, jax.checkpoint])
  def test_name_inside_a_custom_rule(self, make, hijax_rules, wrap):
    with config.custom_jvp3(hijax_rules), config.custom_vjp3(hijax_rules):
      self.assertSavesCosine(jax.checkpoint(wrap(make()), policy=SAVE_ACT))

  def test_value_that_only_the_derivative_computes(self):
    f = jax.checkpoint(jnp.sin, policy=save_primitive("cos"))
    self.assertSavesCosine(f)
    self.assertNotIn("cos", str(jax.make_jaxpr(jax.linearize(f, X)[1])(X)))
    jtu.check_grads(f, (X,), order=2)

  def test_cotangents_stay_out_of_the_barrier_on_request(self):
    f = jax.checkpoint(jnp.sin, policy=save_primitive("cos"))
    with config.remat_barrier_no_cotangents(True):
      text = jax.jit(jax.grad(lambda x: f(x).sum())).lower(X).as_text()
    self.assertRegex(text, r"optimization_barrier %\w+ :")

  def test_hessian_through_a_custom_vjp(self):
    f = jax.custom_vjp(lambda x: jnp.sin(x))
    f.defvjp(lambda x: (jnp.sin(x), jnp.cos(x)), lambda c, ct: (c * ct,))
    hessian = lambda f: jax.hessian(lambda x: (f(x) ** 2).sum())(X)
    self.assertAllClose(hessian(jax.checkpoint(f)), hessian(jnp.sin), rtol=1e-5)

  def test_ref_that_only_remat3_can_differentiate(self):
    def f(x):
      total = jax.new_ref(jnp.zeros_like(X))
      total[...] += jnp.sin(x)
      return total[...].sum()
    g = jax.checkpoint(f, policy=save_primitive("cos"))
    self.assertAllClose(jax.grad(g)(X), np.cos(X))


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
