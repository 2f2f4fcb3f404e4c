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

"""Primitives that tell the checker what a transformation has hidden.

They are bound only while the checker is on, and compute nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
import dataclasses
from typing import Any

from jax._src import ad_util
from jax._src import api
from jax._src import config
from jax._src import core
from jax._src.interpreters import batching
from jax._src.interpreters import mlir
from jax._src.random import prng
from jax._src.util import merge_lists, partition_list
from jax.experimental.key_reuse._interpreter import (
    Checker, Unknown, has_keys, is_index, is_key, rule)


def _is_key_array(x: Any) -> bool:
  aval = core.typeof(x)
  return isinstance(aval, core.ShapedArray) and is_key(aval)


def alternatives(args: Sequence[Any], ways: int) -> list[list[Any]]:
  """``ways`` copies of ``args``. Only one copy's draws are taken to happen."""
  which = [_is_key_array(x) for x in args]
  others, keys = partition_list(which, args)
  copies = alternatives_p.bind(*keys, ways=ways) if keys else []
  return [merge_lists(which, others, copies[i * len(keys):(i + 1) * len(keys)])
          for i in range(ways)]


alternatives_p = core.Primitive("key_alternatives")
alternatives_p.multiple_results = True
alternatives_p.def_impl(lambda *keys, ways: [
    prng.PRNGKeyArray(key._impl, key._base_array) for key in keys * ways])
alternatives_p.def_abstract_eval(lambda *avals, ways: avals * ways)
batching.primitive_batchers[alternatives_p] = lambda keys, dims, *, ways: (
    alternatives_p.bind(*keys, ways=ways), tuple(dims) * ways)
mlir.register_lowering(alternatives_p, lambda ctx, *keys, ways: keys * ways)
core.collective_rules[alternatives_p] = lambda *_, **__: None


@rule("key_alternatives")
def _alternatives(checker: Checker, eqn: core.JaxprEqn, args: list[Any]) -> Any:
  choice = Unknown()
  return [keys.under({choice: i}) for i in range(eqn.params["ways"])
          for keys in args]


@dataclasses.dataclass(frozen=True)
class _Program:
  """Hides a jaxpr, which never runs, from the passes that look for jaxprs."""
  jaxpr: core.Jaxpr

  def __repr__(self) -> str:
    return "..."


def check_as_written(primitive: core.Primitive, args: Sequence[Any],
                     params: dict[str, Any]) -> Sequence[Any]:
  """Shows the checker a call that is about to be linearized.

  Linearizing drops draws whose samples are unused, and hoists others out of
  loops. Returns the operands to linearize with, whose draws count as another
  version of the same ones.
  """
  avals = [core.typeof(x) for x in args]
  if not all(isinstance(aval, core.ShapedArray) for aval in avals):
    return args
  matter = [is_key(aval) or is_index(aval) for aval in avals]
  other_avals, kept_avals = partition_list(matter, avals)
  def call(*kept: Any) -> None:
    others = [ad_util.empty_like_aval(aval) for aval in other_avals]
    primitive.bind(*merge_lists(matter, others, kept), **params)
  with config.debug_key_reuse(False):
    jaxpr = api.make_jaxpr(call)(*kept_avals)
  if not has_keys(jaxpr):
    return args
  written, linearized = alternatives(args, 2)
  as_written_p.bind(*partition_list(matter, written)[1],
                    program=_Program(jaxpr))
  return linearized


def _as_written_batch(axis_data: Any, args: Sequence[Any], dims: Sequence[Any],
                      *, program: _Program) -> tuple[list, list]:
  jaxpr, _ = batching.batch_jaxpr_axes(program.jaxpr, axis_data, dims, [])
  return as_written_p.bind(*args, program=_Program(jaxpr)), []


as_written_p = core.Primitive("keys_as_written")
as_written_p.multiple_results = True
as_written_p.def_impl(lambda *args, program: [])
as_written_p.def_abstract_eval(lambda *args, program: [])
batching.fancy_primitive_batchers[as_written_p] = _as_written_batch
mlir.register_lowering(as_written_p, lambda ctx, *args, program: [])
core.collective_rules[as_written_p] = lambda *_, **__: None


@rule("keys_as_written")
def _as_written(checker: Checker, eqn: core.JaxprEqn, args: list[Any]) -> Any:
  # The linearized call holds the same constant keys, and answers for them.
  return checker.with_own_constants().call(eqn.params["program"].jaxpr, args)
