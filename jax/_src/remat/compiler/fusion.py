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

"""Which values a compiler stores, and which it computes where they are read."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from jax._src import dtypes
from jax._src.remat.compiler import library
from jax._src.remat.compiler import normalization
from jax._src.remat.ops.table import Kind
from jax._src.remat.program.graph import Frame, Op, Program, Value
from jax._src.remat.rewrite.through import absorbing_sum


class Compiler(NamedTuple):
  """What one platform's compiler does, as its buffer assignments show."""
  fuses_into: Kind  # The last kind that computes its operands as it reads them.
  repeats: Kind  # The last kind that is computed again for each reader.
  weighs_traffic: bool  # Whether it repeats only where that reads less.
  transposes: bool  # Whether a product that sums over rows copies an operand.
  runs_eagerly: bool  # Whether it runs whatever is ready, heedless of memory.
  # The work of one element, in operations of a 32-bit product.
  arithmetic: float
  transcendental: float
  margin: float  # Over the estimate, for copies and for gaps in the heap.
  widens: bool = False  # Whether only its dense products take bfloat16.
  # What a run pays for the fresh pages of its temporaries, in passes over them.
  first_touch: float = 0
  waking: float = 0  # The seconds that a large kernel waits for its threads.
  normalizes: bool = False  # Whether a row's sum and its use can be one kernel.
  merges: bool = False  # Whether kernels that read the same become one.
  copies_terms: bool = False  # Whether each sum is given its own, as plans do.


COMPILERS = dict(
    cpu=Compiler(Kind.UPDATE, Kind.ARITHMETIC, False, True, True, 2, 60, 1.25,
                 widens=True, first_touch=12, waking=5e-6, copies_terms=True),
    gpu=Compiler(Kind.REDUCTION, Kind.RANDOM, True, False, False, 6, 40, 1.1,
                 normalizes=True, merges=True),
    tpu=Compiler(Kind.PRODUCT, Kind.RANDOM, True, False, False, 10, 40, 1.15))
# It fuses all that any compiler might, so its peak is a lower bound.
IDEAL = Compiler(Kind.REDUCTION, Kind.REDUCTION, False, False, False, 0, 0, 1)

_MAX_WORK = 400  # For each element that is repeated, or it would snowball.
_DEAR = 45  # The same on a GPU in 16 bits, where each step also converts.
_MAX_OPERANDS = 24  # Of one fused kernel. It also keeps the analysis linear.


class Kernel(NamedTuple):
  """What is computed for a value: from which stored bytes, with what work."""
  reads: dict[Value, int]
  work: float
  costliest: Kind
  moves: bool = False  # Whether elements change places, so none is in place.
  shifts: int = 0  # Its slices and pads, each of which reads at other places.


class Fusion:
  """``kernels`` has the operations that run. The others are part of those."""

  def __init__(self, program: Program, frame: Frame, compiler: Compiler
               ) -> None:
    self.kernels: dict[Op, Kernel] = {}
    self.memory: dict[Value, Value] = {}  # A stored value, for each view of it.
    self.copied_rows: list[Value] = []
    self.turned: set[Value] = set()
    self.reshaped: set[Value] = set()  # From the matrices of a CPU's products.
    self.beside: set[Op] = set()  # They only add a result to another kernel.
    self.added: set[Value] = set()  # What goes straight into a sum.
    self.in_library: set[Op] = set()  # What a CPU computes as it sums it.
    # These are stored for it. Other kernels still make the cheap ones anew.
    self._factors: dict[Value, Kernel | None] = {}
    self.fused: dict[Value, Kernel] = {}
    fused = self.fused
    stored, readers = self._demands(program, frame, compiler)
    statistics = normalization.statistics(program) if (
        compiler.normalizes) else []
    stored |= (shifted := normalization.shifted_rows(program, statistics))
    # These take no time, as they are part of the kernel that reads their rows.
    self.absorbed = {
        program.producers[v] for _, values in statistics
        if stored.isdisjoint(values) and program.results.isdisjoint(values)
        for v in values}
    for i in frame.rows:
      if (x := program.inputs[i]) in stored and not x.on_host:
        self.copied_rows.append(x)
    for op in program.ops:
      kind = op.kind
      if compiler.transposes and op.turns and any(  # A loop reads it in order.
          r.is_loop for r in program.readers.get(op.outputs[0], ())):
        self.kernels[op] = self._kernel(op, compiler)._replace(moves=True)
        continue
      if kind is Kind.VIEW or kind is Kind.BARRIER:
        for x, v in zip(op.inputs, op.outputs):
          if op.primitive == "transpose" or x in self.turned:
            self.turned.add(v)
          if x in fused:
            fused[v] = fused[x]
          else:
            self.memory[v] = self.memory.get(x, x)
        if op.inputs:
          continue
      kernel = self._kernel(op, compiler)
      if not shifted.isdisjoint(op.outputs):  # It does not write in place.
        kernel = kernel._replace(moves=True)
      # On a CPU, random bits come from a loop of their own.
      can_fuse = kind is compiler.repeats or op.is_fusible and (
          kind is not Kind.RANDOM)
      if compiler.transposes and _is_reshaped(op):
        self.reshaped.update(op.outputs)
      if compiler.merges and _is_dear(op, kernel, program):
        self.kernels[op] = kernel
        self.beside.add(op)
      elif can_fuse and stored.isdisjoint(op.outputs) and all(
          _stays_fused(v, kernel, readers.get(v, 1), compiler)
          for v in op.outputs):
        fused.update(dict.fromkeys(op.outputs, kernel))
      else:
        self.kernels[op] = kernel
        if can_fuse and (v := op.outputs[0]) in self._factors and (
            sum(kernel.reads.values()) < 1.5 * v.nbytes
            and _stays_fused(v, kernel, 2, compiler)):
          self._factors[v] = kernel
    if compiler.merges:
      self.beside.update(self._for_weight_gradients())

  def _for_weight_gradients(self) -> Iterator[Op]:
    """An activation that is made again can wait for its derivative's kernel."""
    later: set[Value] = set()
    needed: set[Value] = set()  # By more than a weight's gradient.
    for op, kernel in reversed(self.kernels.items()):
      if op.again and op.is_fusible and needed.isdisjoint(op.outputs) and (
          later.issuperset(kernel.reads)):
        yield op
      elif op.kind <= Kind.REDUCTION and not op.again:
        later.update(kernel.reads)
      if not op.sums_over_rows:
        needed.update(kernel.reads)

  def _kernel(self, op: Op, compiler: Compiler) -> Kernel:
    kind, fused, work, size = op.kind, self.fused, 0., 0
    for v in op.inputs[:1] if kind is Kind.REDUCTION else op.outputs:
      size = v.size if v.size > size else size
    if kind is Kind.TRANSCENDENTAL or kind is Kind.RANDOM:
      work = size * compiler.transcendental * (1 + 2 * (kind is Kind.RANDOM))
    elif kind <= Kind.REDUCTION and kind is not Kind.UPDATE:
      work = size * compiler.arithmetic
    reads: dict[Value, int] = {}
    costliest, share, shifts = kind, 1., int(op.primitive in ("pad", "slice"))
    moves = kind is Kind.SLICE or op.primitive in ("pad", "rev")
    if kind is Kind.SLICE:  # Of the first operand.
      share = min(size / max(op.inputs[0].size, 1), 1)
    elif kind is Kind.UPDATE and op.inputs[0] not in fused:
      share = 0
    for x in op.inputs:
      inner = fused.get(x)
      if x in self._factors and op.is_fusible and op not in self.in_library:
        inner = self._factors[x]
      if not moves and x.size >= size:
        moves = x in self.turned or bool(inner and inner.moves and max(
            (leaf.size for leaf in inner.reads), default=0) == size)
      if inner:
        work += inner.work * share
        shifts += inner.shifts * (2 * x.size >= size)
        if inner.costliest > costliest and x.size >= size:
          costliest = inner.costliest
        leaves: Any = inner.reads.items()
      elif (leaf := self.memory.get(x, x)) in self.added:
        leaves = ()
      else:
        leaves = [(leaf, x.nbytes)] if x.constant is None or x.shape else ()
      for leaf, nbytes in leaves:
        if nbytes * share > reads.get(leaf, -1):
          reads[leaf] = int(nbytes * share)
      share = 1.
    return Kernel(reads, work, costliest, moves, shifts)

  def _demands(self, program: Program, frame: Frame, compiler: Compiler
               ) -> tuple[set[Value], dict[Value, int]]:
    """The values that some reader needs in memory, and each one's readers."""
    stored = {v for j, v in enumerate(program.outputs)
              if j not in frame.stacked}
    readers = dict.fromkeys(program.outputs, 1)
    terms: set[Value] = set()
    for op in reversed(program.ops):
      if op.primitive == "wall":  # All that the backward pass reads is saved.
        stored.update(x for x in readers if x in program.producers and
                      program.positions[program.producers[x]]
                      < program.positions[op])
      if total := absorbing_sum(program, op):
        self.added.update(op.outputs)
        stored.update(total.outputs)
      is_view = op.kind is Kind.VIEW
      count = readers.get(op.outputs[0], 1) if is_view else 1
      for v in terms.intersection(op.outputs) - stored:
        if library.has(op) and (readers[v] == 1 or library.is_cheap(op) and (
            compiler.copies_terms or v in program.generated)):
          self.in_library.add(op)
          terms.update(library.whole_operands(op))
        else:
          stored.add(v)
          self._factors[v] = None
      if compiler.runs_eagerly and library.starts_kernel(op):
        terms.update(op.inputs)
      elif (op.outputs[0] in stored if is_view else
          op.kind > compiler.fuses_into or op.kind in (
              Kind.BARRIER, Kind.TRANSFER) or op.effects):
        stored.update(op.inputs)
      elif compiler.runs_eagerly and op.primitive.startswith("scatter"):
        stored.update(op.inputs[1:])
      elif op.primitive == "combine" and compiler.weighs_traffic and (
          maker := program.producers.get(op.inputs[1])) and (
              maker.primitive == "dot_general" and op.params["by"] == "add"):
        self.added.add(op.inputs[1])
      elif op.tied:  # Its barrier needs them.
        stored.update(x for x in op.inputs if not (
            (maker := program.producers.get(x)) and maker.tied))
      for x in set(op.inputs):
        readers[x] = readers.get(x, 0) + count
    return stored | terms.intersection(program.inputs), readers


def _is_reshaped(op: Op) -> bool:
  if op.kind is not Kind.PRODUCT or op.primitive != "dot_general":
    return False
  shape, (batch, _) = op.outputs[0].shape, op.params["dimension_numbers"][1]
  return len(shape) > 2 and not (len(shape) == 3 and batch and shape[0] > 1)


def _is_dear(op: Op, kernel: Kernel, program: Program) -> bool:
  """Whether it is inside an activation, and is stored for the derivative."""
  if op.kind is not Kind.TRANSCENDENTAL or op.again:
    return False
  readers = program.readers.get(v := op.outputs[0], ())
  return (v.nbytes == 2 * v.size and kernel.work > _DEAR * v.size
          and len(readers) > 1 and all(r.is_fusible for r in readers))


def _stays_fused(v: Value, kernel: Kernel, readers: int, compiler: Compiler
                 ) -> bool:
  if len(kernel.reads) > _MAX_OPERANDS:
    return False
  if compiler.widens and v.dtype == dtypes.bfloat16 and (
      sum(kernel.reads.values()) >= v.nbytes):
    return readers == 1  # Its conversions make it too dear to repeat.
  if kernel.work > _MAX_WORK * v.size or (
      compiler.runs_eagerly and kernel.shifts > 1):
    return readers == 1
  return readers == 1 or kernel.costliest <= compiler.repeats and (
      not compiler.weighs_traffic or
      (readers - 1) * sum(kernel.reads.values()) <= (readers + 1) * v.nbytes)
