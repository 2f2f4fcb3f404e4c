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

"""The policy of one segment of a plan.

A segment calls jaxprs that other segments call too, with other fates. Each is
split into its primal and its linear part before anything is marked, so the
linear part is the same jaxpr for all of them, and is transposed once.
"""

from __future__ import annotations

import dataclasses
import itertools

import numpy as np

from jax._src import core
from jax._src.interpreters import partial_eval as pe
from jax._src.remat import policies
from jax._src.remat.apply import saving
from jax._src.remat.ir import jaxprs
from jax._src.remat.model import problem
from jax._src.remat.model.graph import Graph
from jax._src.remat.plan import segments
from jax._src.remat.plan import tradeoff
from jax._src.remat.plan.plan import Fates
from jax._src.remat.solve import solver
from jax._src.util import (
    merge_lists, partition_list, split_list, subs_list, weakref_lru_cache)


@dataclasses.dataclass(frozen=True, repr=False)
class SegmentPolicy(saving.WholePolicy):
  fates: Fates

  def before_split(self, jaxpr: core.Jaxpr, unknowns: tuple[bool, ...]
                   ) -> tuple[core.Jaxpr, policies.PolicyFn]:
    return _marked(jaxpr, unknowns, self.fates), saving.KEEP_MARKED

  def __repr__(self) -> str:
    return f"<a segment that saves {self.fates.saved_bytes} bytes>"


@weakref_lru_cache
def _marked(jaxpr: core.Jaxpr, unknowns: tuple[bool, ...], fates: Fates
            ) -> core.Jaxpr:
  tangents = set(itertools.compress(jaxpr.invars, unknowns))
  eqns = []
  for eqn in jaxpr.eqns:
    unknowns_in = segments.mask(eqn.invars, tangents)
    unknowns_out = [any(unknowns_in)] * len(eqn.outvars)
    if eqn.primitive is core.eval_jaxpr_p:
      body, unknowns_out = _linear_last(eqn.params["call_jaxpr"], unknowns_in)
      if fates.saved or body.effects:
        body = _marked_call(body, unknowns_in, fates)
      eqn = jaxprs.with_bodies(eqn, [body])
    tangents.update(itertools.compress(eqn.outvars, unknowns_out))
    eqns.append(eqn)
  return jaxpr.replace(eqns=eqns)


@weakref_lru_cache
def _marked_call(jaxpr: core.Jaxpr, unknowns: tuple[bool, ...], fates: Fates
                 ) -> core.Jaxpr:
  graph = Graph(jaxpr)
  if tradeoff.program(graph, len(fates.program)) == fates.program:
    first = len(graph.inputs)
    return saving.marked(graph, {first + x for x in fates.saved},
                         {first + x for x in fates.offloaded})
  # A higher derivative is another program, and gets as many bytes.
  cut = solver.solve(
      problem.build(graph, problem.backward_values(graph, unknowns), fates.cost,
                    graph.outputs), fates.saved_bytes, window=0)
  return saving.marked(graph, set(np.flatnonzero(cut.saved).tolist()))


class _Inputs(frozenset[core.Var]):
  """Partial evaluation has nothing to do if just these inputs are unknown.

  A transformation that would undo that, such as a JVP, also makes new inputs.
  """

  def __repr__(self) -> str:
    return f"<{len(self)} inputs>"


@weakref_lru_cache
def _linear_last(jaxpr: core.Jaxpr, unknowns: tuple[bool, ...]
                 ) -> tuple[core.Jaxpr, list[bool]]:
  """``jaxpr`` as two calls, and which of its results are unknown."""
  primal, linear, unknowns_out, res_avals, forwarded = (
      pe.partial_eval_jaxpr_nounits_fwd(jaxpr, unknowns, False))
  if jaxpr.effects or jaxpr.consts:  # A ref cannot pass between calls.
    return jaxpr.replace(), unknowns_out
  primals, tangents = partition_list(unknowns, jaxpr.invars)
  def call(body: core.Jaxpr, invars: list[core.Var]) -> core.JaxprEqn:
    linear_in = _Inputs(itertools.compress(
        body.invars, segments.mask(invars, set(tangents))))
    return core.new_jaxpr_eqn(
        invars, [core.Var(a) for a in body.out_avals], core.eval_jaxpr_p,
        dict(call_jaxpr=body, split_for=linear_in), core.no_effects)
  first = call(primal, primals)
  results, residuals = split_list(first.outvars,
                                  [len(first.outvars) - len(res_avals)])
  second = call(linear, [*subs_list(forwarded, primals, residuals), *tangents])
  outvars = merge_lists(unknowns_out, results, second.outvars)
  return jaxpr.replace(eqns=[first, second], outvars=outvars), unknowns_out
