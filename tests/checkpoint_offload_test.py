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

import pickle

from absl.testing import absltest, parameterized
import numpy as np

import jax
from jax import lax
from jax._src import test_util as jtu
from jax.ad_checkpoint import Offloadable, checkpoint_name
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

jax.config.parse_flags_with_absl()
jtu.request_cpu_devices(2)

policies = jax.checkpoint_policies
HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
X = np.linspace(0.1, 1.3, 12, dtype=np.float32).reshape(4, 3)
SAVE = policies.save_only_these_names("act")
OFFLOAD = policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[], names_which_can_be_offloaded=["act"],
    offload_src="device", offload_dst="pinned_host")


def tag(x):
  return checkpoint_name(x, "act")


def wave(x):
  return jnp.sin(tag(jnp.sin(x)))


def repeat(step, x):
  return lax.scan(lambda c, _: (step(c), None), x, length=5)[0]


def branched(x):
  return lax.cond(x[0, 0] > 0, wave, jnp.cos, x)


def grad(f):
  return jax.grad(lambda x: jnp.real(f(x)).sum())


def shapes_in(space, f, x=X):
  residuals = jax.make_jaxpr(lambda x: jax.vjp(f, x)[1])(x).out_avals
  return sorted(r.shape for r in residuals if r.memory_space == space)


@jtu.with_config(jax_remat3=False)
class CheckpointOffloadTest(jtu.JaxTestCase):

  def assertOffloads(self, f, shapes, policy=OFFLOAD, x=X):
    g = jax.checkpoint(f, policy=policy)
    self.assertEqual(shapes_in(HOST, g, x), shapes)
    for stage in jax.jit, lambda f: f:
      self.assertAllClose(stage(grad(g))(x), grad(f)(x), atol=1e-5, rtol=1e-5)
    return g

  @parameterized.parameters(
      (wave, (4, 3)), (branched, (4, 3)), (jax.jit(wave), (4, 3)),
      (jax.vmap(wave), (4, 3)), (jax.checkpoint(wave), (4, 3)),
      (lambda x: repeat(wave, x), (5, 4, 3)))
  def test_second_derivatives(self, f, shape):
    g = self.assertOffloads(f, [shape])
    self.assertAllClose(jax.jit(grad(grad(g)))(X), grad(grad(f))(X), atol=1e-5)

  def test_primitive_with_several_outputs(self):
    def policy(prim, *_, **__):
      return prim.name == "split" and Offloadable("device", "pinned_host")
    self.assertOffloads(lambda x: jnp.multiply(*jnp.split(x, 2)), [(2, 3)] * 2,
                        policy)

  def test_complex_value(self):
    z = X.astype(np.complex64) * np.complex64(1 + 0.5j)
    self.assertOffloads(wave, [(4, 3)], x=z)
    self.assertOffloads(wave, [], SAVE, x=z)

  def test_key(self):
    def f(x):
      key = tag(jax.random.fold_in(jax.random.key(0), 1))
      return jnp.sin(x * jax.random.uniform(key, x.shape, x.dtype))
    self.assertOffloads(f, [()])

  def test_value_already_on_the_host(self):
    scale = jax.device_put(X, HOST)
    f = lambda x: jnp.sin(x * jax.device_put(tag(scale), DEVICE))
    g = self.assertOffloads(f, [(4, 3)])
    self.assertNotIn("remat_transfer", str(jax.make_jaxpr(grad(g))(X)))

  def test_token_is_left_alone(self):
    def f(x):
      return jnp.sin(lax.optimization_barrier((x, lax.create_token()))[0])
    self.assertOffloads(f, [(4, 3)],
                        policies.offload(policies.everything_saveable))

  @parameterized.parameters(lambda f: f, jax.jit)
  def test_rounds_as_a_saved_value_does(self, wrap):
    x = jnp.linspace(1, 2, 64).astype(jnp.bfloat16)
    f = lambda x: jnp.sin(wrap(lambda x: tag(x * x))(x).astype("float32") * 50)
    def forward(policy):
      return jax.jit(lambda x: jax.vjp(jax.checkpoint(f, policy=policy), x))(x)
    self.assertArraysEqual(forward(OFFLOAD)[0], forward(SAVE)[0])

  @jtu.with_explicit_mesh((2,), ("i",))
  def test_shard_map(self, mesh):
    per_shard = jax.shard_map(in_specs=P("i"), out_specs=P("i"))
    x = jax.device_put(X, P("i"))
    self.assertOffloads(per_shard(wave), [(4, 3)], x=x)
    inside = per_shard(jax.checkpoint(wave, policy=OFFLOAD))
    self.assertAllClose(grad(inside)(x), grad(wave)(x))

  def test_value_is_not_also_kept_on_the_device(self):
    g = self.assertOffloads(lambda x: x * jnp.sin(tag(x)) * x, [(4, 3)])
    self.assertEqual(shapes_in(DEVICE, g), [])

  def test_loop_invariant_moves_once(self):
    self.assertOffloads(
        lambda x: repeat(lambda c: jnp.sin(c * tag(jnp.sin(x))), x), [(4, 3)])

  def test_unread_value_does_not_move(self):
    g = jax.checkpoint(lambda x: tag(jnp.sin(x)) + 1, policy=OFFLOAD)
    self.assertNotIn("<host>", str(jax.make_jaxpr(grad(g))(X)))

  @parameterized.parameters("cuda", "tpu")
  def test_lowering_places_the_value(self, platform):
    traced = jax.jit(grad(jax.checkpoint(wave, policy=OFFLOAD))).trace(X)
    self.assertIn("pinned_host",
                  traced.lower(lowering_platforms=(platform,)).as_text())

  @parameterized.parameters(48, np.int64(48), 48.)
  def test_small_values_stay_on_the_device(self, min_bytes):
    policy = policies.offload(SAVE, min_bytes=min_bytes)
    self.assertEqual(pickle.loads(pickle.dumps(policy)), policy)
    g = self.assertOffloads(lambda x: wave(x) * wave(x.sum(0, keepdims=True)),
                            [(4, 3)], policy)
    self.assertIn((1, 3), shapes_in(DEVICE, g))

  @parameterized.parameters(-1, "1M", float("nan"), True)
  def test_bad_min_bytes(self, min_bytes):
    with self.assertRaisesRegex((TypeError, ValueError), "min_bytes"):
      policies.offload(SAVE, min_bytes=min_bytes)

  @parameterized.parameters(lambda f: f, jax.jit, jax.checkpoint)
  def test_second_derivative_of_a_forward_name(self, wrap):
    name = jax.ad_checkpoint.checkpoint_name_fwd
    wave = lambda x: jnp.sin(name(jnp.sin(x), "act"))
    policy = jax.checkpoint_policies.save_and_offload_only_these_names(
        names_which_can_be_saved=[], names_which_can_be_offloaded=["act"],
        offload_src="device", offload_dst="pinned_host")
    f = jax.checkpoint(wrap(wave), policy=policy)
    self.assertAllClose(jax.grad(jax.grad(f))(1.), jax.grad(jax.grad(wave))(1.))


@jtu.with_config(jax_remat3=True)
class CheckpointOffloadRemat3Test(CheckpointOffloadTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
