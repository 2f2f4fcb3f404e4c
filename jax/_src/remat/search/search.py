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

"""Finds the fastest plan whose estimated peak is within the room.

1. At a price per byte, `keep.py` chooses what is kept and what is made again.
2. While the peak is too high, `moves.py` are tried: chunks, a join, this search
   inside a call, the host, checkpoints, or one more cut. The one that costs the
   least time for each byte is taken.
3. The price is bisected, between the last plan that fitted and a richer one.
4. A few steps that gain nothing by themselves are tried as other starts.

Work is bounded by counts and never by the clock, so that every process of a
job reaches the same plan.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
import contextlib
import dataclasses
import math

from jax._src.lax.control_flow.checkpointed.mark import MAX_OPEN_COUNT
from jax._src.remat import plan
from jax._src.remat.program import order
from jax._src.remat.program.graph import Program, frame_of, without_collections
from jax._src.remat.rewrite.steps import rewritten
from jax._src.remat.search.chunks import SHORT
from jax._src.remat.search.keep import Keeper, Pick, between
from jax._src.remat.search.moves import LONG, Mover, Outcome
from jax._src.remat.search.stores import worth_storing

_MAX_MOVES = 16  # For one program. A move serves all layers that look alike.
_IN_VAIN = 2  # After so many in a row that did not help, chunks come last.
_MAX_DEPTH = 5  # Of calls inside calls.
_PRICES, _LEVELINGS = 10, 4  # Tried in one bisection.
_IDLE = 0.08  # The share of the room that is worth one more attempt to use.
# Peaks within this share take the same moves. From a higher one, greedy moves
# may still cost only this share as much.
_NEAR, _LUCK = 0.05, 0.75
_LEAD = 1.5  # A cut that is slower than the plan to beat may lead to a faster.
_HOPELESS = 3  # Chunks that take this many times as long are not tuned.
# After a move for such a share of the time, no call is searched inside, and
# no work is repeated.
_FREE, _CHEAP = 0.005, 0.02
# What a cut in a call may cost beyond its estimate, as its barriers split
# kernels that XLA would have merged.
_UNSEEN = 0.06
# From 2, as one checkpoint takes quadratic time.
WHILE_CHECKPOINTS = range(2, MAX_OPEN_COUNT + 1)


@dataclasses.dataclass(frozen=True)
class Search(Mover):
  deadline: float = math.inf  # In a call: the seconds that its caller can give.
  to_beat: float = math.inf  # Only a faster plan would be compiled.
  # The smallest plan of each body that has been searched in vain.
  exhausted: dict[Program, Outcome] = dataclasses.field(default_factory=dict)

  @without_collections()
  def planned(self, read: Callable[[int], Program], has_open_count: bool
              ) -> tuple[plan.Plan, Outcome]:
    """``read`` gives the program for a number of checkpoints in each while."""
    count = WHILE_CHECKPOINTS[0]
    best = dataclasses.replace(self).best(read(count))
    if has_open_count and self._fits(best):
      peak = lambda n: self.estimator(read(n), self.frame).peak
      most = WHILE_CHECKPOINTS[-1]
      each = max((peak(most) - peak(count)) / (most - count), 1)
      more = min(int((self.room - best.estimate.peak) / each), most - count)
      while more and not self._fits(
          outcome := dataclasses.replace(self).best(read(count + more))):
        more = more * 3 // 4
      if more:
        best, count = outcome, count + more  # pyrefly: ignore[unbound-name]
    last = self._finishing(best.program)
    best = best._replace(steps=(*best.steps, *last),
                         program=rewritten(best.program, last))
    return plan.Plan(best.steps, count), best

  def _finishing(self, program: Program) -> list[plan.Step]:
    """Steps for the compiler's sake, which raise no estimate.

    A product may sum in another order once it is oriented or swapped.
    """
    compiler = self.estimator.compiler
    if not compiler.runs_eagerly:
      return [plan.Swap()] * (compiler.merges and self.chunk)
    stored = tuple(v.name for v in worth_storing(program, self.frame, compiler))
    return [*[plan.Store(stored)] * bool(stored),
            *[plan.Orient()] * self.chunk, plan.Tie()]

  def best(self, program: Program) -> Outcome:
    """The fastest plan found that fits, or else the smallest."""
    return self._tuned(self._explored(program))

  def _explored(self, program: Program) -> Outcome:
    start = self._outcome((), program)
    if self.chunk_depth or self.depth and self._fits(start):
      return self._leveled(start)  # A chunk was cut before it was made.
    # Even for free, some values are faster to make again than to keep.
    most = max(min(start.estimate.peak, self.room), 1)
    rich = Keeper(self.estimator, self.estimator.rent(self.frame, most) / most
                  ).whole(program, self.frame)
    found = min(start, self._outcome(*rich[:2]), key=self._rank)
    if self._fits(found):
      # Chunks may yet save rent, or a cut's barriers in a call.
      is_open = self.depth or rich.price and (
          len(program.ops) <= SHORT or found.seconds > start.seconds)
      if is_open and not self._fits(start) and self._rivals(
          chunked := self._chunks_alone(start), found):
        return chunked
      return found
    if found.seconds > self._too_slow:
      return found
    return self._shrunk(start, rich, found)

  @property
  def _too_slow(self) -> float:
    """Moves only add seconds, except that they may save the rent."""
    return self.to_beat + self.estimator.rent(self.frame, self.room)

  def _shrunk(self, start: Outcome, rich: Pick, richest: Outcome) -> Outcome:
    """For a program that is too large with even the ``rich`` cut."""
    program = start.program
    ways = {True: Keeper(self.estimator, math.inf).whole(program, self.frame)}
    if _has_nested_pairs(ways[True].steps):
      ways[False] = Keeper(self.estimator, math.inf, False).whole(
          program, self.frame)
    cuts = {nested: self._outcome(*kept[:2]) for nested, kept in ways.items()}
    # Chunks alone repeat nothing, and bound what else is tried. They wait until
    # a cut needs moves, as a rival bounds them in turn.
    alone = None
    if self.depth or not self._fits(cuts[True]):
      alone = self._chunks_alone(start)
      gain = start.estimate.peak - cuts[True].estimate.peak
      if self._rivals(alone, richest) or (
          self._fits(alone) and gain < self._worth(start)):
        return alone
    best, nested = min(((self._leveled(cut, alone), nested)
                        for nested, cut in cuts.items()),
                       key=lambda way: self._rank(way[0]))
    best, lean = min(best, alone or best, key=self._rank), ways[nested]
    if lean.steps and self._fits(best):
      best = self._bisected(start, lean, rich, nested, best, bool(alone))
    elif not alone:
      best = self._or_uncut(start, best)
    with contextlib.suppress(order.Cycle):
      for detour in self._detours(start, cuts[nested], best):
        best = min(best, self._leveled(detour, best), key=self._rank)
    return best

  def _uncut(self, start: Outcome, rival: Outcome | None = None) -> Outcome:
    chunked = self._leveled(start, rival, hasty=True)
    # A short program has time to try the widest chunk as a detour.
    if not self._fits(chunked) and SHORT < len(start.program.ops) <= LONG:
      with contextlib.suppress(order.Cycle):
        chunked = min([chunked, *self._widest(start)], key=self._rank)
    return chunked

  def _chunks_alone(self, start: Outcome) -> Outcome:
    chunked = self._uncut(start)
    is_hopeless = chunked.seconds > _HOPELESS * start.seconds
    return chunked if is_hopeless else self._tuned(chunked)

  def _or_uncut(self, start: Outcome, best: Outcome) -> Outcome:
    return min(best, self._uncut(start, best), key=self._rank)

  def _rivals(self, chunked: Outcome, cut: Outcome) -> bool:
    return self._fits(chunked) and chunked.seconds < cut.seconds * (
        1 + (_UNSEEN if self.depth else _CHEAP))

  def _bisected(self, start: Outcome, lean: Pick, rich: Pick, nested: bool,
                best: Outcome, has_tried_uncut: bool) -> Outcome:
    program = start.program
    is_long = len(program.ops) > SHORT
    levelings = _LEVELINGS / (2 if self.depth or is_long else 1)
    # Chunks can shrink what the layers work in, but hardly by more than this.
    working = min((best.estimate.peak - lean.nbytes) / 4, self.room / 4)
    chosen, middle, cut = lean, rich, self._outcome(*lean[:2])
    paid = {cut.estimate.peak: best.seconds - cut.seconds}
    least = _FREE  # Of the time. Each failure doubles the gain that is needed.
    for _ in range(_PRICES):
      cut = None if middle.nbytes > self.room + self.host_room - working else (
          self._outcome(*middle[:2]))
      if cut and not has_tried_uncut and not self._fits(cut):
        best, has_tried_uncut = self._or_uncut(start, best), True
      if not cut:
        rich = middle
      elif cut.seconds >= min(best.seconds, self.to_beat):
        lean = middle
      elif is_long and not self._fits(cut) and (
          cut.seconds > (1 - _CHEAP) * best.seconds):
        rich = middle
      else:
        outcome = cut
        if not self._fits(cut) and (
            cut.seconds + _likely_cost(cut, paid) < (1 - _FREE) * best.seconds):
          outcome = self._leveled(cut, best)
          paid[cut.estimate.peak] = (
              outcome if self._fits(outcome) else best).seconds - cut.seconds
        if is_better := self._rank(outcome) < self._rank(best):
          best, chosen = outcome, middle
        # If its moves cost more than a richer cut can win, try a leaner one.
        if is_better and (outcome.seconds - cut.seconds
                          <= middle.seconds - rich.seconds):
          lean, levelings = middle, levelings - 0.5 * (outcome is not cut)
        else:
          rich, levelings, least = middle, levelings - 1, 2 * least
      if levelings <= 0 or lean.seconds - rich.seconds <= least * best.seconds:
        break
      if not (middle := between(self.estimator, program, self.frame, nested,
                                lean, rich)):
        break
    # No price leads to a plan that skips a small gain to afford a larger one.
    idle = self.room - best.estimate.peak
    if idle > _IDLE * self.room and rich is not chosen and any(
        isinstance(step, plan.Pair) for step in best.steps):
      kept = Keeper(self.estimator, chosen.price, nested, idle).whole(
          program, self.frame)
      if (outcome := self._outcome(*kept[:2])).seconds < best.seconds:
        best = min(best, self._leveled(outcome, best), key=self._rank)
    return best if has_tried_uncut else self._or_uncut(start, best)

  def _leveled(self, outcome: Outcome, rival: Outcome | None = None,
               hasty: bool = False) -> Outcome:
    """Gives up once it is slower than a ``rival`` that fits.

    If ``hasty``, it also gives up after a move that gains little.
    """
    best = outcome
    for _ in range(_MAX_MOVES):
      slowest = min([self.deadline, self._too_slow * (1 if hasty else _LEAD),
                     *(other.seconds for other in (rival, best)
                       if other and self._fits(other))])
      if self._fits(outcome) or outcome.seconds > slowest or not (
          moves := self._moves(outcome, slowest - outcome.seconds, hasty)):
        break
      excess = outcome.estimate.peak - self.room
      outcome, best = moves[0], min([best, *moves], key=self._rank)
      if hasty and outcome.estimate.peak - self.room > excess / 2:
        break
    return best

  def _moves(self, outcome: Outcome, slack: float, hasty: bool
             ) -> list[Outcome]:
    """Cheapest for each byte first. Later kinds are tried if need be."""
    program, estimate = outcome.program, outcome.estimate
    at = int(estimate.used.argmax())
    live = [b for b in estimate.live(at) if b.value in program.producers
            and b.nbytes >= self._worth(outcome) / 8]
    scans = list(dict.fromkeys(
        op for b in live
        if (op := program.producers[b.value]).primitive == "scan"
        and b.value in op.stacks))
    chunks = [self._chunks(outcome, slack)]
    in_vain = not hasty and self.helped[-_IN_VAIN:] == [False] * _IN_VAIN
    # To search a long call is a second search of the whole step.
    enters = not hasty or all(len(body.ops) <= LONG for op in
                              program.ops[at:at + 1] for body in op.bodies)
    # With each kind, the share of the time for which an earlier move will do.
    kinds = [(math.inf, [*chunks * (not in_vain),
                         self._joins(outcome, scans[:2], not hasty),
                         self._finer(outcome, at)]),
             (_FREE, [*[self._inside(outcome, at, slack)] * enters,
                      self._offloads(outcome, at)])]
    # These repeat work, as a leaner cut would. A chunk gets no other cut.
    if not hasty and (slack > outcome.seconds or self.chunk_depth):
      kinds += [(_CHEAP, [self._checkpoints(outcome, scans),
                          self._cuts(outcome, at, live)]),
                (_CHEAP, chunks * in_vain)]
    prices: dict[Outcome, float] = {}
    for enough, moves in kinds:
      if any(new.seconds <= (1 + enough) * outcome.seconds for new in prices):
        break
      for move in moves:
        with contextlib.suppress(order.Cycle):
          prices.update((new, price) for new in move
                        if (price := self._price(outcome, new)) < math.inf)
    return sorted(prices, key=lambda new: (prices[new], new.seconds))

  def _inside(self, outcome: Outcome, at: int, slack: float
              ) -> Iterator[Outcome]:
    program, estimate = outcome.program, outcome.estimate
    if self.depth >= _MAX_DEPTH or not program.ops or (
        not program.ops[at].bodies or estimate.inner[at] < min(
            2 * self._worth(outcome), estimate.peak - self.room)):
      return
    look = lambda op: (op.primitive, [v.shape for v in op.outputs])
    # A call that was planned for more room is planned anew, not twice over.
    earlier = {step.call: j for j, step in enumerate(outcome.steps)
               if isinstance(step, plan.Inside)
               and plan.Join(step.call) not in outcome.steps[j:]}
    steps, ops = list(outcome.steps), list(program.ops)
    for i, op in enumerate(program.ops):
      if estimate.used[i] > self.room and look(op) == look(program.ops[at]):
        j = earlier.get(op.name, len(steps))
        bodies = (self._after(outcome.steps[:j]).op_named[op.name].bodies
                  if op.name in earlier else op.bodies)
        found = [self._within(outcome, i, k, slack)._in_body(body)
                 for k, body in enumerate(bodies)]
        if any(f.steps for f in found):
          steps[j:j + 1] = [plan.Inside(op.name, tuple(f.steps for f in found))]
          ops[i] = op.replace(bodies=[f.program for f in found])
    if tuple(steps[:len(outcome.steps)]) != outcome.steps:
      yield from filter(None, [self._amended(steps)])
    elif len(steps) > len(outcome.steps):
      yield self._outcome(tuple(steps), program.with_ops(ops))

  def _within(self, outcome: Outcome, at: int, body: int, slack: float
              ) -> Search:
    op, estimate = outcome.program.ops[at], outcome.estimate
    inner = self.estimator.bodies(op)
    room = self.room - int(estimate.used[at] - max(e.peak for e in inner))
    return dataclasses.replace(
        self, frame=frame_of(op, body), depth=self.depth + 1,
        # If the rest alone is too much, stop where more would gain little.
        room=room if room > 0 else max(self.room // 8, -room // 32),
        host_room=max(self.host_room - estimate.host_bytes, 0),
        chunk_depth=self.chunk_depth + bool(op.params.get("purpose")),
        grain=self._worth(outcome), to_beat=math.inf, helped=[],
        deadline=inner[body].seconds.total + slack / max(op.trips[body], 1))

  def _in_body(self, body: Program) -> Outcome:
    known = self.exhausted.get(body)
    if known and not self._fits(known):
      return known
    found = self.best(body)
    if not self._fits(found) and math.isinf(self.deadline):
      self.exhausted[body] = found
    return found


def _likely_cost(cut: Outcome, paid: dict[int, float]) -> float:
  """The least seconds of its moves, by those ``paid`` from other peaks."""
  peak = cut.estimate.peak
  near = [cost for p, cost in paid.items() if abs(p - peak) <= _NEAR * peak]
  lower = max((p for p in paid if p <= peak), default=0)
  return max(min(near, default=_LUCK * paid.get(lower, 0)), 0)


def _has_nested_pairs(steps: plan.Steps) -> bool:
  return any(isinstance(inner, plan.Pair) for step in steps
             if isinstance(step, plan.Pair) for body in step.bodies
             for inner in body)
