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

"""The moves that lower a peak. Each gives the outcomes of one kind of step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from jax._src.lax.control_flow.checkpointed.binomial import Schedule
from jax._src.lax.control_flow.checkpointed.scan import MAX_ACTIONS
from jax._src.remat import plan
from jax._src.remat.program import order
from jax._src.remat.program.graph import Frame, Op, Program, Value
from jax._src.remat.rewrite import checkpoints
from jax._src.remat.rewrite import host
from jax._src.remat.rewrite import pairs
from jax._src.remat.rewrite.steps import rewritten
from jax._src.remat.search import chunks
from jax._src.remat.search.estimate import Buffer, Estimate, Estimator
from jax._src.remat.search.keep import Keeper

LONG = 2000  # Operations, above which a rough price is reason to give up.
_MAX_CUTS = 4  # More than these only move the peak to the next layer.
_MAX_CHUNK_DEPTH = 2  # Of the axes along which one region is cut.
_MOVE_COST = 0.002  # A share of the time, added to each for its compilation.
_FAR = 1.1  # A plan that is this many times the room may be a dead end.
_WORTH = 0.01  # The least share of the peak that a move must remove.


class Outcome(NamedTuple):
  steps: plan.Steps
  program: Program
  estimate: Estimate
  seconds: float  # With rent for no more than the room, as it will have to fit.


@dataclasses.dataclass(frozen=True)
class Mover:
  estimator: Estimator
  frame: Frame
  room: int
  host_room: int = 0
  chunk: bool = True
  depth: int = 0
  chunk_depth: int = 0
  grain: float = 0  # In a call: the bytes that are worth a move to its caller.
  # What each list of steps has made of the program that is being searched.
  known: dict[plan.Steps, Program] = dataclasses.field(default_factory=dict,
                                                       init=False)
  # For each chunk that was built in a program that is not short: if it helped.
  helped: list[bool] = dataclasses.field(default_factory=list)

  def _outcome(self, steps: plan.Steps, program: Program) -> Outcome:
    self.known[steps] = program
    estimate = self.estimator(program, self.frame)
    rent = functools.partial(self.estimator.rent, self.frame)
    return Outcome(steps, program, estimate, estimate.seconds.total
                   - rent(estimate.peak) + rent(min(estimate.peak, self.room)))

  def _then(self, outcome: Outcome, *steps: plan.Step) -> Outcome:
    return self._outcome((*outcome.steps, *steps),
                         self._rewritten(outcome.program, steps))

  def _after(self, steps: plan.Steps) -> Program:
    n = max(n for n in range(len(steps) + 1) if steps[:n] in self.known)
    return self._rewritten(self.known[steps[:n]], steps[n:])

  def _amended(self, steps: Sequence[plan.Step]) -> Outcome | None:
    """For steps of which some were changed, if the later ones still apply."""
    try:
      return self._outcome(tuple(steps), self._after(tuple(steps)))
    except (LookupError, order.Cycle):
      return None

  def _rewritten(self, program: Program, steps: Sequence[plan.Step]) -> Program:
    for step in steps:
      program = self.estimator.once(
          (program, step), functools.partial(rewritten, program, [step]))
    return program

  def _fits(self, outcome: Outcome) -> bool:
    return outcome.estimate.peak <= self.room

  def _worth(self, outcome: Outcome) -> float:
    given = 0 if self.depth else sum(x.nbytes for x in outcome.program.inputs)
    return max(self.grain, _WORTH * (outcome.estimate.peak + given / 4))

  def _rank(self, outcome: Outcome) -> tuple[int, float]:
    return max(outcome.estimate.peak - self.room, 0), outcome.seconds

  def _price(self, old: Outcome, new: Outcome) -> float:
    """Seconds for each byte, and infinite for a move that is not worth it."""
    gain = _gain(old, new, self.room)
    if gain < min(self._worth(old), old.estimate.peak - self.room) or (
        new.estimate.host_bytes > max(self.host_room, old.estimate.host_bytes)):
      return math.inf
    return max(new.seconds - (1 - _MOVE_COST) * old.seconds, 0) / gain

  def _recounted(self, outcome: Outcome, i: int, count: int) -> Outcome | None:
    steps = list(outcome.steps)
    steps[i] = dataclasses.replace(steps[i], count=count)  # pyrefly: ignore
    return self._amended(steps)

  def _finer(self, outcome: Outcome, at: int) -> Iterator[Outcome]:
    """More chunks, for a loop over chunks that is at the peak."""
    op, estimate = outcome.program.ops[at], outcome.estimate
    for i, step in enumerate(outcome.steps):
      if isinstance(step, plan.Chunk) and _is_loop_of(step, op):
        units, inner = op.params["purpose"].units, estimate.inner[at]
        share = max(inner - (estimate.peak - self.room), inner / 4)
        count = chunks.count_for(inner * step.count, share, units)
        if count > step.count and (new := self._recounted(outcome, i, count)):
          yield new

  def _tuned(self, outcome: Outcome) -> Outcome:
    """Later moves may have made room for fewer chunks. More may save rent."""
    if not self._fits(outcome):
      return outcome
    pays_rent = self.estimator.rent(self.frame, outcome.estimate.peak) > 0
    last = len(outcome.steps) - 1
    for i in range(last, -1, -1):
      for factor in [0.5] * (i < last) + [2] * pays_rent:
        while isinstance(step := outcome.steps[i], plan.Chunk) and (
            count := math.ceil(step.count * factor)) > 1 and (
                self._may_gain(outcome, step, count)):
          new = self._recounted(outcome, i, count)
          if not new or self._rank(new) >= self._rank(outcome):
            break
          outcome = new
    return outcome

  def _may_gain(self, outcome: Outcome, step: plan.Chunk, count: int) -> bool:
    """More chunks have to lower the peak, and fewer have to fit."""
    estimate = outcome.estimate
    loops = [i for i, op in enumerate(outcome.program.ops)
             if _is_loop_of(step, op)]
    if not loops:  # They are inside later ones.
      return True
    if count > step.count:
      return estimate.used[loops].max() == estimate.peak
    return (estimate.used[loops] + estimate.inner[loops] / 2).max() <= self.room

  def _chunks(self, outcome: Outcome, slack: float) -> Iterator[Outcome]:
    """``slack`` is the time that all further moves may take."""
    if not self.chunk or self.chunk_depth >= _MAX_CHUNK_DEPTH:
      return
    for step, units, _, price in chunks.proposals(
        self.estimator, outcome.program, outcome.estimate, self.room,
        self._worth(outcome), outcome.steps):
      if len(outcome.program.ops) > LONG and (
          price * (outcome.estimate.peak - self.room) > slack):
        return
      yield (new := self._then(outcome, step))
      # A chunk needs more than its share of what was live, as for its copies.
      loops = [i for i, op in enumerate(new.program.ops)
               if op.bodies and op.name not in outcome.program.op_named]
      i = max(loops, key=new.estimate.used.__getitem__, default=0)
      inner, over = new.estimate.inner[i], new.estimate.used[i] - self.room
      if 0 < over < inner and step.count < units:
        count = chunks.count_for(inner * step.count, inner - over, units)
        yield self._then(outcome, dataclasses.replace(step, count=count))
      if len(outcome.program.ops) > chunks.SHORT:
        self.helped.append(self._price(outcome, new) < math.inf)
        if self.helped[-1]:
          return

  def _joins(self, outcome: Outcome, scans: list[Op], may_pair: bool
             ) -> Iterator[Outcome]:
    program = outcome.program
    for scan in scans:
      new = self._then(outcome, plan.Join(scan.name))
      if new.program is program:
        new = outcome
      else:
        yield new
      # What still reads the stacks can run the scan's body again.
      if not may_pair or _is_paired(outcome.steps, scan.name):
        continue
      kept = Keeper(self.estimator, math.inf).in_pairs(new.program, 0,
                                                       [scan.name])
      if kept.steps:
        yield self._outcome((*new.steps, *kept.steps), kept.program)

  def _checkpoints(self, outcome: Outcome, scans: list[Op]
                   ) -> Iterator[Outcome]:
    for group in _to_checkpoint(outcome.program, scans,
                                outcome.estimate.peak - self.room):
      least = self._then(outcome, *(plan.Checkpoints(op.name, 1)
                                    for op in group))
      each = sum(x.nbytes for op in group for x in op.groups(op.inputs)[1]) or 1
      # The step itself may yet get smaller, so it gets at most half the room.
      at = least.estimate.used.argmax()
      spare = self.room - least.estimate.peak
      if spare < each:
        spare = max(spare + least.estimate.inner[at], 0) // 2
      steps = []
      for scan in group:
        n = scan.params["length"]
        count = min(1 + int(spare // each), n - 1) if spare >= each else (
            min(n.bit_length(), n // 3))
        if Schedule(n, count).num_actions <= MAX_ACTIONS:
          steps.append(plan.Checkpoints(scan.name, count))
      if steps:
        yield self._then(outcome, *steps)

  def _offloads(self, outcome: Outcome, at: int) -> Iterator[Outcome]:
    program, estimate = outcome.program, outcome.estimate
    space = self.host_room - estimate.host_bytes
    need = estimate.peak - self.room
    if space <= 0 or self.estimator.target.platform == "cpu":
      return
    names = []
    for b in sorted(estimate.live(at), key=lambda b: (b.start, -b.nbytes)):
      v = b.value
      if v in program.producers and v not in program.results and (
          _WORTH * self.room / 16 <= b.nbytes <= space and need > 0):
        start, end = host.longest_wait(program, v)
        if start < at < end or host.is_stack(program, v):
          names.append(v.name)
          space, need = space - b.nbytes, need - b.nbytes
    if names:
      yield self._then(outcome, plan.ToHost(tuple(names)))

  def _cuts(self, outcome: Outcome, at: int, live: list[Buffer]
            ) -> Iterator[Outcome]:
    """Drops what only waits at the peak, if that is cheap for its bytes."""
    program, estimate = outcome.program, outcome.estimate
    wall = program.op_named.get(pairs.WALL)
    idle = [b for b in live if b.start < at < b.end
            and b.value not in program.ops[at].inputs]
    if sum(b.nbytes for b in idle) < 8 * self._worth(outcome) or sum(
        isinstance(step, plan.Cut) for step in outcome.steps) >= _MAX_CUTS:
      return
    # Whatever a backward pass makes again, it makes from what was saved for it.
    at = max(at + 1, program.positions[wall]) if wall else at + 1
    price = outcome.seconds / estimate.peak
    ways: list[tuple[float, set[Value]]] = [(0.1, set()), (2, set())]
    # A chain that is dropped whole comes back whole, so drop every other link.
    chain = sorted((b for b in idle if 2 * b.nbytes > idle[0].nbytes),
                   key=lambda b: b.start)
    if len(chain) > 2:
      count = math.ceil((estimate.peak - self.room) / chain[0].nbytes)
      ways.append((2, {b.value for b in estimate.live(at - 1)}
                   - {b.value for b in chain[:-1:2][:count]}))
    for k, pinned in ways:
      kept = Keeper(self.estimator, price * k).at(program, self.frame, at,
                                                  frozenset(pinned))
      if kept.steps:
        yield self._outcome((*outcome.steps, *kept.steps), kept.program)

  def _detours(self, start: Outcome, lean: Outcome, best: Outcome
               ) -> Iterator[Outcome]:
    """Steps that gain only with the moves that follow them."""
    yield from self._sunk(lean, min(lean.estimate.peak, best.estimate.peak) / 8)
    if self.depth or not self.chunk:
      return
    is_stuck = best.estimate.peak > _FAR * self.room
    if is_stuck or len(start.program.ops) <= chunks.SHORT:
      yield from self._widest(start)
    # The last reader on the hill gets its own copies, with their own axis.
    if is_stuck and any(b.nbytes * 4 >= best.estimate.peak
                        for b in best.estimate.buffers):
      used = start.estimate.used
      kept = Keeper(self.estimator, math.inf).at(
          start.program, self.frame,
          int(np.flatnonzero(used > used.max() / 2)[-1]))
      yield self._outcome(*kept[:2])

  def _widest(self, start: Outcome) -> Iterator[Outcome]:
    """A cheaper region may leave large values whole, at its edges."""
    if self.chunk and not self.depth and (step := chunks.widest(
        self.estimator, start.program, start.estimate, self.room)):
      yield self._then(start, step)

  def _sunk(self, outcome: Outcome, nbytes: float) -> Iterator[Outcome]:
    """Large values that loops only read or add up stay inside those loops."""
    def loops() -> list[Op]:
      return [op for op in outcome.program.ops if not op.params.get("purpose")
              and op.primitive in ("scan", "while")]
    sums = plan.Drain(tuple(
        v.name for op in loops() for v in op.outputs[:op.params["carry"]]
        if v.nbytes >= nbytes))
    if (new := self._then(outcome, sums)).program is not outcome.program:
      yield (outcome := new)
    makers = outcome.program.producers
    if names := tuple(dict.fromkeys(
        x.name for op in loops() for x in op.inputs
        if x not in op.groups(op.inputs)[1] and x.nbytes >= nbytes
        and x in makers and not makers[x].bodies)):
      yield self._then(outcome, plan.Sink(names))


def _to_checkpoint(program: Program, scans: list[Op], excess: int
                   ) -> list[list[Op]]:
  """As many large scans as it takes, together, or else either of the first two.

  If they went one by one, a chunk of one could shut the others out.
  """
  stacks = {op: sum(v.nbytes for v in op.stacks) for op in scans
            if op.params["length"] > 2 and checkpoints.reverser(program, op)}
  most = max(stacks.values(), default=0)
  large = [op for op, nbytes in stacks.items() if 4 * nbytes >= most]
  if len(large) < 2 or most >= excess:
    return [[op] for op in stacks][:2]
  too_few = (np.cumsum([stacks[op] for op in large]) < excess).sum()
  # One more than it takes makes room for the checkpoints of them all.
  return [large[:too_few + 2]]


def _gain(old: Outcome, new: Outcome, room: int) -> float:
  """How much lower the highest hill is, less half of what another one rose."""
  before = {op.name: n for op, n in zip(old.program.ops, old.estimate.used)}
  if old.program.ops:
    del before[old.program.ops[int(old.estimate.used.argmax())].name]
  height, rise = room, 0
  for op, n in zip(new.program.ops, new.estimate.used.tolist()):
    if op.name not in before:
      height = max(height, n)
    elif n > room:
      rise = max(rise, n - max(before[op.name], room))
  return old.estimate.peak - height - rise / 2


def _is_loop_of(step: plan.Chunk, op: Op) -> bool:
  return op.name.startswith(f"loop{step.tag}.")


def _is_paired(steps: plan.Steps, name: str) -> bool:
  return any(isinstance(s, plan.Pair) and s.first == name for s in steps)
