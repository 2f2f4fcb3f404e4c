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

"""Builds the loop for a region whose operations read their neighbours.

    a = conv(x)                  for rows in chunks:
    b = conv(a)          ->        new = conv(x[rows and their halo])
                                   b[rows - 1] = conv(concatenate(kept, new))
                                   kept = new[-2:]

Each trip computes the same number of new rows of each value, and no row twice.
A reader runs behind its operands by as much as it reads ahead, and the rows
that it still needs are carried from trip to trip, as in Halide's sliding
windows. So a gradient trails its forward pass by the receptive field, and so
does a skip connection.

The first and last trips pass the edges. Rows out there have no meaning, so each
operation that pads or sums selects its own fill for them. If the region only
shifts rows around a ring, as ``roll`` does, positions count modulo its length.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..ir import views
from ..ir.program import Carry, Loop, Op, Value, scalar
from ..ops import halos
from ..ops.halos import Halo, Reach
from ..ops.table import Kind
from . import propagation, resampling, slices
from .chunk_loop import ChunkLoop, identity

type Range = tuple[int, int]  # Of rows, in trip 0.


class HaloLoop(ChunkLoop):

  def build(self) -> list[Op]:
    region, stage = self._region, self._stage
    self._steps = {op: int(region.rates[op] * region.quantum * self._size)
                   for op in stage.ops}
    self._halos = {op: region.halo[op] for op in stage.ops}
    self._period = self._ring()
    self._schedule()
    self._index = Value(f"chunk{self._tag}", slices.index_type())
    self._ops: list[Op] = []
    self._carries: list[Carry] = []
    self._made: dict[Value, tuple[Value, int]] = {}  # With its first row.
    self._windows: dict[Any, Value] = {}
    for op in stage.ops:
      self._run(op)
    loop = Loop({}, self._carries, {self._index: slices.indices(
        f"chunks{self._tag}", self._trips)}, self._ops, [])
    return [*self._before, self._scan(loop, len(self._trips), len(self._trips)),
            *(self._finished(v, carry.end) for v, carry in self._outcomes)]

  def _ring(self) -> int | None:
    """Returns the period, and takes each shift the short way around it."""
    every = [(op, halo, x.shape[d], reach) for op, halo in self._halos.items()
             for x, d, reach in zip(op.inputs, halo.operands, halo.reaches)
             if d is not None]
    period = max([*(n for _, _, n, _ in every),
                  *(halo.length for halo in self._halos.values())])
    is_far = lambda shift: 2 * abs(shift) > period
    near = lambda shift: (shift + period // 2) % period - period // 2

    def is_shift(op: Op, halo: Halo, n: int, reach: Reach) -> bool:
      first, end = reach.rows(0, halo.length)
      if op.inputs and op.kind is not Kind.RANDOM and (
          halo.positional or op.entry.is_dot and reach.fill):
        return isinstance(halo.results[0], str) and not halo.positional
      return reach.stride == reach.dilation == 1 and (
          first >= 0 and end <= n or reach.size == 1 and first <= 0
          and end >= n)
    if not all(is_shift(*each) for each in every) or not any(
        is_far(shift) for halo in self._halos.values()
        for shift in (*halo.offsets, *(r.low for r in halo.reaches))) or any(
            v.shape[d] > halo.length for op, halo in self._halos.items()
            for v, d in zip(op.outputs, halo.results) if isinstance(d, int)):
      return None
    self._halos = {op: halo._replace(
        reaches=tuple(r._replace(low=near(r.low)) for r in halo.reaches),
        offsets=tuple(map(near, halo.offsets)))
                   for op, halo in self._halos.items()}
    return period

  def _made_operands(self, op: Op) -> list[tuple[Value, Reach]]:
    halo, producers = self._halos[op], self._region.program.producers
    return [(x, reach)
            for x, d, reach in zip(op.inputs, halo.operands, halo.reaches)
            if d is not None and producers.get(x) in self._halos
            and self._region.dims[x] == d]

  def _outputs(self, op: Op) -> list[tuple[Value, int, int]]:
    """Returns its sliced results, with their rows for each of its own."""
    halo = self._halos[op]
    return [(v, max(v.shape[d] // halo.length, 1), offset)
            for v, d, offset in zip(op.outputs, halo.results, halo.offsets)
            if isinstance(d, int)]

  def _schedule(self) -> None:
    """Runs each result as early as it can, and all else as late."""
    steps, ends = self._steps, dict[Op, int]()
    ready: dict[Value, int] = {}
    for op, step in steps.items():
      ends[op] = min((reach.end_within(ready[x])
                      for x, reach in self._made_operands(op)), default=step)
      ready.update((v, ends[op] * n - offset)
                   for v, n, offset in self._outputs(op))
    needs: dict[Value, list[tuple[int, int, int]]] = {}
    first_trip, last_trip = 0, 0
    for op, step in reversed(steps.items()):
      wanted = [(-(-(end + offset) // n), (first + offset) // n)
                for v, n, offset in self._outputs(op)
                for _, end, first in needs.get(v, ())]
      end = ends[op] = max((end for end, _ in wanted), default=ends[op])
      # On a ring, rows before the first are real ones.
      first = min([0, *(first for _, first in wanted if self._period)])
      first_trip = min(first_trip, (first - end) // step + 1)
      if not {*op.outputs}.isdisjoint(self._stage.results):
        last_trip = max(last_trip, -(-(self._halos[op].length - end) // step))
      for x, reach in self._made_operands(op):
        needs.setdefault(x, []).append(
            (*reach.rows(end - step, end), reach.rows(first, first + 1)[0]))
    self._ends, self._trips = ends, range(first_trip, last_trip + 1)
    self._oldest = {x: min(ranges)[0] for x, ranges in needs.items()}
    self._outcomes: list[tuple[Value, Carry]] = []

  def _place(self, dim: int, rows: Range, step: int, length: int,
             on_ring: bool = True) -> dict[str, Any]:
    clamps = rows[0] + self._trips[0] * step >= 0 and (
        rows[1] + self._trips[-1] * step <= length)
    return dict(dim=dim, offset=rows[0], stride=step, clamps=clamps, parts=1,
                length=length, period=self._period if on_ring else None)

  def _emit(self, op: Op) -> Value:
    self._ops.append(op)
    return op.outputs[0]

  def _name(self, v: Value, role: str) -> str:
    return f"{v.name}{self._tag}/{role}{len(self._ops)}"

  def _cropped(self, like: Op, x: Value, dim: int, start: int, end: int
               ) -> Value:
    if (start, end) == (0, x.shape[dim]):
      return x
    return self._emit(views.slicing_rows(like, x, x.resized(
        self._name(x, "rows"), dim, end - start), dim, start))

  def _rows(self, like: Op, x: Value, dim: int, rows: Range, step: int
            ) -> Value:
    if (key := (x, dim, rows, step)) not in self._windows:
      self._windows[key] = self._new_rows(like, x, dim, rows, step)
    return self._windows[key]

  def _new_rows(self, like: Op, x: Value, dim: int, rows: Range, step: int
                ) -> Value:
    region = self._region
    if x in self._made and region.dims[x] == dim:
      held, first = self._made[x]
      return self._cropped(like, held, dim, rows[0] - first, rows[1] - first)
    op = region.program.producers.get(x)
    if op and op not in region.members and region.is_copied(op) and (
        found := propagation.slicing_of(region.program, op, x, dim, True)) and (
            not slices.is_indexed(op, found.axis)) and all(
                v.shape[d] == x.shape[dim] for v, d
                in zip(op.inputs, found.axis.operands) if d is not None):
      inputs = [v if d is None else self._rows(op, v, d, rows, step)
                for v, d in zip(op.inputs, found.axis.operands)]
      return self._sliced(op, found, inputs, rows, step, x.shape[dim],
                          self._name(x, ""))[op.outputs.index(x)]
    return self._emit(like.beside(
        "take_window", [x, self._index],
        x.resized(self._name(x, "take"), dim, rows[1] - rows[0]),
        **self._place(dim, rows, step, x.shape[dim])))

  def _sliced(self, op: Op, found: propagation.Slicing, inputs: list[Value],
              rows: Range, step: int, length: int, tag: str) -> Sequence[Value]:
    count = rows[1] - rows[0]
    positions = self._positions(op, rows, step, length) if (
        found.axis.positional) else None
    self._ops += slices.sliced(op, found, inputs,
                               lambda whole: whole // length * count, tag,
                               positions)
    return self._ops[-1].outputs

  def _positions(self, op: Op, rows: Range, step: int, length: int) -> Value:
    at = Value(self._name(op.outputs[0], "at"),
               slices.index_type(rows[1] - rows[0]))
    return self._emit(op.beside("positions", [self._index], at,
                                **self._place(0, rows, step, length)))

  def _reads(self, op: Op, i: int) -> tuple[Range, int]:
    """Returns the rows of an operand, and how far those move in each trip."""
    reach, end, step = self._halos[op].reaches[i], self._ends[op], self._steps[
        op]
    return reach.rows(end - step, end), step * reach.stride // reach.dilation

  def _inside(self, op: Op, x: Value, other: Value, place: Any) -> Value:
    return self._emit(op.beside("where_inside", [x, other, self._index],
                                x.like(self._name(x, "inside")), **place))

  def _operand(self, op: Op, i: int, other: Value | None = None) -> Value:
    """Returns its window, which has ``other`` or its fill beyond the edges."""
    halo, x = self._halos[op], op.inputs[i]
    if (dim := halo.operands[i]) is None:
      return x
    reach, (rows, step) = halo.reaches[i], self._reads(op, i)
    window = self._rows(op, x, dim, rows, step)
    if reach.fill:
      other = (op.inputs[1] if reach.fill == halos.SECOND_OPERAND
               else identity(reach.fill, x.dtype))
    is_sum = isinstance(halo.results[0], str)
    first, last = reach.rows(0, halo.length)
    place = self._place(dim, rows, step, x.shape[dim], not is_sum)
    if other is None or place["clamps"] or (
        not is_sum and first >= 0 and last <= x.shape[dim]
        and not self._period):
      return window
    return self._inside(op, window, other, place)

  def _results(self, op: Op) -> Sequence[Any]:
    found, end, step = self._region.members[op], self._ends[op], self._steps[op]
    has_halo = isinstance(found.axis, Halo)
    if has_halo and op.entry.concatenates:
      made = None
      for i in range(len(op.inputs)):
        made = self._operand(op, i, made)
      return [made]
    inputs = [self._operand(op, i) for i in range(len(op.inputs))]
    if not has_halo:
      return self._sliced(op, found, inputs, (end - step, end), step,
                          self._halos[op].length, self._tag)
    if op.entry.splits:
      return inputs * len(op.outputs)
    return [(self._with_halo if op.entry.halos else self._with_weights
             if op.entry.is_dot else self._with_indices)(op, inputs)]

  def _run(self, op: Op) -> None:
    start, halo = len(self._ops), self._halos[op]
    end, step, results = self._ends[op], self._steps[op], self._results(op)
    for v, n, offset in self._outputs(op):
      self._hold(op, v, results[op.outputs.index(v)], (end - step) * n - offset)
    if isinstance(how := halo.results[0], str):
      self._add_result(op, op.outputs[0], "combine", [results[0]], by=how)
    again = op.recomputed or op in self._done
    self._ops[start:] = [new.replace(recomputed=again, delayed=False)
                         for new in self._ops[start:]]

  def _local(self, op: Op, inputs: list[Value], rows: int, **params: Any
             ) -> Value:
    (v,), dim = op.outputs, self._halos[op].results[0]
    name = v.name + self._tag
    return self._emit(op.replace(
        name=op.name + self._tag, inputs=inputs, params={**op.params, **params},
        outputs=[v.resized(name, dim, rows) if isinstance(dim, int)
                 else v.like(name)]))

  def _with_weights(self, op: Op, inputs: list[Value]) -> Value:
    """Takes the block of a banded matrix that joins the two windows."""
    i = self._halos[op].operands.index(None)
    (summed,), end, step = (op.params["dimension_numbers"][0][i],
                            self._ends[op],
                            self._steps[op])
    inputs[i] = self._rows(op, self._rows(
        op, inputs[i], 1 - summed, (end - step, end), step), summed,
                           *self._reads(op, 1 - i))
    return self._local(op, inputs, step)

  def _with_indices(self, op: Op, inputs: list[Value]) -> Value:
    halo, step = self._halos[op], self._steps[op]
    dim: Any = halo.operands[0]
    column = op.params["dimension_numbers"][2].index(dim)
    if halo.positional:  # Its indices count from the window's first row.
      first = self._positions(op, *self._reads(op, 0), op.inputs[0].shape[dim])
      inputs[1] = self._emit(op.beside(
          "shifted", [inputs[1], first],
          inputs[1].like(self._name(inputs[1], "shifted")), column=column))
      return self._local(op, inputs, step, indices_are_sorted=False,
                         unique_indices=False, mode=slices.safe_mode(op))
    at: Any = resampling.fixed(self._region.program, op, 1)
    inputs[1] = slices.indices(self._name(inputs[1], "at"),
                               at * (np.arange(len(at)) != column))
    if op.entry.gathers:
      sizes = op.params["slice_sizes"]
      return self._local(op, inputs, step,
                         slice_sizes=(*sizes[:dim], step, *sizes[dim + 1:]))
    return self._inside(op, self._local(op, inputs, step), inputs[0],
                        self._place(dim, *self._reads(op, 2),
                                    op.inputs[2].shape[halo.operands[2] or 0]))

  def _with_halo(self, op: Op, inputs: list[Value]) -> Value:
    halo, end, step = self._halos[op], self._ends[op], self._steps[op]
    dim, params = halo.results[0], dict(op.params)
    padding, rows = halo.reaches[0].padding(end - step, end), step
    put = lambda key, i, x: params.update({key: (
        *params[key][:i], x, *params[key][i + 1:])})
    assert halo.operands[0] is not None
    have = inputs[0].shape[halo.operands[0]]
    if op.entry.unpools:
      # Its first window starts this far into the second operand.
      assert isinstance(dim, int)
      size, stride = halo.reaches[0].size, halo.reaches[0].dilation
      rows = inputs[1].shape[dim]
      inputs[0] = self._emit(views.padding_rows(op, inputs[0], dim, *(
          extra := (-(-padding[0] // stride), -(-padding[1] // stride)))))
      low = extra[0] * stride - padding[0]
      padding = low, (have + sum(extra) - 1) * stride + size - low - rows
    if halo.padded:
      key, i = halo.padded
      put(key, i, (*padding, *params[key][i][2:]))
    else:
      put("start_indices", dim, 0)
      put("limit_indices", dim, have)
    made, margin = self._local(op, inputs, rows, **params), (rows - step) // 2
    return self._cropped(op, made, dim, margin, margin + step) if isinstance(
        dim, int) else made

  def _hold(self, op: Op, v: Value, new: Value, first: int) -> None:
    """Puts the rows that readers still need in front of the new ones."""
    dim: Any = self._region.dims[v]
    step, kept = new.shape[dim], first - self._oldest.get(v, first)
    self._add_result(op, v, "put_window", [new, self._index], **self._place(
        dim, (first, first + step), step, v.shape[dim], False))
    if kept > 0:
      start, before, end = (v.resized(self._name(v, role), dim, kept)
                            for role in ("none", "kept", "left"))
      self._before.append(op.beside("fill", [scalar(0)], start, delayed=True))
      new = self._emit(views.concatenating(op, [before, new], v.resized(
          self._name(v, "held"), dim, kept + step), dim))
      self._carries.append(Carry(
          start, before, self._cropped(op, new, dim, step, step + kept), end))
    self._made[v] = new, first - max(kept, 0)

  def _add_result(self, op: Op, v: Value, primitive: str, inputs: list[Value],
                  **params: Any) -> None:
    if v in self._stage.results:
      start = self._start(v)
      before, after, end = (start.like(f"{v.name}{self._tag}/{role}")
                            for role in ("so_far", "put", "all"))
      self._emit(op.beside(primitive, [before, *inputs], after, **params))
      self._carries.append(Carry(start, before, after, end))
      self._outcomes.append((v, self._carries[-1]))
