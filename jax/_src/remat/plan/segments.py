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

"""Cuts a jaxpr into pieces where little is live."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Sequence
import dataclasses
import functools
import itertools
import math

import numpy as np

from jax._src import core
from jax._src.interpreters import partial_eval as pe
from jax._src.remat.ir import calls
from jax._src.remat.ir import jaxprs
from jax._src.remat.model import costs
from jax._src.remat.model.device import Device
from jax._src.remat.model.graph import check_static
from jax._src.remat.model.problem import written_refs
from jax._src.remat.plan import inlining
from jax._src.remat.plan.whiles import is_plain_while
from jax._src.util import weakref_lru_cache

# A cut may hold this much more than the narrowest among its neighbors.
_TOLERANCE = 1.5
_NEIGHBORS = 8
_FEW_PRODUCTS = 3  # As in an attention or a gated MLP, which is one piece.

# Stands for a region that ends in the loss, until the plan is applied.
accumulation_p = core.Primitive("chunks")
accumulation_p.multiple_results = True


@weakref_lru_cache
def _num_products(jaxpr: core.Jaxpr) -> int:
  return sum(map(products_in, jaxpr.eqns))


def products_in(eqn: core.JaxprEqn) -> int:
  if costs.is_fusible(eqn.primitive):  # Most are, and this is quick.
    return 0
  return bool(costs.flops(eqn)) + sum(map(_num_products, jaxprs.called(eqn)))


def mask(atoms: Sequence[core.Atom], group: set[core.Var]) -> tuple[bool, ...]:
  return tuple(isinstance(x, core.Var) and x in group for x in atoms)


def _stands_alone(eqn: core.JaxprEqn) -> bool:
  """Whether ``eqn`` has ways to save memory that no segment has."""
  return bool(calls.of(eqn).loop or is_plain_while(eqn)
              or inlining.offloads(eqn) or eqn.primitive is accumulation_p)


def cannot_replay(eqn: core.JaxprEqn) -> bool:
  """Whether a checkpoint around ``eqn`` would undo or fail on a part of it."""
  return any(is_plain_while(e) or inlining.offloads(e)
             for body in jaxprs.bodies(eqn)
             for e in map(pe.as_policies_see, jaxprs.all_eqns(body)))


@weakref_lru_cache
def must_open(jaxpr: core.Jaxpr) -> bool:
  """Whether it holds an equation that stands alone, at any depth."""
  return any(_stands_alone(e) or any(map(must_open, jaxprs.bodies(e)))
             for e in map(pe.as_policies_see, jaxpr.eqns))


def is_worth_inlining(eqn: core.JaxprEqn) -> bool:
  body, = jaxprs.bodies(eqn)
  return (eqn.primitive.name == "remat2" or products_in(eqn) > 1
          or len(body.eqns) > 100 or must_open(body))


def is_nest(eqn: core.JaxprEqn) -> bool:
  """Whether ``eqn`` is a link of its own, and not part of a piece."""
  if eqn.primitive.name not in calls.CALLS:
    return eqn.primitive is accumulation_p
  eqn = pe.as_policies_see(eqn)
  bodies = jaxprs.bodies(eqn)
  return _stands_alone(eqn) or (
      bool(bodies) and not eqn.params.get("differentiated") and (
          products_in(eqn) > _FEW_PRODUCTS or any(map(must_open, bodies))))


def _cut_alike(primitives: list[core.Primitive], positions: list[int]
               ) -> list[int]:
  """Where a piece occurs only once, prefers the piece that usually comes next.

  What surrounds the first and last layers would give them cuts of their own.
  """
  pieces = {i: tuple(primitives[i:j]) for i, j in itertools.pairwise(positions)}
  counts = collections.Counter(pieces.values())
  pairs = collections.Counter(itertools.pairwise(pieces.values()))
  after = dict(pair for pair, _ in reversed(pairs.most_common()))
  cuts, piece = [0], ()
  while (start := cuts[-1]) < len(primitives):
    usual = after.get(piece, ())
    piece = tuple(primitives[start:positions[bisect.bisect(positions, start)]])
    if counts[piece] < 2 <= counts[usual] and usual == tuple(
        primitives[start:start + len(usual)]):
      piece = usual
    cuts.append(start + len(piece))
  return cuts


def _passing_over(gaps: Sequence[int], born: np.ndarray, dead: np.ndarray,
                  sizes: np.ndarray) -> np.ndarray:
  """For each gap, the bytes that are live at all of its neighbors too.

  A tied embedding is, and would make wide and narrow places look alike.
  """
  first, stop = np.searchsorted(gaps, born), np.searchsorted(gaps, dead)
  sizes = sizes * (stop - first > 2 * _NEIGHBORS)
  change = np.zeros(len(gaps) + 1, np.int64)
  np.add.at(change, np.minimum(first + _NEIGHBORS * (first > 0), stop), sizes)
  np.subtract.at(
      change, np.maximum(stop - _NEIGHBORS * (stop < len(gaps)), first), sizes)
  return change.cumsum()


@dataclasses.dataclass
class Piece:
  """Consecutive equations, and the variables that connect them to the rest."""
  eqns: Sequence[core.JaxprEqn]
  invars: list[core.Var]
  outvars: list[core.Var]


class Cuts:
  """``positions`` are where ``jaxpr.eqns`` may be cut, with both ends.

  ``carried`` inputs count as live, as they would if the loop were unrolled.
  """

  def __init__(self, jaxpr: core.Jaxpr, carried: Sequence[core.Var],
               device: Device) -> None:
    self.jaxpr = jaxpr
    n = len(jaxpr.eqns)
    self.last_use = {x: i for i, eqn in enumerate(jaxpr.eqns)
                     for x in eqn.invars if isinstance(x, core.Var)}
    self.last_use.update(
        (x, n) for x in jaxpr.outvars if isinstance(x, core.Var))
    @functools.cache
    def size(aval: core.AbstractValue) -> int:
      check_static(aval)
      return device.nbytes(aval)
    made = [carried, *(eqn.outvars for eqn in jaxpr.eqns)]
    born, dead, sizes, is_ref = np.array([
        (i, self.last_use[v] + 1, size(v.aval),
         not isinstance(v.aval, core.ShapedArray))
        for i, values in enumerate(made) for v in values
        if v in self.last_use], np.int64).reshape(-1, 4).T
    change = np.zeros((2, n + 2), np.int64)
    for row, amounts in zip(change, (sizes, is_ref)):
      np.add.at(row, born, amounts)
      np.subtract.at(row, dead, amounts)
    for ref in written_refs(jaxpr):
      uses = [i for i, eqn in enumerate(jaxpr.eqns) if ref in eqn.invars]
      change[1, uses[0] + 1] += 1
      change[1, uses[-1] + 1] -= 1
    self.live, refs = change.cumsum(1)[:, :n + 1]
    # A checkpoint cannot return a ref, nor know that another one writes to it.
    width = np.where(refs, np.inf, self.live)
    positions = sorted({0, n, *self._narrow(width, born, dead, sizes)})
    primitives = [eqn.primitive for eqn in jaxpr.eqns]
    for _ in "forward", "backward":
      positions = [n - p for p in _cut_alike(primitives, positions)][::-1]
      primitives.reverse()
    self.positions = [p for p in positions if p in (0, n) or not refs[p]]
    # The equations that a ref keeps from being links of their own.
    self.tied = set(np.flatnonzero(refs[:-1] + refs[1:]).tolist())

  @functools.cached_property
  def first_use(self) -> dict[core.Var, int]:
    return {x: i for i, eqn in reversed([*enumerate(self.jaxpr.eqns)])
            for x in eqn.invars if isinstance(x, core.Var)}

  def _narrow(self, width: np.ndarray, *values: np.ndarray) -> list[int]:
    eqns = self.jaxpr.eqns
    heavy = [i for i, eqn in enumerate(eqns) if products_in(eqn)]
    nests = [i for i, eqn in enumerate(eqns) if is_nest(eqn)]
    if len(heavy) < 2:
      heavy = [i for i, eqn in enumerate(eqns)
               if costs.default_cost(eqn) > costs.bytes_written(eqn)]
    # The last of the narrowest places between each two heavy equations.
    gaps = [stop - int(np.argmin(width[start + 1:stop + 1][::-1]))
            for start, stop in itertools.pairwise(heavy)]
    widths, floors = width[gaps].tolist(), _passing_over(gaps, *values).tolist()
    def is_narrow(i: int) -> bool:
      sides = widths[max(i - _NEIGHBORS, 0):i], widths[i + 1:i + 1 + _NEIGHBORS]
      least = [min(side, default=math.inf) for side in sides]
      # Where widths shrink along the model, only one side is comparable.
      whole = all(len(side) == _NEIGHBORS for side in sides)
      return widths[i] - floors[i] <= _TOLERANCE * (
          (max(least) if whole else min(least)) - floors[i])
    return [*(p for i, p in enumerate(gaps) if is_narrow(i)),
            *nests, *(i + 1 for i in nests)]

  def piece(self, eqns: Sequence[core.JaxprEqn], stop: int) -> Piece:
    """``eqns``, which stand for some of the equations before ``stop``."""
    made = dict.fromkeys(v for eqn in eqns for v in eqn.outvars)
    read = dict.fromkeys(x for eqn in eqns for x in eqn.invars
                         if isinstance(x, core.Var) and x not in made)
    return Piece(eqns, list(read),
                 [v for v in made if self.last_use.get(v, -1) >= stop])
