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

"""The forward and backward loops that carry out a binomial schedule.

Each is one ``scan``, so the body is traced a fixed number of times. They are
checkpointed themselves, which bounds the memory of higher derivatives too.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
import dataclasses
from functools import partial
from typing import Any

import numpy as np

from jax._src import ad_util
from jax._src import core
from jax._src import dtypes
from jax._src import source_info_util
from jax._src.lax import lax
from jax._src.lax import slicing
from jax._src.lax.control_flow import conditionals
from jax._src.lax.control_flow import loops
from jax._src.lax.control_flow.binomial import Schedule
from jax._src.mesh import use_abstract_mesh
from jax._src.remat.ir import marks
from jax._src.util import safe_map as map

source_info_util.register_exclusion(__file__)

Values = list[Any]

recomputing = partial(source_info_util.extend_name_stack, marks.RECOMPUTED)


class Reversals(marks.Mark):
  """On a ``cond`` in a sweep: how often it takes its second branch."""
  steps: int

  @classmethod
  def of(cls, steps: int) -> Reversals:
    mark = cls("reverse_or_advance")
    mark.steps = steps
    return mark


def _row(stack: Any, i: Any) -> Any:
  with use_abstract_mesh(core.typeof(stack).sharding.mesh):
    return slicing.dynamic_index_in_dim(stack, i, keepdims=False,
                                        allow_negative_indices=False)


def _set_row(stack: Any, x: Any, i: Any) -> Any:
  if dtypes.issubdtype(x.dtype, dtypes.prng_key):
    from jax._src.random import clone  # It imports control flow.
    x = clone(x)  # The copy is for replaying, which is not reuse.
  with use_abstract_mesh(core.typeof(stack).sharding.mesh):
    return slicing.dynamic_update_index_in_dim(stack, x, i, 0,
                                               allow_negative_indices=False)


def _rows(stacks: Values, i: Any) -> Values:
  return [_row(stack, i) for stack in stacks]


def _set_rows(stacks: Values, xs: Values, i: Any) -> Values:
  return map(partial(_set_row, i=i), stacks, xs)


@dataclasses.dataclass(frozen=True)
class Sweeps:
  schedule: Schedule
  checkpoints: int
  reverse: bool
  unroll: int

  def forward(self, step: Callable[[Values, Values], tuple[Values, Values]],
              init: Values, xs: Values) -> tuple[Values, Values, Values]:
    """Scans ``step``. Returns its carry, its outputs and the stored states.

    The caller has the initial state, so slot 0 holds the last step's input.
    """
    schedule = self.schedule
    positions = schedule.first_marks
    due = np.array([*positions[1:], schedule.length - 1], np.int32)

    def body(carry: Any, x: Values) -> Any:
      state, stored, i, n = carry
      # Writing to the next slot until its state is due needs no branch.
      stored = _set_rows(stored, state, lax.rem(n + 1, np.int32(len(due))))
      n = lax.select(_row(due, n) == i, n + 1, n)
      state, y = step(state, x)
      return (state, stored, i + 1, n), y

    stored = [loops._empty_array((schedule.slots,), (None,), core.typeof(x))
              for x in init]
    zero = np.int32(0)
    (state, stored, _, _), ys = loops.scan(
        body, (init, stored, zero, zero), xs, length=schedule.length,
        reverse=self.reverse, unroll=self.unroll, checkpoints=self.checkpoints)
    return state, ys, stored

  def backward(self, advance: Callable[[Values, Values], Values],
               transpose: Callable[..., tuple[Values, Values, Values]],
               init: Values, xs: Values, stored: Values, ct_carry: Values,
               ct_ys: Values, const_avals: Sequence[Any],
               x_avals: Sequence[Any]) -> tuple[Values, Values, Values]:
    """The cotangents of the constants, initial carry and scanned inputs.

    ``transpose(state, x, ct_carry, ct_y)`` gives those three for one step.
    """
    from jax._src import numpy as jnp  # It imports control flow.
    schedule = self.schedule

    def forth(row: Any, state: Values, stored: Values, cts: Any) -> Any:
      with recomputing():
        return advance(state, _rows(xs, row)), cts

    def back(row: Any, state: Values, stored: Values, cts: Any) -> Any:
      ct_consts, ct_carry, ct_xs = cts
      new, ct_carry, ct_x = transpose(state, _rows(xs, row), ct_carry,
                                      _rows(ct_ys, row))
      return stored, (map(ad_util.add_jaxvals, ct_consts, new), ct_carry,
                      _set_rows(ct_xs, ct_x, row))

    def body(carry: Any, _: None) -> Any:
      now, positions, state, stored, cts = carry
      then, store = schedule.step(now, positions, jnp)
      row = schedule.length - 1 - now.position if self.reverse else now.position
      top = _rows(stored, then.top)
      with source_info_util.extend_name_stack(Reversals.of(schedule.length)):
        state, cts = conditionals.cond(now.position == now.end, back, forth,
                                       row, state, top, cts)
      stored = _set_rows(stored, map(partial(lax.select, store), state, top),
                         then.top)
      positions = positions.at[then.top].set(
          lax.select(store, then.position, positions[then.top]))
      return (then, positions, state, stored, cts), None

    zero = np.int32(0)
    zeros = partial(map, ad_util.zeros_like_aval)
    # Unless the read is made to come first, XLA copies all the stored states.
    last, stored = lax.optimization_barrier((_rows(stored, zero), stored))
    carry = (*schedule.start(), last, _set_rows(stored, init, zero),
             (zeros(const_avals), ct_carry, zeros(x_avals)))
    return loops.scan(body, carry, length=schedule.num_actions,
                      checkpoints=self.checkpoints)[0][-1]
