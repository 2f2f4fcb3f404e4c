"""Saved bytes against recomputation and time. Draws docs/saved-budget.svg."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

import measure
from measure import MIB
import workloads

policies = jax.checkpoint_policies
FIXED = {"nothing": policies.nothing_saveable,
         "dots, no batch": policies.dots_with_no_batch_dims_saveable,
         "dots": policies.dots_saveable}


def draw(axes: Any, name: str) -> None:
  block, *args = workloads.abstract(workloads.WORKLOADS[name])
  def point(policy: Any) -> tuple[float, float]:
    f = jax.checkpoint(block, policy=policy)
    return (measure.saved_bytes(f, *args) / MIB,
            measure.recomputed_share(f, block, *args))
  fixed = {label: point(policy) for label, policy in FIXED.items()}
  budgets = np.linspace(0, 1.15 * fixed["dots"][0] * MIB, 24)
  curve = [point(policies.memory_budget(saved_bytes=n)) for n in budgets]
  axes.step(*zip(*curve), ".-", where="post", label="memory_budget")
  for (label, xy), marker in zip(fixed.items(), "sD^"):
    axes.plot(*xy, marker, label=label)
  axes.set(title=name, xlabel="saved (MiB)")


def time_steps(name: str) -> None:
  """At the bytes that `dots_saveable` saves, and at half of them."""
  block, *args = workloads.WORKLOADS[name]()
  args[-1] = jax.random.key(0, impl="rbg")  # Threefry would dwarf all the rest.
  size = measure.saved_bytes(jax.checkpoint(block, policy=FIXED["dots"]), *args)
  uniform = lambda *_, **__: 1
  budget = policies.memory_budget
  steps = {label: functools.partial(jax.jit(measure.training_step(
      jax.checkpoint(block, policy=policy))), *args) for label, policy in {
          "nothing": None, "dots": FIXED["dots"],
          "default": budget(saved_bytes=size),
          "uniform": budget(saved_bytes=size, cost=uniform),
          "half, default": budget(saved_bytes=size // 2),
          "half, uniform": budget(saved_bytes=size // 2, cost=uniform)}.items()}
  seconds = measure.best_seconds(steps, rounds=30)
  print(f"{name}, {size / MIB:.0f} MiB:",
        "; ".join(f"{label} {s * 1e3:.1f} ms" for label, s in seconds.items()))


def main() -> None:
  figure, columns = measure.new_figure(3)
  for axes, name in zip(columns, ("gpt", "llama", "conv")):
    draw(axes, name)
    time_steps(name)
  columns[0].set(ylabel="recomputed (forward passes)")
  columns[0].legend()
  measure.save_figure(figure, "saved-budget.svg")


if __name__ == "__main__":
  main()
