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

"""Runs each stage of a region as a loop over chunks.

    logits = h @ w                   loss = 0
    loss = f(logits).sum()    ->     for rows in chunks:
                                       loss += f(h[rows] @ w).sum()

`chunk_loop.py` builds each loop, or `halo_loop.py` if it reads neighbours.
"""

from __future__ import annotations

import numpy as np

from ..ir import order
from ..ir.program import Loop, Op, Program, Value
from ..ir.prune import pruned
from . import sink
from .chunk_loop import ChunkLoop
from .halo_loop import HaloLoop
from .plan import Chunk
from .regions import Region


def chunked(program: Program, step: Chunk) -> Program:
  if any(step.tag in op.name for op in program.ops if op.is_loop):
    return program  # A second time, its operations would have the same names.
  replaced: dict[Op, list[Op]] = {}
  too_long: set[Op] = set()
  sums: dict[Value, Value] = {}
  for i, seed in enumerate(program.values_named(step.values)):
    maker = program.producers[seed]
    if maker in replaced or maker in too_long or step.axis >= len(seed.shape):
      continue
    region = Region(program, [seed], step.axis, step.floor, halos=step.halos)
    if not region.stages:
      too_long.update(region.members)
    elif region.is_sound and replaced.keys().isdisjoint(region.members):
      size = -(-region.units // max(step.count, 1))
      replaced |= stage_loops(region, size, f"{step.tag}.{i}", sums)
  return sink.with_masks_sunk(with_loops(program, replaced, sums), step.tag)


def with_loops(program: Program, replaced: dict[Op, list[Op]],
               sums: dict[Value, Value]) -> Program:
  return _with_running_totals(
      pruned(order.topological(program.replacing(replaced))), sums)


def _with_running_totals(program: Program, sums: dict[Value, Value]) -> Program:
  """A sum that is only added to an input, such as a carry, starts from that.

  ``sums`` has the zeros that each sum over chunks starts from. The loops must
  be built already, since they may copy a reader of the sum.
  """
  new: dict[Op, Op] = {}
  starts: dict[Value, Value] = {}
  for v, zeros in sums.items():
    op, *others = program.readers.get(v) or [None]
    if op and not others and v not in program.results and op.is_sum and (
        op.inputs[0] in program.inputs and op.inputs[0].aval == zeros.aval):
      new[op] = op.beside("regroup", [v], op.outputs[0])
      starts[zeros] = op.inputs[0]
  return program.with_ops([
      new.get(op, op).reading(starts) for op in program.ops
      if starts.keys().isdisjoint(op.outputs)]) if new else program


def stage_loops(region: Region, size: int, tag: str, sums: dict[Value, Value]
                ) -> dict[Op, list[Op]]:
  """Each loop takes the place of its first operation that is new."""
  stored = {v for stage in region.stages for v in stage.results}
  # Another region may yet copy from a member. If none does, it is pruned.
  replaced = {op: [op] * stored.isdisjoint(op.outputs) for op in region.members}
  done: set[Op] = set()
  leaders = {v: v.like(f"{v.name}{tag}/leader", dtype=np.dtype(np.int32),
                       weak_type=False)
             for first, *_ in region.comparisons for v in first.outputs}
  for s, stage in enumerate(region.stages):
    builder = (HaloLoop if region.halos else ChunkLoop)(
        region, stage, size, f"{tag}.{s}", done, leaders)
    ops = builder.build()
    sums |= builder.sums
    if region.scan and not s:
      *before, loop = ops[:1 + max(i for i, op in enumerate(ops) if op.bodies)]
      replaced[region.scan] = [*before, _fused(region.scan, loop),
                               *ops[len(before) + 1:]]
    else:
      replaced[next(op for op in stage.ops if op not in done)] += ops
    done.update(stage.ops)
  return replaced


def _fused(scan: Op, readers: Op) -> Op:
  a, b = Loop.of(scan), Loop.of(readers)
  rows = {stack: row for row, stack in (*a.xs.items(), *a.ys)}
  names = {row: rows[stack] for row, stack in b.xs.items() if stack in rows}
  return Loop(a.consts, a.carries + b.carries, a.xs | b.xs,
              a.ops + [op.reading(names) for op in b.ops],
              a.ys + b.ys).scan(scan)
