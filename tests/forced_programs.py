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

"""Small random programs, with every primitive and every kind of call.

Sizes come from two or three lengths, so that values meet by chance: one array
is passed or returned twice, a result is a constant or is never read, and a
sum has the shape of an argument. Each program draws from only a few operations
and calls, which then meet often (Groce et al., "Swarm Testing", 2012). A seed
decides the whole program.
"""

from collections.abc import Sequence
import contextlib
import dataclasses
import math
import random

import numpy as np

import jax
from jax import lax
from jax.experimental.layout import Format, Layout
import jax.numpy as jnp
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P

import forced_cases

MESHES = [(4,), (8,), (2, 2), (2, 4)]
_MAX_SIZE, _MAX_RANK, _MAX_DEPTH = 20_000, 4, 3
CALLS = []


@dataclasses.dataclass
class Scope:
  """The arrays that one function can read, and the choices that build it."""
  rng: random.Random
  values: list
  sizes: list
  log: object
  mesh: object = None
  manual_axes: tuple = ()
  depth: int = 0
  is_differentiated: bool = False
  cases: Sequence = tuple(forced_cases.CASES.values())
  calls: Sequence = dataclasses.field(default_factory=lambda: CALLS)
  oddness: float = 0.2  # The chance that a result is a constant, or repeats.

  def choice(self, ways):
    return self.rng.choice(ways)

  def chance(self, probability):
    return self.rng.random() < probability

  def some(self, count, xs):
    return self.rng.sample(list(xs), min(count, len(xs)))

  def shuffled(self, xs):
    return self.some(len(xs), xs)

  def size(self):
    return self.choice(self.sizes)

  def axis(self, x):
    return self.choice([0, *range(x.ndim)])

  @property
  def is_explicit(self):
    return bool(self.mesh and self.mesh.explicit_axes)

  def pick(self, rank=0):
    """Mostly a recent array, so that chains grow long."""
    fit = [x for x in self.values if x.ndim >= rank]
    if not fit:
      return self.like(tuple(self.size() for _ in range(rank)))
    return fit[-1] if self.chance(0.6) else self.choice(fit)

  def like(self, shape):
    alike = [x for x in self.values if x.shape == shape]
    return (self.choice(alike) if alike and self.chance(0.8)
            else self.reshaped(self.pick(), shape))

  def reshaped(self, x, shape):
    """Averages the axes that ``shape`` lacks, and spreads over its new ones."""
    if x.shape == shape:
      return x
    source = {}
    for d, n in enumerate(shape):
      if spare := [i for i, m in enumerate(x.shape)
                   if m == n and i not in source.values()]:
        source[d] = self.choice(spare)
    kept = sorted(source.values())
    summed = [i for i in range(x.ndim) if i not in kept]
    x = (x / math.prod(x.shape[i] for i in summed)).sum(summed)
    x = jnp.expand_dims(x.transpose([*map(kept.index, source.values())]),
                        [d for d in range(len(shape)) if d not in source])
    for d, n in enumerate(shape):
      if d not in source and self.chance(0.2):
        x *= jnp.cos(jnp.arange(n, dtype=x.dtype) + self.rng.random()).reshape(
            n, *[1] * (len(shape) - d - 1))
    return jnp.broadcast_to(x, shape)

  def split(self, x, d):
    n = x.shape[d]
    k = self.choice([k for k in range(2, n) if n % k == 0] or [1])
    return x.reshape(*x.shape[:d], k, n // k, *x.shape[d + 1:])

  def spec(self, shape):
    free = self.shuffled([name for name in self.mesh.axis_names
                          if name not in self.manual_axes])
    return P(*(free.pop() if free and n % self.mesh.shape[free[-1]] == 0
               and self.chance(0.8) else None for n in shape))

  def constrained(self, x):
    place = jax.reshard if self.is_explicit else lax.with_sharding_constraint
    return place(x, self.spec(x.shape))

  def grow(self, count, calls):
    """Adds so many operations, of which this share are calls."""
    for _ in range(count):
      # JAX refuses some of these in some places. The program goes without.
      with contextlib.suppress(Exception):
        if self.depth < _MAX_DEPTH and self.chance(calls):
          results = self.choice(self.calls)(self)
        elif self.manual_axes and self.chance(0.3):
          results = forced_cases.collective(self, self.pick(),
                                            self.manual_axes[0])
        else:
          results = self._apply(self.choice(self.cases))
        self.values += [self._as_float(x) for x in jax.tree.leaves(results)
                        if 0 < x.size <= _MAX_SIZE and x.ndim <= _MAX_RANK]

  def _apply(self, case):
    scope = self
    if self.is_differentiated and not case.has_derivative:
      scope = dataclasses.replace(self, values=lax.stop_gradient(self.values))
    return case.run(scope, scope.pick(case.rank))

  def _as_float(self, x):
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
      x = jax.random.key_data(x)
    if jnp.issubdtype(x.dtype, np.integer):
      x = (x % 101).astype("float32") / 16
    if jnp.iscomplexobj(x):
      x = x.real + x.imag
    return x.astype(self.values[0].dtype)

  def results(self, shapes=None):
    if shapes is None:
      shapes = [self.pick().shape for _ in range(self.choice([1, 1, 2, 3]))]
    found = []
    for shape in shapes:
      same = [x for x in found if x.shape == shape]
      if same and self.chance(0.1 + self.oddness):
        found.append(self.choice(same))
      elif self.chance(self.oddness):
        found.append(jnp.full(shape, self.choice([0, 0, 1]),
                              self.values[0].dtype))
      else:
        found.append(self.reshaped(
            self.choice(self.values) if found else self.pick(), shape))
    return found

  def function(self, shapes=None, closes=True, **changes):
    """It builds the same body whenever it is traced."""
    seed = self.rng.getrandbits(64)
    outer = self.some(self.choice([0, 1, 2]), self.values) if closes else []

    def f(*args):
      inner = dataclasses.replace(
          self, rng=random.Random(seed), depth=self.depth + 1, **changes,
          values=[*outer, *reversed(jax.tree.leaves(args))])
      inner.grow(inner.choice([0, 1, 1, 2, 3]), calls=0.5 / inner.depth)
      return inner.results(shapes)
    return f

  def operands(self):
    return [self.pick(1), *self.some(self.choice([0, 1]), self.values)]


def call(weight):
  return lambda f: CALLS.extend([f] * weight) or f


def _shapes(xs):
  return [x.shape for x in xs]


def _index(s, count):
  """The same on all devices, or their collectives would wait for ever."""
  # With a whole factor, the last bit of a constant's mean would choose.
  index = (abs(s.like(())) * 9.137).astype("int32") % count
  return lax.pmax(index, s.manual_axes) if s.manual_axes else index


def _carries(s):
  return [jnp.zeros_like(x) if s.chance(0.3) else x for x in s.operands()]


def _loop_body(s, carries):
  """From carries and rows, to carries and all results."""
  f, sums = s.function(), [s.chance(0.3) for _ in carries]
  last = s.function(_shapes(carries))

  def body(carries, rows):
    ys = f([c for c, is_sum in zip(carries, sums) if not is_sum], rows)
    return [c + new if is_sum else jnp.tanh(new)
            for c, new, is_sum in zip(carries, last(ys), sums)], ys
  return body


@call(6)
def scan(s):
  carries, length = _carries(s), s.choice([2, 3, min(s.sizes), s.size()])
  xs = [s.like((length, *s.pick().shape[:s.choice([0, 1, 2])]))
        for _ in range(s.choice([1, 1, 2]))]
  body, by_index = _loop_body(s, carries), s.chance(0.2)
  results = lax.scan(
      lambda c, row: body(c, [x[row] for x in xs] if by_index else row),
      carries, jnp.arange(length) if by_index else xs, reverse=s.chance(0.3),
      unroll=s.choice([1, 1, 1, 2]),
      checkpoints=2 if s.chance(0.05) else None)
  results = s.shuffled(jax.tree.leaves(results))
  return [x.mean(s.axis(x)) if x.ndim and s.chance(0.3) else x for x in results]


@call(2)
def layers(s):
  """A loop in Python, whose later layers may also read an early one."""
  carries, shape = s.operands(), s.pick().shape
  body, results = _loop_body(s, carries), []
  skips, count = s.chance(0.2), s.choice([5, 6, 7])
  for row in [jnp.cos(s.like(shape) + i) for i in range(count)]:
    carries, ys = body(carries, [row])
    carries = [c * (1 + (c @ c.mT).mean() / 9) if c.ndim > 1 else
               jnp.sort(c.ravel()).reshape(c.shape) for c in carries]
    results.append(ys[0])
  return [*carries, results[1] + results[-1] if skips else s.choice(results)]


@call(2)
def while_loop(s):
  carries = _carries(s)
  body = _loop_body(s, carries)
  trips = 1 + _index(s, 3)
  return lax.while_loop(
      lambda c: c[0] < trips, lambda c: (c[0] + 1, body(c[1], c[1][:1])[0]),
      (0, carries), checkpoints=2 if s.is_differentiated else None)[1]


@call(6)
def cond(s):
  shapes = [s.pick().shape[s.choice([0, 1, 2, 3]):]] * s.choice([1, 2, 3])
  shapes += _shapes(s.some(s.choice([0, 0, 1]), s.values))
  def skip(*xs):
    zeros = {shape: jnp.zeros(shape, xs[0].dtype) for shape in shapes}
    return [zeros[shape] for shape in shapes]
  branches = [skip if s.chance(0.25) else s.function(shapes)
              for _ in range(s.choice([2, 2, 2, 3]))]
  if s.chance(0.1):
    return lax.platform_dependent(*s.operands(), cpu=branches[0],
                                  default=branches[1])
  return lax.switch(_index(s, len(branches)), branches, *s.operands(),
                    *s.some(2, s.values))


@call(3)
def vmap(s):
  x = s.pick(1)
  d = s.axis(x)
  return jax.vmap(s.function(), (d, 0))(x, s.like((x.shape[d], s.size())))


@call(6)
def derivative(s):
  f, xs = s.function(is_differentiated=True), s.operands()
  if s.chance(0.15):
    return jax.jvp(f, xs, [s.like(x.shape) for x in xs])
  ys, pullback = jax.vjp(f, *xs)
  return ys, pullback([jnp.cos(y) for y in ys])


@call(6)
def gradient_of_a_call(s):
  """The two halves of the call are then a pair."""
  def f(*xs):
    inner = dataclasses.replace(s, values=[*s.some(1, s.values), *xs],
                                depth=s.depth + 1, is_differentiated=True)
    ys = s.choice([scan, scan, cond, layers, shard_map if s.mesh else scan])(
        inner)
    return sum(jnp.sin(y).mean() for y in jax.tree.leaves(ys))
  xs = s.operands()
  return [x - g for x, g in zip(xs, jax.grad(f, range(len(xs)))(*xs))]


@call(5)
def in_blocks(s):
  x = s.pick(1)
  blocks = s.split(x, s.axis(x))
  return s.function([blocks.shape])(blocks)[0].reshape(x.shape)


@call(2)
def jit(s):
  x, options = s.pick(1), {}
  if s.mesh and s.chance(0.7):
    options["out_shardings"] = NamedSharding(s.mesh, s.spec(x.shape))
  elif not s.mesh and not s.is_differentiated and s.chance(0.4):
    options["out_shardings"] = Format(
        Layout(tuple(range(x.ndim))),
        jax.sharding.make_single_device_sharding(jax.devices()[0]))
  return jax.jit(s.function([x.shape]), **options)(x)


@call(1)
def checkpoint(s):
  policies = jax.checkpoint_policies
  return jax.checkpoint(s.function(), policy=s.choice([
      None, policies.dots_saveable, policies.offload(policies.dots_saveable)])
                        )(*s.operands())


@call(1)
def custom_rule(s):
  x = s.pick(1)
  f, g = (s.function([x.shape], closes=False) for _ in range(2))
  if s.chance(0.3):
    return lax.custom_linear_solve(lambda x: 2 * x, x, lambda _, b: b / 2,
                                   symmetric=True)
  if s.chance(0.5):
    custom = jax.custom_jvp(lambda x: f(x)[0])
    custom.defjvps(lambda t, _, x: t * g(x)[0])
  else:
    custom = jax.custom_vjp(lambda x: f(x)[0])
    custom.defvjp(lambda x: (custom(x), x), lambda x, ct: (ct * g(x)[0],))
  return custom(x)


@call(1)
def in_64_bits(s):
  x, f = s.pick(1), s.function(closes=False)
  with jax.enable_x64():
    return [y.astype(x.dtype) for y in f(x.astype("float64"))]


@call(3)
def shard_map(s):
  if not s.mesh or s.manual_axes:
    return s.function()(s.pick())
  name = s.choice(s.mesh.axis_names)
  x = s.like((max(s.sizes), s.size()))
  f = s.function(closes=False, manual_axes=(name,))
  return jax.shard_map(
      lambda x, y: [z[None] for z in f(x, y)], in_specs=(P(name), P()),
      out_specs=P(name), axis_names={name},
      check_vma=s.is_explicit or s.chance(0.5))(x, s.pick())


@dataclasses.dataclass
class Drawn:
  """Its step is traced and run in its `context`."""
  seed: int
  may_shard: bool = True

  def __post_init__(self):
    rng = random.Random(self.seed)
    self.logged, self.mesh = [], None
    sizes = rng.sample([2, 3, 4, 5, 6, 7, 12], rng.choice([1, 2, 2]))
    if rng.random() < 0.4 and self.may_shard:
      shape = rng.choice(MESHES)
      kind = rng.choice([AxisType.Auto] * 3 + [AxisType.Explicit])
      self.mesh = jax.make_mesh(shape, tuple("xy"[:len(shape)]),
                                (kind,) * len(shape))
      sizes[0] = max(shape) * rng.choice([3, 4, 6])
    self.remat3, seed = rng.random() < 0.5, rng.getrandbits(64)
    cases = list(forced_cases.CASES.values())
    scope = Scope(
        rng, [], sizes, self._log, self.mesh, oddness=rng.choice([0, 0.1, 0.4]),
        cases=[forced_cases.CASES["smooth"], *rng.choices(
            cases, [case.weight for case in cases], k=rng.choice([2, 4, 8]))],
        calls=rng.sample(CALLS, rng.choice([1, 2, 2, 4])))
    data = np.random.default_rng(self.seed)
    self.arrays = [
        data.normal(size=[sizes[0], *(scope.size() for _ in range(rank - 1))]
                    ).astype("float32")
        for rank in (rng.choice([1, 2, 3]), 2, rng.choice([2, 2, 3]))]
    self._shardings = [
        self.mesh and NamedSharding(self.mesh, scope.spec(x.shape))
        for x in self.arrays]

    def step(*args):
      s = dataclasses.replace(scope, rng=random.Random(seed),
                              values=[*args, *map(jnp.sin, args[1:])])
      s.grow(s.choice([0, 1, 2]), calls=0.2)
      s.grow(1, calls=0.9)
      share = s.choice([0.2, 0.9])
      middle = [x for x in s.values[5:-1] if s.chance(share)] + s.values[-1:]
      s.grow(s.choice([0, 1, 2, 3]), calls=0.2)
      return [s.values[-1], *(s.choice([x, jnp.sin(x).sum()]) for x in middle),
              *s.results()]
    self.step = jax.jit(step, donate_argnums=[
        i for i in range(3) if rng.random() < 0.3])

  def _log(self, size, x):
    self.logged.append(size)

  def arguments(self, nudge=0):
    """New ones, as the step may donate them. A nudge moves the last bits."""
    noise = np.random.default_rng(nudge)
    return jax.device_put([
        x * (1 + noise.normal(0, 1e-6 * bool(nudge), x.shape)).astype(x.dtype)
        for x in self.arrays], self._shardings)

  @contextlib.contextmanager
  def context(self):
    with (jax.set_mesh(self.mesh), jax._src.config.remat3(self.remat3),
          jax.numpy_rank_promotion("allow"),
          jax.numpy_dtype_promotion("standard")):
      yield
