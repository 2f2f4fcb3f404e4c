"""Fitted steps, run on a CPU: real memory, the time of chunks, and dispatch."""

from __future__ import annotations

import functools
import resource
import subprocess
import sys
from typing import Any

import jax
from jax.ad_checkpoint import fit_memory
import jax.numpy as jnp

import measure
from measure import MIB
import steps


def language_model(tuning: steps.Tuning) -> tuple[Any, Any]:
  model = steps.Llama(2, 256, 1024, 8, 8, vocabulary=16384, batch=2, seq=1024)
  params, tokens = jax.tree.map(lambda a: jnp.ones(a.shape, a.dtype),
                                model.shapes())
  step = jax.jit(jax.grad(functools.partial(model.loss, tuning=tuning)))
  return step, (params, tokens)


def real_peak(limit: str) -> None:
  """In a process of its own, since the high-water mark never falls."""
  def loss(ws: list[jax.Array], x: jax.Array) -> jax.Array:
    for w in ws:
      x += jax.nn.gelu(x @ w) @ w.T
    return (x**2).mean()
  args = [jnp.full((32, 1024), 0.01)] * 8, jnp.ones((65536, 32))
  step = fit_memory(jax.jit(jax.grad(loss)), limit, chunk=False)
  compiled = step.report(*args).device_bytes
  high = lambda: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
  before = high()
  jax.block_until_ready(step(*args))
  print(f"Limit {limit}: compiled {compiled / MIB:,.0f} MiB, and the process "
        f"grew by {(high() - before) / MIB:,.0f} MiB", flush=True)


def chunks() -> None:
  tuned, args = language_model(steps.BY_HAND["+ chunked attention"])
  limit = measure.device_bytes(tuned.lower(*args).compile())
  fitted = fit_memory(language_model(steps.Tuning())[0], limit)
  ours, theirs = measure.best_seconds(
      {"fitted": lambda: fitted(*args), "by hand": lambda: tuned(*args)},
      rounds=4).values()
  print(f"In {limit / MIB:.0f} MiB: fitted {ours:.2f} s, chunked by hand "
        f"{theirs:.2f} s ({ours / theirs:.2f})", flush=True)


def dispatch() -> None:
  plain = jax.jit(lambda ws: jax.tree.map(jnp.negative, ws))
  fitted = fit_memory(plain, "1 GiB")
  for count in 1, 16, 256:
    ws = [jnp.ones(4) for _ in range(count)]
    def calls(f: Any, ws: Any = ws) -> Any:
      return [f(ws) for _ in range(100)]
    ours, theirs = measure.best_seconds(
        {"fitted": functools.partial(calls, fitted),
         "plain": functools.partial(calls, plain)}, rounds=30).values()
    print(f"{count} arrays: fitted {ours * 1e4:.1f} us, plain "
          f"{theirs * 1e4:.1f} us ({ours / theirs:.2f})", flush=True)


def main() -> None:
  if sys.argv[1:]:
    return real_peak(sys.argv[1])
  dispatch()
  for limit in "2GiB", "4GiB":
    subprocess.run([sys.executable, __file__, limit], check=True)
  chunks()


if __name__ == "__main__":
  main()
