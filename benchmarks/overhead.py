"""What the fork costs a program that uses none of it, side by side with stock.

Usage: overhead.py STOCK, where STOCK is a folder that holds the released jax/.
"""

from __future__ import annotations

import os
import subprocess
import sys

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
  print(min(timeit.repeat(f, timer=time.process_time, number=number)) / number)
"""
EAGER = SETUP + """
f = jax.checkpoint(lambda x, sine: jnp.sin(x) if sine else x, static_argnums=1)
report(lambda: f(x, True), 500)
"""
TRACE = SETUP + """
def loss(x):
  for _ in range(20):
    x = jax.checkpoint(lambda x: jax.nn.gelu(jnp.outer(x, x) @ x),
                       policy=jax.checkpoint_policies.dots_saveable)(x)
  return x.sum()
report(lambda: jax.jit(jax.grad(loss)).trace(x), 1)
"""


def seconds(program: str, path: str, remat3: bool) -> float:
  env = dict(os.environ, PYTHONPATH=path, JAX_REMAT3=str(int(remat3)))
  return float(subprocess.check_output([sys.executable, "-P", "-c", program],
                                       env=env))


def main(stock: str) -> None:
  for name, program, remat3, rounds in [
      ("import jax", IMPORT, False, 30),
      ("eager call", EAGER, False, 4), ("eager call, remat3", EAGER, True, 4),
      ("trace", TRACE, False, 4), ("trace, remat3", TRACE, True, 4)]:
    pairs = [(seconds(program, stock, remat3), seconds(program, "", remat3))
             for _ in range(rounds)]
    before, after = map(min, zip(*pairs))
    print(f"| {name} | {before * 1e3:.3f} ms | {after * 1e3:.3f} ms | "
          f"{after / before:.2f} |", flush=True)


if __name__ == "__main__":
  main(*sys.argv[1:])
