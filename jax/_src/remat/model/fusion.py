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

"""Which values a fusing compiler stores, and which kernels read them.

An elementwise result is computed inside whatever reads it, which keeps its
*sources* alive instead. It is stored only if that makes for less memory
traffic, and may then overwrite a source that dies with it.
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jax._src import core
from jax._src.remat.ir import calls
from jax._src.remat.ir import jaxprs
from jax._src.remat.model import costs
from jax._src.remat.model.graph import Graph, Node, Op
from jax._src.remat.model.platforms import Platform

ALIASES = "optimization_barrier", "remat_transfer", "device_put"
# These only relabel a buffer, for a kernel that cannot compute its operands.
_RELABELS = "copy", "name", "pvary", "reshape", "squeeze", "transpose"
_UPDATES = "dynamic_update_slice", "scatter"
_TAKE_FUSED = "argm", "gather", "reduce_", *_UPDATES


def is_fusible(op: Op) -> bool:
  if op.eqn is None:
    return False
  if op.eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
    return all(costs.is_fusible(e.primitive) or jaxprs.called(e)
               for e in jaxprs.all_eqns(op.eqn.params["call_jaxpr"]))
  return costs.is_fusible(op.eqn.primitive)


def barriers(op: Op) -> list[core.JaxprEqn]:
  return [e for e in op.inside if e.params.get("differentiated")]


class Buffer(NamedTuple):
  born: int
  reusable: frozenset[int]  # The values whose memory it could take over.
  filled: bool = False  # By a loop, from nothing.


def _reads_buffers(op: Op, platform: Platform) -> bool:
  """Whether ``op`` needs its operands in memory."""
  if op.eqn is None or platform.fuses_products or is_fusible(op):
    return False
  name = op.eqn.primitive.name
  return not name.startswith(_TAKE_FUSED) or (
      name.startswith("reduce_") and not platform.fuses_freely)


def _unfusible(graph: Graph, ops: Sequence[int], made_in: Mapping[int, Op],
               results: Sequence[Node], platform: Platform) -> set[Node]:
  """The results, and what passes a barrier or the edge of a loop or branch."""
  stored = set(results)
  def underlying(x: int) -> int:
    while (op := made_in.get(x)) and op.eqn and op.inputs and (
        op.eqn.primitive.name in _RELABELS):
      x = op.inputs[0]
    return x
  for op in (graph.ops[i] for i in ops):
    if _reads_buffers(op, platform):
      stored.update(map(underlying, op.inputs))
    for x in op.inputs:
      if (source := made_in.get(x)) is None:
        continue
      if op.eqn is None:  # A fill of zeros is written straight to its place.
        walled = not source.eqn or any(getattr(y.aval, "shape", None) != ()
                                       for y in source.eqn.invars)
      else:
        walled = op.eqn.primitive.name in ALIASES
      if walled or source.inside is not op.inside and (
          barriers(source) != barriers(op)):
        stored.add(x)
  return stored


def fuse(graph: Graph, ops: Sequence[int], made_in: Mapping[int, Op],
         results: Sequence[Node], platform: Platform
         ) -> tuple[dict[int, Buffer], dict[int, frozenset[int]]]:
  """The values that are stored, and which of them each kernel reads."""
  readers = collections.Counter(
      x for i in ops for x in set(graph.ops[i].inputs))
  stored = _unfusible(graph, ops, made_in, results, platform)
  sources: dict[int, frozenset[int]] = {}
  buffers: dict[int, Buffer] = {}
  reads: dict[int, frozenset[int]] = {}
  loop_of = {i: loop for loop in reversed(graph.loops) for i in loop}
  def of(x: int) -> frozenset[int]:
    return sources.get(x, frozenset([x]))

  for i in ops:
    op = graph.ops[i]
    name = op.eqn.primitive.name if op.eqn else None
    read = frozenset().union(*map(of, op.inputs))
    fuses = is_fusible(op) and (platform.fuses_freely or name != "random_bits")
    runs_once = not platform.fuses_freely and op.eqn and (
        costs.is_transcendental(op.eqn.primitive) or name == "div")
    traffic = sum(graph.values[x].nbytes for x in read)
    for position, x in enumerate(op.outputs):
      nbytes = graph.values[x].nbytes
      if name == "optimization_barrier" and len(op.inputs) == len(op.outputs):
        sources[x] = of(op.inputs[position])
      elif fuses and x not in stored and not (runs_once
                                              and readers[x] > 1) and (
          traffic * (readers[x] - 1) <= nbytes * (readers[x] + 1)):
        sources[x] = read
      else:
        is_stack = op.eqn is None and i in loop_of and op.inputs and (
            len(graph.values[x].loops) < len(graph.values[op.inputs[0]].loops))
        if fuses and platform.fuses_freely or not name or (
            name.startswith(_UPDATES)):
          reusable = read
        elif op.eqn and calls.of(op.eqn).in_place:
          reusable = frozenset(y for y in read
                               if graph.values[y].nbytes == nbytes)
        else:
          reusable = frozenset()
        from_zero = op.eqn is None and i in loop_of and len(op.inputs) > 1 and (
            not any(graph.values[y].aval.shape for y in of(op.inputs[0])))  # type: ignore
        buffers[x] = Buffer(loop_of[i].start if is_stack else i, reusable,
                            bool(is_stack or from_zero))
        reads[i] = read
  reads[len(graph.ops)] = frozenset().union(
      *(of(x) for x in results if x is not None))
  return buffers, reads


def scratch(graph: Graph, op: Op, platform: Platform) -> int:
  """The bytes that ``op`` needs while it runs, beside operands and results."""
  name = op.eqn.primitive.name if op.eqn else None
  nbytes = lambda values: [graph.values[x].nbytes for x in values]
  if name == "random_bits" and not platform.fuses_freely:
    return 2 * sum(nbytes(op.outputs))  # The generator's rounds are a loop.
  if not (op.eqn and platform.transposes):
    return 0
  if name == "conv_general_dilated":
    over_batch = op.eqn.params["dimension_numbers"].lhs_spec[0] != 0
    return sum(nbytes(op.inputs)) * over_batch
  if name == "dot_general":
    (contracted, _), _ = op.eqn.params["dimension_numbers"]
    rank = op.eqn.invars[0].aval.ndim  # type: ignore
    return sum(nbytes(op.inputs)) * (rank > 2 and [*contracted] != [rank - 1])
  return 0


def merged_products(graph: Graph, buffers: Mapping[int, Buffer],
                    reads: Mapping[int, frozenset[int]],
                    readers: Mapping[int, list[int]], platform: Platform
                    ) -> Iterator[int]:
  """The products that need no memory, as they update a value in place.

  That takes a product which is read at once, and only together with that value,
  as in the gradient of an activation function. Those that fit on the chip have
  their allowance already.
  """
  if not platform.fuses_products:
    return
  on_chip = platform.chip.largest if platform.chip else 0
  products = [i for i in reads if i < len(graph.ops)
              and (eqn := graph.ops[i].eqn) and costs.flops(eqn)]
  for position, i in enumerate(products):
    x = graph.ops[i].outputs[0]
    users = readers.get(x)
    if (not users or users[-1] == len(graph.ops)
        or graph.values[x].nbytes <= on_chip):
      continue
    between = products[position + 1:bisect.bisect(products, users[-1])]
    results = {y for user in users for y in graph.ops[user].outputs}
    if not set(between) <= set(users) or any(results & reads[u] for u in users):
      continue
    if any(other in buffers and buffers[other].born < i
           and graph.values[other].nbytes == graph.values[x].nbytes
           and [u for u in readers[other] if u > i] == users
           for other in reads[users[0]]):
      yield x
