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

"""Rules for branches, loops and ``shard_map``.

A loop is followed for a few iterations: enough for a key to pass through every
position of the carry and meet itself. What one typical iteration did to its row
of the scanned keys is then applied to all the rows that were skipped.
"""

from __future__ import annotations

from collections.abc import Generator, Sequence
import contextlib
import math
from typing import Any

import numpy as np

from jax._src import core
from jax._src.util import split_list
from jax.experimental.key_reuse._interpreter import (
    Checker, Unknown, as_term, fresh, is_key, resolve, rule, shape_of)
from jax.experimental.key_reuse._lineage import (
    Keys, Reuse, choose, move, tick)

Eqn = core.JaxprEqn

_MAX_ITERATIONS = 16


@rule("cond")
def _cond(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  choice, outer = as_term(resolve(args[0])), checker.guard
  branches = eqn.params["branches"]
  if choice in outer:
    return checker.call(branches[min(outer[choice],
                                     len(branches) - 1)], args[1:])
  results = []
  for i, branch in enumerate(branches):
    checker.guard = {**outer, choice: i}
    results.append(checker.call(branch, args[1:]))
  checker.guard = outer
  return [choose(choice, ways, checker.site) if isinstance(ways[0], Keys)
          else Unknown() for ways in zip(*results)]


@contextlib.contextmanager
def _iteration(function: str, loop_start: int) -> Generator[None]:
  start = tick()
  try:
    yield
  except Reuse as e:
    if loop_start < e.first.time < start:
      e.message = (f"{function} function leads to key reuse when repeatedly "
                   "executed.")
    raise


def _iterations_needed(carry: Sequence[Any]) -> int:
  size = sum(math.prod(x.shape) for x in carry if isinstance(x, Keys))
  return min(size + 2, _MAX_ITERATIONS)


@rule("while")
def _while(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  params, start = eqn.params, tick()
  cond_consts, body_consts, carry = split_list(
      args, [params["cond_nconsts"], params["body_nconsts"]])
  for _ in range(_iterations_needed(carry)):
    # The number of iterations is unknown, so a counter's value must be too.
    carry = [x if isinstance(x, Keys) else Unknown() for x in carry]
    with _iteration("while_loop cond", start):
      checker.call(params["cond_jaxpr"], [*cond_consts, *carry])
    with _iteration("while_loop body", start):
      carry = checker.call(params["body_jaxpr"], [*body_consts, *carry])
  with _iteration("while_loop cond", start):
    checker.call(params["cond_jaxpr"], [*cond_consts, *carry])
  return carry


def _rows(keys: Keys, index: Any) -> Keys:
  return move(lambda x: x[index], keys)


def _repeat_draws(checker: Checker, start: int, inputs: list[tuple[Keys, Keys]]
                  ) -> None:
  """Repeats on the other rows the draws from one row since ``start``."""
  for row, others in inputs:
    drawn = row.drawn(since=start)
    # Devices may share a key, as the examples of a vmap do.
    checker.draw(move(lambda x, xs, drawn=drawn: xs[drawn & (xs != x)], row,
                      others))


def _repeat_results(checker: Checker, start: int,
                    inputs: list[tuple[Keys, Keys]], outputs: list[Keys],
                    count: int) -> list[Keys]:
  """What ``count`` other rows give in place of one row's ``outputs``."""
  if not outputs:
    return []
  numbers = np.unique(np.concatenate(
      [a.numbers.ravel() for keys in outputs for a in keys.alternatives]))
  made = Keys.fresh((count, numbers.size))
  older, drawn = np.zeros((2, numbers.size), bool)
  for keys in outputs:
    for alternative in keys.alternatives:
      columns = np.searchsorted(numbers, alternative.numbers.ravel())
      drawn[columns] |= keys.drawn().ravel()
      for block, _, where in keys.blocks.locate(alternative.numbers):
        older[columns[where]] = block.time < start
  checker.draw(made, drawn & ~older)
  table = np.where(older, numbers, made.alternatives[0].numbers)
  for row, others in inputs:
    if others.shape[0] == count:
      sample, rest = row.alternatives[0].numbers, others.alternatives[0].numbers
      _, columns, at = np.intersect1d(numbers, sample, return_indices=True)
      table[:, columns] = rest.reshape(count, sample.size)[:, at]
  return [move(lambda x, *_: table[:, np.searchsorted(numbers, x)], keys, made,
               *(others for _, others in inputs)) for keys in outputs]


@rule("scan")
def scan_rule(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  params, start = eqn.params, tick()
  body, length = params["jaxpr"], params["length"]
  consts, carry, xs = map(list, params["ft_in"].update(args).unpack())
  stacked = [*eqn.invars[len(args) - len(xs):], *eqn.outvars[len(carry):]]
  known = core.is_constant_dim(length) and all(
      core.is_constant_shape(v.aval.shape) for v in stacked if is_key(v.aval))  # type: ignore
  followed = _iterations_needed(carry) + 1
  order = slice(None, None, -1 if params["reverse"] else 1)
  if known:
    xs = [_rows(x, order) if isinstance(x, Keys) else x for x in xs]
    followed = min(followed, length)

  rows, results = [], []
  for i in range(followed):
    last = known and i == followed - 1
    rows.append([_rows(x, length - 1 if last else i)
                 if known and isinstance(x, Keys) else fresh(aval)
                 for x, aval in zip(xs, body.in_avals[len(args) - len(xs):])])
    with _iteration("scan body", start):
      carry, ys = split_list(checker.call(body, [*consts, *carry, *rows[-1]]),
                             [len(carry)])
    results.append(ys)
  if not known:
    for x, row in zip(xs, rows[0]):
      if isinstance(x, Keys) and row.drawn().all():
        checker.draw(x)
  outs = [fresh(v.aval) for v in eqn.outvars[len(carry):]]
  if not known or not length:
    return [*carry, *outs]

  wanted = [i for i, y in enumerate(outs) if isinstance(y, Keys)]
  parts = [[_rows(ys[i], None) for i in wanted] for ys in results]
  if followed < length:
    skipped = slice(followed - 1, length - 1)
    inputs = [(row, _rows(x, skipped)) for x, row in zip(xs, rows[-2])
              if isinstance(x, Keys)]
    with _iteration("scan body", start):
      _repeat_draws(checker, start, inputs)
    parts.insert(-1, _repeat_results(checker, start, inputs,
                                     [results[-2][i] for i in wanted],
                                     length - followed))
  for i, column in zip(wanted, zip(*parts)):
    outs[i] = move(lambda *ys: np.concatenate(ys)[order], *column)
  return [*carry, *outs]


def _interleaved(whole: Sequence[int], shard: Sequence[int]
                 ) -> tuple[list[int], list[int]]:
  """A shape that splits each axis by device, and the devices-first order."""
  shape = [n for d, s in zip(whole, shard) for n in (d // s if s else 1, s)]
  return shape, [*range(0, len(shape), 2), *range(1, len(shape), 2)]


@rule("shard_map")
def _shard_map(checker: Checker, eqn: Eqn, args: list[Any]) -> Any:
  body, start = eqn.params["jaxpr"], tick()
  inputs, local = [], []
  for x, outer, aval in zip(args, eqn.invars, body.in_avals):
    if getattr(outer.aval, "shape", None) == getattr(aval, "shape", None):
      local.append(x)
    elif isinstance(x, Keys) and x.shape:
      shape, order = _interleaved(x.shape, shard := shape_of(aval))
      shards = move(lambda x, shape=shape, order=order, shard=shard:
                    x.reshape(shape).transpose(order).reshape(-1, *shard), x)
      inputs.append((_rows(shards, 0), _rows(shards, slice(1, None))))
      local.append(inputs[-1][0])
    else:
      local.append(fresh(aval))
  results = checker.call(body, local)
  _repeat_draws(checker, start, inputs)

  def gathered(y: Any, aval: Any) -> Any:
    if not isinstance(y, Keys) or not core.is_constant_shape(aval.shape):
      return fresh(aval)
    if y.shape == aval.shape:
      return y
    shape, order = _interleaved(aval.shape, y.shape)
    others, = _repeat_results(checker, start, inputs, [y],
                              aval.size // math.prod(y.shape) - 1)
    return move(lambda x, xs: np.concatenate([x[None], xs])
                .reshape([shape[i] for i in order])
                .transpose(np.argsort(order)).reshape(aval.shape),
                y, others, broadcasts=True)
  return [gathered(y, v.aval) for y, v in zip(results, eqn.outvars)]
