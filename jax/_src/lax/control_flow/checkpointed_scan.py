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

"""``scan(..., checkpoints=n)``: differentiating a scan in bounded memory.

The primitive has the parameters of ``scan_p`` plus ``checkpoints``, and is a
plain scan to everything but reverse mode. There it stores ``n`` carries, and
recomputes the others by the schedule in ``binomial.py``.

A body with effects cannot be replayed, and is refused in reverse mode.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
import operator
from typing import Any

from jax._src import ad_util
from jax._src import api
from jax._src import core
from jax._src import dispatch
from jax._src import source_info_util
from jax._src import traceback_util
from jax._src.interpreters import ad
from jax._src.interpreters import batching
from jax._src.interpreters import mlir
from jax._src.interpreters import partial_eval as pe
from jax._src.lax.control_flow import loops
from jax._src.lax.control_flow.binomial import Schedule
from jax._src.lax.control_flow.binomial_sweeps import (
    Sweeps, Values, recomputing)
from jax._src.state import discharge
from jax._src.util import (merge_lists, partition_list, safe_map as map,
                           safe_zip as zip, split_list)

source_info_util.register_exclusion(__file__)
traceback_util.register_exclusion(__file__)

MAX_ACTIONS = 2**31 - 1

Params = dict[str, Any]

checkpointed_scan_p = core.Primitive("checkpointed_scan")
checkpointed_scan_p.multiple_results = True
checkpointed_scan_p.skip_canonicalization = True


def checked_count(checkpoints: Any) -> int:
  message = ("The `checkpoints` argument to `scan` must be None or a concrete, "
             f"positive integer, but got {checkpoints!r}.")
  try:
    count = operator.index(checkpoints)
  except TypeError:
    raise TypeError(message) from None
  if count < 1 or isinstance(checkpoints, bool):
    raise ValueError(message)
  return count


def bind(*args: Any, checkpoints: int, **params: Any) -> Values:
  if not core.is_constant_dim(params["length"]):
    raise ValueError("`scan` with `checkpoints` needs a constant length, but "
                     f"got {params['length']}.")
  if not params["length"]:
    return loops.scan_p.bind(*args, **params)
  return checkpointed_scan_p.bind(*args, checkpoints=checkpoints, **params)


class _KeepCheckpoints(core.Trace):
  """Turns the plain scan that one of its rules binds back into ours."""

  def __init__(self, parent: core.Trace, checkpoints: int) -> None:
    super().__init__()
    self.parent, self.checkpoints = parent, checkpoints
    self.requires_low = parent.requires_low

  def stage_value(self, val: Any) -> Any:
    return self.parent.stage_value(val)

  def process_primitive(self, primitive: core.Primitive, tracers: Any,
                        params: Params, /) -> Any:
    with core.set_current_trace(self.parent):
      if primitive is loops.scan_p:
        return bind(*tracers, checkpoints=self.checkpoints, **params)
      return primitive.bind(*tracers, **params)


def like_scan(rule: Callable) -> Callable:
  """Our version of one of ``scan_p``'s rules that binds it again."""
  def ours(*args: Any, checkpoints: int, **params: Any) -> Any:
    with (core.take_current_trace() as parent,
          core.set_current_trace(_KeepCheckpoints(parent, checkpoints))):
      return rule(*args, **params)
  return ours


def _as_scan(rule: Callable) -> Callable:
  return lambda *args, checkpoints, **params: rule(*args, **params)


checkpointed_scan_p.def_impl(
    _as_scan(partial(dispatch.apply_primitive, loops.scan_p)))
checkpointed_scan_p.def_effectful_abstract_eval(
    _as_scan(loops._scan_abstract_eval))
checkpointed_scan_p.is_effectful = loops.scan_p.is_effectful
checkpointed_scan_p.is_high = loops.scan_p.is_high
checkpointed_scan_p.to_lojax = like_scan(loops._scan_to_lojax)
core.custom_typechecks[checkpointed_scan_p] = _as_scan(
    core.custom_typechecks[loops.scan_p])
mlir.register_lowering(
    checkpointed_scan_p, _as_scan(mlir._lowerings[loops.scan_p].rule))
core.decompose_partition_rules[checkpointed_scan_p] = _as_scan(
    core.decompose_partition_rules[loops.scan_p])
ad.primitive_jvps[checkpointed_scan_p] = like_scan(loops._scan_jvp)
batching.fancy_primitive_batchers[checkpointed_scan_p] = like_scan(
    loops._scan_batching_rule)
discharge.register_discharge_rule(checkpointed_scan_p)(
    like_scan(loops._scan_state_discharge_rule))
pe.dce_rules[checkpointed_scan_p] = loops._scan_dce_rule


def _groups(params: Params, xs: Sequence[Any]) -> list[Values]:
  """The constants, carry and scanned inputs among ``xs``."""
  return map(list, params["ft_in"].update(xs).unpack())


def _select(mask: Sequence[bool], xs: Sequence[Any]) -> Values:
  return partition_list(mask, xs)[1]


def _check_replayable(body: core.Jaxpr) -> None:
  harmless = core.NamedAxisEffect, core.InternalMutableArrayEffect
  if effects := {e for e in body.effects if not isinstance(e, harmless)}:
    raise NotImplementedError(
        "Differentiating `scan` with `checkpoints` runs its body again, so the "
        "body can have no effects and use no outside refs, but it has "
        f"{effects}. Return such values as outputs, or drop `checkpoints`.")


def _propagate(params: Params, mask: Sequence[bool],
               through_body: Callable[[list[bool], list[bool]], Sequence[bool]]
               ) -> tuple[list[bool], list[bool]]:
  """The inputs and outputs that come to depend on those in ``mask``."""
  if any(mask):
    _check_replayable(params["jaxpr"])
  consts, carry, xs = _groups(params, mask)
  num_ys = len(params["jaxpr"].outvars) - len(carry)
  while True:
    out = list(through_body(consts + carry + xs, carry + [False] * num_ys))
    if out[:len(carry)] == carry:
      return consts + carry + xs, out
    carry = out[:len(carry)]


def _sweeps(params: Params) -> Sweeps:
  schedule = Schedule(params["length"], params["checkpoints"])
  if schedule.num_actions > MAX_ACTIONS:
    raise ValueError(
        f"Differentiating {params['length']:,} steps with `checkpoints="
        f"{params['checkpoints']}` would run the body {schedule.num_actions:,} "
        f"more times, and the limit is {MAX_ACTIONS:,}. Raise `checkpoints`.")
  return Sweeps(schedule, params["checkpoints"], params["reverse"],
                params["unroll"])


def _stepper(body: core.Jaxpr, consts: Values) -> Callable:
  return lambda state, x: split_list(
      core.jaxpr_as_fun(body)(*consts, *state, *x), [len(state)])


def _accumulate(params: Params, linear: Sequence[bool], accums: Sequence[Any],
                cts: Sequence[Any], backward: Callable,
                transpose: Callable[[Values, Values, Values], Values]) -> None:
  """Runs ``backward``, given the step's transpose in its ``linear`` inputs."""
  num_consts, num_carry, _ = (g.count(True) for g in _groups(params, linear))
  const_avals, _, x_avals = split_list(
      [x.aval if isinstance(x, ad.GradAccum) else None for x in accums],
      [num_consts, num_carry])
  ct_carry, ct_ys = split_list(cts, [num_carry])
  # The cotangent of an unused output stays one row of zeros, and not a stack.
  zero = [type(ct) is ad_util.Zero for ct in ct_ys]
  given, absent = partition_list(zero, ct_ys)
  def transpose_step(state: Values, x: Values, ct: Values, ct_y: Values) -> Any:
    zeros = [ad_util.zeros_like_aval(
        core.mapped_leading_aval(params["length"], z.aval)) for z in absent]
    cts = transpose(state, x, [*ct, *merge_lists(zero, ct_y, zeros)])
    return split_list(map(ad_util.instantiate, cts), [num_consts, num_carry])
  results = backward(transpose=transpose_step, ct_ys=given, x_avals=x_avals,
                     ct_carry=map(ad_util.instantiate, ct_carry),
                     const_avals=const_avals)
  for accum, ct in zip(accums, [ct for group in results for ct in group]):
    if isinstance(accum, ad.GradAccum):
      accum.accum(ct)


# jax.vjp: the forward pass is also the schedule's first sweep.

def _linearize(is_vjp: bool, nonzeros: Sequence[bool], *args: Any,
               **params: Any) -> Any:
  if not is_vjp:
    return ad.fallback_linearize_rule(checkpointed_scan_p, is_vjp, nonzeros,
                                      *args, **params)
  body = params["jaxpr"]
  _check_replayable(body)  # A ref may hold tangents although no input does.
  nz_in, nz_out = _propagate(
      params, nonzeros, lambda nz, instantiate:
      ad.linearize_jaxpr(body, nz, instantiate, is_vjp=True)[2])
  consts, init, xs = _groups(params, args)
  carry, ys, stored = _sweeps(params).forward(_stepper(body, consts), init, xs)
  out_avals = [core.typeof(x).to_tangent_aval() for x in (*carry, *ys)]

  def linearized(residuals: Values, _: None, *tangents: Any) -> Values:
    outs = _pullback_p.bind(
        *residuals, *map(ad_util.instantiate, _select(nz_in, tangents)),
        scan=tuple(params.items()), nz_in=tuple(nz_in), nz_out=tuple(nz_out),
        out_avals=tuple(_select(nz_out, out_avals)))
    zeros, _avals = partition_list(nz_out, map(ad_util.Zero, out_avals))
    return merge_lists(nz_out, zeros, outs)
  return [*carry, *ys], nz_out, [*args, *stored], None, linearized

ad.primitive_linearizations[checkpointed_scan_p] = _linearize


def _pullback_transpose(cts: Values, *operands: Any, scan: Any,
                        nz_in: Sequence[bool], nz_out: Sequence[bool],
                        out_avals: Any) -> None:
  params = dict(scan)
  body = params["jaxpr"]
  args, stored, accums = split_list(
      operands, [len(nz_in), len(operands) - len(nz_in) - sum(nz_in)])
  consts, init, xs = _groups(params, args)

  def transpose(state: Values, x: Values, cts: Values) -> Values:
    fixed, varied = partition_list(nz_in, [*consts, *state, *x])
    def step(*varied: Any) -> Values:
      inputs = merge_lists(nz_in, fixed, varied)
      return _select(nz_out, core.jaxpr_as_fun(body)(*inputs))
    with recomputing():
      _, pullback = api.vjp(step, *varied)
    return list(pullback(cts))
  advance = lambda state, x: _stepper(body, consts)(state, x)[0]
  _accumulate(params, nz_in, accums, cts, partial(
      _sweeps(params).backward, advance, init=init, xs=xs, stored=stored),
      transpose)

# The tangent of a scan under jax.vjp, which is only ever transposed.
_pullback_p = core.Primitive("checkpointed_scan_pullback")
_pullback_p.multiple_results = True
_pullback_p.def_abstract_eval(lambda *_, out_avals, **__: out_avals)
ad.fancy_transposes[_pullback_p] = _pullback_transpose


# Forward mode, then partial evaluation, then transposition: the path taken
# inside jax.checkpoint. Only the inputs are saved, and sweeping starts over.

def _nothing_saveable(*_: Any, **__: Any) -> bool:
  return False


def _known_part(params: Params, unknowns: Sequence[bool]
                ) -> tuple[Params, list[bool], list[bool]]:
  """The scan that gives the known outputs, and what is unknown."""
  def split(unknowns: list[bool], ensure: list[bool]) -> Any:
    return pe.partial_eval_jaxpr_custom(params["jaxpr"], unknowns, True, ensure,
                                        False, _nothing_saveable)
  unk_in, unk_out = _propagate(params, unknowns, lambda *a: split(*a)[2])
  body, *_, num_res = split(unk_in, unk_out)
  known = lambda mask: map(operator.not_, mask)
  body, _ = pe.dce_jaxpr(body, [True] * sum(known(unk_out)) + [False] * num_res,
                         instantiate=True)
  return dict(params, jaxpr=body,
              ft_in=params["ft_in"].filter_with_mask(known(unk_in)),
              ft_out=params["ft_out"].filter_with_mask(known(unk_out))
              ), unk_in, unk_out


def _partial_eval(trace: pe.JaxprTrace, *tracers: Any, **params: Any) -> Values:
  staged: Callable = partial(trace.default_process_primitive,
                             checkpointed_scan_p, tracers, params)
  if all(t.is_known() for t in tracers):
    return staged()
  known, unk_in, unk_out = _known_part(params,
                                       [not t.is_known() for t in tracers])
  args = [t.pval.get_known() for t in partition_list(unk_in, tracers)[0]]
  outs = [] if all(unk_out) else checkpointed_scan_p.bind(*args, **known)
  return merge_lists(unk_out, outs, _select(unk_out, staged()))

pe.custom_partial_eval_rules[checkpointed_scan_p] = _partial_eval


def _partial_eval_custom(saveable: Any, unknowns: Sequence[bool],
                         instantiated: Sequence[bool], eqn: core.JaxprEqn
                         ) -> pe.PartialEvalCustomResult:
  known, unk_in, unk_out = _known_part(eqn.params, unknowns)
  known_eqn = eqn.replace(invars=partition_list(unk_in, eqn.invars)[0],
                          outvars=partition_list(unk_out, eqn.outvars)[0],
                          params=known)
  residuals = [x for x, inst in zip(eqn.invars, instantiated)
               if type(x) is core.Var and not inst]
  return known_eqn, eqn, unk_out, [True] * len(unk_out), residuals

pe.partial_eval_jaxpr_custom_rules[checkpointed_scan_p] = _partial_eval_custom


def _transpose(cts: Values, *args: Any, **params: Any) -> None:
  split = partial(pe.partial_eval_jaxpr_nounits, params["jaxpr"])
  linear, linear_out = _propagate(
      params, [isinstance(x, ad.GradAccum) for x in args],
      lambda *masks: split(*masks)[2])
  known_body, linear_body, _, res_avals = split(linear, linear_out)
  consts, init, xs = (partition_list(mask, group)[0] for mask, group in
                      zip(_groups(params, linear), _groups(params, args)))
  step = _stepper(known_body, consts)

  def transpose(state: Values, x: Values, cts: Values) -> Values:
    with recomputing():
      _, outs = step(state, x)
    accums = [ad.ValAccum(aval.to_ct_aval())
              for aval in linear_body.in_avals[len(res_avals):]]
    ad.backward_pass3(linear_body, False, linear_body.consts,
                      [*outs[len(outs) - len(res_avals):], *accums], cts)
    return [accum.freeze() for accum in accums]
  advance = lambda state, x: step(state, x)[0]
  sweeps = _sweeps(params)
  with recomputing():
    *_, stored = sweeps.forward(lambda state, x: (advance(state, x), []), init,
                                xs)
  _accumulate(
      params, linear, _select(linear, args), _select(linear_out, cts),
      partial(sweeps.backward, advance, init=init, xs=xs, stored=stored),
      transpose)

ad.fancy_transposes[checkpointed_scan_p] = _transpose
