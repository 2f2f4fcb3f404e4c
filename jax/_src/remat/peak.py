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

The constants below come from comparing with the TPU compiler.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax._src import core
from jax._src.remat import costs
from jax._src.remat import jaxprs
from jax._src.remat.graph import Graph, Node, Op

# A TPU's compiler keeps working buffers up to this size in on-chip memory,
_ON_CHIP_BUFFER = 64 * 2**20
# and this much of them.
_ON_CHIP_TOTAL = 96 * 2**20
# With a larger buffer, changes of layout add about this share of it.
_OVERHEAD = 0.15
# Counting on it for small ones would gain little, and be wrong on other devices.
_SMALL_BUFFER = 8 * 2**20
_ALIASES = "optimization_barrier", "remat_transfer", "device_put"


def _fuses(op: Op) -> bool:
  if op.eqn is None:
    return False
  if op.eqn.primitive.name.startswith(("custom_jvp", "custom_vjp")):
    return all(costs.is_fusible(e.primitive) or jaxprs.called(e)
               for e in jaxprs.all_eqns(op.eqn.params["call_jaxpr"]))
  return costs.is_fusible(op.eqn.primitive)


def _barriers(op: Op) -> list[core.JaxprEqn]:
  return [e for e in op.inside if e.params.get("differentiated")]


class _Buffer(NamedTuple):
  born: int
  reusable: frozenset[int]  # The values whose memory it could take over.


class Profile(NamedTuple):
  used: np.ndarray  # The bytes of the stored values, at each operation.
  peak: int  # Their most, adjusted for the compiler.


def profile(graph: Graph, ops: Sequence[int], free: Collection[Node],
            loaded: Collection[int] = ()) -> Profile:
  """The memory that the graph needs, if only ``ops`` run.

  Memory is taken by what ``ops`` compute, apart from ``free``, and by the
  ``loaded`` values, which are there from the start.
  """
  made_in = {x: graph.ops[i] for i in ops for x in graph.ops[i].outputs}
  buffers, last_read = _fuse(graph, ops, made_in)
  buffers.update((x, _Buffer(0, frozenset())) for x in loaded)
  def size(x: int) -> int:
    value = graph.values[x]
    on_host = getattr(value.aval, "memory_space", None) == core.MemorySpace.Host
    return 0 if x in free or on_host or x not in buffers else value.nbytes

  spans = _lifetimes(graph, buffers, last_read, size)
  change = np.zeros(len(graph.ops) + 2, np.int64)
  for x, span in spans.items():
    change[span.start] += size(x)
    change[span.stop] -= size(x)
  used = change.cumsum()
  busiest = int(used.argmax())
  is_stack = lambda op: op and not op.eqn and not op.inside
  working = [size(x) for x, span in spans.items()
             if busiest in span and not is_stack(made_in.get(x))]
  return Profile(used, int(used[busiest]) + _adjustment(working))


def _adjustment(working: Sequence[int]) -> int:
  """What the compiler adds to, or takes from, working buffers of these sizes."""
  on_chip, *others = sorted(working, reverse=True) or [0]
  if on_chip > _ON_CHIP_BUFFER:
    return int(_OVERHEAD * on_chip)
  for nbytes in others:
    if _SMALL_BUFFER <= nbytes <= _ON_CHIP_TOTAL - on_chip:
      on_chip += nbytes
  return -on_chip


def _unfusible(graph: Graph, ops: Sequence[int], made_in: Mapping[int, Op]
               ) -> set[Node]:
  """The results, and what passes a barrier or the edge of a loop or branch."""
  stored = set(graph.outputs)
  for op in (graph.ops[i] for i in ops):
    for x in op.inputs:
      if (source := made_in.get(x)) is None:
        continue
      if op.eqn is None:  # A fill of zeros is written straight to its place.
        walled = not source.eqn or any(getattr(y.aval, "shape", None) != ()
                                       for y in source.eqn.invars)
      else:
        walled = op.eqn.primitive.name in _ALIASES
      if walled or source.inside is not op.inside and (
          _barriers(source) != _barriers(op)):
        stored.add(x)
  return stored


def _fuse(graph: Graph, ops: Sequence[int], made_in: Mapping[int, Op]
          ) -> tuple[dict[int, _Buffer], dict[int, int]]:
  """The values that are stored, and the operation that last reads each."""
  readers = collections.Counter(
      x for i in ops for x in set(graph.ops[i].inputs))
  stored = _unfusible(graph, ops, made_in)
  sources: dict[int, frozenset[int]] = {}
  buffers: dict[int, _Buffer] = {}
  last_read: dict[int, int] = {}
  loop_of = {i: loop for loop in reversed(graph.loops) for i in loop}
  def of(x: int) -> frozenset[int]:
    return sources.get(x, frozenset([x]))

  for i in ops:
    op = graph.ops[i]
    name = op.eqn.primitive.name if op.eqn else None
    read = frozenset().union(*map(of, op.inputs))
    fuses = _fuses(op)
    traffic = sum(graph.values[x].nbytes for x in read)
    for position, x in enumerate(op.outputs):
      nbytes = graph.values[x].nbytes
      if name == "optimization_barrier" and len(op.inputs) == len(op.outputs):
        sources[x] = of(op.inputs[position])
      elif fuses and x not in stored and (
          traffic * (readers[x] - 1) <= nbytes * (readers[x] + 1)):
        sources[x] = read
      else:
        is_stack = op.eqn is None and i in loop_of and op.inputs and (
            len(graph.values[x].loops) < len(graph.values[op.inputs[0]].loops))
        in_place = fuses or name in (None, "dynamic_update_slice", "scatter")
        buffers[x] = _Buffer(loop_of[i].start if is_stack else i,
                             read if in_place else frozenset())
        last_read.update(dict.fromkeys(read, i))
  for x in graph.outputs:
    if x is not None:
      last_read.update(dict.fromkeys(of(x), len(graph.ops)))
  return buffers, last_read


def _lifetimes(graph: Graph, buffers: Mapping[int, _Buffer],
               last_read: Mapping[int, int], size: Callable[[int], int]
               ) -> dict[int, range]:
  """The operations during which each stored value has memory of its own."""
  spans, taken = {}, set()
  for x, (start, reusable) in buffers.items():
    end = last_read.get(x, start)
    # What a loop reads from outside it lasts for all of the loop.
    end = max([end, *(loop.stop - 1 for loop in graph.loops
                      if end in loop and start not in loop)])
    for source in sorted(reusable - taken):
      if last_read[source] == start and size(source) >= size(x):
        taken.add(source)
        start += 1
        break
    spans[x] = range(start, end + 1)
  return spans
