"""What the fork costs a program that uses none of it, side by side with stock.

Usage: overhead.py STOCK, where STOCK is a folder that holds the released jax/.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

IMPORT = """
import time
start = time.process_time()
import jax
print(time.process_time() - start)
"""
SETUP = """
import time, timeit, jax, jax.numpy as jnp
x = jnp.ones(4)
def report(f, number):
  f()
  print(timeit.timeit(f, timer=time.process_time, number=number) / number)
"""
EAGER = SETUP + """
f = jax.checkpoint(lambda x, sine: jnp.sin(x) if sine else x, static_argnums=1)
report(lambda: f(x, True), 5000)
"""
TRACE = SETUP + """
def loss(x):
  for _ in range(20):
    x = jax.checkpoint(lambda x: jax.nn.gelu(jnp.outer(x, x) @ x),
                       policy=jax.checkpoint_policies.dots_saveable)(x)
  return x.sum()
report(lambda: jax.jit(jax.grad(loss)).trace(x), 4)
"""


def side_by_side(program: str, paths: list[str], **env: str) -> list[float]:
  """Runs at once on one core, so that a noisy machine slows all runs alike."""
  runs = [subprocess.Popen([sys.executable, "-P", "-c", program],
                           env=dict(os.environ, PYTHONPATH=path, **env),
                           stdout=subprocess.PIPE) for path in paths]
  return [float(run.communicate()[0]) for run in runs]


def main(stock: str) -> None:
  os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
  for name, program, remat3, rounds in [
      ("import jax", IMPORT, "0", 11),
      ("eager call", EAGER, "0", 3), ("eager call, remat3", EAGER, "1", 3),
      ("trace", TRACE, "0", 3), ("trace, remat3", TRACE, "1", 3)]:
    pairs = [side_by_side(program, [stock, ""], JAX_REMAT3=remat3)
             for _ in range(rounds)]
    before, after = sorted(pairs, key=lambda p: p[1] / p[0])[rounds // 2]
    print(f"| {name} | {before * 1e3:.3f} ms | {after * 1e3:.3f} ms | "
          f"{after / before:.2f} |", flush=True)


if __name__ == "__main__":
  with tempfile.TemporaryDirectory() as bytecode:  # As an installation has it.
    os.environ.update(PYTHONPYCACHEPREFIX=bytecode, PYTHONDONTWRITEBYTECODE="")
    main(*sys.argv[1:])
