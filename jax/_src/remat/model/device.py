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

"""The device that is planned for, and its share of each value.

Types do not show automatic sharding, but arguments and sharding constraints do.
Their shardings are spread forward through the program along the axes of each
primitive. The result is kept by shape, and so also holds for the tangents and
the other traces of that program.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
import dataclasses
import functools
import math
from typing import Any

from jax._src import core
from jax._src.interpreters import partial_eval as pe
from jax._src.mesh import AxisType
from jax._src.named_sharding import NamedSharding
from jax._src.remat.ir import axes
from jax._src.remat.ir import calls
from jax._src.remat.ir import jaxprs
from jax._src.remat.ir.sizes import bytes_per_device
from jax._src.remat.model.platforms import Platform
from jax._src.util import weakref_lru_cache

# For each mesh axis that a value is split over: its dimension, and how often.
_Layout = dict[Hashable, tuple[int, int]]
# For each split dimension of some shape: its length, and how often it is split.
Splits = tuple[tuple[int, int], ...]


def _key(shape: Sequence[int]) -> tuple[int, ...]:
  return tuple(sorted(n for n in shape if n != 1))


def _parts(splits: Splits) -> int:
  return math.prod(count for _, count in splits)


@dataclasses.dataclass(frozen=True)
class Device:
  platform: Platform
  # By shape in any order, and by number of elements for other shapes.
  splits: frozenset[tuple[Hashable, Splits]] = frozenset()

  @functools.cached_property
  def _table(self) -> dict[Hashable, Splits]:
    return dict(self.splits)

  def _splits_of(self, aval: Any) -> Splits:
    if not self.splits or not isinstance(aval, core.ShapedArray) or (
        aval.sharding.mesh.manual_axes):
      return ()
    return self._table.get(_key(aval.shape), self._table.get(aval.size, ()))

  def shards(self, aval: Any, dim: int) -> int:
    """Into how many shards this dimension may be split."""
    length = aval.shape[dim]
    explicit = length // aval.sharding.shard_shape(aval.shape)[dim] if any(
        aval.sharding.spec.partitions) else 1
    return math.lcm(
        explicit, *(count for n, count in self._splits_of(aval) if n == length))

  def nbytes(self, aval: core.AbstractValue) -> int:
    nbytes = bytes_per_device(aval)
    return nbytes // _parts(self._splits_of(aval)) if self.splits else nbytes

  def total(self, atoms: Iterable[core.Atom]) -> int:
    return sum(self.nbytes(x.aval) for x in atoms)

  def with_slices(self, pairs: Iterable[tuple[Any, Any]]) -> Device:
    """Also knows these slices, which are split as their whole values are."""
    if not self.splits:
      return self
    table = dict(self._table)
    for whole, part in pairs:
      lengths = dict(zip(whole.shape, part.shape))
      splits = tuple((lengths.get(n, n), count)
                     for n, count in self._splits_of(whole))
      table.setdefault(_key(part.shape), splits)
      table.setdefault(part.size, splits)
    return Device(self.platform, frozenset(table.items()))


def running(platform: Platform, jaxpr: core.Jaxpr,
            shardings: Sequence[Any] = ()) -> Device:
  """One of the devices that run ``jaxpr``, given its arguments' shardings."""
  args = [*map(_layout, shardings)] or [{}] * len(jaxpr.invars)
  if not any(args) and not _has_constraint(jaxpr):
    return Device(platform)
  table: dict[Hashable, Splits] = {}
  _spread(jaxpr, args, table)
  return Device(platform, frozenset(table.items()))


@weakref_lru_cache(trace_context_in_key=False)
def _has_constraint(jaxpr: core.Jaxpr) -> bool:
  return any(eqn.primitive.name == "sharding_constraint"
             or eqn.primitive.name in calls.CALLS
             and any(map(_has_constraint, jaxprs.called(eqn)))
             for eqn in jaxpr.eqns)


def _layout(sharding: Any) -> _Layout:
  if not isinstance(sharding, NamedSharding):
    return {}
  mesh = sharding.mesh
  automatic = {name: size for name, size, kind in zip(
      mesh.axis_names, mesh.axis_sizes, mesh.axis_types)
               if kind == AxisType.Auto and size > 1}
  return {name: (dim, automatic[name])
          for dim, names in enumerate(sharding.spec.partitions)
          for name in (names if isinstance(names, tuple) else [names])
          if name in automatic}


def _shifted(layout: _Layout, by: int) -> _Layout:
  return {k: (d + by, n) for k, (d, n) in layout.items() if d + by >= 0}


def _spread(jaxpr: core.Jaxpr, args: Sequence[_Layout],
            table: dict[Hashable, Splits]) -> list[_Layout]:
  env: dict[core.Var, _Layout] = {}
  read = lambda x: env.get(x, {}) if isinstance(x, core.Var) else {}
  def write(v: core.Var, layout: _Layout) -> None:
    env[v], shape = layout, axes.shape(v)
    counts = dict.fromkeys((d for d, _ in layout.values()), 1)
    for d, count in layout.values():
      counts[d] *= count
    splits = tuple((shape[d], count) for d, count in counts.items())
    # What is whole here may be split by a later reader, so the most wins.
    for key in _key(shape), math.prod(shape):
      table[key] = max(table.get(key, ()), splits, key=_parts)
  for v, layout in zip(jaxpr.invars, args):
    write(v, layout)
  for eqn in map(pe.as_policies_see, jaxpr.eqns):
    for v, layout in zip(eqn.outvars,
                         _results(eqn, list(map(read, eqn.invars)), table)):
      write(v, layout)
  return list(map(read, jaxpr.outvars))


def _results(eqn: core.JaxprEqn, args: list[_Layout],
             table: dict[Hashable, Splits]) -> list[_Layout]:
  call = calls.of(eqn)
  if eqn.primitive.name == "sharding_constraint":
    return [_layout(eqn.params["sharding"])]
  if call.loop:
    consts, carry = call.loop(eqn.params)
    args = [_shifted(a, -(i >= consts + carry)) for i, a in enumerate(args)]
    outs = _spread(jaxprs.bodies(eqn)[0], args, table)
    if outs[:carry] != args[consts:consts + carry]:
      args[consts:consts + carry] = outs[:carry]
      outs = _spread(jaxprs.bodies(eqn)[0], args, table)
    return [_shifted(a, i >= carry) for i, a in enumerate(outs)]
  if not call.context and (bodies := jaxprs.bodies(eqn)):
    return [_spread(b, args[call.leading:], table) for b in bodies][-1]
  results: list[_Layout] = [{} for _ in eqn.outvars]
  rules = axes.of(eqn) if any(args) else ()
  # Where operands disagree, the compiler moves the smaller one.
  for i in sorted(range(len(args)),
                  key=lambda i: math.prod(axes.shape(eqn.invars[i]))):
    for j, v in enumerate(eqn.outvars):
      before, after = axes.shape(eqn.invars[i]), axes.shape(v)
      dims = {a.operands[i]: a.results[j] for a in rules} or {
          d: d for d in range(len(after)) if before[:d + 1] == after[:d + 1]}
      results[j].update((k, (out, n)) for k, (d, n) in args[i].items()
                        if (out := dims.get(d)) is not None)
  return results
