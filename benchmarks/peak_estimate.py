"""The estimated peak against the compilers'. Pass `tpu` if you have libtpu."""

from __future__ import annotations

import sys
from typing import Any

import jax
from jax.ad_checkpoint import memory_report

from architectures import ATTENTION, stack
import measure
from measure import MIB

SIZES: list[tuple[str, dict[str, Any]]] = [
    ("gpt", dict(batch=8, seq=512, **ATTENTION)),
    ("gpt", dict(batch=16, seq=1024, **ATTENTION)),
    ("llama", dict(batch=256, seq=128, **ATTENTION)),
    ("llama", dict(batch=16, seq=1024, **ATTENTION)),
    ("conv", dict(batch=32, size=32, channels=128)),
    ("conv", dict(batch=128, size=64, channels=128)),
    ("ode", dict(batch=4096, width=256, hidden=1024)),
    ("ode", dict(batch=32768, width=256, hidden=1024))]


def main() -> None:
  on_tpu = [True] * ("tpu" in sys.argv) + [False]
  print("| Workload | Input | Estimate |", "TPU |" * on_tpu[0], "CPU |")
  for name, sizes in SIZES:
    build, args = stack(name, 2, **sizes)
    f, x = build(jax.checkpoint), args[1]
    peaks = [memory_report(f, *args).peak_bytes, *(
        measure.compiled_memory(measure.training_step(f), *args, tpu=tpu)
        .temp_size_in_bytes for tpu in on_tpu)]
    print(f"| {name} | {x.dtype}{list(x.shape)} |",
          *(f"{n / MIB:.0f} |" for n in peaks), flush=True)


if __name__ == "__main__":
  main()
