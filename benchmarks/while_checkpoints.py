"""`while_loop(checkpoints=n)` against Equinox's, on an ODE."""

from __future__ import annotations

from collections.abc import Callable
import functools
from typing import Any

import equinox.internal as eqxi
import jax
from jax import lax
import jax.numpy as jnp

import measure
import workloads

CHECKPOINTS = 10
LOOPS = {"ours": functools.partial(lax.while_loop, checkpoints=CHECKPOINTS),
         "Equinox": functools.partial(eqxi.while_loop, kind="checkpointed",
                                      checkpoints=CHECKPOINTS)}


def training_step(loop: Callable, block: Callable) -> Callable:
  def step(params: Any, x: jax.Array, key: jax.Array, steps: jax.Array) -> Any:
    def rollout(params: Any, x: jax.Array, key: jax.Array) -> jax.Array:
      return loop(lambda s: s[0] < steps,
                  lambda s: (s[0] + 1, block(params, s[1], key)), (0, x))[1]
    return measure.training_step(rollout)(params, x, key)
  return step


def compare(title: str, workload: tuple[Any, ...], steps: jax.Array) -> None:
  """Prints one row. The number of steps is traced, and a vector is mapped."""
  block, *args = workload
  compiled: dict[str, Any] = {}
  for name, loop in LOOPS.items():
    step = training_step(loop, block)
    if steps.ndim:
      step = jax.vmap(step, (None, None, None, 0))
    compiled[name] = jax.jit(step).lower(*args, steps).compile()
  seconds = measure.best_seconds({name: functools.partial(f, *args, steps)
                                  for name, f in compiled.items()}, 12)
  cells = [f"{f.memory_analysis().temp_size_in_bytes / 1024:,.0f} KiB, "
           f"{seconds[name] * 1e3:.0f} ms" for name, f in compiled.items()]
  print(f"| {title} | {' | '.join(cells)} | "
        f"{seconds['ours'] / seconds['Equinox']:.2f} |")


def main() -> None:
  print(f"| {CHECKPOINTS} checkpoints | {' | '.join(LOOPS)} | Time, ratio |")
  for steps in 1000, 100, 1024:
    compare(f"{steps:,} steps", workloads.ode(), jnp.asarray(steps))
  compare("vmap of 250 to 1,000 steps", workloads.ode(batch=8),
          jnp.arange(250, 1001, 250))
  compare("1,000 cheap steps", (lambda rate, x, _: x + jnp.sin(rate * x) / 100,
                                0.7, jnp.ones(4096), None), jnp.asarray(1000))


if __name__ == "__main__":
  main()
