"""`fit_memory` against tuning by hand, and against XLA's rematerialization.

Each row gives `fit_memory` the step as written, and the memory that a tuning by
hand needs, compiled for an H100. Arguments name the models to run. With `xla`,
XLA is told that the device has that much memory, and gets the step as written.
"""

from __future__ import annotations

from collections.abc import Generator
import contextlib
import functools
import sys
import time
from typing import Any
from unittest import mock

import jax
from jax.ad_checkpoint import fit_memory

import h100
import measure
import steps
from steps import GIB

ROWS = {
    "1b": ["products saved", "each layer", "+ chunked loss",
           "+ chunked attention", "+ offloaded carries"],
    "1b, unrolled": ["products saved", "each layer"],
    "8b": ["products saved", "each layer", "+ chunked attention"],
    "1b, long": ["+ chunked attention"],
    "1b, 128k": ["chunked queries"]}


def jitted(name: str, label: str, memory: int = h100.MEMORY) -> tuple[Any, Any]:
  model, count = steps.MODELS[name]
  *args, constrain = steps.sharded(model, h100.devices(count, memory))
  loss = functools.partial(model.loss, tuning=steps.BY_HAND[label],
                           constrain=constrain)
  return jax.jit(steps.training_step(loss), donate_argnums=0), args


@contextlib.contextmanager
def timing_compilations() -> Generator[list[float]]:
  seconds, untimed = [], jax.stages.Lowered.compile
  def timed(*args: Any) -> Any:
    start, compiled = time.process_time(), untimed(*args)
    seconds.append(time.process_time() - start)
    return compiled
  with mock.patch.object(jax.stages.Lowered, "compile", timed):
    yield seconds


def row(name: str, label: str, with_xla: bool) -> tuple[float, ...]:
  plain, args = jitted(name, "none")
  forward = measure.matmul_flops(steps.MODELS[name][0].loss, args[0][0],
                                 args[1])
  extra = lambda step: (measure.jaxpr_flops(step.trace(*args).jaxpr)
                        - measure.jaxpr_flops(plain.trace(*args).jaxpr))
  tuned, _ = jitted(name, label)
  start = time.process_time()
  compiled = tuned.lower(*args).compile()
  compiling = time.process_time() - start
  limit = measure.device_bytes(compiled)
  by_hand = limit / GIB, extra(tuned) / forward
  print(f"| {name} | {label} | {by_hand[0]:.1f}, {by_hand[1]:.2f} |", end="")
  if with_xla:
    step, args = jitted(name, "none", limit)
    print(f" {measure.device_bytes(step.lower(*args).compile()) / GIB:.1f} |")
    return by_hand
  host = compiled.memory_analysis().host_temp_size_in_bytes
  fitted, start = fit_memory(plain, limit, host_bytes=host), time.process_time()
  try:
    with timing_compilations() as trials:
      report = fitted.report(*args)
  except jax.errors.MemoryLimitError as e:
    print(f" needs {e.least_bytes / GIB:.2f} |", flush=True)
    return by_hand
  fitting = time.process_time() - start
  # A jaxpr does not show how often a checkpointed loop runs its body.
  ours = (measure.device_bytes(fitted.lower(*args).compile()) / GIB,
          max(extra(fitted), report.recomputed_flops) / forward)
  print(f" {ours[0]:.1f}, {ours[1]:.2f} | {len(trials)} | "
        f"{(fitting - sum(trials)) / compiling:.2f} |", flush=True)
  return *by_hand, *ours


def draw(points: dict[str, tuple[float, ...]]) -> None:
  figure, axes = measure.new_figure()
  axes.plot(*zip(*(p[:2] for p in points.values())), "s", label="tuned by hand")
  axes.plot(*zip(*(p[2:] for p in points.values() if p[2:])), "o-",
            label="fit_memory, on the step as written")
  for i, (label, point) in enumerate(points.items()):
    axes.annotate(label, point[:2], textcoords="offset points",
                  xytext={2: (7, -3), 4: (-4, 18)}.get(i, (-4, 6)))
  axes.set(xlabel="GiB, compiled for an H100", xlim=(17.5, 30.5),
           ylabel="recomputed (forward passes)", ylim=(-0.05, 1.25),
           title="An AdamW step of a 1b language model")
  axes.legend(loc="upper right")
  measure.save_figure(figure, "fit-memory.svg")


def main() -> None:
  with_xla = "xla" in sys.argv
  print("| Model | Tuning | GiB, recomputed |", "XLA |" if with_xla else
        "fit_memory | Compilations | Planning |")
  for name in [a for a in sys.argv[1:] if a != "xla"] or ROWS:
    labels = ROWS[name][:1] if with_xla else ROWS[name]
    points = {label: row(name, label, with_xla) for label in labels}
    if name == "1b" and not with_xla:
      draw(points)


if __name__ == "__main__":
  main()
