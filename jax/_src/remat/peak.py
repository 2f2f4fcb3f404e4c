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

"""Estimates the temporary memory of a program, allowing for fusion.

Operations run in program order. A value takes memory from when it is computed
to when it is last read, except that a fusing compiler never stores many of
them. An elementwise result is computed inside whatever reads it, which keeps
its *sources* alive instead. It is stored only if that makes for less memory
traffic, and may then overwrite a source that dies with it.

The two constants below come from comparing with the TPU compiler.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

import numpy as np

from jax._src import core
from jax._src.remat import costs
from jax._src.remat import jaxprs
from jax._src.remat.graph import Graph, Node, Op

# A TPU holds one working buffer up to this size in its on-chip memory.
_ON_CHIP_BYTES = 64 * 2**20
# Otherwise, changes of layout add about this share of that buffer.
_OVERHEAD = 0.15
_ALIASES = "optimization_barrier", "remat_transfer", "device_put"


def _fuses(op: Op) -> bool:
  if op.eqn is None:
    return False
  if op.eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
    return all(costs.is_fusible(e.primitive) or jaxprs.called(e)
               for e in jaxprs.all_eqns(op.eqn.params["call_jaxpr"]))
  return costs.is_fusible(op.eqn.primitive)


def _barriers(op: Op) -> tuple[int, ...]:
  return tuple(id(e) for e in op.inside if e.params.get("differentiated"))


def profile(graph: Graph, ops: Sequence[int], free: Collection[Node]
            ) -> np.ndarray:
  """The bytes in use at each of the graph's operations, if only ``ops`` run.

  Values that none of ``ops`` computes take no memory, nor do those in ``free``.
  """
  readers = collections.Counter(
      x for i in ops for x in set(graph.ops[i].inputs))
  made_in = {x: graph.ops[i] for i in ops for x in graph.ops[i].outputs}
  stored = set(graph.outputs)
  for op in (graph.ops[i] for i in ops):
    walled = op.eqn is None or op.eqn.primitive.name in _ALIASES
    stored.update(x for x in op.inputs if x in made_in and (
        walled or _barriers(made_in[x]) != _barriers(op)))

  def size(x: int) -> int:
    value = graph.values[x]
    on_host = getattr(value.aval, "memory_space", None) == core.MemorySpace.Host
    return 0 if x in free or on_host or x not in made_in else value.nbytes

  sources: dict[int, frozenset[int]] = {}
  born: dict[int, int] = {}
  last_read: dict[int, int] = {}
  overwrites: dict[int, frozenset[int]] = {}
  loop_of = {i: loop for loop in reversed(graph.loops) for i in loop}
  def of(x: int) -> frozenset[int]:
    return sources.get(x, frozenset([x]))

  for i in ops:
    op = graph.ops[i]
    read = frozenset().union(*map(of, op.inputs))
    fuses = _fuses(op)
    traffic = sum(graph.values[x].nbytes for x in read)
    for position, x in enumerate(op.outputs):
      nbytes = graph.values[x].nbytes
      if op.eqn and op.eqn.primitive.name == "optimization_barrier" and (
          len(op.inputs) == len(op.outputs)):
        sources[x] = of(op.inputs[position])
      elif fuses and x not in stored and (
          traffic * (readers[x] - 1) <= nbytes * (readers[x] + 1)):
        sources[x] = read
      else:
        is_stack = op.eqn is None and i in loop_of and (
            len(graph.values[x].loops) < len(graph.values[op.inputs[0]].loops)
            if op.inputs else False)
        born[x] = loop_of[i].start if is_stack else i
        if fuses or op.eqn is None or op.eqn.primitive.name in (
            "dynamic_update_slice", "scatter"):
          overwrites[x] = read
        for source in read:
          last_read[source] = max(last_read.get(source, 0), i)
  for x in graph.outputs:
    last_read.update(
        dict.fromkeys(of(x) if x is not None else (), len(graph.ops)))

  change = np.zeros(len(graph.ops) + 2, np.int64)
  taken: set[int] = set()
  spans = []
  for x, start in born.items():
    end = last_read.get(x, start)
    # What a loop reads from outside it lasts for all of the loop.
    end = max([end, *(loop.stop - 1 for loop in graph.loops
                      if end in loop and start not in loop)])
    for source in sorted(overwrites.get(x, ())):
      if (last_read[source] == start and source not in taken
          and size(source) >= size(x)):
        taken.add(source)
        start += 1
        break
    change[start] += size(x)
    change[end + 1] -= size(x)
    if made_in[x].eqn:  # Not a loop's stack or carry.
      spans.append((size(x), range(start, end + 1)))
  used = change.cumsum()
  busiest = int(used.argmax())
  largest = max((n for n, span in spans if busiest in span), default=0)
  if largest <= _ON_CHIP_BYTES:
    return np.maximum(used[:-2] - largest, 0)
  return used[:-2] + int(_OVERHEAD * largest)
