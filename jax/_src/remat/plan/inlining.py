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

"""Lays a function out flat, so that it can be cut in the best places."""

from __future__ import annotations

from collections.abc import Callable, Sequence
import itertools
from typing import Any

from jax._src import core
from jax._src import source_info_util
from jax._src.interpreters import partial_eval as pe
from jax._src.remat import policies
from jax._src.remat.ir import calls
from jax._src.remat.ir import jaxprs


def offloads(eqn: core.JaxprEqn) -> bool:
  """Whether ``eqn`` is a checkpoint that its author made to offload."""
  policy: Any = eqn.params["policy"] if eqn.primitive.name == "remat2" else None
  return policies.may_offload(policy or None) and any(
      isinstance(policies.ask(policy, pe.as_policies_see(e)), pe.Offloadable)
      for e in jaxprs.all_eqns(eqn.params["jaxpr"]))


def can_inline(eqn: core.JaxprEqn) -> bool:
  return (calls.of(eqn).inlines and not jaxprs.has_placement(eqn)
          and not eqn.params.get("differentiated") and not offloads(eqn))


def inlined(jaxpr: core.Jaxpr, wanted: Callable[[core.JaxprEqn], bool]
            ) -> core.Jaxpr:
  """``jaxpr`` with the bodies of the ``wanted`` calls in their place."""
  def opens(eqn: core.JaxprEqn) -> bool:
    return can_inline(eqn) and wanted(eqn)
  if not any(opens(pe.as_policies_see(eqn)) for eqn in jaxpr.eqns):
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
      if opens(eqn):
        outs = inline(jaxprs.bodies(eqn)[0], invars, source.name_stack)
      else:
        outs = [core.Var(v.aval) for v in eqn.outvars]
        effects = eqn.effects and core.subst_input_effects(eqn.effects, env)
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


def with_late_casts(jaxpr: core.Jaxpr, given: Sequence[bool]) -> core.Jaxpr:
  """Moves each cast of a weight to its first use, so that no cut keeps it."""
  weights = set(itertools.compress(jaxpr.invars, given))
  casts, eqns = {}, []
  for eqn in jaxpr.eqns:
    if eqn.primitive.name == "convert_element_type" and (
        isinstance(x := eqn.invars[0], core.Var) and x in weights):
      casts[eqn.outvars[0]] = eqn
      continue
    if casts:
      eqns += [casts.pop(x) for x in eqn.invars
               if isinstance(x, core.Var) and x in casts]
    eqns.append(eqn)
  return jaxpr.replace(eqns=[*eqns, *casts.values()])
