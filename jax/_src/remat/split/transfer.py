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

"""The primitive that moves a residual between memories.

It lowers as ``device_put`` does. Being its own primitive, it also runs in an
eager ``shard_map``, and rewrites can tell it from a user's transfers.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax._src import api
from jax._src import core
from jax._src.interpreters import ad
from jax._src.interpreters import batching
from jax._src.interpreters import mlir

transfer_p = core.Primitive("remat_transfer")


def transfer(x: Any, memory_space: core.MemorySpace) -> Any:
  if core.typeof(x).memory_space == memory_space:
    return x
  return transfer_p.bind(x, memory_space=memory_space)


def via_device(f: Callable[..., Any], *xs: Any) -> Any:
  """``f(*xs)``, computed on the device even if ``xs`` are on the host."""
  host = core.MemorySpace.Host
  if getattr(core.typeof(xs[0]), "memory_space", None) != host:
    return f(*xs)
  return transfer(f(*(transfer(x, core.MemorySpace.Device) for x in xs)), host)


def _transfer_impl(x: Any, *, memory_space: core.MemorySpace) -> Any:
  return api.device_put(x, memory_space, may_alias=False)


def _transfer_transpose(ct: Any, x: Any, *, memory_space: core.MemorySpace
                        ) -> list[Any]:
  return [transfer(ct, x.aval.memory_space)]


transfer_p.def_impl(_transfer_impl)
transfer_p.def_abstract_eval(
    lambda x, *, memory_space: x.update(memory_space=memory_space))
ad.deflinear2(transfer_p, _transfer_transpose)
batching.defvectorized(transfer_p)
mlir.register_lowering(
    transfer_p, mlir.lower_fun(_transfer_impl, multiple_results=False))
core.collective_rules[transfer_p] = lambda *_, **__: None
