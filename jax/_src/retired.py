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

"""Options that an earlier release of this fork took, and JAX has since removed.

Programs that set them still run. A value that has no effect any more warns.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
import warnings

from jax._src import config
from jax._src import core
from jax._src import tree_util
from jax._src.interpreters import mlir


def _retire_flag(name: str, now: str) -> config.State[bool]:
  """JAX now always behaves as it did with this flag on."""
  def warn(value: bool | None) -> None:
    if value is False:
      warnings.warn(f"{name}=False has no effect: JAX has removed the flag. "
                    + now, FutureWarning, stacklevel=4)
  return config.bool_state(
      name=name, default=True, help=f"Has no effect. {now}",
      update_global_hook=warn, update_thread_local_hook=warn)


vars(config).update(
    jax_accurate_default_erfc=_retire_flag(
        "jax_accurate_default_erfc",
        "erfc always has the more accurate lowering."),
    use_simplified_jaxpr_constants=_retire_flag(
        "jax_use_simplified_jaxpr_constants",
        "To embed closed-over constants in the compiled program, set "
        "jax_embedded_constants_max_bytes to -1."))


class _PytreeTypes:
  """Flax NNX 0.12 cannot be imported without this, and only asks ``in``."""

  def __contains__(self, kind: type) -> bool:
    return tree_util.is_tree_node(kind)

vars(tree_util).update(_registry=_PytreeTypes())


def register_lowering(
    prim: core.Primitive, rule: Any, platform: str | None = None,
    inline: bool | core.Inline = True, cacheable: bool = True,
    shard_map_collective_rule: Callable | None = None) -> None:
  mlir.register_lowering(prim, rule, platform, inline, cacheable)
  if shard_map_collective_rule is not None:
    core.collective_rules[prim] = shard_map_collective_rule

register_lowering.__doc__ = mlir.register_lowering.__doc__
