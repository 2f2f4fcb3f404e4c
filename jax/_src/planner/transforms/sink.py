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

"""Makes a value inside the loops that read it, from what is smaller.

    k = exp(x @ x.T)             for i in range(n):
    for i in range(n):     ->      u = exp(x @ x.T) @ u
      u = k @ u

A constant is made whole in each trip, where it can then run in chunks. Of a
stack, each trip makes its own row.
"""

from __future__ import annotations

from collections.abc import Collection

from ..ir.program import Op, Program, Value, free_values
from ..ir.prune import pruned
from ..ops.table import Kind
from ..tuning import TUNING
from . import propagation, slices
from .plan import SinkIntoLoop


def sunk(program: Program, step: SinkIntoLoop) -> Program:
  return _sunk(program, set(program.values_named(step.values)), step.tag)


def with_cheap_values_sunk(program: Program) -> Program:
  """Sinks masks, and rows from the host, which never costs time."""
  if not any(op.is_loop for op in program.ops):
    return program
  fetched = {op.outputs[0] for op in program.ops
             if op.kind is Kind.TRANSFER and op.inputs[0].on_host}
  rows = {x for op in program.ops if op.entry.scans
          for x in op.groups(op.inputs)[2]}
  stacks = {x for x in rows if any(
      not fetched.isdisjoint(a.outputs) for a in program.ancestors(
          [x], lambda v: program.producers[v].kind > Kind.RANDOM
          and v not in fetched))}
  return _sunk(program, stacks | _masks(program) - rows, "'in")


def with_masks_sunk(program: Program, tag: str) -> Program:
  """For new loops over chunks, whose bodies may get chunks of their own."""
  masks = {x for op in program.ops if op.chunking and tag in op.name
           for x in op.groups(op.inputs)[0] if x in program.generated
           and TUNING.tiny * x.size >= op.chunking.value.size}
  return _sunk(program, masks & _masks(program),
               tag + "in") if masks else program


def _masks(program: Program) -> set[Value]:
  return {v for v in program.generated if len(v.shape) > 1
          and program.producers[v].kind < Kind.TRANSCENDENTAL}


def _sunk(program: Program, values: Collection[Value], tag: str) -> Program:
  ops = [_into(program, op, values, f"{tag}{i}")
         if (op.entry.scans or op.entry.iterates) and any(
             x in values for x in op.inputs) else op
         for i, op in enumerate(program.ops)]
  return pruned(program.with_ops(ops)) if ops != program.ops else program


def _stays(op: Op) -> bool:
  """Returns whether the operation cannot be copied into a loop."""
  # A bundle of layers is no array, so it cannot be a real loop's operand.
  return not op.repeats or bool(op.bodies) or op.entry.unbundles


def _into(program: Program, loop: Op, values: Collection[Value], tag: str
          ) -> Op:
  consts, carry, xs = loop.groups(loop.inputs)
  # In the bodies, an operand is the same value as outside, and a stack a row.
  rows: dict[Value, Value] = {}
  ops: list[Op] = []
  names: dict[Value, Value] = {}
  for x in consts:
    if x in values:
      stop = lambda v, x=x: v in names or _stays(program.producers[v]) or (
          v.size * TUNING.small <= x.size and v is not x
          and v not in program.positional)
      ops += [op.copy(names, tag, recomputed=True, delayed=False)
              for op in program.ancestors([x], stop)]
  length = loop.params.get("length")
  one: dict[Value, Value] = {}

  def first_row(x: Value, remake: bool) -> Value:
    if x in one:
      return one[x]
    op = program.producers.get(x)
    found = remake and op and not _stays(op) and (
        propagation.slicing_of(program, op, x, 0, True))
    if op and found and not found.axis.positional and all(
        d is None or d == 0 and v.shape[0] == length
        for v, d in zip(op.inputs, found.axis.operands)):
      inputs = [v if d is None else first_row(v, (
          maker := program.producers.get(v)) is not None and (
              maker.is_fusible or maker.kind is Kind.TRANSFER))
                for v, d in zip(op.inputs, found.axis.operands)]
      ops.extend(new.replace(recomputed=True, delayed=False)
                 for new in slices.sliced(
          op, found, inputs, lambda _: 1, tag))
      one.update(zip(op.outputs, ops[-1].outputs))
    else:
      rows[row := x.row(f"{x.name}{tag}/row")] = x
      one[x] = x.resized(f"{x.name}{tag}/one", 0, 1)
      ops.append(loop.beside("regroup", [row], one[x]))
    return one[x]

  given = [names.get(x, x) for x in consts] + [None] * len(carry)
  for i, x in enumerate(xs):
    given.append(row := x.row(f"{x.name}{tag}.{i}"))
    if x in values:
      ops.append(loop.beside("regroup", [first_row(x, True)], row))
    else:
      rows[row] = x
  bodies = []
  for body in loop.bodies:
    inner = {v: x for v, x in zip(body.inputs, given) if x}
    bodies.append(pruned(Program(
        (), [*ops, *(op.reading(inner) for op in body.ops)],
        [inner.get(v, v) for v in body.outputs])))
  carried = [loop.groups(body.inputs)[1] for body in loop.bodies]
  free = dict.fromkeys(x for body, bound in zip(bodies, carried)
                       for x in free_values(body.ops, body.outputs, bound))
  consts, xs = ([x for x in free if (x in rows) == row]
                for row in (False, True))
  return loop.replace(
      inputs=[*consts, *carry, *map(rows.get, xs)],
      params={**loop.params, "consts": len(consts)},
      bodies=[Program([*consts, *bound, *xs], body.ops, body.outputs)
              for body, bound in zip(bodies, carried)])
