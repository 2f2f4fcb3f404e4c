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

"""What a CPU's compiler leaves to its library of kernels.

A large sum takes with it what only it reads, if the library has the operations,
and then a chain of single readers. Whatever else those read has to be stored in
full, even a broadcast.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from jax._src import dtypes
from jax._src.remat.ops.table import Kind
from jax._src.remat.program.graph import EXPANDS, Op, Value

_LEAST = 4096  # Elements.
_PRIMITIVES = frozenset("""abs add add_any broadcast_in_dim convert_element_type
    cos div erf exp expm1 integer_pow log log1p logistic max min mul neg pow
    rsqrt sin sqrt square sub tanh""".split())


def starts_kernel(op: Op) -> bool:
  return (op.primitive == "reduce_sum" and op.inputs[0].size >= _LEAST
          and dtypes.issubdtype(op.inputs[0].dtype, np.floating))


def has(op: Op) -> bool:
  if op.kind is Kind.VIEW:
    return not op.turns
  return op.primitive in _PRIMITIVES and op.outputs[0].size >= _LEAST


def whole_operands(op: Op) -> Iterator[Value]:
  return (x for x in op.inputs if x.size * EXPANDS > op.outputs[0].size)


def is_cheap(op: Op) -> bool:
  """Whether to make its result again reads no more than to read that."""
  return op.kind <= Kind.ARITHMETIC and len(set(whole_operands(op))) <= 1
