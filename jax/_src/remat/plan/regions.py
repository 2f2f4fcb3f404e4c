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

"""Finds the regions of a jaxpr that can run in chunks.

A region around a large value grows from one of its dimensions, along that axis
of each neighbor, for as long as values are large. It takes in the small values
that lie between its parts, and ends wherever the axis does. AutoChunk (Zhao et
al., 2024) searches likewise for inference.

A region that ends in the loss grows backward from the last sum instead.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterator, Sequence
import functools
import heapq
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from jax._src import core
from jax._src import dtypes
from jax._src.lax import lax
from jax._src.remat.ir import call_axes
from jax._src.remat.ir.axes import Axis, shape
from jax._src.remat.ir.chunks import Region
from jax._src.remat.model import costs
from jax._src.remat.model.device import Device
from jax._src.remat.model.live import Live
from jax._src.remat.plan import inlining
from jax._src.remat.plan import segments

Eqn = core.JaxprEqn

MAX_CHUNKS = 4096
_MAX_SUMS = 32  # The last scalars among which the loss is looked for.


class Found(NamedTuple):
  """A region, and the equations that must run before it and after it."""
  region: Region
  before: list[Eqn]
  operands: list[core.Atom]
  results: list[core.Var]
  after: list[Eqn]
  dims: dict[core.Var, int]  # Of the values that are made in chunks.
  largest: Live
  axis: int  # Of the largest.

  def device(self, whole: Device, count: int) -> Device:
    """``whole``, which also knows how the chunks are sharded."""
    region = self.region
    dims = [*self.dims.items(), *zip(region.jaxpr.invars, region.operands)]
    return whole.with_slices(
        (v.aval, call_axes.sliced_aval(
            v.aval, d, lambda n, size=size: n // region.units * size))
        for size in region.sizes(count) for v, d in dims)


def chunk_count(wanted: float, units: int) -> int:
  """At least ``wanted`` chunks if possible, and equal ones if that is near."""
  wanted = max(math.ceil(min(wanted, units, MAX_CHUNKS)), 2)
  return next((n for n in range(wanted, wanted * 3 // 2 + 1) if not units % n),
              wanted)


def overhead(found: Found, count: int, device: Device) -> float:
  """The cost of chunks: each reads all whole operands, and adds to sums."""
  region = found.region
  ends = [*zip(found.operands, region.operands),
          *zip(found.results, region.results)]
  whole = device.total(x for x, d in ends if d is None)
  sliced = device.total(x for x, d in ends if d is not None)
  launches = 3 * len(region.jaxpr.eqns) * device.platform.launch_cost
  return count * (launches + 32 * costs.MEMORY * whole) + (
      4 * costs.MEMORY * sliced)


def _variables(atoms: Sequence[core.Atom]) -> Iterator[core.Var]:
  return (x for x in atoms if isinstance(x, core.Var))


def flattened(jaxpr: core.Jaxpr) -> core.Jaxpr:
  """With calls opened, and each iota made from a vector that can be sliced."""
  jaxpr, eqns = inlining.inlined(jaxpr, lambda _: True), []
  for eqn in jaxpr.eqns:
    if eqn.primitive.name == "iota" and len(eqn.params["shape"]) > 1:
      aval: Any = eqn.outvars[0].aval
      dim, sharding = eqn.params["dimension"], eqn.params["sharding"]
      vector = core.Var(aval.update(shape=(aval.shape[dim],),
                                    sharding=aval.sharding.update(spec=(None,))))
      eqns.append(eqn.replace(outvars=[vector], params=dict(
          eqn.params, shape=shape(vector), dimension=0, sharding=None)))
      eqn = eqn.replace(
          primitive=lax.broadcast_in_dim_p, invars=[vector], params=dict(
              shape=aval.shape, broadcast_dimensions=(dim,), sharding=sharding))
    eqns.append(eqn)
  return jaxpr.replace(eqns=eqns)


class Finder:

  def __init__(self, jaxpr: core.Jaxpr, device: Device,
               axes_of: Callable[[Eqn], list[Axis]]) -> None:
    self._jaxpr, self._eqns, self._device = jaxpr, jaxpr.eqns, device
    self._axes = functools.cache(lambda i: axes_of(jaxpr.eqns[i]))
    self._made_at = {v: (i, j) for i, eqn in enumerate(jaxpr.eqns)
                     for j, v in enumerate(eqn.outvars)}
    self._uses: dict[core.Var, list[tuple[int, int]]] = (
        collections.defaultdict(list))
    # Nothing is gained by slicing a cast of a weight, or a random draw.
    self._given, self._drawn = set(jaxpr.all_invars), set()
    for i, eqn in enumerate(jaxpr.eqns):
      for j, x in enumerate(eqn.invars):
        if isinstance(x, core.Var):
          self._uses[x].append((i, j))
      if eqn.primitive.name == "random_bits":
        self._drawn.update(eqn.outvars)
      elif costs.is_fusible(eqn.primitive) and eqn.outvars:
        count = math.prod(shape(eqn.outvars[0]))
        big = [x
               for x in _variables(eqn.invars) if math.prod(shape(x)) >= count]
        for group in self._given, self._drawn:
          if big and group.issuperset(big):
            group.update(eqn.outvars)
    whole = self._given | self._drawn
    self._size = functools.cache(
        lambda v: 0 if v in whole else device.nbytes(v.aval))

  def is_product(self, v: core.Var) -> bool:
    return bool(costs.flops(self._eqns[self._made_at[v][0]]))

  def large(self, limit: float) -> list[core.Var]:
    return sorted((v for v in self._made_at if self._size(v) > limit),
                  key=lambda v: -self._size(v))

  def around(self, seed: core.Var, limit: int) -> tuple[Found, int] | None:
    """The region and chunk count that best bring ``seed`` under ``limit``."""
    large, best = self.large(limit), None
    whole = sum(map(self._size, large))
    size = self._size(seed)
    thresholds = sorted({limit, max(limit, size // 16), max(limit, size // 3)})
    for dim, threshold in itertools.product(range(len(shape(seed))),
                                            thresholds):
      found = self._region(self._grow(seed, dim, threshold))
      if found and seed in found.dims and seed not in found.results:
        count = chunk_count(found.largest.nbytes / limit, found.region.units)
        inside = found.dims.keys() - found.results
        left = sum(max(self._size(v) / (count if v in inside else 1), limit)
                   for v in large)
        score = left, overhead(found, count, self._device)
        if left < whole and (best is None or score < best[0]):
          best = score, found, count
    return best and best[1:]

  def _grow(self, seed: core.Var, dim: int, threshold: int) -> dict[int, Axis]:
    along: dict[int, Axis] = {}
    order, core_eqns, seen = itertools.count(), None, {(seed, dim)}
    queue = [(-self._size(seed), next(order), seed, dim)]
    while queue:
      size, _, v, dim = heapq.heappop(queue)
      if -size <= threshold and core_eqns is None:
        core_eqns = self._hull(set(along))
      made = [(*self._made_at[v], True)] if v in self._made_at else []
      for i, j, is_result in [*made, *((*u, False) for u in self._uses[v])]:
        eqn = self._eqns[i]
        if i in along or not self._drawn.isdisjoint(eqn.outvars) or (
            core_eqns is not None and i not in core_eqns):
          continue
        if axis := next((a for a in self._axes(i)
                         if (a.results if is_result else a.operands)[j] == dim),
                        None):
          along[i] = axis
          for x, d in zip([*eqn.invars, *eqn.outvars],
                          axis.operands + axis.results):
            if d is not None and isinstance(x, core.Var) and (x, d) not in seen:
              seen.add((x, d))
              heapq.heappush(queue, (-self._size(x), next(order), x, d))
    return along

  def _ancestors(self, eqns: set[int]) -> set[int]:
    found = set(eqns)
    for i in reversed(range(max(eqns, default=0) + 1)):
      if i in found:
        found.update(self._made_at[x][0]
                     for x in _variables(self._eqns[i].invars)
                     if x in self._made_at)
    return found

  def _hull(self, eqns: set[int]) -> set[int]:
    """These, and the equations on any path from one of them to another."""
    found = set(eqns)
    for i in sorted(self._ancestors(eqns)):
      if any(self._made_at.get(x, (None,))[0] in found
             for x in _variables(self._eqns[i].invars)):
        found.add(i)
    return found

  def _region(self, along: dict[int, Axis], whole: Collection[int] = ()
              ) -> Found | None:
    """As much of ``along`` as can run as one. ``whole`` run in every chunk."""
    dims: dict[core.Var, int | None] = {}  # Of what the region makes.
    sums, late, effects_are_late = set(), set(), False
    before, inside, after = [], [], []
    for i, eqn in enumerate(self._eqns):
      axis = along.get(i) or Axis((None,) * len(eqn.invars),
                                  (None,) * len(eqn.outvars))
      reads = [(x, d) for x, d in zip(eqn.invars, axis.operands)
               if isinstance(x, core.Var)]
      is_late = any(x in late for x, _ in reads) or (
          effects_are_late and bool(eqn.effects))
      if (i in along or i in whole) and not is_late and all(
          x not in sums and dims.get(x, d) == d for x, d in reads):
        inside.append(i)
        dims.update(zip(eqn.outvars, axis.results))
        sums.update(eqn.outvars if i in along and axis.summed else ())
      elif is_late or any(x in dims for x, _ in reads):
        after.append(eqn)
        late.update(eqn.outvars)
        effects_are_late |= bool(eqn.effects)
      else:
        before.append(eqn)
    wanted = {*_variables(self._jaxpr.outvars),
              *(x for eqn in after for x in _variables(eqn.invars))}
    results = [v for v in dims if v in wanted]
    sliced = {v: d for v, d in dims.items() if d is not None}
    if not (results and sliced) or any(
        v not in sliced and v not in sums for v in results):
      return None

    inputs: dict[Any, tuple[core.Atom, core.Var, int | None]] = {}
    def operand(x: core.Atom, d: int | None) -> core.Atom:
      if (d is None if isinstance(x, core.Literal) else x in dims):
        return x
      return inputs.setdefault((id(x), d), (x, core.Var(x.aval), d))[1]
    eqns = [(e := self._eqns[i]).replace(invars=list(map(
        operand, e.invars, along[i].operands if i in along
        else [None] * len(e.invars)))) for i in inside]
    ends = [*sliced.items(),
            *((v, d) for _, v, d in inputs.values() if d is not None)]
    units = math.gcd(*(shape(v)[d] for v, d in ends),
                     *(along[i].units for i in inside if i in along))
    shards = math.lcm(*(self._device.shards(v.aval, d) for v, d in ends))
    if units % shards or units // shards < 2 or any(
        v.aval.memory_space != core.MemorySpace.Device  # type: ignore
        or v.aval.sharding.spec.unreduced for v, _ in ends):  # type: ignore
      return None
    region = Region(
        inlining.assemble(self._jaxpr, [v for _, v, _ in inputs.values()],
                          results, eqns),
        {k: along[i] for k, i in enumerate(inside) if i in along},
        tuple(d for *_, d in inputs.values()), tuple(map(dims.get, results)),
        shards, units // shards)
    largest = max(sliced, key=self._size)
    eqn = self._eqns[self._made_at[largest][0]]
    return Found(region, before, [x for x, *_ in inputs.values()], results,
                 after, sliced,
                 Live(largest.aval, self._device.nbytes(largest.aval),
                      eqn.primitive.name, (eqn.source_info,)), sliced[largest])

  def ending_in_loss(self, varied: Sequence[bool], num_aux: int) -> list[Found]:
    """Regions with one scalar that has a derivative: the last, and the most."""
    active = self._active(varied, num_aux)
    ends = [i for i, eqn in enumerate(self._eqns)
            if not active.isdisjoint(eqn.outvars) and not shape(eqn.outvars[0])
            and any(shape(x) for x in _variables(eqn.invars) if x in active)]
    products = [i for i, e in enumerate(self._eqns) if segments.products_in(e)]
    # A penalty on the weights may be summed after the loss itself.
    if not ends:
      return []
    last = max(ends[-_MAX_SUMS:], key=lambda i: len(self._ancestors({i})))
    ancestors = self._ancestors({last})
    head = max((i for i in products if i in ancestors), default=0)
    def best(start: int) -> Found | None:
      found = [self._back_from(last, axis, start, active, ancestors)
               for axis in self._axes(last) if axis.summed]
      return max(filter(None, found), default=None, key=lambda f: (
          sum(costs.total(e, costs.flops) for e in f.region.jaxpr.eqns),
          f.largest.nbytes, f.region.units))
    small, large = best(head), best(0)
    work = lambda f: sum(map(segments.products_in, f.region.jaxpr.eqns))
    if small and large and work(large) == work(small):
      return [large]
    return [f for f in (small, large) if f]

  def _active(self, varied: Sequence[bool], num_aux: int) -> set[core.Var]:
    """The values that derivatives pass through."""
    def flows(eqn: Eqn, sources: Any, targets: Any, found: set) -> None:
      if eqn.primitive.name != "stop_gradient" and (
          eqn.effects or not found.isdisjoint(_variables(sources))):
        found.update(v for v in _variables(targets)
                     if not isinstance(v.aval, core.ShapedArray)
                     or dtypes.issubdtype(v.aval.dtype, np.inexact))
    forward = set(itertools.compress(self._jaxpr.invars, varied))
    backward = set(_variables(self._jaxpr.outvars[:-num_aux or None]))
    for eqn in self._eqns:
      flows(eqn, eqn.invars, eqn.outvars, forward)
    for eqn in reversed(self._eqns):
      flows(eqn, eqn.outvars, eqn.invars, backward)
    return forward & backward

  def _back_from(self, last: int, axis: Axis, start: int, active: set[core.Var],
                 ancestors: set[int]) -> Found | None:
    along, whole, outputs = {last: axis}, set(), set(
        _variables(self._jaxpr.outvars))
    def is_aside(i: int) -> bool:  # Such as a metric.
      return i not in ancestors and active.isdisjoint(self._eqns[i].outvars)
    for i in sorted(ancestors - {last}, reverse=True):
      eqn = self._eqns[i]
      uses = [(j, k, p) for j, v in enumerate(eqn.outvars)
              for k, p in self._uses[v] if not is_aside(k)]
      if (any(k not in along and k not in whole for _, k, _ in uses)
          or any(v in outputs and v in active for v in eqn.outvars)
          or not self._drawn.isdisjoint(eqn.outvars)):
        continue
      asked = {(j, along[k].operands[p] if k in along else None)
               for j, k, p in uses}
      if all(d is None for _, d in asked):
        # Left outside, a cast of each weight would be kept throughout.
        if not eqn.effects and costs.is_fusible(eqn.primitive) and all(
            v in self._given and v not in outputs
            and not any(is_aside(k) for k, _ in self._uses[v])
            for v in eqn.outvars):
          whole.add(i)
      elif i >= start and (match := next(
          (a for a in self._axes(i) if not a.summed
           and all(a.results[j] == d for j, d in asked)), None)):
        along[i] = match
    dims = {v: d for i, a in along.items()
            for v, d in zip(self._eqns[i].outvars, a.results) if d is not None}
    for i in filter(is_aside, range(len(self._eqns))):
      eqn = self._eqns[i]
      given = [(p, dims[x]) for p, x in enumerate(eqn.invars)
               if isinstance(x, core.Var) and x in dims]
      if given and (match := next((a for a in self._axes(i) if all(
          a.operands[p] == d for p, d in given)), None)):
        along[i] = match
        dims.update((v, d) for v, d in zip(eqn.outvars, match.results)
                    if d is not None)
    found, loss = self._region(along, whole), self._eqns[last].outvars[0]
    if not found or [v for v in found.results if v in active] != [loss]:
      return None
    # Its gradient is taken at scale one, on every device alike.
    avals: list[Any] = [v.aval for v in (*found.dims, *found.operands, loss)]
    if loss.aval.mat.varying or any(  # type: ignore
        a.dtype == np.float16 or dtypes.issubdtype(a.dtype, np.complexfloating)
        for a in avals):
      return None
    order = sorted(range(len(found.results)),
                   key=lambda i: found.results[i] is not loss)
    results, region = [found.results[i] for i in order], found.region
    return found._replace(results=results, region=Region(
        region.jaxpr.replace(outvars=results), region.along, region.operands,
        tuple(region.results[i] for i in order), region.shards, region.units))
