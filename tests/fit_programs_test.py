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

"""What fills the device need not be inside a gradient, or be activations."""

from absl.testing import absltest, parameterized
import numpy as np

import jax
from jax import lax
from jax._src import test_util as jtu
from jax.ad_checkpoint import declare_axes, fit_memory
from jax.experimental import pallas as pl
from jax.experimental.custom_partitioning import custom_partitioning
import jax.numpy as jnp

from fit_programs import CASES, assert_same, mlp, needs, normal, weights

jax.config.parse_flags_with_absl()
jtu.request_cpu_devices(2)

MIB = 2**20


def size(tree):
  return sum(x.nbytes for x in jax.tree.leaves(tree))


def training(scanned=True, clips=False, **options):
  """A step with momentum and a tied weight, its state and its batch."""
  def loss(params, x):
    block = lambda h, w: (h + jnp.tanh(h @ w[0]) @ w[1], None)
    h = x @ params["tied"]
    if scanned:
      h, _ = lax.scan(block, h, params["layers"])
    for w in () if scanned else params["layers"]:
      h, _ = block(h, w)
    return ((h @ params["tied"].T - x) ** 2).mean()

  def step(state, x):
    params, moments = state
    grads = jax.grad(loss)(params, x)
    norm = jnp.sqrt(sum((g * g).sum() for g in jax.tree.leaves(grads)))
    scale = jnp.minimum(0.01 / norm, 1) if clips else 1
    moments = jax.tree.map(lambda m, g: 0.9 * m + scale * g, moments, grads)
    return (jax.tree.map(lambda p, m: p - m / 9, params, moments),
            moments), norm

  layers = [(normal(i, 64, 256), normal(i + 99, 256, 64) / 4)
            for i in range(12)]
  params = dict(tied=normal(0, 16, 64), layers=jax.tree.map(
      lambda *ws: jnp.stack(ws), *layers) if scanned else layers)
  return (jax.jit(step, **options),
          (params, jax.tree.map(jnp.zeros_like, params)), normal(7, 4, 16))


def three_steps(step, state, x):
  state = jax.tree.map(
      lambda a: jax.device_put(a, a.sharding, may_alias=False), state)
  for _ in range(3):
    state, norm = step(state, x)
  return state, norm


def on_host(tree):
  return jax.tree.map(lambda a: jax.device_put(
      a, a.sharding.with_memory_kind("pinned_host")), tree)


def distances(a, b):
  return (a * a).sum(1)[:, None] + (b * b).sum(1)[None] - 2 * a @ b.T


@jax.grad
def chamfer(a, b):
  d = distances(a, b)
  return d.min(0).mean() + d.min(1).mean()


@jax.grad
def contrastive(a, b):
  return sum(jnp.diag(jax.nn.log_softmax(99 * a @ b.T, axis)).sum()
             for axis in (0, 1))


@jax.grad
def without_the_diagonal(a, b):
  return jnp.exp(a @ b.T).at[jnp.diag_indices(len(a))].set(0).var()


@jax.grad
def through_sinkhorn(a, b):
  cost = 50 * distances(a, b)
  def step(g, _):
    f = -jax.nn.logsumexp(g[None] - cost, 1)
    return -jax.nn.logsumexp(f[:, None] - cost, 0), None
  return (lax.scan(step, 0 * b[:, 0], length=3)[0] ** 2).sum()


def unrolled_sinkhorn(a, b):
  kernel, v = jnp.exp(-50 * distances(a, b)), jnp.ones(len(b))
  for _ in range(6):
    v = 1 / (kernel.T @ (1 / (kernel @ v)))
  return v


def mutual_neighbors(a, b):
  d = distances(a, b)
  return d.argmin(0), d.argmin(1)


class Base(jtu.JaxTestCase):

  def assertFits(self, step, limit, *args):
    self.assertGreater(needs(step, *args), 1.2 * limit)
    fitted = fit_memory(step, limit)
    self.assertLessEqual(needs(fitted, *args), limit)
    assert_same(fitted(*args), step(*args))

  def error(self, step, limit, *args, **options):
    with self.assertRaises(jax.errors.MemoryLimitError) as caught:
      fit_memory(step, limit, **options)(*args)
    return caught.exception


class ProgramsTest(Base):

  @parameterized.named_parameters(CASES.items())
  def test_fits_near_its_rewrite_by_hand(self, case):
    plain, by_hand, args = case()
    self.assertFits(jax.jit(plain), 1.25 * needs(jax.jit(by_hand), *args),
                    *args)

  @parameterized.named_parameters(
      (f.__name__, f) for f in (chamfer, contrastive, without_the_diagonal,
                                through_sinkhorn, unrolled_sinkhorn,
                                mutual_neighbors))
  def test_matrix_that_is_read_along_both_axes(self, f):
    self.assertFits(jax.jit(f), MIB, normal(0, 1024, 4), normal(1, 1024, 4))

  def test_maximum_over_the_only_long_axis(self):
    loss = lambda ws, points: (mlp(ws, points).max(0) ** 2).sum()
    self.assertFits(jax.jit(jax.grad(loss)), MIB, weights(3, 64, 256),
                    64 * normal(2, 4096, 3))

  def test_dropout_draws_the_same_mask(self):
    def loss(qkv, key):
      p = jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", *qkv[:2]))
      keep = jax.random.bernoulli(key, np.float32(0.9), p.shape)
      return jnp.sin(jnp.where(keep, p, 0) @ qkv[2]).sum()
    self.assertFits(jax.jit(jax.grad(loss)), MIB, normal(0, 3, 16, 128, 4),
                    jax.random.key(1))

  def test_region_is_cut_along_two_axes(self):
    def loss(q, k):
      return (jax.nn.softmax(jnp.einsum("hqd,hkd->hqk", q, k)) @ k).std()
    # One query of all heads is too much, and so are all queries of one.
    q, k = normal(0, 8, 8, 1), normal(1, 8, 2**14, 1)
    self.assertFits(jax.jit(loss), k.nbytes * 3 // 2, q, k)

  @parameterized.parameters("pallas", "sharding_rule")
  def test_kernel_with_declared_axes(self, how):
    def pallas(x):
      def kernel(x_ref, y_ref):
        y_ref[...] = jnp.cumsum(x_ref[...], 1)
      return pl.pallas_call(kernel, jax.ShapeDtypeStruct(x.shape, x.dtype),
                            interpret=True)(x)
    kernel = declare_axes(pallas, "rows _ -> rows _")
    if how == "sharding_rule":
      kernel = custom_partitioning(pallas)
      kernel.def_partition(None, sharding_rule="rows n -> rows n",
                           need_replication_factors=("n",))
    self.assertFits(jax.jit(lambda x: kernel(x @ x.T).max(1)), MIB,
                    normal(0, 1024, 4))

  def test_error_names_the_value_and_what_stops_its_chunks(self):
    error = self.error(jax.jit(lambda x: jnp.sort((x @ x.T).ravel())[99]), MIB,
                       normal(0, 1024, 8))
    self.assertRegex(str(error), r"(1024,1024|1048576).*programs_test.py:\d+.*"
                     "stop at `sort`")
    self.assertNotRegex(str(error), "host|onate")


class StateTest(Base):

  @parameterized.parameters((True, False), (True, True), (False, False))
  def test_gradients_are_never_all_there(self, scanned, clips):
    step, state, x = training(scanned, clips, donate_argnums=0)
    limit = size(state) + size(state[0]) // 2
    fitted = fit_memory(step, limit)
    self.assertLessEqual(needs(fitted, state, x), limit)
    assert_same(three_steps(fitted, state, x), three_steps(step, state, x))

  def test_state_that_is_not_donated_is_kept_and_the_error_says_so(self):
    step, state, x = training()
    error = self.error(step, size(state) * 3 // 2, state, x)
    self.assertRegex(str(error), "Donate `state")
    before = jax.tree.map(np.array, state)
    assert_same(fit_memory(step, error.least_bytes)(state, x), step(state, x))
    self.assertAllClose(state, before, rtol=0, atol=0)

  @parameterized.parameters(True, False)
  def test_moments_on_the_host(self, scanned):
    step, state, x = training(scanned, donate_argnums=0)
    limit = size(state[0]) * 3 // 2
    self.assertRegex(str(self.error(step, limit, state, x)),
                     r"keep `state\[1\]` .* on the host.*pinned_host")
    moved = state[0], on_host(state[1])
    fitted = fit_memory(step, limit)
    got = three_steps(fitted, moved, x)
    assert_same(got, three_steps(step, state, x))
    self.assertEqual(*(jax.tree.map(lambda a: a.sharding.memory_kind, s)
                       for s in (got[0], moved)))
    self.assertEqual(fitted.report(moved, x).host_bytes, size(state[1]))
    self.assertRegex(str(self.error(step, limit, moved, x, host_bytes=MIB)),
                     "over `host_bytes`")

  def test_frozen_weights_on_the_host(self):
    def loss(adapter, frozen, x):
      layer = lambda h, w: (jnp.tanh(h @ w.astype(h.dtype) + h @ adapter), None)
      return lax.scan(layer, x, frozen)[0].sum()
    args = normal(0, 64, 64), normal(1, 32, 64, 64), normal(2, 4, 64)
    fitted = fit_memory(jax.jit(jax.grad(loss)), args[1].nbytes // 3)
    got = fitted(args[0], on_host(args[1]), args[2])
    assert_same(got, jax.grad(loss)(*args))
    self.assertEqual(got.sharding.memory_kind, "device")


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
