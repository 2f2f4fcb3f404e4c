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

Operations run in program order. A value that is stored takes memory from when
it is computed to when it is last read.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
import itertools
from typing import NamedTuple

import numpy as np

from jax._src import core
from jax._src.remat.ir import calls
from jax._src.remat.ir import jaxprs
from jax._src.remat.ir import sizes
from jax._src.remat.model import costs
from jax._src.remat.model import fusion
from jax._src.remat.model.device import Device
from jax._src.remat.model.footprint import Footprint
from jax._src.remat.model.graph import Graph, Node, Op
from jax._src.remat.model.live import Live
from jax._src.remat.model.platforms import Platform

_PASS_ON = "copy", "reduce_precision", "remat_transfer"


class _Working(NamedTuple):
  nbytes: int
  span: range
  waited: bool  # For another segment to run, so it has left the chip.
  gap: int  # The bytes that saving it leaves unusable.


class Profile(NamedTuple):
  used: np.ndarray  # The bytes of the stored values, at each operation.
  working: list[_Working]  # Those values, apart from loops' stacks.
  spans: dict[int, range]  # When each value has memory of its own.
  inner: dict[int, Profile]  # Of the calls that the graph does not open.
  early: int  # The bytes that are there from the start of the whole program.
  graph: Graph
  platform: Platform

  def at(self, op: int) -> Footprint:
    # What only waits while a segment runs is not among its working buffers.
    inside = self._segments(op)
    def is_inside(i: int) -> bool:
      return self._segments(i)[:len(inside)] == inside
    live = [w for w in self.working if op in w.span
            and (is_inside(w.span[0]) or is_inside(w.span[-1]))]
    used = int(self.used[op]) + max((w.gap for w in live), default=0)
    # A buffer that waited gets no room on the chip, but can crowd others off.
    in_loop = any(op in loop for loop in self.graph.loops)
    platform = self.platform.in_loop() if in_loop else self.platform
    return max((Footprint.of(platform, used, [w.nbytes for w in group])
                for group in (live, [w for w in live if not w.waited])),
               key=lambda footprint: footprint.estimate)

  def _segments(self, op: int) -> list[core.JaxprEqn]:
    ops = self.graph.ops
    return fusion.barriers(ops[op]) if op < len(ops) else []

  @property
  def busiest(self) -> int:
    return int(self.used.argmax())

  @property
  def peak(self) -> Footprint:
    return self.at(self.busiest)

  def live(self, op: int) -> list[Live]:
    found = describe(self.graph,
                     [x for x, span in self.spans.items() if op in span])
    if inner := self.inner.get(op):
      site = self.graph.ops[op].eqn.source_info  # type: ignore
      found += [v.within(site) for v in inner.live(inner.busiest)]
    slack = self.at(op).estimate - sum(v.nbytes for v in found)
    largest = max((v.nbytes for v in found), default=0) or 1
    return found + [Live.several(min(largest, slack - done), "gaps and copies")
                    for done in range(0, slack, max(largest, slack // 8))]


def describe(graph: Graph, values: Collection[int]) -> list[Live]:
  made_in = {x: op for op in graph.ops for x in op.outputs}
  def origin(x: int) -> tuple[str, Op | None]:
    op, seen = made_in.get(x), set()
    while op and op.inputs and op.inputs[0] not in seen and (
        not op.eqn or op.eqn.primitive.name in _PASS_ON):
      seen.add(op.inputs[0])
      op = made_in.get(op.inputs[0], op)
    return op.eqn.primitive.name if op and op.eqn else "input or carry", op
  def live(x: int) -> Live:
    name, op = origin(x)
    eqns = (*op.inside, *filter(None, [op.eqn])) if op else ()
    return Live(graph.values[x].aval, graph.values[x].nbytes, name,
                tuple(e.source_info for e in eqns))
  return [live(x) for x in values]


def profile(graph: Graph, device: Device, ops: Sequence[int],
            results: Sequence[Node], exempt: Collection[Node],
            loaded: Collection[int] = (), saved: Collection[int] = (),
            closed: Collection[int] = ()) -> Profile:
  """The memory that the graph needs, if only ``ops`` run.

  Memory is taken by what ``ops`` compute, apart from ``exempt``, and by the
  ``loaded`` values, which are there from the start. ``saved`` are those of
  them that were kept while other segments ran. Nothing is counted inside the
  ``closed`` operations.
  """
  made_in = {x: graph.ops[i] for i in ops for x in graph.ops[i].outputs}
  platform = device.platform
  buffers, reads = fusion.fuse(graph, ops, made_in, results, platform)
  buffers.update((x, fusion.Buffer(0, frozenset())) for x in loaded)
  readers = collections.defaultdict(list)
  for i, read in reads.items():
    for x in read:
      readers[x].append(i)
  for x in list(fusion.merged_products(graph, buffers, reads, readers,
                                       platform)):
    del buffers[x]
  last_read = {x: users[-1] for x, users in readers.items()}
  def size(x: int) -> int:
    value = graph.values[x]
    stored = x in buffers and x not in exempt and not sizes.on_host(value.aval)
    return value.nbytes if stored else 0

  spans = _lifetimes(graph, buffers, last_read, size)
  early = [x for x in spans if buffers[x].filled and platform.allocates_early
           and sum(buffers[x].born in loop for loop in graph.loops) == 1]
  spans.update((x, range(spans[x].stop)) for x in early)
  change = np.zeros(len(graph.ops) + 2, np.int64)
  for x, span in spans.items():
    change[span.start] += size(x)
    change[span.stop] -= size(x)
  inner = {}
  for i in ops:
    op = graph.ops[i]
    if i in closed:
      continue
    if nbytes := fusion.scratch(graph, op, platform):
      change[i:i + 2] += nbytes, -nbytes
    if op.eqn and op.eqn.primitive.name in calls.CALLS and (
        not fusion.is_fusible(op)) and (called := jaxprs.called(op.eqn)):
      inner[i] = max((whole(jaxpr, device) for jaxpr in called),
                     key=lambda p: p.used.max())
      change[i:i + 2] += np.array([1, -1]) * inner[i].peak.estimate
  is_stack = lambda op: op and not op.eqn and not op.inside
  first = _first_segment(graph)
  def outlasting(op: int) -> set[int]:
    return {*saved, *(x for x, span in spans.items()
                      if span.start < first.start and op in span)}
  waited = outlasting(first.stop)
  gaps = (_gaps(graph, outlasting(first.start), platform.chip.largest)
          if platform.chip else {})
  working = [_Working(size(x), span, x in waited, gaps.get(x, 0))
             for x, span in spans.items() if not is_stack(made_in.get(x))]
  return Profile(change.cumsum(), working,
                 {x: span for x, span in spans.items() if size(x)}, inner,
                 sum(map(size, early)), graph, platform)


def whole(jaxpr: core.Jaxpr, device: Device) -> Profile:
  """The memory of ``jaxpr``, without its inputs and results."""
  graph = Graph(jaxpr, device.nbytes)
  return profile(graph, device, range(len(graph.ops)), graph.outputs,
                 set(graph.outputs))


def _first_segment(graph: Graph) -> range:
  """The operations of the first checkpoint in the backward pass, if any."""
  for segment, ops in itertools.groupby(
      range(len(graph.ops)), lambda i: fusion.barriers(graph.ops[i])[:1]):
    if segment:
      first, *rest = ops
      return range(first, first + 1 + len(rest))
  return range(0)


def _gaps(graph: Graph, saved: Collection[int], on_chip: int
          ) -> dict[int, int]:
  """The room that is lost beside a large saved value, such as a softmax.

  If its source had to be stored too, as for a reduction, that is freed once it
  has been placed, and smaller buffers split the hole.
  """
  is_large = lambda x: graph.values[x].nbytes > on_chip
  if not any(map(is_large, saved)):
    return {}
  after_stored: set[int] = set()
  for op in graph.ops:
    if op.eqn and not costs.flops(op.eqn) and (
        op.eqn.primitive.name not in fusion.ALIASES) and any(
            x in after_stored or is_large(x) and not fusion.is_fusible(op)
            for x in op.inputs):
      after_stored.update(op.outputs)
  return {x: graph.values[x].nbytes for x in saved
          if is_large(x) and x in after_stored}


def _lifetimes(graph: Graph, buffers: Mapping[int, fusion.Buffer],
               last_read: Mapping[int, int], size: Callable[[int], int]
               ) -> dict[int, range]:
  """The operations during which each stored value has memory of its own."""
  spans, taken = {}, set()
  for x, (start, reusable, _) in buffers.items():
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
