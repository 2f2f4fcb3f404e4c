"""One checkpoint with `peak_bytes` against checkpoints placed by hand.

Compiles for an H100. Draws docs/peak-budget.svg.
"""

from __future__ import annotations

from collections.abc import Callable
import functools

import jax
from jax.ad_checkpoint import memory_report
import jax.numpy as jnp

import measure
from measure import MIB
import workloads

policies = jax.checkpoint_policies


def main() -> None:
  block, params, x, key = workloads.abstract(
      workloads.llama, batch=4, seq=1024, width=512, heads=8, kv_heads=2,
      dtype=jnp.bfloat16)
  args = [params] * 8, x, key
  stack = lambda block: functools.partial(workloads.unrolled, block)
  model = stack(block)

  def point(name: str, f: Callable) -> tuple[float, float]:
    step = measure.training_step(f)
    peak = measure.compiled_memory(step, *args,
                                   platform="gpu").temp_size_in_bytes
    share = measure.recomputed_share(f, model, *args)
    estimate = memory_report(f, *args).peak_bytes
    print(f"| {name} | {peak / MIB:.0f} | {estimate / MIB:.0f} | {share:.2f} |",
          flush=True)
    return peak / MIB, share

  print("| Placement | Compiled MiB | Estimated MiB | Recomputed |")
  dots = policies.dots_with_no_batch_dims_saveable
  by_hand = {name: point(name, f) for name, f in {
      "no checkpoint": model,
      "one around the model": jax.checkpoint(model),
      "each block, dots saved": stack(jax.checkpoint(block, policy=dots)),
      "each block, nothing saved": stack(jax.checkpoint(block))}.items()}
  planned = {mib: point(f"`peak_bytes` of {mib} MiB", jax.checkpoint(
      model, policy=policies.memory_budget(peak_bytes=mib * MIB)))
             for mib in (107, 200, 329, 500)}

  figure, axes = measure.new_figure()
  axes.plot(*zip(*planned.values()), "o-", label="peak_bytes")
  axes.plot(*zip(*by_hand.values()), "s", label="placed by hand")
  for name, (peak, share) in by_hand.items():
    axes.annotate(name, (peak, share), (6 if peak < 600 else -6, 4),
                  textcoords="offset points",
                  ha="left" if peak < 600 else "right")
  axes.set(xlabel="peak as compiled for an H100 (MiB)", xlim=(0, None),
           ylabel="recomputed (forward passes)", ylim=(-0.05, 1.1))
  axes.legend(loc="center right")
  measure.save_figure(figure, "peak-budget.svg")


if __name__ == "__main__":
  main()
