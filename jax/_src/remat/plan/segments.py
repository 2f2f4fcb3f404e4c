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
from typing import Any

import numpy as np

from jax._src import core
from jax._src import source_info_util
from jax._src.interpreters import partial_eval as pe
from jax._src.remat import policies
from jax._src.remat.ir import jaxprs
from jax._src.remat.model import costs
from jax._src.remat.model.graph import static_bytes
from jax._src.remat.model.problem import written_refs
from jax._src.remat.offload import bytes_per_device
from jax._src.util import weakref_lru_cache

# A cut may hold this much more than the narrowest among its neighbors.
_TOLERANCE = 1.5
_NEIGHBORS = 8
_FEW_PRODUCTS = 3  # As in an attention or a gated MLP, which is one piece.


@weakref_lru_cache
def _num_products(jaxpr: core.Jaxpr) -> int:
  return sum(map(_products_in, jaxpr.eqns))


def _products_in(eqn: core.JaxprEqn) -> int:
  if costs.is_fusible(eqn.primitive):  # Most are, and this is quick.
    return 0
  return bool(costs.flops(eqn)) + sum(map(_num_products, jaxprs.called(eqn)))


def nbytes(atoms: Sequence[core.Atom]) -> int:
  return sum(bytes_per_device(x.aval) for x in atoms)


def mask(atoms: Sequence[core.Atom], group: set[core.Var]) -> tuple[bool, ...]:
  return tuple(isinstance(x, core.Var) and x in group for x in atoms)


@weakref_lru_cache
def _has_loop(jaxpr: core.Jaxpr) -> bool:
  return any(e.primitive.name == "scan" for e in jaxprs.all_eqns(jaxpr))


def _is_wrapper(eqn: core.JaxprEqn) -> bool:
  """Whether ``eqn`` only calls a function that is worth cutting."""
  params = eqn.params
  if eqn.primitive.name not in ("jit", "eval_jaxpr", "remat2"):
    return False
  body, = jaxprs.bodies(eqn)
  return ((_products_in(eqn) > 1 or len(body.eqns) > 100 or _has_loop(body))
          and not jaxprs.has_placement(eqn) and not params.get("differentiated")
          and not policies.may_offload(params.get("policy")))


def is_nest(eqn: core.JaxprEqn) -> bool:
  """Whether ``eqn`` cannot be inlined, and is worth planning inside."""
  name = eqn.primitive.name
  return name == "scan" or name in ("cond", "shard_map", "jit") and (
      _products_in(eqn) > _FEW_PRODUCTS
      or any(map(_has_loop, jaxprs.bodies(eqn))))


def inline_wrappers(jaxpr: core.Jaxpr) -> core.Jaxpr:
  if not any(_is_wrapper(pe.as_policies_see(eqn)) for eqn in jaxpr.eqns):
    return jaxpr
  consts: dict[int, tuple[core.Var, Any]] = {}
  eqns: list[core.JaxprEqn] = []
  def inline(body: core.Jaxpr, args: Sequence[core.Atom],
             scope: source_info_util.NameStack) -> list[core.Atom]:
    env = dict(zip(body.invars, args))
    for v, c in zip(body.constvars, body.consts):
      env[v], _ = consts.setdefault(id(c), (core.Var(v.aval), c))
    read = lambda x: env[x] if isinstance(x, core.Var) else x
    for eqn in map(pe.as_policies_see, body.eqns):
      invars = [read(x) for x in eqn.invars]
      source = eqn.source_info
      if scope.stack:
        source = source.replace(name_stack=scope + source.name_stack)
      if _is_wrapper(eqn):
        outs = inline(jaxprs.bodies(eqn)[0], invars, source.name_stack)
      else:
        outs = [core.Var(v.aval) for v in eqn.outvars]
        effects = eqn.effects and {
            e.replace(input=read(e.input)) if hasattr(e, "input") else e  # type: ignore
            for e in eqn.effects}
        eqns.append(eqn.replace(invars=invars, outvars=outs, effects=effects,
                                source_info=source))
      env.update(zip(eqn.outvars, outs))
    return [read(x) for x in body.outvars]
  outvars = inline(jaxpr, jaxpr.invars, source_info_util.NameStack())
  constvars = [v for v, _ in consts.values()]
  return assemble(jaxpr, [*constvars, *jaxpr.invars], outvars,
                  eqns).with_consts([c for _, c in consts.values()])


def assemble(like: core.Jaxpr, invars: Sequence[core.Var],
             outvars: Sequence[core.Atom], eqns: Sequence[core.JaxprEqn]
             ) -> core.Jaxpr:
  return core.Jaxpr((), invars, outvars, eqns,
                    pe.make_jaxpr_effects((), invars, outvars, eqns),
                    like.debug_info.with_unknown_names(), like.is_high)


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

  def __init__(self, jaxpr: core.Jaxpr, carried: Sequence[core.Var]) -> None:
    self.jaxpr = jaxpr
    n = len(jaxpr.eqns)
    self.last_use = {x: i for i, eqn in enumerate(jaxpr.eqns)
                     for x in eqn.invars if isinstance(x, core.Var)}
    self.last_use.update(
        (x, n) for x in jaxpr.outvars if isinstance(x, core.Var))
    size = functools.cache(static_bytes)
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
    positions = sorted({0, n, *self._narrow(np.where(refs, np.inf, self.live))})
    primitives = [eqn.primitive for eqn in jaxpr.eqns]
    for _ in "forward", "backward":
      positions = [n - p for p in _cut_alike(primitives, positions)][::-1]
      primitives.reverse()
    self.positions = [p for p in positions if p in (0, n) or not refs[p]]

  def _narrow(self, width: np.ndarray) -> list[int]:
    eqns = self.jaxpr.eqns
    heavy = [i for i, eqn in enumerate(eqns) if _products_in(eqn)]
    nests = [i for i, eqn in enumerate(eqns) if is_nest(eqn)]
    if len(heavy) < 2:
      heavy = [i for i, eqn in enumerate(eqns)
               if costs.default_cost(eqn) > nbytes(eqn.outvars)]
    # The last of the narrowest places between each two heavy equations.
    gaps = [stop - int(np.argmin(width[start + 1:stop + 1][::-1]))
            for start, stop in itertools.pairwise(heavy)]
    widths = width[gaps]
    def is_narrow(i: int) -> bool:
      sides = widths[max(i - _NEIGHBORS, 0):i], widths[i + 1:i + 1 + _NEIGHBORS]
      least = [side.min(initial=np.inf) for side in sides]
      # Where widths shrink along the model, only one side is comparable.
      whole = all(len(side) == _NEIGHBORS for side in sides)
      return widths[i] <= _TOLERANCE * (max(least) if whole else min(least))
    return [*(p for i, p in enumerate(gaps) if is_narrow(i)),
            *nests, *(i + 1 for i in nests)]

  def piece(self, eqns: Sequence[core.JaxprEqn], stop: int) -> Piece:
    """``eqns``, which stand for some of the equations before ``stop``."""
    made = dict.fromkeys(v for eqn in eqns for v in eqn.outvars)
    read = dict.fromkeys(x for eqn in eqns for x in eqn.invars
                         if isinstance(x, core.Var) and x not in made)
    return Piece(eqns, list(read),
                 [v for v in made if self.last_use.get(v, -1) >= stop])
