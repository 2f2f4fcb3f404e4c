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

"""What it costs to run one primitive again, on one device.

The unit is a floating-point operation of a matrix product. The weights are
rough ratios that hold across accelerators; a plan depends mostly on their
order.
"""

from __future__ import annotations

from collections.abc import Callable
import math
import numbers
from typing import Any

from jax._src import core
from jax._src.interpreters import partial_eval as pe
from jax._src.remat.ir import calls
from jax._src.remat.ir import jaxprs
from jax._src.remat.ir.sizes import bytes_per_device

CostFn = Callable[..., float]

# Per byte of the result. These run inside another operation's kernel.
_FUSED, _TRANSCENDENTAL, _RANDOM = 1, 4, 64
# Per byte read or written.
MEMORY, _NETWORK, _OPAQUE = 16, 1024, 1024

_VIEWS = frozenset("""
    broadcast_in_dim convert_element_type copy create_token empty empty2 iota
    name pvary random_clone random_unwrap random_wrap reduce_precision reshape
    sharding_constraint squeeze stage stop_gradient""".split())
_ARITHMETIC = frozenset("""
    abs add add_any and bitcast_convert_type ceil clamp clz complex concatenate
    conj div dynamic_slice eq floor fma ge gt imag integer_pow is_finite le lt
    max min mul ne neg nextafter not one_minus_square or pad population_count
    real rem rev round select_n shift_left shift_right_arithmetic
    shift_right_logical sign slice split square stack sub tile transpose unstack
    xor""".split())
_TRANSCENDENTALS = frozenset("""
    acos acosh asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt cos cosh
    digamma erf erf_inv erfc exp exp2 expm1 lgamma log log1p log2 logistic pow
    rsqrt sin sinh sqrt tan tanh""".split())
_RANDOM_BITS = frozenset("""
    random_bits random_fold_in random_seed random_split threefry2x32""".split())
_FUSIBLE = _VIEWS | _ARITHMETIC | _TRANSCENDENTALS | _RANDOM_BITS
_MEMORY_BOUND = ("argm", "cum", "device_put", "dynamic_update_slice", "gather",
                 "get", "layout_", "new_ref", "optimization_barrier", "reduce",
                 "remat_transfer", "scatter", "select_and_", "swap")
_COLLECTIVES = ("all_gather", "all_to_all", "pbroadcast", "pmax", "pmin",
                "ppermute", "psum", "ragged_all_to_all", "reduce_scatter",
                "reshard", "unreduced_")


def is_fusible(prim: core.Primitive) -> bool:
  """Whether a compiler can compute the result inside whatever reads it."""
  return prim.name in _FUSIBLE


def is_transcendental(prim: core.Primitive) -> bool:
  return prim.name in _TRANSCENDENTALS


def _size(aval: Any) -> int:
  return bytes_per_device(aval) // max(aval.dtype.itemsize, 1)


def _kernel_flops(params: dict[str, Any]) -> int:
  if declared := params.get("cost_estimate"):
    return declared.flops
  programs = math.prod(int(n) for n in params["grid_mapping"].grid
                       if isinstance(n, numbers.Integral))
  return int(programs * sum(total(e, flops) for e in params["jaxpr"].eqns))


def flops(eqn: core.JaxprEqn) -> int:
  """The operations of a matrix product, convolution or attention, or 0."""
  name, params = eqn.primitive.name, eqn.params
  if name == "pallas_call":
    return _kernel_flops(params)
  if len(eqn.invars) < 2 or not eqn.outvars:
    return 0
  lhs: Any = eqn.invars[0].aval
  rhs: Any = eqn.invars[1].aval
  if name in ("dot_general", "ragged_dot_general", "scaled_dot"):
    ragged = params.get("ragged_dot_dimension_numbers")
    (contracted, _), _ = (ragged.dot_dimension_numbers if ragged
                          else params["dimension_numbers"])
    shard = (lhs.sharding.shard_shape(lhs.shape)
             if any(lhs.sharding.spec.partitions) else lhs.shape)
    depth = math.prod(shard[i] for i in contracted)
    if ragged and ragged.lhs_ragged_dimensions[0] in contracted:
      depth //= max(eqn.invars[2].aval.shape[-1], 1)  # type: ignore
  elif name.startswith("scaled_matmul"):
    depth = lhs.shape[-1]
  elif name == "conv_general_dilated":
    features = rhs.shape[params["dimension_numbers"].rhs_spec[0]]
    depth = rhs.size // max(features, 1)
  elif name.startswith("dot_product_attention") and "fwd" in name:
    # Two products over the keys, whose layout 0 is BTNH and 1 is BNTH.
    depth = 2 * rhs.shape[2 if params["layout"] == 1 else 1]
  else:
    return 0
  return 2 * _size(eqn.outvars[0].aval) * depth


def bytes_written(eqn: core.JaxprEqn) -> int:
  return sum(bytes_per_device(v.aval) for v in eqn.outvars)


def default_cost(eqn: core.JaxprEqn) -> float:
  name = eqn.primitive.name
  written = bytes_written(eqn)
  if name in _VIEWS:
    return _FUSED * written / 8
  if name in _ARITHMETIC:
    return _FUSED * written
  if name in _TRANSCENDENTALS:
    return _TRANSCENDENTAL * written
  if name in _RANDOM_BITS:
    return _RANDOM * written
  traffic = written + sum(bytes_per_device(x.aval) for x in eqn.invars)
  if name.startswith(_COLLECTIVES):
    return _NETWORK * traffic
  if (work := flops(eqn)) or name.startswith(_MEMORY_BOUND):
    return work + MEMORY * traffic
  return _OPAQUE * traffic


def total(eqn: core.JaxprEqn, measure: Callable[[core.JaxprEqn], float]
          ) -> float:
  """The sum of ``measure`` over the primitives that ``eqn`` runs."""
  if eqn.primitive.name not in calls.CALLS or not (inner := jaxprs.called(eqn)):
    return measure(eqn)
  totals = [sum(total(pe.as_policies_see(e), measure) for e in jaxpr.eqns)
            for jaxpr in inner]
  return calls.trips(eqn) * (max if calls.of(eqn).exclusive else sum)(totals)


def eqn_cost(eqn: core.JaxprEqn, cost: CostFn | None) -> float:
  def ask(eqn: core.JaxprEqn) -> float:
    assert cost is not None
    answer = cost(eqn.primitive, *(x.aval for x in eqn.invars), **eqn.params)
    if not (isinstance(answer, numbers.Real) and 0 <= answer < math.inf):
      raise ValueError(
          "The `cost` function of `memory_budget` must return a finite number "
          f"that is not negative, but for {eqn.primitive} it gave {answer!r}.")
    return float(answer)
  return total(eqn, ask if cost else default_cost)
