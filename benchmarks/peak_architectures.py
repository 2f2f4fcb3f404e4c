"""`peak_bytes` against a checkpoint on each block, on other architectures.

The budgets are the peaks of two placements by hand, and their mean. Compiles
for an H100. Arguments name the models to run.
"""

from __future__ import annotations

from collections.abc import Callable
import functools
import sys
import warnings

import jax

from architectures import MODELS, Model
import measure
from measure import MIB

policies = jax.checkpoint_policies


def point(f: Callable, model: Model) -> tuple[int, float]:
  memory = measure.compiled_memory(measure.training_step(f), *model.args,
                                   platform="gpu")
  return (round(memory.temp_size_in_bytes / MIB),
          measure.recomputed_share(f, model.build(lambda b: b), *model.args))


def main() -> None:
  print("| Model | Budget MiB | Peak MiB | Recomputed | By hand | Warns |")
  for name in sys.argv[1:] or MODELS:
    model = MODELS[name]()
    by_hand = [
        point(model.build(functools.partial(jax.checkpoint, policy=p)), model)
        for p in (None, policies.dots_with_no_batch_dims_saveable)]
    (low, _), (high, _) = by_hand
    for mib in sorted({low, (low + high) // 2, high}):
      policy = policies.memory_budget(peak_bytes=mib * MIB)
      with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        peak, share = point(
            jax.checkpoint(model.build(lambda b: b), policy=policy), model)
      best = min(share for peak, share in by_hand if peak <= mib)
      warns = any("No plan" in str(w.message) for w in caught)
      print(f"| {name} | {mib} | {peak} | {share:.2f} | {best:.2f} |",
            "Yes |" if warns else "|", flush=True)


if __name__ == "__main__":
  main()
