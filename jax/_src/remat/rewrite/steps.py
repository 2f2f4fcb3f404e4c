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

"""Applies the steps of a plan to a program."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from jax._src.remat import plan
from jax._src.remat.ops.table import Kind
from jax._src.remat.program import order
from jax._src.remat.program.graph import Op, Program
from jax._src.remat.rewrite import checkpoints
from jax._src.remat.rewrite import chunk
from jax._src.remat.rewrite import cut
from jax._src.remat.rewrite import drain
from jax._src.remat.rewrite import host
from jax._src.remat.rewrite import orient
from jax._src.remat.rewrite import pairs
from jax._src.remat.rewrite import sink
from jax._src.remat.rewrite import through

_MANY_BITS = 2**16  # Bytes. Fewer are not worth a barrier.


def prepared(program: Program, reorder: bool = True) -> Program:
  """The form that every plan starts from."""
  program = sink.with_cheap_values_sunk(program)
  return _in_frugal_order(program) if reorder else program


def _in_frugal_order(program: Program) -> Program:
  return order.frugal(program.with_ops([
      op.replace(bodies=list(map(_in_frugal_order, op.bodies)))
      if op.bodies else op for op in program.ops]))


def rewritten(program: Program, steps: Iterable[plan.Step]) -> Program:
  """Raises ``LookupError`` or ``ValueError`` for another program's steps."""
  for step in steps:
    program = _REWRITES[type(step)](program, step)
  return program


def _pair(program: Program, step: plan.Pair) -> Program:
  first = program.op_named.get(step.first)
  partners = pairs.partners(program, first) if first else ()
  if not first or step.reader >= len(partners):
    return program  # Traced again with fewer cotangents, it may have none.
  pair = pairs.CallPair(program, first, partners[step.reader])
  return pair.rebuilt([rewritten(joint, steps) for joint, steps in zip(
      pair.joints(), step.bodies, strict=True)])


def _inside(program: Program, step: plan.Inside) -> Program:
  call = program.op_named[step.call]
  new = call.replace(bodies=[rewritten(body, steps) for body, steps in zip(
      call.bodies, step.bodies, strict=True)])
  return program.with_ops([new if op is call else op for op in program.ops])


def _join(program: Program, step: plan.Join) -> Program:
  if program is (program := chunk.joined(program, step)):
    return program
  scan = program.op_named[step.scan]
  # Each weight is then updated as soon as its own gradient exists.
  new = scan.replace(bodies=[order.frugal(scan.bodies[0])])
  return program.with_ops([new if op is scan else op for op in program.ops])


def _tie(program: Program, step: plan.Tie) -> Program:
  early = {program.producers.get(op.inputs[0]) for op in program.ops
           if op.kind is Kind.UPDATE and through.is_zero(program, op.inputs[0])
           and not through.absorbing_sum(program, op)}
  early |= {op for op in program.ops if op.kind is Kind.RANDOM
            and op.outputs[0].nbytes >= _MANY_BITS}
  products = {op for op in program.ops if op.sums_over_rows}
  # Few copies cannot pile up, and a barrier would store what XLA folds away.
  early |= products if len(products) > 2 else set()

  def tied(op: Op) -> Op:
    if op.bodies:
      return op.replace(bodies=[_tie(body, step) for body in op.bodies])
    return op.replace(tied=True) if op in early else op
  return program.with_ops(list(map(tied, program.ops)))


def _store(program: Program, step: plan.Store) -> Program:
  names, ops = set(step.values), []
  for op in program.ops:
    if op.bodies:
      ops.append(op.replace(bodies=[_store(body, step) for body in op.bodies]))
    elif len(op.outputs) == 1 and (v := op.outputs[0]).name in names:
      made = v.like(f"{v.name}/made")
      ops += [op.replace(outputs=[made]),
              op.barrier(f"{op.name}/store", [made], [v], again=op.again,
                         tied=op.tied)]
    else:
      ops.append(op)
  return program.with_ops(ops)


_REWRITES: dict[type, Callable[[Program, Any], Program]] = {
    plan.Cut: cut.cut, plan.Pair: _pair, plan.Chunk: chunk.chunked,
    plan.Join: _join, plan.Sink: sink.sunk, plan.ToHost: host.offloaded,
    plan.Checkpoints: checkpoints.checkpointed, plan.Inside: _inside,
    plan.Tie: _tie, plan.Drain: drain.drained, plan.Orient: orient.oriented,
    plan.Swap: orient.swapped, plan.Store: _store}
