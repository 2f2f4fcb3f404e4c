"""Plans a language model for an H100, from shapes, on a machine without one.

Run it with `python3 build/fork.py benchmark`, which installs the compiler.
"""

from __future__ import annotations

from pathlib import Path
import sys

import jax
from jax.ad_checkpoint import fit_memory, memory_report


def main() -> None:
  sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
  import h100
  import steps

  model = steps.Llama()
  state, tokens, _ = steps.sharded(model, h100.devices())
  # An estimate needs no compiler.
  before = memory_report(model.loss, state[0], tokens, platform="gpu")
  print(f"As written: about {before.peak_bytes / 2**30:.0f} GiB, beside the "
        "weights, their gradients and the optimizer's state.\n", flush=True)

  step = jax.jit(steps.training_step(model.loss), donate_argnums=0)
  print(fit_memory(step, "32 GiB").report(state, tokens))


if __name__ == "__main__":
  main()
