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

"""Follows axes through calls, and evaluates a jaxpr on slices along one.

Dimensions that an axis of some equation ties together form a group. A group is
an axis of the call if every equation that meets it has one axis for it, and
none sums over it. A custom derivative rule counts as one more body, since it
may mix rows where its function does not.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
import math
from typing import Any, NamedTuple

import numpy as np

from jax._src import core
from jax._src import custom_derivatives
from jax._src import dtypes
from jax._src import flattree as ft
from jax._src import source_info_util
from jax._src.interpreters import partial_eval as pe
from jax._src.remat.ir import axes
from jax._src.remat.ir import calls
from jax._src.remat.ir import jaxprs
from jax._src.remat.ir.axes import Axis, shape
from jax._src.util import split_list

Length = Callable[[int], int]  # From a dimension's whole length to a slice's.

_RULE_DEPTH = 2  # A rule usually calls its own function, so there is no end.


class _Body(NamedTuple):
  jaxpr: core.Jaxpr
  # For each input and then each output: which of the equation's operands and
  # results it is, and how many leading dimensions of that it lacks.
  ports: list[tuple[int, int]]


def of(eqn: core.JaxprEqn, rule_depth: int = _RULE_DEPTH) -> list[Axis]:
  """The axes of any equation."""
  eqn = pe.as_policies_see(eqn)
  if not all(isinstance(e, core.NamedAxisEffect) for e in eqn.effects):
    return []
  if eqn.primitive is custom_derivatives.custom_jvp_call_p:
    return _groups(eqn, _custom_jvp_bodies(eqn, rule_depth), rule_depth - 1)
  if not (bodies := jaxprs.bodies(eqn)):
    return axes.of(eqn)
  call, n = calls.of(eqn), len(eqn.invars)
  if call.context or jaxprs.has_placement(eqn):
    return []
  ports = [(i, 0) for i in range(call.leading, n + len(eqn.outvars))]
  tied = []
  if call.loop:
    consts, carry = call.loop(eqn.params)
    ports = [(i, int(consts + carry <= i < n or i >= n + carry))
             for i, _ in ports]
    tied = [(consts + i, n + i) for i in range(carry)]
  return _groups(eqn, [_Body(b, ports) for b in bodies], rule_depth, tied)


def _custom_jvp_bodies(eqn: core.JaxprEqn, rule_depth: int) -> list[_Body]:
  params, n = eqn.params, len(eqn.invars)
  if params["symbolic_zeros"] or params["num_consts"]:
    return []
  ins, outs = split_list([(i, 0) for i in range(n + len(eqn.outvars))], [n])
  primal = _Body(params["call_jaxpr"], ins + outs)
  if not rule_depth:
    return [primal]
  try:
    rule, consts, zeros = params["jvp_jaxpr_fun"].call_wrapped(*[False] * n)
  except Exception:
    return []  # If the rule is really needed, differentiating raises it again.
  if any(zeros) or any(isinstance(c, core.Tracer) for c in consts):
    return []
  if len(rule.invars) > 2 * n:
    rule = rule.with_consts(consts)
  return [primal, _Body(rule, 2 * ins + 2 * outs)]


def _groups(eqn: core.JaxprEqn, bodies: Sequence[_Body], rule_depth: int,
            tied: Sequence[tuple[int, int]] = ()) -> list[Axis]:
  if not bodies:
    return []
  from scipy.cluster.hierarchy import DisjointSet  # Slow to import.
  outer = [*eqn.invars, *eqn.outvars]
  groups, spoiled = DisjointSet(), set()
  lengths: dict[Hashable, int] = {}
  def node(owner: Hashable, x: core.Atom, d: int) -> Hashable:
    groups.add(key := (owner, d))
    lengths[key] = shape(x)[d]
    if isinstance(x, core.Literal):
      spoiled.add(key)
    return key
  inner = lambda b, x, d: node((b, id(x)), x, d)

  for i, j in tied:
    for d in range(len(shape(outer[i]))):
      groups.merge(node(i, outer[i], d), node(j, outer[j], d))
  members = []
  for b, (jaxpr, ports) in enumerate(bodies):
    for x, (i, lacks) in zip([*jaxpr.invars, *jaxpr.outvars], ports):
      for d in range(len(shape(x))):
        groups.merge(inner(b, x, d), node(i, outer[i], d + lacks))
    spoiled.update(inner(b, v, d) for v in jaxpr.constvars
                   for d in range(len(shape(v))))
    for k, e in enumerate(jaxpr.eqns):
      values = [*e.invars, *e.outvars]
      uncovered = {(p, d) for p, x in enumerate(values)
                   for d in range(len(shape(x)))}
      for axis in of(e, rule_depth):
        if not axis.summed:
          places = [(p, d) for p, d in enumerate(axis.operands + axis.results)
                    if d is not None]
          uncovered.difference_update(places)
          first, *rest = (inner(b, values[p], d) for p, d in places)
          for other in rest:
            groups.merge(first, other)
          members.append((first, b, k, axis))
      spoiled.update(inner(b, values[p], d) for p, d in uncovered)

  inside = collections.defaultdict(list)
  for first, *member in members:
    inside[groups[first]].append(member)
  found, seen = [], set()
  for port in range(len(eqn.invars), len(outer)):
    for d in range(len(shape(outer[port]))):
      if (port, d) not in groups or (root := groups[port, d]) in seen:
        continue
      seen.add(root)
      group = groups.subset(root)
      dims = dict(group)
      if len(dims) < len(group) or not spoiled.isdisjoint(group):
        continue
      operands, results = split_list(
          [dims.get(i) for i in range(len(outer))], [len(eqn.invars)])
      found.append(Axis(
          tuple(operands), tuple(results),
          tuple({k: axis for owner, k, axis in inside[root] if owner == b}
                for b in range(len(bodies))),
          math.gcd(*map(lengths.__getitem__, group),
                   *(axis.units for *_, axis in inside[root]))))
  return found


def sliced_aval(aval: Any, dim: int | None, length: Length) -> Any:
  if dim is None:
    return aval
  return aval.update(shape=tuple(length(n) if d == dim else n
                                 for d, n in enumerate(aval.shape)))


def evaluate(jaxpr: core.Jaxpr, along: Mapping[int, Axis], length: Length,
             *args: Any) -> list[Any]:
  """Runs ``jaxpr`` on slices. ``along`` has the axis of each equation in it."""
  env = dict(zip(jaxpr.all_invars, [*jaxpr.consts, *args], strict=True))
  read = lambda x: x.val if isinstance(x, core.Literal) else env[x]
  for i, eqn in enumerate(map(pe.as_policies_see, jaxpr.eqns)):
    scope = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with (source_info_util.user_context(eqn.source_info.traceback,
                                        name_stack=scope), eqn.ctx.manager):
      outs = _apply(eqn, along.get(i), length, [read(x) for x in eqn.invars])
    env.update(zip(eqn.outvars, outs))
  return [read(x) for x in jaxpr.outvars]


def trace(f: Callable, avals: Sequence[Any], like: core.Jaxpr) -> core.Jaxpr:
  return pe.trace_to_jaxpr_nocache(f, ft.flatten_args(*avals),
                                   like.debug_info.with_unknown_names())[0]


def widened(dtype: Any) -> Any:
  """The type in which to add up many values of this one."""
  narrow = dtypes.issubdtype(dtype, np.floating) and dtype.itemsize < 4
  return np.dtype(np.float32) if narrow else dtype


def _apply(eqn: core.JaxprEqn, axis: Axis | None, length: Length,
           args: list[Any]) -> list[Any]:
  prim, params = eqn.primitive, eqn.params
  if axis and prim is custom_derivatives.custom_jvp_call_p:
    return _custom_jvp(eqn, axis, length)(*args)
  if axis and axis.inner:
    dims = axis.operands[calls.of(eqn).leading:]
    def sliced(body: core.Jaxpr, along: Mapping[int, Axis]) -> core.Jaxpr:
      avals = [  # A loop's body gets one row of some operands.
          sliced_aval(v.aval, d if d is None else
                      d + len(shape(v)) - len(shape(x)), length)
          for v, x, d in zip(body.invars, jaxprs.operands(eqn), dims)]
      return trace(partial(evaluate, body, along, length), avals, body)
    params = jaxprs.with_bodies(
        eqn, list(map(sliced, jaxprs.bodies(eqn), axis.inner))).params
  elif axis:
    params = axes.sliced_params(eqn, axis, length)
    if axis.summed:  # Partial sums are not rounded.
      dtype = widened(eqn.outvars[0].aval.dtype)  # type: ignore
      if "preferred_element_type" in params:
        params["preferred_element_type"] = dtype
      elif dtype != args[0].dtype:
        args = [args[0].astype(dtype)]
  outs = prim.bind(*args, **prim.get_bind_params(params))
  return outs if prim.multiple_results else [outs]


def _custom_jvp(eqn: core.JaxprEqn, axis: Axis, length: Length) -> Callable:
  @custom_derivatives.custom_jvp
  def sliced(*args: Any) -> list[Any]:
    return evaluate(eqn.params["call_jaxpr"], axis.inner[0], length, *args)

  @sliced.defjvp
  def sliced_jvp(primals: Any, tangents: Any) -> Any:
    checked = axis if len(axis.inner) > 1 else next(
        (a for a in of(eqn) if a[:2] == axis[:2]), None)
    if checked is None or checked.units % (axis.units or 1):
      raise NotImplementedError(
          "A higher derivative of a `custom_jvp` function mixes rows that the "
          "plan runs in chunks. Pass `chunk=False`.")
    _, rule = _custom_jvp_bodies(eqn, 1)
    outs = evaluate(rule.jaxpr, checked.inner[1], length, *primals, *tangents)
    return tuple(split_list(outs, [len(eqn.outvars)]))
  return sliced
