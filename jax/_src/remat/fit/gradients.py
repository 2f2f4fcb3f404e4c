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

"""Puts every gradient that is traced under a budget.

The budget is in a context that is part of every tracing cache's key. So the
user's own jitted step, and any inside it, is traced anew for each budget, and
is otherwise untouched. ``jax.vjp`` looks for it.
"""

from __future__ import annotations

from collections.abc import Callable
import dataclasses
from typing import Any

from jax._src import ad_checkpoint
from jax._src import config
from jax._src import core
from jax._src import source_info_util
from jax._src import traceback_util
from jax._src.remat.apply import saving
from jax._src.remat.apply import steps
from jax._src.remat.model.device import Device
from jax._src.remat.plan import search
from jax._src.remat.plan.links import Setting, Solved
from jax._src.remat.plan.tradeoff import has_tangent
from jax._src.tree_util import tree_flatten, tree_leaves
from jax._src.util import merge_lists, partition_list

traceback_util.register_exclusion(__file__)
source_info_util.register_exclusion(__file__)


@dataclasses.dataclass(frozen=True, eq=False)
class GradientBudget:
  peak_bytes: int
  host_bytes: int
  chunk: bool
  device: Device
  counts_gradients: bool
  solved: Solved
  inner: GradientBudget | None = None  # For a gradient inside a gradient.

  def wrap(self, fun: Callable, has_aux: bool) -> Callable:
    """``fun`` in a checkpoint, which only its traced results pass through."""
    def budgeted(*primals: Any) -> Any:
      if not any(has_tangent(core.typeof(x)) for x in tree_leaves(primals)):
        return fun(*primals)
      policy, others = _Policy(self), []
      def traced_results(*primals: Any) -> list[Any]:
        with config.gradient_budget(self.inner):
          out = fun(*primals)
        leaves, tree = tree_flatten(out)
        is_traced = [isinstance(x, core.Tracer) for x in leaves]
        if has_aux:
          policy.num_aux = sum(is_traced[len(tree_leaves(out[0])):])
        fixed, traced = partition_list(is_traced, leaves)
        others[:] = tree, is_traced, fixed
        return traced
      traced = ad_checkpoint.checkpoint(traced_results, policy=policy)(*primals)
      tree, is_traced, fixed = others
      return tree.unflatten(merge_lists(is_traced, fixed, traced))
    return budgeted


class _Policy(saving.WholePolicy):
  """For one call, which is differentiated as soon as it is traced."""

  def __init__(self, budget: GradientBudget) -> None:
    self._budget, self.num_aux = budget, 0
    self._planned: dict[tuple[core.Jaxpr, tuple[bool, ...]], core.Jaxpr] = {}

  def before_jvp(self, jaxpr: core.Jaxpr, nonzeros: tuple[bool, ...],
                 prevent_cse: steps.Barriers) -> core.Jaxpr:
    if (jaxpr, nonzeros) not in self._planned:
      budget = self._budget
      setting = Setting(budget.device, nonzeros, (True,) * len(nonzeros),
                        budget.counts_gradients)
      plan = search.best_plan(
          budget.solved.sharing.first_trace(jaxpr), setting, budget.solved,
          budget.peak_bytes, budget.host_bytes, budget.chunk, self.num_aux,
          lenient=True)
      self._planned[jaxpr, nonzeros] = steps.planned(plan, prevent_cse,
                                                     budget.device.platform)
    return self._planned[jaxpr, nonzeros]

  def __repr__(self) -> str:
    return "fit_memory"
