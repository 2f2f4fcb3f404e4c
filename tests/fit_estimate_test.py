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

"""The plans that the search finds for a CPU, as they compile."""

from unittest import mock

from absl.testing import absltest, parameterized
import numpy as np

import jax
from jax._src import test_util as jtu
from jax._src.remat import plan
from jax._src.remat import target
from jax._src.remat.apply import turns
from jax._src.remat.fit.subject import Subject
from jax._src.remat.search.estimate import Estimator
from jax._src.remat.search.search import Search
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

WS = list(np.random.default_rng(0).normal(size=(6, 16, 256)).astype("f4") / 9)
X = np.random.default_rng(1).normal(size=(1024, 16)).astype("f4")
HIDDEN = 1024 * 256 * 4


def blocks(ws, x):
  for w in ws:
    x = x + jax.nn.gelu(x @ w) @ w.T
  return x


def dropout(ws, x):
  for i, w in enumerate(ws):
    is_kept = jax.random.bernoulli(jax.random.key(i), 0.9, (len(x), 256))
    x = x + jnp.where(is_kept, jnp.tanh(x @ w), 0) @ w.T
  return x


def attending(ws, x):
  x = x.reshape(2, 512, 16)
  for w in ws:
    x = x + (jax.nn.gelu(x @ w) @ w.T + jax.nn.softmax(x @ x.mT) @ x) / 9
  return x


def normalizing(ws, x):
  for w in ws:
    h = (x @ w).reshape(-1, 32)
    h = jax.nn.standardize(h, algorithm="stable").reshape(len(x), -1)
    x = x + h @ w.T / 9
  return x


def experts(ws, x):
  for w in ws:
    each = w.reshape(16, 8, 32)
    hidden = jax.nn.relu(jnp.einsum("td,deh->eth", x, each)) ** 2
    x = x + jnp.einsum("te,eth,deh->td", jax.nn.softmax(x[:, :8]), hidden, each)
  return x


def parallel_scan(ws, x):
  for w in ws[:2]:
    h = (x @ w).reshape(32, 32, 256)
    _, states = jax.lax.associative_scan(
        lambda p, q: (p[0] * q[0], p[1] * q[0] + q[1]),
        (jnp.exp(-h**2 * w[None, :1]**2), h * x[:, 0].reshape(32, 32, 1)))
    x = x + states.reshape(len(x), -1) @ w.T / 9
  return x


def recurrent(ws, x):
  cell = lambda h, drive: (jnp.tanh(h + drive.reshape(-1, 16, 16).sum(1)),) * 2
  for w in ws[:2]:
    drives = (x @ w).reshape(32, 32, 256).swapaxes(0, 1)
    x = x + jax.lax.scan(cell, x[:32], drives / 9)[1].reshape(x.shape)
  return x


def step(f):
  return jax.jit(jax.grad(lambda ws, x: (f(ws, x) ** 2).mean()))


@jtu.with_config(jax_remat3=False)
class FitEstimateTest(jtu.JaxTestCase):

  def checked_plan(self, f, buffers, chunk=True):
    subject = Subject(step(f).trace(WS, X))
    estimator = Estimator(target.Target.named("CPU"))
    found, outcome = Search(estimator, subject.frame, buffers * HIDDEN,
                            chunk=chunk).planned(subject.prepared, False)
    compiled = subject.applied(outcome.program,
                               estimator.compiler).lower().compile()
    self.assertLess(compiled.memory_analysis().temp_size_in_bytes,
                    1.1 * outcome.estimate.peak)
    self.assertAllClose(compiled(WS, X), step(f)(WS, X), atol=1e-4, rtol=1e-4)
    return found

  @parameterized.product(buffers=[6, 20], chunk=[False, True])
  def test_dropout_keeps_no_state_of_its_generator(self, buffers, chunk):
    self.checked_plan(dropout, buffers, chunk)

  @parameterized.product(f=[normalizing, experts, parallel_scan, recurrent],
                         buffers=[5, 10], chunk=[False, True])
  def test_compiler_is_held_to_the_estimate(self, f, buffers, chunk):
    # The parallel scan's inner levels are too small to be ordered otherwise.
    with mock.patch.object(turns, "_LEAST", HIDDEN // 4):
      self.checked_plan(f, buffers, chunk)

  def test_chunk_of_all_layers_is_cut_inside(self):
    chunk, inside, *_ = self.checked_plan(attending, 12).steps
    self.assertIsInstance(chunk, plan.Chunk)
    self.assertIsInstance(inside.bodies[0][0], plan.Cut)

  def test_plan_to_beat_does_not_hide_one_that_saves_rent(self):
    subject = Subject(step(blocks).trace(WS, np.tile(X, (4, 1))))
    def seconds(**options):
      return Search(Estimator(target.Target.named("CPU")), subject.frame,
                    40 * HIDDEN, **options).best(subject.prepared()).seconds
    best = seconds()
    self.assertEqual(seconds(to_beat=1.01 * best), best)


@jtu.with_config(jax_remat3=True)
class FitEstimateRemat3Test(FitEstimateTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
