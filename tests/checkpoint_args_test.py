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

import collections
import dataclasses
import functools
import gc
import inspect
import operator
import types
import weakref

from absl.testing import absltest, parameterized
import hypothesis as hp
import hypothesis.strategies as st
import numpy as np

import jax
from jax import tree_util
from jax._src import test_util as jtu
import jax.numpy as jnp

jax.config.parse_flags_with_absl()

X = np.float32(3.)


def scale(x, mode):
  return x * {"double": 2., "triple": 3.}[mode]


def traced(x):
  return isinstance(x, jax.core.Tracer)


class Layer:
  def __call__(self, x, mode):
    return scale(x, mode)


class NoSignature(Layer):
  @property
  def __signature__(self):
    raise ValueError


@functools.wraps(scale)
def forwards(*args, **kwargs):
  return scale(*args, **kwargs)


@functools.wraps(scale)
def renames_first(first, *args, **kwargs):
  return scale(first, *args, **kwargs)


@functools.wraps(scale)
def adds_first(unused, *args, **kwargs):
  return scale(*args, **kwargs)


@functools.wraps(scale)
def replaces_all(unused, x, mode):
  return scale(x, mode)


@functools.wraps(jnp.positive)
def adds_keyword(*args, mode):
  return scale(*args, mode)


@functools.wraps(jnp.positive)
def pops_keyword(*args, **kwargs):
  return scale(*args, kwargs.pop("mode"))


@dataclasses.dataclass
class Config:
  gain: float


@dataclasses.dataclass(frozen=True)
class FrozenConfig:
  gain: float


@hp.settings(derandomize=True, deadline=None, max_examples=60, database=None)
@hp.given(st.data())
def check_against_binding(data):
  """An argument is static iff Python binds it to a selected parameter."""
  names = "abcd"
  seen = {}
  def f(a=0., b=0., c=0., *, d=0.):
    seen.update(a=a, b=b, c=c, d=d)
    return 0.
  nums = data.draw(st.sets(st.integers(0, 2)))
  by_name = data.draw(st.sets(st.sampled_from(names)))
  num_args = data.draw(st.integers(0, 3))
  keywords = data.draw(st.lists(st.sampled_from(names[num_args:]), unique=True))
  jax.checkpoint(f, static_argnums=nums, static_argnames=by_name)(
      *[1.] * num_args, **dict.fromkeys(keywords, 1.))
  expected = {*names[:num_args], *keywords} - by_name - {names[i] for i in nums}
  assert {k for k, x in seen.items() if traced(x)} == expected


@jtu.with_config(jax_remat3=False)
class CheckpointArgsTest(jtu.JaxTestCase):

  def test_statics_that_differ_anywhere_get_their_own_traces(self):
    @dataclasses.dataclass(slots=True)
    class Slotted(Layer):
      scale: float
    @dataclasses.dataclass(frozen=True)
    class Uncompared:
      scale: float = dataclasses.field(compare=False)
    class AlwaysEqual:
      __slots__ = "scale", "unset"
      __eq__, __hash__ = lambda *_: True, lambda _: 0
      def __init__(self, scale):
        self.scale = scale
    class Listed(list):
      __slots__ = "scale",
      __init__ = AlwaysEqual.__init__
    class Text(str):
      scale = property(float)
    class Masked(np.ma.MaskedArray):
      scale = property(lambda self: float(self.fill_value))
    class Defaulting(collections.defaultdict):
      scale = property(lambda self: self.default_factory())
    for make in (Slotted, Uncompared, AlwaysEqual, Listed, Text,
                 lambda s: Masked([1.], fill_value=s),
                 lambda s: Defaulting(lambda: s)):
      f = jax.checkpoint(lambda x, c: x * c.scale, static_argnums=1)
      configs = make(2.), make(3.)
      self.assertEqual([jax.grad(f)(1., c) for c in configs], [2, 3])

  @parameterized.parameters([()], [(2,)])
  def test_edited_array_does_not_spoil_the_trace_of_an_equal_one(self, shape):
    f = jax.checkpoint(lambda x, a: jax.jit(lambda x: (x * a).mean())(x),
                       static_argnums=1)
    first, second = (np.full(shape, 2, np.float32) for _ in range(2))
    self.assertEqual(jax.grad(f)(1., first), 2)
    first[...] = 5
    self.assertEqual([jax.grad(f)(1., a) for a in (second, first)], [2, 5])

  def test_selection_agrees_with_python_binding(self):
    check_against_binding()

  @parameterized.product(
      [dict(fun=f, before=()) for f in (
          scale, Layer(), Layer().__call__, forwards, renames_first,
          jax.jit(scale, static_argnums=1),
          functools.partial(replaces_all, 0.))] +
      [dict(fun=f, before=(0.,)) for f in (adds_first, replaces_all)],
      by_name=[False, True], by_keyword=[False, True])
  def test_kinds_of_callable(self, fun, before, by_name, by_keyword):
    g = (jax.checkpoint(fun, static_argnames="mode") if by_name else
         jax.checkpoint(fun, static_argnums=1 + len(before)))
    call = ((lambda x: g(*before, x, mode="double")) if by_keyword else
            (lambda x: g(*before, x, "double")))
    self.assertEqual(jax.grad(call)(X), 2)

  @parameterized.parameters(
      adds_keyword, pops_keyword, NoSignature(),
      lambda x, **extra: scale(x, extra["mode"]))
  def test_name_that_is_not_advertised(self, fun):
    g = jax.checkpoint(fun, static_argnames="mode")
    self.assertEqual(g(X, mode="triple"), 9)

  def test_var_positional(self):
    g = jax.checkpoint(lambda x, *modes: functools.reduce(scale, modes, x),
                       static_argnums=(1, 2))
    self.assertEqual((g(X), g(X, "double"), g(X, "double", "triple")),
                     (3, 6, 18))

  def test_negative_numbers_count_the_arguments_given(self):
    g = jax.checkpoint(lambda x, mode, bias=0.: scale(x, mode) + bias,
                       static_argnums=-1)
    self.assertEqual(g(X, "double"), 6)
    self.assertEqual(g(X, "double", bias=1.), 7)
    self.assertEqual(g(mode="double", x=X), 6)

  @parameterized.parameters(lambda: [1], lambda: iter([1]), lambda: np.int64(1),
                            lambda: np.array([1]))
  def test_forms_of_numbers(self, make):
    decorator = jax.remat(static_argnums=make())
    for f in scale, forwards:
      self.assertEqual(decorator(f)(X, "double"), 6)

  def test_under_transformations(self):
    g = functools.partial(jax.checkpoint(scale, static_argnums=1),
                          mode="double")
    step = lambda c, _: (jax.lax.cond(c > 0, g, jnp.sin, c) * c, None)
    loop = lambda x: jax.lax.scan(step, x, length=1)[0]
    got = jax.jit(jax.vmap(jax.grad(jax.grad(loop))))(jnp.ones(2))
    self.assertAllClose(got, jnp.full(2, 4.))

  def test_remat_is_the_same(self):
    self.assertEqual(inspect.signature(jax.remat),
                     inspect.signature(jax.checkpoint))

  @parameterized.parameters(
      (dict(static_argnames="mdoe"), ValueError, "mdoe.*static_argnames"),
      (dict(static_argnums=2), ValueError, "static_argnums"),
      (dict(static_argnums=-3), ValueError, "static_argnums"),
      (dict(static_argnums="mode"), TypeError, "static_argnums"),
      (dict(static_argnums=(False, True)), TypeError, "static_argnums"),
      (dict(static_argnames=1), TypeError, "static_argnames"),
      (dict(prevent_cse="no"), TypeError, "prevent_cse"),
      (dict(static_argnums=1, prevent_cse=(True, True)), ValueError,
       "prevent_cse"),
      ({}, TypeError, "(?s)argument mode.*static_argnames"))
  def test_bad_option_is_named(self, options, error, message):
    for f in scale, forwards:
      with self.assertRaisesRegex(error, message):
        jax.checkpoint(f, **options)(X, "double")

  def test_concretization_error_lists_the_arguments(self):
    class Block:
      @jax.checkpoint(static_argnums=(0, 1))
      def apply(self, x, train):
        return x if train else -x
    with self.assertRaisesRegex(
        jax.errors.TracerBoolConversionError,
        r"(?s)argument train.*0 \(self\): static.*2 \(train\): traced"
        ".*static_argnums.*static_argnames"):
      Block().apply(X, True)

  def test_prevent_cse_lines_up_with_dynamic_arguments(self):
    f = lambda u, mode, v: scale(jnp.sin(u).sum() * jnp.sin(v).sum(), mode)
    g = jax.checkpoint(f, static_argnums=1, prevent_cse=(False, True))
    step = jax.grad(lambda u, v: g(u, "double", v), (0, 1))
    text = jax.jit(step).lower(jnp.ones(3), jnp.ones(5)).as_text()
    barrier, = [s for s in text.splitlines() if "optimization_barrier" in s]
    self.assertIn("<5x", barrier)
    self.assertNotIn("<3x", barrier)

  @parameterized.parameters(lambda x: x, lambda x: (x,), lambda x: {0: [x]})
  def test_cache_tells_equal_values_apart(self, box):
    seen = []
    g = jax.checkpoint(lambda x, s: seen.append(s) or x, static_argnums=1)
    for value in (1, 1., True, 0., -0.) * 2:
      g(X, box(value))
    self.assertLen(seen, 5)

  @parameterized.parameters(
      (lambda: {"gain": 2.}, operator.getitem, operator.setitem, "gain"),
      (lambda: np.array([2.]), operator.getitem, operator.setitem, 0),
      (lambda: Config(2.), getattr, setattr, "gain"),
      (lambda: types.SimpleNamespace(gain=2.), getattr, setattr, "gain"))
  def test_cache_notices_edits(self, make, get, put, key):
    calls, value = [], make()
    g = jax.checkpoint(lambda x, s: calls.append(1) or x * float(get(s, key)),
                       static_argnums=1)
    self.assertEqual((g(X, value), g(X, value), len(calls)), (6, 6, 1))
    put(value, key, 5.)
    self.assertEqual(g(X, value), 15)

  def test_cache_ignores_keyword_order_and_rewrapping(self):
    calls = []
    def f(x, p, q):
      calls.append(1)
      return x
    cyclic = []
    cyclic.append(cyclic)
    wrap = jax.checkpoint(static_argnames=("p", "q"))
    wrap(f)(x=X, p=FrozenConfig(1.), q=cyclic)
    wrap(f)(q=cyclic, p=FrozenConfig(1.), x=X)
    self.assertLen(calls, 1)

  @parameterized.product(
      make=[Layer, lambda: Config(1.), lambda: np.ones(2, np.float32),
            lambda: jnp.ones(2)], boxed=[False, True])
  def test_cache_frees_static_values(self, make, boxed):
    def f(x, s):
      s = s[0] if boxed else s
      return x * s if hasattr(s, "shape") else x
    g, value = jax.checkpoint(f, static_argnums=1), make()
    ref = weakref.ref(value)
    g(X, [value] if boxed else value)
    del value
    jnp.zeros(()).block_until_ready()  # Lets the runtime release its buffers.
    gc.collect()
    self.assertIsNone(ref())

  def test_cache_frees_function(self):
    f = lambda x, mode: scale(x, mode)
    jax.checkpoint(f, static_argnums=1)(X, "double")
    ref = weakref.ref(f)
    del f
    gc.collect()
    self.assertIsNone(ref())

  def test_traced_static_is_differentiated_and_not_leaked(self):
    g = jax.checkpoint(lambda x, y: x * y[0], static_argnums=1)
    with jax.checking_leaks():
      self.assertEqual(jax.jit(jax.grad(lambda x: g(x, [x])))(X), 6)


@jtu.with_config(jax_remat3=True)
class CheckpointArgsRemat3Test(CheckpointArgsTest):
  pass


class LibraryContractTest(jtu.JaxTestCase):
  """What libraries that wrap jax.checkpoint, such as AXLearn, rely on."""

  @parameterized.parameters(
      [[1, 2]], [{"b": 1, "a": 2}], [collections.OrderedDict(b=1, a=2)],
      [collections.namedtuple("Point", "row col")(1, 2)])
  def test_one_level_keys_agree_with_full_paths(self, node):
    children, _ = tree_util.flatten_one_level_with_keys(node)
    self.assertEqual([((k,), x) for k, x in children],
                     jax.tree.flatten_with_path(node)[0])

  def test_one_level_rejects_a_leaf(self):
    with self.assertRaises(ValueError):
      tree_util.flatten_one_level_with_keys(1)

  def test_removed_spmd_mode_option_is_reported(self):
    with self.assertRaisesRegex(AttributeError, "jax_spmd_mode"):
      jax.config.update("jax_spmd_mode", "allow_all")


if __name__ == "__main__":
  absltest.main(testLoader=jtu.JaxTestLoader())
