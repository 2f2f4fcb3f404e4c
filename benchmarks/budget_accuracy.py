"""`peak_bytes` against the compiled peak. Arguments: cpu|gpu [MODEL...]

The budgets are shares of the estimate for the model with no checkpoint. The
default models are those that the estimate's rules were not fitted to.
"""

from __future__ import annotations

import sys
import warnings

import jax
from jax.ad_checkpoint import memory_report

from architectures import MODELS, UNSEEN
import measure
from measure import MIB

SHARES = 0.25, 0.5


def main() -> None:
  platform, *names = sys.argv[1:]
  print("| Model | Budget MiB | Estimated | Compiled | Recomputed | Warns |")
  for name in names or UNSEEN:
    model = (MODELS | UNSEEN)[name]()
    plain = model.build(lambda block: block)
    whole = memory_report(plain, *model.args, platform=platform).peak_bytes
    for budget in (int(share * whole) for share in SHARES):
      f = jax.checkpoint(plain, policy=jax.checkpoint_policies.memory_budget(
          peak_bytes=budget, platform=platform))
      with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        report = memory_report(f, *model.args, platform=platform)
        memory = measure.compiled_memory(measure.training_step(f), *model.args,
                                         platform=platform)
      figures = budget, report.peak_bytes, memory.temp_size_in_bytes
      share = report.recomputed_flops / measure.matmul_flops(plain, *model.args)
      print(f"| {name} |", *(f"{n / MIB:,.0f} |" for n in figures),
            f"{share:.2f} |", "Yes |" if warned else "|", flush=True)


if __name__ == "__main__":
  main()
