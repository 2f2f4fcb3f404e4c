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

"""Finds the statistics of rows that go back into those rows.

A GPU's compiler makes a softmax or a layer's normalization one kernel, which
reads each row once. To store a sum or a maximum splits that kernel, so it costs
passes over the rows, where to make it again costs none.
"""

from __future__ import annotations

from typing import NamedTuple

from jax._src.remat.program.graph import Op, Program, Value

_MAX_ROW = 2**14  # Elements that one block of threads holds.


class Statistic(NamedTuple):
  reduction: Op
  values: list[Value]  # Its result, and what follows from it at that size.


def statistics(program: Program) -> list[Statistic]:
  found = []
  strided: set[Value] = set()  # Whose rows do not lie together in memory.
  for op in program.ops:
    if op.primitive == "transpose":
      dims = [d for d in op.params["permutation"] if op.inputs[0].shape[d] > 1]
      if dims and dims[-1] != max(dims):
        strided.update(op.outputs)
    elif op.is_fusible and not strided.isdisjoint(op.inputs) and all(
        x in strided or x in program.generated or x.size < op.outputs[0].size
        for x in op.inputs):
      strided.update(op.outputs)
    if op.primitive not in ("reduce_sum", "reduce_max"):
      continue
    (rows,), values, goes_back = op.inputs, list(op.outputs), False
    last = len(rows.shape) - 1
    if (*op.params["axes"],) != (last,) or rows in strided or (
        rows.shards(last) > 1 or not 1 < rows.shape[last] <= _MAX_ROW):
      continue
    for x in values:
      for reader in program.readers.get(x, ()):
        for v in reader.outputs if reader.is_fusible else ():
          goes_back |= v.size == rows.size
          if v.size == x.size and v not in values:
            values.append(v)
    if goes_back:
      found.append(Statistic(op, values))
  return found


def shifted_rows(program: Program, found: list[Statistic]) -> set[Value]:
  """Rows less their maximum, as in a log-softmax, at which such a kernel ends.

  With one reader it would go on, and with several it stores them.
  """
  return {v for op, values in found if op.primitive == "reduce_max"
          for x in values for reader in program.readers.get(x, ())
          if reader.primitive == "sub" and reader.inputs[0] is op.inputs[0]
          for v in reader.outputs if len(program.readers.get(v, ())) > 1}
