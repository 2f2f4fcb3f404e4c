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

from collections.abc import Callable, Hashable, Iterator, Sequence
import dataclasses
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from jax._src import core
from jax._src.interpreters import partial_eval as pe
from jax._src.remat.ir import jaxprs
from jax._src.remat.ir import sizes
from jax._src.remat.model import costs
from jax._src.remat.model.device import Device
from jax._src.remat.model.live import Live
from jax._src.remat.plan import inlining
from jax._src.remat.plan import segments
from jax._src.remat.plan import tradeoff
from jax._src.remat.plan import whiles
from jax._src.remat.plan.segments import mask
from jax._src.remat.plan.sharing import Call, Sharing
from jax._src.util import partition_list

_TINY_BYTES = 64  # Such as a key.


@dataclasses.dataclass(eq=False)
class Solved:
  """What holds under any budget, for the pieces of one function."""
  cost: costs.CostFn | None
  sharing: Sharing = dataclasses.field(default_factory=Sharing)
  tradeoffs: dict[Hashable, tradeoff.Tradeoff] = dataclasses.field(
      default_factory=dict)
  # Its entries refer back to this, so the owner clears it when it is done.
  memo: dict[Hashable, Any] = dataclasses.field(default_factory=dict)

  def once[T](self, key: Hashable, make: Callable[[], T]) -> T:
    if key not in self.memo:
      self.memo[key] = make()
    return self.memo[key]


class Setting(NamedTuple):
  """What surrounds a jaxpr that is planned."""
  device: Device
  varied: tuple[bool, ...]  # The inputs that have tangents.
  # The inputs that are there whatever the plan is, unlike a loop's carry.
  given: tuple[bool, ...]
  counts_gradients: bool  # Whether their gradients are temporary memory.
  in_loop: bool = False


class Link(NamedTuple):
  eqns: list[core.JaxprEqn]  # Slices of its inputs, then one call.
  call: Call
  # What later links read, apart from results: variable, bytes and last use.
  handed_on: list[tuple[core.Var, int, int]]
  passing: int  # The bytes of the gradients that wait while it runs.
  tradeoff: tradeoff.Tradeoff | None  # None if it is only planned inside.
  nest: core.JaxprEqn | None  # Its one equation, if it stands alone.


class Links:

  def __init__(self, solved: Solved, jaxpr: core.Jaxpr, setting: Setting
               ) -> None:
    self.jaxpr = jaxpr = inlining.with_late_casts(
        inlining.inlined(jaxpr, segments.is_worth_inlining), setting.given)
    self.solved, self.setting, self.device = solved, setting, setting.device
    self.varied = set(itertools.compress(jaxpr.invars, setting.varied))
    self.given = set(itertools.compress(jaxpr.invars, setting.given))
    self._cuts = segments.Cuts(
        jaxpr, partition_list(setting.given, jaxpr.invars)[0], self.device)
    if tied := self._cuts.tied:
      self.jaxpr = jaxpr = jaxpr.replace(eqns=[
          whiles.reversible(eqn) if i in tied else eqn
          for i, eqn in enumerate(jaxpr.eqns)])
    self._results = {v for v in jaxpr.outvars if isinstance(v, core.Var)}
    self._starts, self._stops = self._cuts.positions, self._cuts.positions[1:]
    self._gradients = np.zeros(len(jaxpr.eqns) + 1)
    for v in self.varied & self.given if setting.counts_gradients else ():
      last_use = self._cuts.last_use.get(v, 0)
      self._gradients[last_use] += self.device.nbytes(v.aval)
    self._gradients = self._gradients[::-1].cumsum()[::-1]

    slices, pieces, nests = [], [], []
    for start, stop in itertools.pairwise(self._cuts.positions):
      rest, own = _split_off_slices(eqns := jaxpr.eqns[start:stop])
      _follow(own, self.given)
      slices.append(own)
      pieces.append(self._cuts.piece(rest, stop))
      nests.append(pe.as_policies_see(eqns[0])
                   if len(eqns) == 1 and segments.is_nest(*eqns) else None)
    # One nest is most of its function, and is not recomputed with neighbors.
    self._one_nest = sum(map(bool, nests)) == 1
    calls = solved.sharing.calls(pieces, jaxpr)
    # The first layer, though its input is given, is solved with the others.
    self._exempt: dict[Hashable, tuple[bool, ...]] = {}
    for call in calls:
      own = mask(call.invars, self.given)
      self._exempt[call.shape] = tuple(
          map(min, own, self._exempt.get(call.shape, own)))
    self._skipping = _skipping(calls, self._results, self.device)
    self.all = list(map(self._link, itertools.count(), slices, calls, nests))

  def solve(self, call: Call, device: Device, as_written: bool = False
            ) -> tradeoff.Tradeoff:
    varied, in_loop = mask(call.invars, self.varied), self.setting.in_loop
    exempt = self._exempt.get(call.shape) or mask(call.invars, self.given)
    key = call.shape, varied, exempt, device, in_loop, as_written
    if (found := self.solved.tradeoffs.get(key)) is None:
      found = self.solved.tradeoffs[key] = tradeoff.solve(
          call.body, varied, exempt, device, self.solved.cost, in_loop,
          as_written)
    return found

  def _link(self, index: int, slices: list[core.JaxprEqn], call: Call,
            nest: core.JaxprEqn | None) -> Link:
    _follow(slices, self.varied)
    stop, written = self._stops[index], bool(nest and inlining.offloads(nest))
    if nest and not written and (
        nest.primitive is segments.accumulation_p
        or jaxprs.bodies(nest)
        and (self._one_nest or segments.cannot_replay(nest))):
      found, any_varied = None, any(mask(call.invars, self.varied))
      outputs = [any_varied and tradeoff.has_tangent(v.aval)
                 for v in call.outvars]
    else:
      found = self.solve(call, self.device, written)
      outputs = found.varied
    self.varied.update(itertools.compress(call.outvars, outputs))
    eqns = [*slices, call.eqn(core.eval_jaxpr_p, call_jaxpr=call.body)]
    handed_on = [(v, self.device.nbytes(v.aval), last_use)
                 for eqn in eqns for v in eqn.outvars
                 if (last_use := self._cuts.last_use.get(v, -1)) >= stop
                 and v not in self._results]
    passing = self.cotangents(index) - self.device.total(call.outvars)
    return Link(eqns, call, handed_on, int(passing), found, nest)

  def handed_on(self, run: range) -> list[tuple[core.Var, int]]:
    """What these links leave for later ones to read, with its bytes."""
    stop = self._stops[run[-1]]
    return [(v, nbytes) for i in run
            for v, nbytes, last_use in self.all[i].handed_on
            if last_use >= stop]

  def describe(self, v: core.Var) -> Live:
    eqn = jaxprs.producers(self.jaxpr).get(v)
    return Live(v.aval, self.device.nbytes(v.aval),
                eqn.primitive.name if eqn else "carry",
                (eqn.source_info,) if eqn else ())

  def own_inputs(self, run: range) -> list[core.Var]:
    """What earlier links keep for these alone, and is worth moving."""
    start, stop = self._starts[run[0]], self._stops[run[-1]]
    first = self._cuts.first_use
    made = {v for i in run for e in self.all[i].eqns for v in e.outvars}
    return [x for x in dict.fromkeys(
        x for i in run for x in self.all[i].call.invars
        if isinstance(x, core.Var))
            if x not in made and x not in self.given
            and x not in self.jaxpr.constvars
            and isinstance(x.aval, core.ShapedArray)
            and not sizes.on_host(x.aval)
            and start <= first[x] and self._cuts.last_use[x] < stop
            and self.device.nbytes(x.aval) >= tradeoff.SMALLEST_TRANSFER]

  def width(self, link: int) -> int:
    """The bytes that are live where this link starts."""
    return int(self._cuts.live[self._starts[link]])

  def cotangents(self, link: int) -> int:
    """The bytes of all gradients, when this link's backward pass starts."""
    return int(self.width(link + 1) - self._skipping[link]
               + self._gradients[self._starts[link]])

  def flat(self, runs: Sequence[range]
           ) -> Iterator[tuple[list[core.JaxprEqn], Call]]:
    """Each run as one call of its own equations, after slices of its inputs."""
    parts = {run: _split_off_slices(
        self.jaxpr.eqns[self._starts[run[0]]:self._stops[run[-1]]])
             for run in runs if len(run) > 1}
    calls = dict(zip(parts, self.solved.sharing.calls(
        [self._cuts.piece(eqns, self._stops[run[-1]])
         for run, (eqns, _) in parts.items()], self.jaxpr)))
    for run in runs:
      if run in parts:
        yield parts[run][1], calls[run]
      else:
        yield self.all[run[0]].eqns[:-1], self.all[run[0]].call

  def joined(self, runs: Sequence[range], eqns: Sequence[list[core.JaxprEqn]]
             ) -> Iterator[tuple[list[core.JaxprEqn], Call]]:
    """Each run's ``eqns`` as one call, after slices too small to recompute."""
    parts = [_split_off_slices(own, _TINY_BYTES) for own in eqns]
    pieces = [self._cuts.piece(rest, self._stops[run[-1]])
              for (rest, _), run in zip(parts, runs)]
    return zip([tiny for _, tiny in parts],
               self.solved.sharing.calls(pieces, self.jaxpr, keep_scopes=True))


def _skipping(calls: Sequence[Call], results: set[core.Var], device: Device
              ) -> np.ndarray:
  """The bytes that pass over each link before any link has read them.

  In the backward pass, their cotangents have taken their place by then.
  """
  unread, change = {}, np.zeros(len(calls) + 1)
  for i, call in enumerate(calls):
    for x in call.invars:
      if isinstance(x, core.Var) and x in unread:
        change[unread.pop(x) + 1] += device.nbytes(x.aval)
        change[i] -= device.nbytes(x.aval)
    unread.update((v, i) for v in call.outvars if v not in results)
  return change.cumsum()


def _split_off_slices(eqns: list[core.JaxprEqn], max_bytes: float = math.inf
                      ) -> tuple[list[core.JaxprEqn], list[core.JaxprEqn]]:
  """Layers that take different rows of an array are alike after that."""
  made = {v for eqn in eqns for v in eqn.outvars}
  of_input = [eqn.primitive.name == "slice"
              and isinstance(x := eqn.invars[0], core.Var) and x not in made
              and costs.bytes_written(eqn) <= max_bytes for eqn in eqns]
  return (eqns, []) if all(of_input) else partition_list(of_input, eqns)


def _follow(slices: Sequence[core.JaxprEqn], group: set[core.Var]) -> None:
  group.update([eqn.outvars[0] for eqn in slices if eqn.invars[0] in group])
