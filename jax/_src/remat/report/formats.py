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

"""The result of ``memory_report``, as data, as text and as HTML."""

from __future__ import annotations

import collections
from collections.abc import Hashable
import dataclasses
import html
import os
from typing import Any, NamedTuple

_MAX_ROWS = 12


@dataclasses.dataclass(frozen=True)
class Residual:
  """One array that is saved for the backward pass."""
  name: str | None  # From `checkpoint_name`.
  nbytes: int
  source: str
  aval: Any
  operation: str
  on_host: bool


@dataclasses.dataclass(frozen=True)
class Segment:
  """One block of recomputation in the backward pass."""
  source: str
  recomputed_flops: int  # Over all of its runs.
  runs: int


class _Row(NamedTuple):
  nbytes: int
  cells: tuple[str, ...]


def _scaled(amount: float, base: int, units: list[str]) -> str:
  power = max(i for i in range(len(units)) if amount >= base**i or not i)
  return f"{amount / base**power:.{min(power, 1)}f} {units[power]}"


def _bytes(n: int) -> str:
  return _scaled(n, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"])


def _flops(n: int) -> str:
  return _scaled(n, 1000, [f"{prefix}flop" for prefix in ("", *"kMGTPE")])


def _short(source: str) -> str:
  path, space, function = source.rpartition(" (")
  return os.path.basename(path) + space + function.rpartition("<locals>.")[2]


@dataclasses.dataclass(frozen=True, repr=False)
class MemoryReport:
  """Sizes are per device, and leave out the function's own arguments."""
  residuals: tuple[Residual, ...]  # Largest first.
  segments: tuple[Segment, ...]  # In the order of the backward pass.
  peak_bytes: int  # An estimate of the temporary memory.
  unused_names: tuple[Hashable, ...]  # Asked for by a policy, but never saved.

  @property
  def saved_bytes(self) -> int:
    return sum(r.nbytes for r in self.residuals if not r.on_host)

  @property
  def host_bytes(self) -> int:
    return sum(r.nbytes for r in self.residuals if r.on_host)

  @property
  def recomputed_flops(self) -> int:
    """Of matrix products, convolutions and fused attention."""
    return sum(segment.recomputed_flops for segment in self.segments)

  def _rows(self) -> list[_Row]:
    groups = collections.defaultdict(list)
    for r in self.residuals:
      value = r.operation if r.name is None else repr(r.name)
      groups[value, r.aval.str_short(short_dtypes=True),
             r.source].append(r.nbytes)
    ordered = sorted(groups.items(), key=lambda group: -sum(group[1]))
    if len(ordered) > _MAX_ROWS:
      rest = [n for _, sizes in ordered[_MAX_ROWS - 1:] for n in sizes]
      ordered[_MAX_ROWS - 1:] = [(("others", "", ""), rest)]
    return [_Row(sum(sizes), (_bytes(sum(sizes)), str(len(sizes)), value, aval,
                              _short(source)))
            for (value, aval, source), sizes in ordered]

  def _totals(self) -> list[tuple[str, str]]:
    count = sum(segment.runs for segment in self.segments)
    segments = f" in {count} segment{'s' * (count > 1)}" * bool(count)
    totals = [("Saved on device", _bytes(self.saved_bytes)),
              ("Saved on host", _bytes(self.host_bytes)),
              ("Recomputed", _flops(self.recomputed_flops) + segments),
              ("Estimated peak", _bytes(self.peak_bytes))]
    if self.unused_names:
      totals.append(("Names that saved nothing",
                     ", ".join(map(repr, self.unused_names))))
    return totals

  _HEADER = "Size", "Count", "Value", "Type", "Source"

  def __repr__(self) -> str:
    table = [self._HEADER, *(row.cells for row in self._rows())]
    widths = [max(map(len, column)) for column in zip(*table)]
    lines = ["  ".join(f"{cell:{'>' if i < 2 else '<'}{widths[i]}}"
                       for i, cell in enumerate(cells)).rstrip()
             for cells in table if self.residuals]
    return "\n".join([*lines, *(f"{k}: {v}" for k, v in self._totals())])

  def _repr_html_(self) -> str:
    def cell(text: str, right: bool = False, tag: str = "td", more: str = ""
             ) -> str:
      return (f'<{tag}{more} style="text-align:{"right" if right else "left"};'
              f'padding:2px 8px">{html.escape(text)}</{tag}>')
    def line(cells: tuple[str, ...], bar: str, tag: str) -> str:
      first, *rest = (cell(text, i < 2, tag) for i, text in enumerate(cells))
      bar = f'<{tag} style="width:120px">{bar}</{tag}>'
      return f"<tr>{first}{bar}{''.join(rest)}</tr>"
    rows = self._rows()
    largest = max((row.nbytes for row in rows), default=0) or 1
    bar = '<div style="background:#4c78a8;height:0.9em;width:{:.1%}"></div>'
    lines = [line(self._HEADER, "", "th")] * bool(rows)
    lines += [line(row.cells, bar.format(row.nbytes / largest), "td")
              for row in rows]
    lines += [f"""<tr>{cell(k, False, "th", ' colspan="2"')}"""
              f"""{cell(v, False, "td", ' colspan="4"')}</tr>"""
              for k, v in self._totals()]
    return f'<table style="border-collapse:collapse">{"".join(lines)}</table>'
