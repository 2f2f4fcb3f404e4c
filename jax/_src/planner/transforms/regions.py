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

"""Finds the operations that can run on slices of one axis, and their stages.

From a large value, the axis is followed to its maker and its readers, for as
long as values stay large. Light operations on small values join if they lie
between two members, as the maximum in a softmax does.

A sum over the axis is whole only after its loop, and so is whatever an outsider
reads. A member that needs such a value is in a later stage, which is another
loop and makes its large slices again. That one rule gives the two passes of a
softmax, and of clipping by a norm.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
import dataclasses
from fractions import Fraction
import functools
import heapq
import itertools
import math
from typing import Any, NamedTuple

from ..ir.program import Op, Program, Value
from ..ops.halos import Halo, Reach
from ..ops.table import Kind
from ..tuning import TUNING
from . import pairs, propagation, resampling, slices
from .propagation import Refusal, Slicing


class Stage(NamedTuple):
  ops: list[Op]
  results: list[Value]  # What is whole afterwards.


@dataclasses.dataclass
class Region:
  """With a ``scan``, it is what reads that scan's stacks, row by row."""
  program: Program
  seeds: Sequence[Value]
  dim: int
  floor: int
  scan: Op | None = None
  most: float = math.inf  # With more members than this, it is left empty.
  halos: bool = False  # Whether it goes on through what reads its neighbours.

  def __post_init__(self) -> None:
    self.members: dict[Op, Slicing] = {}
    self.dims: dict[Value, int | str] = {}
    self.refusals: list[Refusal] = []  # By what makes or reads a large value.
    self.stops_at_floor = self._is_indexed = False
    self.parts = self.seeds[0].shards(self.dim)  # A chunk spans all shards.
    self.units = self.seeds[0].shape[self.dim] // self.parts
    self._grow()
    if self.members and not self.scan:
      self._bridge()
    if self.halos and self.rates:
      self.units //= self.quantum

  def is_copied(self, op: Op) -> bool:
    """Whether a loop makes its own slices of this outsider's results."""
    if self.halos and not all(
        x.size * TUNING.tiny <= self.seeds[0].size
        or x in self.program.generated
        and self.is_copied(self.program.producers[x])
        for x in op.inputs):
      return False
    return op.outputs[0] in self.program.generated or (
        op.kind is Kind.TRANSFER or bool(self.scan) and op.is_fusible)

  def divided(self, op: Op, found: Slicing) -> tuple[int, int]:
    """The parts and units that the region would have with ``op`` in it."""
    parts, length = self.parts, self.parts * self.units
    for n, shards in (*((x.shape[d], x.shards(d))
                        for x, d in _sliced(op, found)), *found.lengths):
      length, parts = math.gcd(length, n), math.lcm(parts, shards)
    units = 0 if length % parts else length // parts
    if parts > 1 and (self._is_indexed or slices.is_indexed(op, found.axis)):
      units = 0
    return parts, units

  @functools.cached_property
  def halo(self) -> dict[Op, Halo]:
    return {op: self._halo_of(op) for op in self.members}

  def _halo_of(self, op: Op) -> Halo:
    """A member without one works on groups of rows, as a reshape does."""
    found: Any = self.members[op]
    if isinstance(axis := found.axis, Halo):
      return axis
    length = math.gcd(*(x.shape[d] for x, d in _sliced(op, found)),
                      *(n for n, _ in found.lengths))
    fill = axis.results[0] if isinstance(axis.results[0], str) else None
    groups = [x.shape[d or 0] // length if d is not None else 1
              for x, d in zip(op.inputs, axis.operands)]
    return Halo(axis.operands, axis.results,
                tuple(Reach(n, n, fill=fill) for n in groups), length,
                offsets=(0,) * len(op.outputs), positional=axis.positional)

  @functools.cached_property
  def rates(self) -> dict[Op, Fraction]:
    """Each member's rows for one of the seed's, or nothing if they clash."""
    uses = collections.defaultdict(list)
    for op in self.members:
      halo = self.halo[op]
      for v, d in zip(op.outputs, halo.results):
        if isinstance(d, int):
          uses[v, d].append((op, max(v.shape[d] // halo.length, 1)))
      for x, d, reach in zip(op.inputs, halo.operands, halo.reaches):
        if d is not None and (self.dims.get(x) == d or x in self.seeds):
          uses[x, d].append((op, reach.stride if reach.dilation == 1
                             else Fraction(reach.stride, reach.dilation)))
    of_op = collections.defaultdict(list)
    for key, each in uses.items():
      for op, ratio in each:
        of_op[op].append((key, ratio))
    times = lambda rate, n: rate if n == 1 else rate * n  # Fractions are slow.
    found: dict[Op, Fraction] = {}
    todo = [((self.seeds[0], self.dim), Fraction(1))]
    for key, rate in todo:
      for op, ratio in uses[key]:
        if op not in found:
          found[op] = rate if ratio == 1 else rate / ratio
          todo += ((other, times(found[op], n)) for other, n in of_op[op])
        elif times(found[op], ratio) != rate:
          return {}
    return found if len(found) == len(self.members) else {}

  @functools.cached_property
  def quantum(self) -> int:
    """The fewest rows of the seed for which every member has whole rows."""
    ratios = {(rate.numerator * stride, rate.denominator * dilation)
              for op, rate in self.rates.items()
              for stride, dilation in [(1, 1), *(
                  (r.stride, r.dilation) for r in self.halo[op].reaches)]}
    return math.lcm(*(Fraction(*ratio).denominator for ratio in ratios))

  def _slicing(self, op: Op, v: Value, dim: int, result: bool) -> Any:
    find = propagation.with_halo if self.halos else propagation.slicing_of
    return find(self.program, op, v, dim, result)

  @property
  def meets_a_halo(self) -> bool:
    """Whether it ends at one, or has a resampling with one side whole."""
    return any(r.op.entry.halos for r in self.refusals) or any(
        any(resampling.halos(self.program, op))
        for op in (*self.members, *(r.op for r in self.refusals)))

  def _claim(self, op: Op, found: Any) -> bool:
    if not found:
      return False
    parts, units = (1, self.units) if self.halos else self.divided(op, found)
    if units < 2 or self.scan and (
        (parts, units) != (1, self.units) or found.axis.positional):
      return False
    self.parts, self.units, self.members[op] = parts, units, found
    self._is_indexed |= slices.is_indexed(op, found.axis)
    self.dims.update(zip(op.outputs, found.axis.results))
    return True

  def _grow(self) -> None:
    program, order = self.program, itertools.count()
    wall = program.positions.get(program.op_named.get(pairs.WALL), -1)
    home = program.positions[program.producers[self.seeds[0]]] > wall
    heap = [(0, next(order), v, self.dim) for v in self.seeds]
    seen = set(self.seeds)
    while heap:
      if len(self.members) > self.most:
        return self.members.clear()
      *_, v, dim = heapq.heappop(heap)
      maker = program.producers[v]
      ops = program.readers.get(v, [])
      for op in ops if self.scan else (maker, *ops):
        if op in self.members or (program.positions[op] > wall) != home:
          continue
        found = self._slicing(op, v, dim, op is maker)
        if not self._claim(op, found):
          self.refusals.append(Refusal(
              op, "its sizes do not divide into equal chunks")
                               if found else found)
          if op is maker and v not in self.seeds:
            break
          continue
        for x, d in itertools.starmap(self._source,
                                      _sliced(op, self.members[op])):
          is_input = self.dims.get(x) is None
          self.stops_at_floor |= x.size < self.floor
          if x.size >= self.floor and x not in seen and not (is_input and (
              self.scan or x not in program.producers
              or self.is_copied(program.producers[x]))):
            seen.add(x)
            heapq.heappush(heap, (-x.size, next(order), x, d))

  def _source(self, x: Value, dim: int) -> tuple[Value, int]:
    """For the broadcast of a value that is large itself, that value."""
    op = self.program.producers.get(x)
    if op and op.entry.broadcasts and not self.scan and (
        op.inputs[0].size * TUNING.tiny > self.seeds[0].size
        and self.is_copied(op) and op not in self.members):
      found = propagation.slicing_of(self.program, op, x, dim, True)
      if found and (before := found.axis.operands[0]) is not None:
        return op.inputs[0], before
    return x, dim

  def _bridge(self) -> None:
    program = self.program
    dims, tried = dict(self.dims), {}
    for op in self._span():
      if op.kind <= Kind.REDUCTION and op not in self.members:
        for x in op.inputs:
          if isinstance(d := dims.get(x), int) and (
              found := self._slicing(op, x, d, False)) and (
                  isinstance(found.axis.results[0], int)):
            tried[op] = found
            dims.update(zip(op.outputs, found.axis.results))
            break
    for op, found in reversed(tried.items()):
      uses = [(v, r in self.members and self._takes_slice(r, v, dims[v]))
              for v in op.outputs for r in program.readers.get(v, ())]
      if any(inside for _, inside in uses) and all(
          inside or v.size * TUNING.small <= self.seeds[0].size or
          v not in program.generated for v, inside in uses):
        self._claim(op, found)

  def _takes_slice(self, op: Op, v: Value, dim: int | str) -> bool:
    return all(d == dim for x, d in zip(
        op.inputs, self.members[op].axis.operands) if x is v)

  def _span(self) -> Sequence[Op]:
    at = [self.program.positions[op]
          for op in (*self.members, *filter(None, [self.scan]))]
    return self.program.ops[min(at):max(at) + 1]

  @functools.cached_property
  def stages(self) -> list[Stage]:
    """Empty if they would repeat too much."""
    program, members = self.program, self.members
    level: dict[Op, int] = {}
    whole_in: dict[Value, int] = {}  # The first stage that can read it whole.
    zeros = itertools.repeat(0)
    for op in self._span() if members else ():
      if op not in members and op is not self.scan:
        if first := max(map(whole_in.get, op.inputs, zeros), default=0):
          whole_in.update(dict.fromkeys(op.outputs, first))
        continue
      operands = members[op].axis.operands if op in members else ()
      first = max((level[program.producers[x]]
                   if d is not None and self.dims.get(x) == d else
                   0 if d == 0 and self.scan and x in self.seeds
                   else whole_in.get(x, 0)
                   for x, d in itertools.zip_longest(op.inputs, operands)),
                  default=0)
      if op in members:
        level[op] = first
      whole_in.update(dict.fromkeys(op.outputs, first + 1))

    stored = {v for v, d in self.dims.items() if v in program.results or any(
        r not in members or not self._takes_slice(r, v, d)
        for r in program.readers.get(v, ()))}
    by_level = collections.defaultdict(list)
    for op, s in level.items():
      by_level[s].append(op)
    stages, runs, size = [], 0, self.seeds[0].size
    # Between stages, a value is stored if it is tiny, or small and not chunked.
    small = min(size / TUNING.small, max(self.floor, size / TUNING.tiny))
    for s in range(max(level.values(), default=-1), -1, -1):
      def is_read(x: Value, s: int = s) -> bool:
        if (op := program.producers[x]) not in members or level[op] == s:
          return op not in members
        if x.size <= small and x not in program.exact:
          stored.add(x)
        return x in stored
      results = [v for op in by_level[s] for v in op.outputs if v in stored]
      if results or self.scan and not s:
        results.sort(key=lambda v: program.positions[program.producers[v]])
        stages.append(Stage(program.ancestors(results, is_read), results))
        runs += len(stages[-1].ops)
        if runs > TUNING.max_runs * len(members):
          return []
    return stages[::-1]

  @functools.cached_property
  def comparisons(self) -> list[list[Op]]:
    """Those of the program whose maximum is over all chunks."""
    return [path for path in self.program.comparisons
            if isinstance(self.dims.get(path[0].outputs[0]), str)]

  @property
  def is_sound(self) -> bool:
    """Whether `chunk.py` can keep each such maximum equal to a candidate."""
    if self.halos:
      return bool(self.rates) and self.units > 1 and not self.comparisons
    return all(
        not self.scan and eq in self.members and first.inputs[0] in eq.inputs
        and None in self.members[eq].axis.operands
        for first, *_, eq in self.comparisons)


def _sliced(op: Op, found: Slicing) -> list[tuple[Value, int]]:
  return [(x, d) for x, d in zip((*op.inputs, *op.outputs),
                                 (*found.axis.operands, *found.axis.results))
          if type(d) is int]
