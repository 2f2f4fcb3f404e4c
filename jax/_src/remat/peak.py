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
"""

from __future__ import annotations

import bisect
import collections
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
import itertools
from typing import NamedTuple

import numpy as np

from jax._src import core
from jax._src.remat import costs
from jax._src.remat import jaxprs
from jax._src.remat.footprint import ON_CHIP_BUFFER, Footprint
from jax._src.remat.graph import Graph, Node, Op
from jax._src.util import weakref_lru_cache

_ALIASES = "optimization_barrier", "remat_transfer", "device_put"
_CLOSED_LOOPS = "while", "checkpointed_scan"  # A graph does not open these.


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


class _Working(NamedTuple):
  nbytes: int
  span: range
  waited: bool  # For another segment to run, so it has left the chip.
  gap: int  # The bytes that saving it leaves unusable.


class Profile(NamedTuple):
  used: np.ndarray  # The bytes of the stored values, at each operation.
  working: list[_Working]  # Those values, apart from loops' stacks.
  ops: Sequence[Op]

  def at(self, op: int) -> Footprint:
    # What only waits while a segment runs is not among its working buffers.
    inside = self._segments(op)
    def is_inside(i: int) -> bool:
      return self._segments(i)[:len(inside)] == inside
    live = [w for w in self.working if op in w.span
            and (is_inside(w.span[0]) or is_inside(w.span[-1]))]
    used = int(self.used[op]) + max((w.gap for w in live), default=0)
    # A buffer that waited gets no room on the chip, but can crowd others off.
    return max((Footprint.of(used, [w.nbytes for w in group])
                for group in (live, [w for w in live if not w.waited])),
               key=lambda footprint: footprint.estimate)

  def _segments(self, op: int) -> list[core.JaxprEqn]:
    return _barriers(self.ops[op]) if op < len(self.ops) else []

  @property
  def busiest(self) -> Footprint:
    return self.at(int(self.used.argmax()))


def profile(graph: Graph, ops: Sequence[int], free: Collection[Node],
            loaded: Collection[int] = (), saved: Collection[int] = ()
            ) -> Profile:
  """The memory that the graph needs, if only ``ops`` run.

  Memory is taken by what ``ops`` compute, apart from ``free``, and by the
  ``loaded`` values, which are there from the start. ``saved`` are those of
  them that were kept while other segments ran.
  """
  made_in = {x: graph.ops[i] for i in ops for x in graph.ops[i].outputs}
  buffers, reads = _fuse(graph, ops, made_in)
  buffers.update((x, _Buffer(0, frozenset())) for x in loaded)
  readers = collections.defaultdict(list)
  for i, read in reads.items():
    for x in read:
      readers[x].append(i)
  for x in list(_merged_products(graph, buffers, reads, readers)):
    del buffers[x]
  last_read = {x: users[-1] for x, users in readers.items()}
  def size(x: int) -> int:
    value = graph.values[x]
    on_host = getattr(value.aval, "memory_space", None) == core.MemorySpace.Host
    return 0 if x in free or on_host or x not in buffers else value.nbytes

  spans = _lifetimes(graph, buffers, last_read, size)
  change = np.zeros(len(graph.ops) + 2, np.int64)
  for x, span in spans.items():
    change[span.start] += size(x)
    change[span.stop] -= size(x)
  for i in ops:
    if (eqn := graph.ops[i].eqn) and eqn.primitive.name in _CLOSED_LOOPS:
      inner = max(map(_nbytes_inside, jaxprs.called(eqn)))
      change[i:i + 2] += inner, -inner
  is_stack = lambda op: op and not op.eqn and not op.inside
  first = _first_segment(graph)
  outlasting = lambda op: {*saved, *(x for x, span in spans.items()
                                     if span.start < first.start and op in span)}
  waited = outlasting(first.stop)
  gaps = _gaps(graph, outlasting(first.start))
  working = [_Working(size(x), span, x in waited, gaps.get(x, 0))
             for x, span in spans.items() if not is_stack(made_in.get(x))]
  return Profile(change.cumsum(), working, graph.ops)


def of_program(jaxpr: core.Jaxpr) -> Footprint:
  """The busiest moment of ``jaxpr``, without its inputs and results."""
  graph = Graph(jaxpr)
  return profile(graph, range(len(graph.ops)), set(graph.outputs)).busiest


@weakref_lru_cache
def _nbytes_inside(body: core.Jaxpr) -> int:
  return of_program(body).estimate


def _first_segment(graph: Graph) -> range:
  """The operations of the first checkpoint in the backward pass, if any."""
  for segment, ops in itertools.groupby(
      range(len(graph.ops)), lambda i: _barriers(graph.ops[i])[:1]):
    if segment:
      first, *rest = ops
      return range(first, first + 1 + len(rest))
  return range(0)


def _gaps(graph: Graph, saved: Collection[int]) -> dict[int, int]:
  """The room that is lost beside a large saved value, such as a softmax.

  If its source had to be stored too, as for a reduction, that is freed once it
  has been placed, and smaller buffers split the hole.
  """
  is_large = lambda x: graph.values[x].nbytes > ON_CHIP_BUFFER
  if not any(map(is_large, saved)):
    return {}
  after_stored: set[int] = set()
  for op in graph.ops:
    if op.eqn and not costs.flops(op.eqn) and (
        op.eqn.primitive.name not in _ALIASES) and any(
            x in after_stored or is_large(x) and not _fuses(op)
            for x in op.inputs):
      after_stored.update(op.outputs)
  return {x: graph.values[x].nbytes for x in saved
          if is_large(x) and x in after_stored}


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
          ) -> tuple[dict[int, _Buffer], dict[int, frozenset[int]]]:
  """The values that are stored, and which of them each kernel reads."""
  readers = collections.Counter(
      x for i in ops for x in set(graph.ops[i].inputs))
  stored = _unfusible(graph, ops, made_in)
  sources: dict[int, frozenset[int]] = {}
  buffers: dict[int, _Buffer] = {}
  reads: dict[int, frozenset[int]] = {}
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
        carries = frozenset(y for y in read if name in _CLOSED_LOOPS
                            and graph.values[y].nbytes == nbytes)
        buffers[x] = _Buffer(loop_of[i].start if is_stack else i,
                             read if in_place else carries)
        reads[i] = read
  reads[len(graph.ops)] = frozenset().union(
      *(of(x) for x in graph.outputs if x is not None))
  return buffers, reads


def _merged_products(graph: Graph, buffers: Mapping[int, _Buffer],
                     reads: Mapping[int, frozenset[int]],
                     readers: Mapping[int, list[int]]) -> Iterator[int]:
  """The products that need no memory, as they update a value in place.

  That takes a product which is read at once, and only together with that value,
  as in the gradient of an activation function. Those that fit on the chip have
  their allowance already.
  """
  products = [i for i in reads if i < len(graph.ops)
              and (eqn := graph.ops[i].eqn) and costs.flops(eqn)]
  for position, i in enumerate(products):
    x = graph.ops[i].outputs[0]
    users = readers.get(x)
    if (not users or users[-1] == len(graph.ops)
        or graph.values[x].nbytes <= ON_CHIP_BUFFER):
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
