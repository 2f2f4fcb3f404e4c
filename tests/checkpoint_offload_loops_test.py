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

from absl.testing import absltest, parameterized
import hypothesis as hp
import hypothesis.strategies as st
import numpy as np

import jax
from jax import lax
from jax._src import test_util as jtu
from jax.ad_checkpoint import checkpoint_name
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

jax.config.parse_flags_with_absl()
jtu.request_cpu_devices(2)

X = np.linspace(-1, 1, 20, dtype=np.float32).reshape(4, 5)
OFFLOAD = jax.checkpoint_policies.offload(
    jax.checkpoint_policies.save_only_these_names("act"))


def layer(x):
  scale = checkpoint_name(jnp.cos(x).mean(), "act")
  return jnp.sin(checkpoint_name(x, "act") + 1) * scale + x / 2


def loop(f, length=3, **options):
  return lambda x: lax.scan(lambda c, _: (f(c), None), x, length=length,
                            **options)[0]


def optional(f):
  return lambda x: lax.cond(x.sum() > 2, lambda x: x * .9, f, x)


WRAPPERS = {
    "scan": loop, "cond": optional, "jit": jax.jit,
    "reverse": lambda f: loop(f, 2, reverse=True),
    "unroll": lambda f: loop(f, unroll=2),
    "either": lambda f: lambda x: lax.cond(x.sum() > 3, loop(f, 2), f, x),
    "vmap": lambda f: lambda x: jax.vmap(f)(x[None])[0],
}


def nest(names, f):
  for name in reversed(names):
    f = WRAPPERS[name](f)
  return f


def grad(f):
  return jax.jit(jax.grad(lambda x: f(x).sum()))


@hp.settings(derandomize=True, deadline=None, max_examples=8, database=None)
@hp.given(st.lists(st.sampled_from(sorted(WRAPPERS)), min_size=2, max_size=4),
          st.integers(0, 4))
def check_gradient_is_unchanged(names, depth):
  inner = jax.checkpoint(nest(names[depth:], layer), policy=OFFLOAD)
  np.testing.assert_allclose(grad(nest(names[:depth], inner))(X),
                             grad(nest(names, layer))(X), rtol=1e-3, atol=1e-5)


@jtu.with_config(jax_remat3=False)
class OffloadLoopsTest(jtu.JaxTestCase):

  def test_gradient_is_unchanged(self):
    check_gradient_is_unchanged()

  @parameterized.parameters(
      (("scan", "scan"), {"1x1x4x5xf32", "1x3xf32"}),
      (("scan", "cond"), {"1x4x5xf32", "3xf32"}),
      (("cond", "unroll"), {"1x4x5xf32", "3xf32"}),
      (("scan", "cond", "jit", "scan"), {"1x1x4x5xf32", "1x3xf32"}),
      (("scan", "scan", "scan"), {"1x1x3x4x5xf32", "1x3x3xf32"}))
  def test_sizes_that_move(self, names, expected):
    f = nest(names, jax.checkpoint(layer, policy=OFFLOAD))
    text = grad(f).trace(X).lower(lowering_platforms=("tpu",)).as_text()
    moved = re.findall(r'annotate_device_placement.*-> tensor<(\w+)>', text)
    self.assertEqual(set(moved), expected)
    self.assertNotRegex(text, r"stablehlo.case[^\n]*\n[^}]*pinned_host")

  def test_second_derivative(self):
    names = "scan", "cond", "scan"
    f = nest(names, jax.checkpoint(layer, policy=OFFLOAD))
    self.assertAllClose(grad(grad(f))(X), grad(grad(nest(names, layer)))(X),
                        rtol=1e-3, atol=1e-4)

  def test_ordered_callback(self):
    ticks = []
    def ticking(x):
      jax.debug.callback(ticks.append, x[0, 0], ordered=True)
      return layer(x)
    def run(f):
      ticks.clear()
      result = grad(loop(loop(f), 2))(X)
      jax.effects_barrier()
      return result, ticks[:6]  # Recomputation may run it again.
    self.assertAllClose(run(jax.checkpoint(ticking, policy=OFFLOAD)),
                        run(ticking), rtol=1e-4, atol=1e-5)

  @parameterized.parameters("cond", "either", "scan scan cond")
  def test_per_example_gradients(self, names):
    def per_example(f):
      return jax.vmap(grad(nest(names.split(), f)))(np.stack([X, X + 1]))
    self.assertAllClose(per_example(jax.checkpoint(layer, policy=OFFLOAD)),
                        per_example(layer), rtol=1e-3, atol=1e-4)

  def test_branch_not_taken_gives_no_nan(self):
    root = lambda x: jnp.sin(checkpoint_name(jnp.sqrt(x), "act"))
    def second(wrap):
      f = wrap(lambda x: lax.cond(x > 0, root, layer, x))
      return grad(jax.vmap(jax.grad(f)))(np.float32([-1, 0, 1]))
    self.assertAllClose(second(jax.checkpoint(policy=OFFLOAD)),
                        second(lambda f: f), rtol=1e-5)

  @parameterized.parameters("shard_map", "jit")
  @jtu.with_explicit_mesh((2,), ("i",))
  def test_one_value_moves_through_a_sharded_call(self, kind, mesh):
    call, moves = dict(
        shard_map=(jax.shard_map(in_specs=P("i"), out_specs=P("i")), "2x5"),
        jit=(lambda f: jax.jit(f, in_shardings=P("i")), "4x5"))[kind]
    x = jax.device_put(X, P("i"))
    model = lambda f: grad(loop(call(loop(f))))
    offloaded = model(jax.checkpoint(layer, policy=OFFLOAD))
    text = offloaded.trace(x).lower(lowering_platforms=("tpu",)).as_text()
    self.assertRegex(text, f"annotate_device_placement.*<1x1x{moves}xf32>")
    self.assertAllClose(offloaded(x), model(layer)(x), rtol=1e-4, atol=1e-5)

  @jtu.with_explicit_mesh((2,), ("i",))
  def test_sharded(self, mesh):
    x = jax.device_put(X, P("i"))
    per_shard = jax.shard_map(in_specs=P("i"), out_specs=P("i"))
    for model in (lambda f: loop(optional(loop(f))),
                  lambda f: per_shard(loop(optional(loop(f)))),
                  lambda f: loop(loop(per_shard(f)))):
      self.assertAllClose(grad(model(jax.checkpoint(layer, policy=OFFLOAD)))(x),
                          grad(model(layer))(x), rtol=1e-4, atol=1e-5)


@jtu.with_config(jax_remat3=True)
class OffloadLoopsRemat3Test(OffloadLoopsTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
