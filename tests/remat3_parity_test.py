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

from absl.testing import absltest
import hypothesis as hp
import hypothesis.strategies as st
import numpy as np

import jax
from jax import lax
from jax._src import config
from jax._src import core
from jax._src import test_util as jtu
from jax.ad_checkpoint import checkpoint_name, checkpoint_name_fwd
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

NUM_PROGRAMS = int(os.environ.get("JAX_NUM_RANDOM_PROGRAMS", 15))
X = np.linspace(0.1, 1.2, 12, dtype=np.float32).reshape(4, 3)
W = np.linspace(-0.5, 0.6, 9, dtype=np.float32).reshape(3, 3)
policies = jax.checkpoint_policies
NAMES = policies.save_only_these_names("act")
POLICIES = dict(
    nothing=None, everything=policies.everything_saveable, names=NAMES,
    dots=policies.dots_saveable, offload=policies.offload(NAMES),
    all_but=policies.save_anything_except_these_names("act"),
    both=policies.save_from_both_policies(NAMES, policies.dots_saveable),
    cosines=lambda prim, *_, **__: prim.name == "cos",
    budget=policies.memory_budget(saved_bytes=2 * X.nbytes))

# A program maps an array to one of the same shape. Builders take programs.


def named(x):
  return jnp.sin(checkpoint_name(jnp.sin(x), "act"))


def named_fwd(x):
  return jnp.sin(checkpoint_name_fwd(jnp.cos(x), "act"))


def dense(x):
  return jnp.tanh(x @ (W * x[:3])) + jax.nn.softplus(x) / 4


@jax.custom_jvp
def jvp_rule(x):
  return jnp.sin(x)
jvp_rule.defjvp(lambda p, t: (jvp_rule(*p),
                              checkpoint_name(jnp.cos(p[0]), "act") * t[0]))


@jax.custom_vjp
def vjp_rule(x):
  return jnp.sin(x)
vjp_rule.defvjp(
    lambda x: (jnp.sin(x.value), checkpoint_name(jnp.cos(x.value), "act")),
    lambda c, ct: (c * ct,), symbolic_zeros=True)


def sequence(f, g, x):
  return g(f(x))


def product(f, g, x):
  return f(x) * g(x)


def branch(f, g, x):
  return lax.cond(x[0, 0] > 0.3, f, g, x)


def loop(f, x):
  return lax.scan(lambda c, _: (f(c), None), x, length=3)[0]


def loop_with_invariant(f, x):
  return lax.scan(lambda c, _: (jnp.sin(c * f(x)), c), x, length=3)[1].sum(0)


def jit(f, x):
  return jax.jit(f)(x)


def vmap(f, x):
  return jax.vmap(f)(jnp.stack([x, x / 2])).mean(0)


def grad(f, x):
  return jax.grad(lambda x: jnp.sin(f(x)).sum())(x)


def jvp(f, x):
  return jnp.add(*jax.jvp(f, (x,), (jnp.cos(x),)))


def linearize(f, x):
  y, linear = jax.linearize(f, x)
  return linear(y)


def transpose(f, x):
  y, linear = jax.linearize(f, x)
  return jax.linear_transpose(linear, x)(y)[0]


def nodes(tree):
  return [tree[0], *(node for child in tree[1:] for node in nodes(child))]


def trees(leaves):
  checkpointed = lambda inner: st.tuples(st.sampled_from(list(POLICIES)), inner)
  def extend(inner):
    return st.one_of(
        checkpointed(inner),
        st.tuples(st.sampled_from([loop, loop_with_invariant, jit, vmap]),
                  inner),
        st.tuples(st.sampled_from([sequence, product, branch]), inner, inner))
  body = st.recursive(st.tuples(st.sampled_from(leaves)), extend, max_leaves=3)
  return st.one_of(checkpointed(body), extend(checkpointed(body)))


@st.composite
def programs(draw):
  """Up to two transformations. The check adds a third, the gradient."""
  transforms = draw(
      st.lists(st.sampled_from([vmap, jit, grad, jvp, linearize, transpose]),
               max_size=2))
  reverse_only = {jvp, linearize, transpose}.isdisjoint(transforms)
  tree = draw(trees([named, named_fwd, dense, jvp_rule]
                    + [vjp_rule] * reverse_only))
  for transform in transforms:
    tree = transform, tree
  return tree


def build(tree, checkpoints):
  node, *children = tree
  children = [build(child, checkpoints) for child in children]
  if node not in POLICIES:
    return functools.partial(node, *children)
  f, = children
  return jax.checkpoint(f, policy=POLICIES[node]) if checkpoints else f


def value_and_grad(tree, checkpoints):
  f = build(tree, checkpoints)
  return jax.jit(jax.value_and_grad(lambda x: jnp.sin(f(x)).sum()))(X)


def saved_bytes(tree):
  f = build(tree, True)
  jaxpr = jax.make_jaxpr(lambda x: jax.vjp(f, x)[1])(X)
  saved = {v for v in jaxpr.outvars if isinstance(v, core.Var)}
  return sum(v.aval.size * v.aval.dtype.itemsize
             for v in saved - {*jaxpr.all_invars})


@hp.settings(derandomize=True, deadline=None, database=None,
             max_examples=NUM_PROGRAMS,
             suppress_health_check=list(hp.HealthCheck))
@hp.given(programs())
def check_parity(tree):
  want, sizes = value_and_grad(tree, False), []
  for remat3 in False, True:
    with config.remat3(remat3):
      for got, expected in zip(value_and_grad(tree, True), want):
        np.testing.assert_allclose(got, expected, rtol=2e-3,
                                   atol=1e-4 * (1 + abs(expected).max()))
      sizes.append(saved_bytes(tree))
  if {grad, linearize, transpose}.isdisjoint(nodes(tree)):
    # The two allowances are in the docs' table of differences.
    constants = W.nbytes * (branch in nodes(tree)) * nodes(tree).count(dense)
    assert sizes[1] <= sizes[0] + constants, sizes
    assert sizes[1] >= sizes[0] or "everything" in nodes(tree), sizes


class Remat3ParityTest(jtu.JaxTestCase):

  def test_random_programs(self):
    check_parity()

  def test_constant_of_a_jitted_function_is_not_saved(self):
    with config.remat3(True):
      self.assertEqual(saved_bytes(("nothing", (loop, (jit, (dense,))))), 0)


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
