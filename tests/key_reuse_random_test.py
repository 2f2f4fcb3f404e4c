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

import functools
import os

from absl.testing import absltest, parameterized
import hypothesis as hp
import hypothesis.strategies as st
import numpy as np

import jax
from jax import lax, random
from jax._src import config
from jax._src import test_util as jtu
from jax.ad_checkpoint import checkpoint_name
from jax.errors import KeyReuseError
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

NUM_PROGRAMS = int(os.environ.get("JAX_NUM_RANDOM_PROGRAMS", 6))
X = np.array([0.3, 0.9], np.float32)
policies = jax.checkpoint_policies
POLICIES = dict(
    nothing=None, everything=policies.everything_saveable,
    names=policies.save_only_these_names("act"),
    offload=policies.offload(policies.save_only_these_names("act")))

# A program maps (x, key) to x, and uses its key up. Each builder below takes
# smaller programs.


def layer(x, key):
  noise = random.uniform(key, x.shape, x.dtype)
  return jnp.sin(checkpoint_name(x * noise, "act") + 1)


def discard(x, key):
  random.bits(key)
  return jnp.cos(x)


def sequence(f, g, x, key):
  a, b = random.split(key)
  return g(f(x, a), b)


def branch(f, g, x, key):
  return lax.cond(x[0] > 0.6, f, g, x, key)


def scan_over_keys(f, x, key):
  return lax.scan(lambda x, k: (f(x, k), None), x, random.split(key, 7))[0]


def scan_carrying_key(f, x, key):
  def step(carry, _):
    key, sub = random.split(carry[1])
    return (f(carry[0], sub), key), None
  return layer(*lax.scan(step, (x, key), length=2)[0])


def scan_folding_in(f, x, key):
  base = random.split(key)[0]
  step = lambda x, i: (f(x, random.fold_in(base, i)), None)
  return lax.scan(step, x, jnp.arange(2))[0]


def batch(f, x, key):
  return jax.vmap(f)(jnp.stack([x, 1 - x]), random.split(key)).mean(0)


def shuffle(f, x, key):
  keys = lax.optimization_barrier(random.split(key, (2, 2)).T[::-1])
  return f(layer(x, keys[0, 1]), checkpoint_name(keys[1, 1], "act"))


def jit(f, x, key):
  return jax.jit(f)(x, key)


def jit_closure(f, x, key):
  return jax.jit(lambda x: f(x, key))(x)


def reuse(f, g, x, key):
  return g(f(x, key), key)


LEAVES = st.sampled_from([(layer,), (discard,)])
UNARY = st.sampled_from([
    *POLICIES, *POLICIES, scan_over_keys, scan_carrying_key, scan_folding_in,
    batch, shuffle, jit, jit_closure])
BINARY = st.sampled_from([sequence, branch])


def trees(depth, planted):
  """With ``planted``, exactly one node reuses its key."""
  if not depth:
    return st.tuples(st.just(reuse), LEAVES, LEAVES) if planted else LEAVES
  child, correct = trees(depth - 1, planted), trees(depth // 2, False)
  nodes = [st.tuples(UNARY, child), st.tuples(UNARY, child),
           st.tuples(BINARY, child, correct)]
  return st.one_of(*nodes,
                   *[st.tuples(st.just(reuse), correct, correct)] * planted)


def build(tree, checkpoints=True):
  node, *children = tree
  children = [build(child, checkpoints) for child in children]
  if node not in POLICIES:
    return functools.partial(node, *children)
  f, = children
  return jax.checkpoint(f, policy=POLICIES[node]) if checkpoints else f


def grad(f):
  return jax.grad(lambda x, key: f(x, key).sum())


def pull_back_twice(f):
  def g(x, key):
    y, back = jax.vjp(lambda x: f(x, key), x)
    return back(y)[0] + back(2 * y)[0]
  return g


TRANSFORMS = st.sampled_from([
    grad, pull_back_twice, lambda f: f, lambda f: grad(grad(f)),
    lambda f: functools.partial(batch, grad(f)),
    lambda f: lambda x, key: jax.linearize(lambda x: f(x, key), x)[1](x)])
settings = hp.settings(derandomize=True, deadline=None, database=None,
                       max_examples=NUM_PROGRAMS, phases=[hp.Phase.generate],
                       suppress_health_check=list(hp.HealthCheck))


@settings
@hp.given(trees(4, False), TRANSFORMS, st.booleans())
def check_correct_program(tree, transform, eager):
  f = transform(build(tree))
  with jax.debug_key_reuse(True):
    got = (f if eager else jax.jit(f))(X, random.key(0))
  want = jax.jit(transform(build(tree, checkpoints=False)))(X, random.key(0))
  np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-5)


@settings
@hp.given(trees(4, True), TRANSFORMS, st.booleans())
def check_planted_reuse(tree, transform, eager):
  f = transform(build(tree))
  with jax.debug_key_reuse(True), np.testing.assert_raises(KeyReuseError):
    (f if eager else jax.jit(f))(X, random.key(0))


# With checks on, every intermediate jaxpr would be checked for reuse too.
@jtu.with_config(jax_enable_checks=False)
class KeyReuseRandomTest(jtu.JaxTestCase):

  @parameterized.parameters(False, True)
  def test_correct_program_is_accepted_and_unchanged(self, remat3):
    with config.remat3(remat3):
      check_correct_program()

  @parameterized.parameters(False, True)
  def test_planted_reuse_is_found(self, remat3):
    with config.remat3(remat3):
      check_planted_reuse()


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
