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

"""Which key each element of an array holds, and which keys are used up.

Every key gets a number when it is made. Operations that move keys move the
numbers, so reuse is simply a second draw from one number.

Where the program chooses, as in a ``cond``, each alternative has a *guard*: the
choices under which it holds. Draws whose guards exclude each other are no
reuse.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
import dataclasses
import functools
import itertools
import math
import threading
from typing import Any, NamedTuple

import numpy as np

Guard = dict[Hashable, int]

_MAX_ALTERNATIVES = 16

tick = itertools.count(1).__next__  # Orders draws, and the making of keys.


def compatible(a: Guard, b: Guard) -> bool:
  a, b = sorted((a, b), key=len)
  return all(b.get(choice, way) == way for choice, way in a.items())


class Draw(NamedTuple):
  guard: Guard
  site: Any
  time: int
  earlier: Draw | None = None  # Of the same key, under an excluding guard.

  def clash(self, guard: Guard) -> Draw | None:
    draw: Draw | None = self
    while draw and not compatible(draw.guard, guard):
      draw = draw.earlier
    return draw


class Reuse(Exception):
  def __init__(self, first: Draw, second: Draw, block: Block) -> None:
    self.first, self.second, self.block = first, second, block
    self.message = ""


class Block:
  """Keys that were made together, and so have consecutive numbers."""
  _next_number = 0
  _lock = threading.Lock()

  def __init__(self, size: int, picked_from: Block | None = None) -> None:
    with Block._lock:
      self.start = Block._next_number
      Block._next_number += max(size, 1)
    self.time = tick()
    self.draws: list[Draw | None] = [None]
    self.last_draw = np.zeros(size, np.int32)  # Indexes `draws`.
    # A key taken at an unknown index has a block of its own.
    self.picked_from = picked_from
    self.picked: Draw | None = None

  def drawn(self, at: np.ndarray, guard: Guard, since: int) -> np.ndarray:
    last = self.last_draw[at]
    draws = {i: self.draws[i] for i in np.unique(last)}
    return np.isin(last, [i for i, draw in draws.items()
                          if draw and draw.time > since and draw.clash(guard)])

  def draw(self, at: np.ndarray, new: Draw, undo: list[Callable]) -> None:
    last = self.last_draw[at]
    histories = np.unique(last) if last.any() else [0]
    candidates = [self.draws[i] for i in histories]
    # An unknown index is sure to hit a drawn key only if all keys are drawn.
    size = self.last_draw.size
    if self.picked and at.size >= size and np.unique(at).size == size:
      candidates.append(self.picked)
    if (source := self.picked_from) and source.last_draw[-1]:
      if source.last_draw.all():
        candidates.append(source.draws[source.last_draw[0]])
    for earlier in filter(None, candidates):
      if first := earlier.clash(new.guard):
        raise Reuse(first, new, source or self)
    if source:
      undo.append(functools.partial(setattr, source, "picked", source.picked))
      source.picked = new._replace(earlier=source.picked)
    undo.append(functools.partial(self.last_draw.__setitem__, at, last))
    self.last_draw[at] = len(self.draws) + np.searchsorted(histories, last)
    self.draws.extend(new._replace(earlier=self.draws[i]) for i in histories)


class Blocks:
  """The blocks that an array's numbers may lie in."""

  def __init__(self, blocks: Sequence[Block]) -> None:
    self.all = sorted(set(blocks), key=lambda block: block.start)
    self._starts = np.array([block.start for block in self.all])

  def locate(self, numbers: np.ndarray
             ) -> Iterator[tuple[Block, np.ndarray, Any]]:
    """Each block, the offsets in it, and their places in flat ``numbers``."""
    numbers = numbers.ravel()
    if not numbers.size:
      return
    if len(self.all) == 1:
      yield self.all[0], numbers - self.all[0].start, slice(None)
      return
    which = np.searchsorted(self._starts, numbers, side="right") - 1
    order = np.argsort(which, kind="stable")
    for group in np.split(order, np.flatnonzero(np.diff(which[order])) + 1):
      block = self.all[which[group[0]]]
      yield block, numbers[group] - block.start, group


class Alternative(NamedTuple):
  numbers: np.ndarray
  guard: Guard


@dataclasses.dataclass(eq=False)
class Keys:
  """An array of keys. The guards of its alternatives exclude each other."""
  alternatives: list[Alternative]
  blocks: Blocks
  may_repeat: bool = False
  # vmap broadcasts a key that its examples share, and then draws once.
  broadcast: bool = False
  # What was taken at each unknown index. None once one has been written to.
  picks: dict[Hashable, Keys] | None = dataclasses.field(default_factory=dict)

  @staticmethod
  def fresh(shape: Sequence[int], picked_from: Block | None = None) -> Keys:
    block = Block(size := math.prod(shape), picked_from)
    numbers = np.arange(block.start, block.start + size).reshape(shape)
    return Keys([Alternative(numbers, {})], Blocks([block]))

  @property
  def shape(self) -> tuple[int, ...]:
    return self.alternatives[0].numbers.shape

  def draw(self, guard: Guard, site: Any, undo: list[Callable]) -> None:
    for numbers, own in self.alternatives:
      if compatible(own, guard):
        new = Draw({**own, **guard}, site, tick())
        for block, at, _ in self.blocks.locate(numbers):
          block.draw(at, new, undo)
          if self.may_repeat and not self.broadcast and (
              np.unique(at).size < at.size):
            raise Reuse(new, new, block)

  def drawn(self, since: int = 0) -> np.ndarray:
    """Whether each element may have been drawn from."""
    mask = np.zeros(math.prod(self.shape), bool)
    for numbers, own in self.alternatives:
      for block, at, where in self.blocks.locate(numbers):
        mask[where] |= block.drawn(at, own, since)
    return mask.reshape(self.shape)

  def under(self, guard: Guard) -> Keys:
    return dataclasses.replace(self, alternatives=[
        Alternative(numbers, {**own, **guard})
        for numbers, own in self.alternatives
        if compatible(own, guard)] or self.alternatives)

  def pick(self, index: Hashable, shape: Sequence[int]) -> Keys:
    """The keys at an unknown index, taken to differ from those at any other."""
    if self.picks is None:
      return Keys.fresh(shape)
    if index not in self.picks:
      block, *others = self.blocks.all
      whole = not others and 0 < block.last_draw.size <= math.prod(self.shape)
      self.picks[index] = Keys.fresh(shape, block if whole else None)
    return self.picks[index].under(self.alternatives[0].guard
                                   if len(self.alternatives) == 1 else {})


def move(f: Callable[..., np.ndarray], *operands: Keys, repeats: bool = False,
         broadcasts: bool = False) -> Keys:
  """The keys that ``f``, a NumPy function that only moves elements, returns."""
  widest = max(operands, key=lambda keys: len(keys.alternatives))
  alternatives = []
  for i, (_, own) in enumerate(widest.alternatives):
    chosen = [keys.alternatives[min(i, len(keys.alternatives) - 1)]
              for keys in operands]
    guard = {k: v for _, g in chosen for k, v in g.items()} | own
    alternatives.append(
        Alternative(np.asarray(f(*(numbers for numbers, _ in chosen))), guard))
  return _combined(alternatives, operands, repeats or len(operands) > 1,
                   broadcasts)


def _combined(alternatives: list[Alternative], operands: Sequence[Keys],
              repeats: bool, broadcasts: bool) -> Keys:
  blocks, *others = {id(keys.blocks): keys.blocks for keys in operands}.values()
  if others:
    blocks = Blocks([b for group in (blocks, *others) for b in group.all])
  return Keys(alternatives, blocks,
              repeats or any(keys.may_repeat for keys in operands),
              broadcasts or any(keys.broadcast for keys in operands),
              None if any(keys.picks is None for keys in operands) else {})


def choose(choice: Hashable, ways: Sequence[Keys], site: Any) -> Keys:
  """The keys of whichever way ``choice`` goes."""
  if all(keys is ways[0] for keys in ways):
    return ways[0]
  alternatives = [
      Alternative(numbers, {**own, choice: i}) for i, keys in enumerate(ways)
      for numbers, own in keys.alternatives if own.get(choice, i) == i]
  keys = _combined(alternatives or ways[0].alternatives, ways, False, False)
  if len(alternatives) <= _MAX_ALTERNATIVES:
    return keys
  # To stay linear, forget which keys these may be, but not that some are drawn.
  merged, drawn = Keys.fresh(keys.shape), keys.drawn()
  move(lambda numbers: numbers[drawn], merged).draw({}, site, [])
  return merged
