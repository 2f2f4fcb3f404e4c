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

"""Guesses whether a step fits as it was written.

Only the compiler knows how much it fuses, so it is asked if there is any doubt.
But a step that is sure to be too large would cost a compilation for nothing.
"""

from __future__ import annotations

from jax._src.remat.compiler import fusion
from jax._src.remat.fit.lessons import Lessons
from jax._src.remat.fit.subject import Subject
from jax._src.remat.search.estimate import Estimator

_DOUBT = 1.3  # How far above the room a lower bound may be, and yet be wrong.
_DRIFT = 1.1  # And a figure that another signature has corrected.
_MISJUDGED = 2  # The largest values of a peak, which may never be stored.


def may_fit(step: Subject, estimator: Estimator, room: int, earlier: Lessons
            ) -> bool:
  room = max(room, 0)
  if lower_bound(step, estimator) > _DOUBT * room:
    return False
  if earlier.written:
    # The error of a far smaller signature may be that of a few small values.
    error = min(earlier.written, estimator.compiler.margin)
    return error * estimator(step.program, step.frame).peak <= _DRIFT * room
  sizes, error = _at_peak(step, estimator), earlier.planned
  likely = error * sum(sizes) / _DOUBT if error else sum(sizes[_MISJUDGED:])
  return likely <= room


def lower_bound(step: Subject, estimator: Estimator) -> int:
  """Its temporaries, under a compiler that fuses all that any might."""
  return sum(_at_peak(step, Estimator(estimator.target, None, fusion.IDEAL)))


def _at_peak(step: Subject, estimator: Estimator) -> list[int]:
  """Sizes, largest first, but for those that could lie where a result will."""
  estimate = estimator(step.program, step.frame)
  at = int(estimate.used.argmax())
  places, left = sorted(v.nbytes for v in step.fresh_results), []
  for nbytes in sorted([int(estimate.inner[at]),
                        *(b.nbytes for b in estimate.live(at))], reverse=True):
    if places and nbytes <= places[-1]:
      places.pop()
    else:
      left.append(nbytes)
  return left
