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
from jax import lax, random
from jax._src import test_util as jtu
from jax.ad_checkpoint import checkpoint_name
from jax.errors import KeyReuseError
from jax.experimental.key_reuse import _core
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

jax.config.parse_flags_with_absl()
jtu.request_cpu_devices(2)

X = np.ones(2, np.float32)
YES = np.True_


def draw(key):
  return random.bits(key)


def draw_all(keys):
  return jax.vmap(draw)(keys.reshape(-1))


def layer(x, key):
  return jnp.sin(x * random.uniform(key, x.shape, x.dtype))


def grad(f):
  return jax.grad(lambda x, *keys: f(x, *keys).sum())


def pull_back_twice(f):
  def g(x, *keys):
    y, back = jax.vjp(lambda x: f(x, *keys), x)
    return back(y), back(y)
  return g


def grad_of_linearize(f):
  def g(x, *keys):
    y, forward = jax.linearize(lambda x: f(x, *keys), x)
    return forward(y) + forward(y)
  return grad(g)


def with_rule(kind, f):
  g = kind(f)
  if kind is jax.custom_jvp:
    g.defjvp(lambda p, t: (f(*p), t[0]))
  else:
    g.defvjp(lambda *p: (f(*p), None), lambda _, ct: (ct, None))
  return g


def through_ref(key):
  ref = jax.new_ref(random.clone(key))
  ref[...] = key
  return ref[...]


def through_while(key):
  return lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, c[2], c[1]),
                        (0, key, key))[1]


def refresh_if(flag, key):
  return lax.cond(flag, lambda k: random.split(k)[0], lambda k: k, key)


def rotate_and_draw(a, b):
  step = lambda c, _: ((*c[1:], random.split(c[0])[0]), None)
  return lax.scan(step, (a, random.key(1), random.key(2), b), length=50)[0]


def one_row_of_many(a, b):
  keys = jnp.concatenate([random.split(random.key(1), 30), a[None],
                          random.split(random.key(2), 30)])
  return lax.map(draw, keys), draw(b)


def row_returned_by_scan(a, b):
  keys = random.split(random.key(1), 40).at[25].set(a)
  _, (same, made) = lax.scan(
      lambda c, k: (c, (jax.jit(jnp.copy)(k), random.fold_in(k, 1))), 0, keys)
  return draw_all(made), draw(same[25]), draw(b)


# Each is correct for two keys, and reuses one if given it twice.
PROGRAMS = dict(
    in_body=lambda a, b: jax.checkpoint(lambda: draw(a) + draw(b))(),
    as_arguments=jax.checkpoint(lambda a, b: draw(a) + draw(b)),
    passed_through=lambda a, b: draw(jax.checkpoint(lambda k: k)(a)) + draw(b),
    stacked=lambda a, b: draw_all(jnp.stack([a, b])),
    moved=lambda a, b: (draw(jnp.stack([a, b] * 2).reshape(2, 2).T[::-1][1, 0]),
                        draw(jax.device_put(checkpoint_name(b, "key")))),
    iterated=lambda a, b: [draw(k) for k in jnp.stack([a, b]).copy()],
    gathered=lambda a, b: draw_all(jnp.stack([a, a, b])[np.array([0, 2])]),
    selected=lambda a, b: (draw_all(jnp.where(
        jnp.arange(2) == 0, jnp.stack([a, b]), jnp.stack([b, b])))),
    swapped=lambda a, b: [*map(draw, lax.cond(YES, lambda: (a, b),
                                              lambda: (b, a)))],
    refreshed=lambda a, b: draw(refresh_if(YES, refresh_if(YES, a))) + draw(b),
    while_result=lambda a, b: draw(through_while(a)) + draw(b),
    rotated=rotate_and_draw, one_row_of_many=one_row_of_many,
    row_returned_by_scan=row_returned_by_scan,
    ref=lambda a, b: draw(jax.jit(through_ref)(a)) + draw(b),
    discarded_in_checkpoint=lambda a, b: grad(jax.checkpoint(
        lambda x, a, b: (layer(x, a), draw(b))[0]))(X, a, b),
    discarded_in_scan=lambda a, b: (grad(lambda x: lax.scan(
        lambda x, k: ((jnp.sin(x), draw(k))[0], None), x, a[None])[0])(X),
        draw(b)),
    batched_cond=lambda a, b: (jax.vmap(lambda p: lax.cond(
        p, draw, lambda k: draw(k) + 1, a))(np.array([True, False])), draw(b)),
    custom_jvp=lambda a, b: (grad(jax.checkpoint(
        with_rule(jax.custom_jvp, layer)))(X, a), draw(b)),
    custom_vjp=lambda a, b: (grad(jax.checkpoint(
        with_rule(jax.custom_vjp, layer)))(X, a), draw(b)),
    callbacks=lambda a, b: (jax.debug.callback(lambda _: None, a), draw(a),
                            draw(b)))


@jtu.with_config(jax_remat3=False, jax_debug_key_reuse=True)
class KeyReuseCheckpointTest(jtu.JaxTestCase):

  def test_users_scope_name_hides_nothing(self):
    f = jax.named_scope("rematted_computation")(lambda k: draw(k) + draw(k))
    with self.assertRaises(KeyReuseError):
      jax.jit(f).trace(random.key(0))

  def assertFlagsSharedKey(self, program):
    program(*random.split(random.key(0)))
    with self.assertRaises(KeyReuseError):
      program(*[random.key(0)] * 2)
    traced = lambda f: jax.jit(f).trace(random.key(0))
    traced(lambda key: program(*random.split(key)))
    with self.assertRaises(KeyReuseError):
      traced(lambda key: program(key, key))

  @parameterized.named_parameters(PROGRAMS.items())
  def test_verdict(self, program):
    self.assertFlagsSharedKey(program)

  @parameterized.product(
      transform=[pull_back_twice, grad_of_linearize, lambda f: grad(grad(f))],
      policy=[None, jax.checkpoint_policies.offload(
          jax.checkpoint_policies.save_only_these_names("act"))])
  def test_recomputation_is_not_reuse(self, transform, policy):
    block = jax.checkpoint(
        lambda x, a, b: layer(checkpoint_name(layer(x, a), "act"), b),
        policy=policy)
    self.assertFlagsSharedKey(lambda a, b: transform(block)(X, a, b))

  def test_closed_over_key(self):
    key = random.key(0)
    block = jax.checkpoint(jax.jit(lambda x: layer(x, key)))
    grad(block)(X)
    with self.assertRaises(KeyReuseError):
      block(X)

  @parameterized.parameters(lambda f: f, jax.checkpoint)
  def test_key_held_by_a_differentiated_jit(self, wrap):
    def step(draws):
      key = random.key(0)
      block = wrap(jax.jit(lambda x: layer(x, key)))
      return jax.jit(grad(lambda x: sum(block(x) for _ in range(draws))))(X)
    step(1)
    with self.assertRaises(KeyReuseError):
      step(2)

  @jtu.with_explicit_mesh((2,), ("i",))
  def test_shard_map(self, mesh):
    @jax.shard_map(in_specs=P("i"), out_specs=P("i"))
    def per_shard(keys):
      return jax.checkpoint(lambda k: random.split(k[0])[:1])(keys)
    def program(a, b):
      keys = jax.reshard(jnp.stack([random.key(1), a]), P("i"))
      return jax.vmap(draw)(per_shard(keys)), draw(b)
    self.assertFlagsSharedKey(program)

  def test_signature(self):
    def f(keys, other):
      return other, random.split(keys[0])[0], draw(keys[2])
    keys = random.split(random.key(0), 3)
    self.assertEqual(
        _core.function_type_signature(jax.checkpoint(f), keys, random.key(1)),
        _core.KeyReuseSignature(_core.Sink(0, np.array([True, False, True])),
                                _core.Forward(1, 0), _core.Source(1)))

  def test_traced_index(self):
    check = lambda f: jax.jit(f).trace(random.split(random.key(0), 4), 0, 1)
    check(lambda keys, i, j: draw(keys[i]) + draw(keys[j]))
    check(lambda keys, i, j: lax.fori_loop(
        0, j, lambda n, x: x + draw(keys[n]), np.uint32(0)))
    for f in (lambda keys, i, j: draw(keys[i]) + draw(keys[i]),
              lambda keys, i, j: draw(keys[i]) + draw_all(keys),
              lambda keys, i, j: draw_all(keys) + draw(keys[i]),
              lambda keys, i, j: lax.map(lambda _: draw(keys[i]), X)):
      with self.assertRaises(KeyReuseError):
        check(f)

  def test_long_chain_of_branches(self):
    def f(flags, key):
      for flag in flags:
        key = refresh_if(flag, key)
      return draw(key)
    jax.jit(f).trace(np.ones(40, bool), random.key(0))

  @parameterized.parameters(lambda f: f, jax.jit)
  def test_error_shows_both_draws(self, stage):
    def earlier(key):
      return random.normal(key)
    def later(key):
      return random.normal(key)
    f = lambda key: jax.checkpoint(earlier)(key) + jax.checkpoint(later)(key)
    with self.assertRaisesRegex(KeyReuseError, r"(?s)earlier.*again at.*later"):
      stage(f)(random.key(0))

  def test_refused_call_uses_nothing_up(self):
    a, b = random.split(random.key(0))
    draw(b)
    with self.assertRaises(KeyReuseError):
      jax.jit(lambda a, b: draw(a) + draw(b))(a, b)
    draw(a)
    draw(pickle.loads(pickle.dumps(a)))

  def test_nothing_is_added_with_the_checker_off(self):
    with jax.debug_key_reuse(False):
      jaxpr = jax.make_jaxpr(grad(jax.checkpoint(layer)))(X, random.key(0))
    self.assertNotRegex(str(jaxpr), "key_alternatives|keys_as_written")


@jtu.with_config(jax_remat3=True, jax_debug_key_reuse=True)
class KeyReuseCheckpointRemat3Test(KeyReuseCheckpointTest):
  pass


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
