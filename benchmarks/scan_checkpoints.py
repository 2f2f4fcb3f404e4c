"""`scan(checkpoints=n)` against the plain scan and Equinox's, on an ODE.

Draws docs/scan-checkpoints.svg.
"""

from __future__ import annotations

from collections.abc import Callable
import functools
import time
from typing import Any

import equinox.internal as eqxi
import jax
from jax import lax

import measure
import workloads

LENGTH = 1024
COUNTS = 3, 5, 10, 20, 50, 200


def compiled(scan: Callable, length: int = LENGTH, order: int = 1) -> Any:
  block, *args = workloads.ode()
  def rollout(params: Any, x: jax.Array, key: jax.Array) -> jax.Array:
    return scan(lambda x, _: (block(params, x, key), None), x, None, length)[0]
  step = measure.training_step(rollout)
  if order == 2:
    step = measure.training_step(lambda *args, first=step: first(*args)[1][1])
  return jax.jit(step).lower(*args).compile()


def kib(step: Any) -> float:
  return step.memory_analysis().temp_size_in_bytes / 1024


def main() -> None:
  ours = lambda n: functools.partial(lax.scan, checkpoints=n)
  steps = {"plain": compiled(lax.scan),
           "Equinox, 10": compiled(functools.partial(
               eqxi.scan, kind="checkpointed", checkpoints=10)),
           **{f"n = {n}": compiled(ours(n)) for n in COUNTS}}
  args = workloads.ode()[1:]
  seconds = measure.best_seconds(
      {name: functools.partial(f, *args) for name, f in steps.items()}, 12)
  points = {name: (kib(f), seconds[name] * 1e3) for name, f in steps.items()}
  for name, (size, ms) in points.items():
    print(f"| {name} | {size:,.0f} KiB | {ms:.0f} ms |")
  print(f"against Equinox: {seconds['n = 10'] / seconds['Equinox, 10']:.2f}")
  for length in 10**3, 10**6:
    start = time.perf_counter()
    size = kib(compiled(ours(10), length))
    print(f"{length:,} steps: {size:.0f} KiB, traced and compiled in "
          f"{time.perf_counter() - start:.2f} s")
  print(f"reverse over reverse: {kib(compiled(ours(10), order=2)):,.0f} KiB, "
        f"plain {kib(compiled(lax.scan, order=2)):,.0f} KiB")

  figure, axes = measure.new_figure()
  axes.plot(*zip(*(points[f"n = {n}"] for n in COUNTS)), "o-")
  axes.plot(*zip(points["plain"], points["Equinox, 10"]), "s")
  for name, xy in points.items():
    # The steep part of the curve has Equinox's point close on its right.
    left = name in ("n = 3", "n = 5", "n = 10")
    axes.annotate(name, xy, (-6, -3) if left else (6, 3),
                  textcoords="offset points", ha="right" if left else "left")
  axes.set(xscale="log", xlabel="temporary memory (KiB)", ylim=(0, None),
           ylabel="step time (ms)", xlim=(100, 6e5),
           title=f"{LENGTH:,} steps of a neural ODE, run on a CPU")
  measure.save_figure(figure, "scan-checkpoints.svg")


if __name__ == "__main__":
  main()
