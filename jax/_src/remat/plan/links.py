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

"""A jaxpr as a chain of links, each with its trade of memory for time."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
import dataclasses
import itertools
import math
from typing import NamedTuple

from jax._src import core
from jax._src.remat.model import problem
from jax._src.remat.plan import segments
from jax._src.remat.plan import tradeoff
from jax._src.remat.plan.segments import mask
from jax._src.remat.plan.sharing import Call, Sharing
from jax._src.util import partition_list

_TINY_BYTES = 64  # Such as a key.


@dataclasses.dataclass
class Solved:
  """What the links of one function share, at any depth."""
  cost: problem.CostFn | None
  sharing: Sharing = dataclasses.field(default_factory=Sharing)
  tradeoffs: dict[Hashable, tradeoff.Tradeoff] = dataclasses.field(
      default_factory=dict)


class Link(NamedTuple):
  eqns: list[core.JaxprEqn]  # Slices of its inputs, then one call.
  # The bytes and last use of what later links read, apart from results.
  handed_on: list[tuple[int, int]]
  passing: int  # The bytes of the cotangents that are for earlier links.
  tradeoff: tradeoff.Tradeoff | None  # None if it is only planned inside.
  nest: core.JaxprEqn | None  # Its one equation, if that can be planned inside.


class Links:
  """``varied`` have tangents. The gradients of ``free`` are not temporary."""

  def __init__(self, solved: Solved, jaxpr: core.Jaxpr, varied: Sequence[bool],
               free: Sequence[bool], in_loop: bool) -> None:
    self.jaxpr = jaxpr = segments.inline_wrappers(jaxpr)
    self.varied = set(itertools.compress(jaxpr.invars, varied))
    self.free = set(itertools.compress(jaxpr.invars, free))
    self._solved, self._in_loop = solved, in_loop
    self._cuts = segments.Cuts(jaxpr, partition_list(free, jaxpr.invars)[0])
    self._results = {v for v in jaxpr.outvars if isinstance(v, core.Var)}
    self._stops = self._cuts.positions[1:]

    slices, pieces, nests = [], [], []
    for start, stop in itertools.pairwise(self._cuts.positions):
      rest, own = _split_off_slices(eqns := jaxpr.eqns[start:stop])
      _follow(own, self.free)
      slices.append(own)
      pieces.append(self._cuts.piece(rest, stop))
      nests.append(eqns[0] if len(eqns) == 1 and segments.is_nest(*eqns)
                   else None)
    # One nest is most of its function, and is not recomputed with neighbors.
    self._one_nest = sum(map(bool, nests)) == 1
    calls = solved.sharing.calls(pieces, jaxpr)
    # The first layer, though its input is free, is solved with the others.
    self._free_operands: dict[Hashable, tuple[bool, ...]] = {}
    for call in calls:
      own = mask(call.invars, self.free)
      self._free_operands[call.shape] = tuple(
          map(min, own, self._free_operands.get(call.shape, own)))
    self.all = list(map(self._link, slices, calls, nests, self._stops))

  def _link(self, slices: list[core.JaxprEqn], call: Call,
            nest: core.JaxprEqn | None, stop: int) -> Link:
    _follow(slices, self.varied)
    varied = mask(call.invars, self.varied)
    if nest and self._one_nest:
      found = None
      outputs = [any(varied) and tradeoff.has_tangent(v.aval)
                 for v in call.outvars]
    else:
      known, free = self._solved.tradeoffs, self._free_operands[call.shape]
      key = call.shape, varied, free, self._in_loop
      if (found := known.get(key)) is None:
        found = known[key] = tradeoff.solve(call.body, varied, free,
                                            self._solved.cost, self._in_loop)
      outputs = found.varied
    self.varied.update(itertools.compress(call.outvars, outputs))
    eqns = [*slices, call.eqn(core.eval_jaxpr_p, call_jaxpr=call.body)]
    handed_on = [(segments.nbytes([v]), last_use)
                 for eqn in eqns for v in eqn.outvars
                 if (last_use := self._cuts.last_use.get(v, -1)) >= stop
                 and v not in self._results]
    passing = int(self._cuts.live[stop]) - segments.nbytes(call.outvars)
    return Link(eqns, handed_on, passing, found, nest)

  def handed_on(self, links: range) -> int:
    """The bytes that these links leave for later ones to read."""
    stop = self._stops[links[-1]]
    return sum(nbytes for i in links
               for nbytes, last_use in self.all[i].handed_on
               if last_use >= stop)

  def cotangents(self, link: int) -> int:
    """The bytes that are live when this link's backward pass starts."""
    return int(self._cuts.live[self._stops[link]])

  def joined(self, runs: Sequence[range]
             ) -> Iterator[tuple[list[core.JaxprEqn], Call]]:
    """Each run of links as one call, after slices too small to recompute."""
    before, pieces = [], []
    for run in runs:
      eqns, tiny = _split_off_slices(
          [eqn for i in run for eqn in self.all[i].eqns], _TINY_BYTES)
      before.append(tiny)
      pieces.append(self._cuts.piece(eqns, self._stops[run[-1]]))
    return zip(before,
               self._solved.sharing.calls(pieces, self.jaxpr, keep_scopes=True))


def _split_off_slices(eqns: list[core.JaxprEqn], max_bytes: float = math.inf
                      ) -> tuple[list[core.JaxprEqn], list[core.JaxprEqn]]:
  """Layers that take different rows of an array are alike after that."""
  made = {v for eqn in eqns for v in eqn.outvars}
  of_input = [eqn.primitive.name == "slice"
              and isinstance(x := eqn.invars[0], core.Var) and x not in made
              and segments.nbytes(eqn.outvars) <= max_bytes for eqn in eqns]
  return (eqns, []) if all(of_input) else partition_list(of_input, eqns)


def _follow(slices: Sequence[core.JaxprEqn], group: set[core.Var]) -> None:
  group.update([eqn.outvars[0] for eqn in slices if eqn.invars[0] in group])
