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

"""The options that run large values in chunks.

Within a run of links, each value over some limit gets a region, whose chunks
are recomputed one at a time. A few limits are tried, up to a share of the
budget. A region that ends in the loss is planned inside, as a function of its
own, for a few numbers of chunks.
"""

from __future__ import annotations

from collections.abc import Iterator
import functools
import itertools
import math
from typing import NamedTuple

from jax._src import core
from jax._src.remat.ir import call_axes
from jax._src.remat.ir import chunks
from jax._src.remat.ir.axes import Axis
from jax._src.remat.model import costs
from jax._src.remat.model.device import Device
from jax._src.remat.model.live import Live
from jax._src.remat.plan import inlining
from jax._src.remat.plan import plan
from jax._src.remat.plan import regions
from jax._src.remat.plan import segments
from jax._src.remat.plan.links import Links, Setting, Solved
from jax._src.remat.plan.nests import Nest
from jax._src.remat.plan.ways import (
    InSegment, OnItsOwn, Outcome, Search, recomputed_flops)
from jax._src.remat.solve import chain
from jax._src.source_info_util import NameStack

_MAX_SEEDS = 8  # The values in one run for which a region is looked for.
_MAX_RUN = 8
_MAX_PATHS = 16
_WORTH_IT = 1 / 4  # The share of the budget that a link must need by itself.


class _Rewritten(NamedTuple):
  body: core.Jaxpr
  device: Device
  chunked: tuple[plan.Chunked, ...]
  overhead: float


def _in_place_of(jaxpr: core.Jaxpr, found: regions.Found, prim: core.Primitive,
                 /, **params: object) -> core.Jaxpr:
  site = found.largest.sites[-1].replace(name_stack=NameStack())
  eqn = core.new_jaxpr_eqn(found.operands, found.results, prim, params,
                           found.region.jaxpr.effects, site)
  return jaxpr.replace(eqns=[*found.before, eqn, *found.after])


def _finder(solved: Solved, jaxpr: core.Jaxpr, device: Device
            ) -> regions.Finder:
  def axes_of(eqn: core.JaxprEqn) -> list[Axis]:
    operands = [(x.aval, isinstance(x, core.Literal)) for x in eqn.invars]
    return solved.once(("axes", solved.sharing.operation(eqn), *operands),
                       lambda: call_axes.of(eqn))
  return solved.once(("finder", jaxpr, device),
                     lambda: regions.Finder(jaxpr, device, axes_of))


def _rewrite(solved: Solved, body: core.Jaxpr, limit: int, device: Device
             ) -> _Rewritten | None:
  jaxpr = solved.once(("flat", body), lambda: regions.flattened(body))
  tried, made = set(), []
  overhead, sliced = 0., device
  for _ in range(_MAX_SEEDS):
    finder = _finder(solved, jaxpr, device)
    seeds = [v for v in finder.large(limit) if v not in tried]
    if not seeds:
      break
    if not (best := finder.around(seeds[0], limit)):
      tried.update(v for v in seeds if v.aval == seeds[0].aval
                   and not finder.is_product(v) or v is seeds[0])
      continue
    found, count = best
    tried.update(found.results)
    loop = call_axes.trace(
        functools.partial(chunks.recomputing, found.region, count),
        [x.aval for x in found.operands], jaxpr)
    jaxpr = _in_place_of(jaxpr, found, core.eval_jaxpr_p, call_jaxpr=loop)
    made.append(plan.Chunked(found.largest, found.axis,
                             found.region.count(count), False))
    overhead += regions.overhead(found, count, device)
    sliced = found.device(sliced, count)
  return _Rewritten(jaxpr, sliced, tuple(made), overhead) if made else None


def _runs(search: Search, links: Links, limit: float) -> list[range]:
  """Links that need much, joined wherever a large value passes between them."""
  def needs_much(i: int) -> bool:
    found = links.all[i].tradeoff
    return found is not None and (
        search.thorough
        or found.choices[0].peak.estimate > _WORTH_IT * search.peak_bytes)
  count = len(links.all)
  narrow = min(map(links.width, range(1, count)), default=0)
  edges = [i for i in range(count + 1)
           if i in (0, count) or links.all[i].nest or links.all[i - 1].nest
           or links.width(i) <= max(limit, 2 * narrow * (count > _MAX_RUN))]
  runs = [range(i, i + 1) for i in range(count)]
  runs += itertools.starmap(range, itertools.pairwise(edges))
  # These keep less between their links.
  runs += [range(count)] * links.setting.in_loop
  runs += [range(i, i + 2) for i in range(count - 1)] * search.thorough
  return [run for run in dict.fromkeys(runs) if 0 < len(run) <= _MAX_RUN
          and not any(links.all[i].nest for i in run)
          and any(map(needs_much, run))]


def in_segments(search: Search, links: Links
                ) -> Iterator[tuple[range, float, InSegment]]:
  """Runs of links with chunked regions, with each way's cost."""
  device, solved = links.device, search.solved
  # Powers of four, so that searches for nearby budgets solve the same pieces.
  top = 4 ** max(math.floor(math.log(max(search.peak_bytes, 1), 4)) - 1, 0)
  limits = [top >> i for i in (range(5) if search.thorough else (2, 4))]
  runs = _runs(search, links, limits[-1])
  least = [link.tradeoff.choices[0].peak.estimate if link.tradeoff else 0
           for link in links.all]  # Of each link alone.
  for run, (slices, call) in zip(runs, links.flat(runs)):
    # Slices smaller than what enters and leaves the run would gain little.
    floor = max([1, *(device.nbytes(x.aval)
                      for x in (*call.invars, *call.outvars)
                      if isinstance(x, core.Var) and x not in links.given)])
    seen = set()
    coarse = [max(top, 4 * floor)] * search.thorough
    for limit in sorted({max(n, floor) for n in [*coarse, *limits]}):
      new = solved.once(
          ("chunked", call.body, limit, device),
          functools.partial(_rewrite, solved, call.body, limit, device))
      if not new:
        continue
      layout = tuple((c.aval, c.axis, c.count) for c in new.chunked)
      if layout in seen:
        continue
      seen.add(layout)
      found = links.solve(
          call._replace(body=new.body, shape=(call.shape, limit, layout)),
          new.device)
      eqns = [*slices, call._replace(body=new.body).eqn(
          core.eval_jaxpr_p, call_jaxpr=new.body)]
      overhead = new.overhead * found.forward_cost / (found.default_cost or 1)
      for choice in found.choices:
        yield run, choice.cost + overhead, InSegment(
            choice, choice.flops, eqns=eqns, chunked=new.chunked)
      peak = found.choices[0].peak.estimate
      if len(run) == 1:
        least[run[0]] = min(least[run[0]], peak)
      elif peak > max(search.peak_bytes, *least[run.start:run.stop]):
        break  # Joining these links is of no use, and less so in larger chunks.


def with_accumulation(solved: Solved, jaxpr: core.Jaxpr, setting: Setting,
                      num_aux: int) -> list[core.Jaxpr]:
  """``jaxpr`` with a region that ends in its loss, for each such region."""
  if all(getattr(a, "shape", None) != () for a in jaxpr.out_avals):
    return []
  jaxpr = inlining.inlined(jaxpr, lambda eqn: segments.is_worth_inlining(eqn)
                           or any(getattr(v.aval, "shape", None) == ()
                                  for v in eqn.outvars))
  return [_in_place_of(jaxpr, found, segments.accumulation_p, found=_Ref(found))
          for found in _finder(solved, jaxpr, setting.device).ending_in_loss(
              setting.varied, num_aux)]


class _Ref:
  """Makes a parameter of what cannot be hashed."""

  def __init__(self, found: regions.Found) -> None:
    self.found = found


def of_accumulation(search: Search, eqn: core.JaxprEqn, outer: Setting) -> Nest:
  """``outer.given`` marks the operands whose gradients are counted outside."""
  found: regions.Found = eqn.params["found"].found
  region, device = found.region, outer.device
  setting = Setting(device, outer.varied, (True,) * len(outer.varied),
                    counts_gradients=True)
  held = []  # The sums of the gradients, and the operands in slices.
  for x, dim, varied, given in zip(found.operands, region.operands,
                                   outer.varied, outer.given):
    wide = x.aval.update(dtype=call_axes.widened(x.aval.dtype))  # type: ignore
    if varied and (dim is not None or not given or wide != x.aval):
      held.append(wide if dim is None else x.aval)
    held += [x.aval] * (dim is not None)
  held = [Live(a, device.nbytes(a), "sum of gradients", (eqn.source_info,))
          for a in held]
  held_bytes = sum(v.nbytes for v in held)
  weights = device.total(
      x for x, d, nz in zip(found.operands, region.operands, outer.varied)
      if nz and d is None)

  # What the region would need in one piece, if no product were recomputed.
  unlimited = search._replace(peak_bytes=math.inf, host_bytes=0, chunks=False,
                              thorough=False)
  whole = unlimited.chain(region.jaxpr,
                          setting._replace(counts_gradients=False))
  paths = chain.paths(whole.options, math.inf, limit=256)
  need = min(paths, key=lambda p: (recomputed_flops(p), p.peak)).peak
  room = max(search.peak_bytes - held_bytes - weights, 0)
  least = max((held_bytes + weights) / 8, 1)
  shares = (1, 1 / 4, 1 / 16) if any(
      map(segments.products_in, found.before)) else (0.95, 1 / 2)
  counts = {regions.chunk_count(need / max(room * share, least), region.units)
            for share in shares}

  in_users_unit = 1 if not search.solved.cost else whole.forward_cost / (
      sum(costs.eqn_cost(e, None) for e in region.jaxpr.eqns) or 1)

  def options(count: int) -> Iterator[chain.Option]:
    # More chunks here are cheaper than chunks inside that are recomputed.
    inner = search._replace(peak_bytes=max(search.peak_bytes - held_bytes, 0),
                            host_bytes=0, chunks=count == max(counts))
    sliced = setting._replace(device=found.device(device, count))
    chains = [inner.chain(_body(search, region, size), sliced)
              for size in region.sizes(count)]
    chunks = region.count(count)
    overhead = regions.overhead(found, chunks, device) * in_users_unit
    def describe(path: chain.Path, eqn: core.JaxprEqn) -> Outcome:
      plans = [chains[0].follow(path.options), *(
          c.follow(chain.paths(c.options, path.peak, 1)[-1].options)
          for c in chains[1:])]
      summary = plans[0].summary
      return Outcome(
          plan.Accumulation(eqn, region, count, tuple(plans)), held,
          [*held, *summary.live],
          [plan.Chunked(found.largest, found.axis, chunks, True),
           *summary.chunked])
    for path in chain.paths(chains[0].options, inner.peak_bytes, _MAX_PATHS):
      yield chain.Option(
          1, held_bytes, held_bytes + path.peak, chunks * path.cost + overhead,
          OnItsOwn(chunks * recomputed_flops(path),
                   functools.partial(describe, path)))
  return Nest([option for count in sorted(counts) for option in options(count)],
              whole.forward_cost, whole.forward_flops)


def _body(search: Search, region: chunks.Region, size: int) -> core.Jaxpr:
  return search.solved.once(("body", region, size), lambda: region.body(size))
