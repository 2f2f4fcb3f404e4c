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

"""The values that a CPU's compiler has to be told to store.

Whatever is cheap, it computes again in each reader, and so keeps what that is
made from. A barrier stops it where that takes more time or more memory.
"""

from __future__ import annotations

from collections.abc import Iterator

from jax._src.remat.compiler.fusion import Compiler, Fusion
from jax._src.remat.ops.table import Kind
from jax._src.remat.program.graph import Frame, Program, Value, frame_of

_LARGE = 2**14  # Bytes.


def worth_storing(program: Program, frame: Frame, compiler: Compiler
                  ) -> Iterator[Value]:
  fusion = Fusion(program, frame, compiler)
  found = *_cheap_kernels(program, fusion, compiler), *_masks(program, fusion)
  yield from (v for v in found if v.nbytes >= _LARGE
              and any(r.is_fusible for r in program.readers.get(v, ())))
  for op in program.ops:
    for i, body in enumerate(op.bodies):
      yield from worth_storing(body, frame_of(op, i), compiler)


def _cheap_kernels(program: Program, fusion: Fusion, compiler: Compiler
                   ) -> Iterator[Value]:
  """Along a chain of residual sums, each would read all the terms so far.

  And for what a cut keeps, it would keep what that is made from as well.
  """
  for op, kernel in fusion.kernels.items():
    if op.kind <= compiler.repeats and len(op.outputs) == 1:
      v, = op.outputs
      is_kept = not op.tied and any(r.tied for r in program.readers.get(v, ()))
      if is_kept or kernel.shifts > 1 or (
          sum(kernel.reads.values()) >= 2 * v.nbytes):
        yield v


def _masks(program: Program, fusion: Fusion) -> Iterator[Value]:
  """For a dropout's, it would keep 8 bytes each of the generator's state."""
  is_random = lambda x: x in program.producers and (
      program.producers[x].kind is Kind.RANDOM and x.size > 1)
  return (v for v, kernel in fusion.fused.items()
          if program.producers[v].primitive in ("lt", "le", "gt", "ge")
          and any(map(is_random, kernel.reads)))
