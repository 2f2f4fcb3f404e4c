"""How tracing time grows with the program, for each feature that adds to it."""

from __future__ import annotations

from collections.abc import Callable
import functools
import time
from typing import Any

import jax
from jax._src import config
import jax.numpy as jnp

import measure
import workloads

policies = jax.checkpoint_policies


def compare(title: str, cases: dict[str, Callable], rounds: int = 3) -> None:
  jax.clear_caches()  # A large heap would slow this comparison's collections.
  seconds = measure.best_seconds(cases, rounds, time.process_time)
  first = next(iter(seconds.values()))
  print(f"{title}:", "; ".join(f"{name} {s:.2f} s ({s / first:.2f})"
                               for name, s in seconds.items()), flush=True)


def trace_stack(blocks: int, policy: Any = None, name: str = "gpt") -> None:
  """Without a policy, each block has a checkpoint. With one, the whole does."""
  block, params, x, key = workloads.abstract(workloads.WORKLOADS[name])
  model = functools.partial(workloads.unrolled,
                            block if policy else jax.checkpoint(block))
  model = jax.checkpoint(model, policy=policy) if policy else model
  jax.jit(measure.training_step(model)).trace([params] * blocks, x, key)


def lower_nested(remat3: bool) -> None:
  f = jnp.sin
  for _ in range(12):
    f = jax.checkpoint(lambda x, f=f: jnp.sin(f(x)))
  with config.remat3(remat3):
    jax.jit(jax.grad(f)).lower(1.)


def checked(f: Callable, size: int, on: bool = True) -> None:
  with jax.debug_key_reuse(on):
    jax.jit(lambda key: f(jax.random.split(key, size))).trace(jax.random.key(0))


def dropout_layers(keys: jax.Array) -> jax.Array:
  layer = jax.checkpoint(lambda x, key: jnp.sin(x * jax.random.uniform(key)))
  return jax.grad(lambda x: functools.reduce(layer, keys, x))(1.)


def each_index(keys: jax.Array) -> list[jax.Array]:
  return [jax.random.bits(keys[i]) for i in range(len(keys))]


def halves(keys: jax.Array) -> Any:
  draw = jax.vmap(jax.random.bits)
  return draw(keys[::2]), draw(keys[1::2])


def main() -> None:
  case = functools.partial
  saved = policies.memory_budget(fraction=0.3)
  compare("48 blocks", {"dots": case(trace_stack, 48, policies.dots_saveable),
                        "fraction": case(trace_stack, 48, saved)})
  compare("fraction", {f"{n} blocks": case(trace_stack, n, saved)
                       for n in (48, 480)}, rounds=1)
  peak = lambda n: policies.memory_budget(peak_bytes=n * 8 * measure.MIB)
  for name in "gpt", "llama":
    compare(f"48 {name} blocks", {
        "each block": case(trace_stack, 48, None, name),
        "peak_bytes": case(trace_stack, 48, peak(48), name),
        "one plain": case(trace_stack, 48, policies.nothing_saveable, name)})
  compare("peak_bytes", {f"{n} blocks": case(trace_stack, n, peak(n))
                         for n in (48, 480)}, rounds=1)
  compare("depth 12", {"default": case(lower_nested, False),
                       "remat3": case(lower_nested, True)})
  for f, n in (dropout_layers, 50), (each_index, 1000), (halves, 10**6):
    compare(f"key reuse, {f.__name__}", {
        f"{n:,}": case(checked, f, n), f"{10 * n:,}": case(checked, f, 10 * n),
        f"{10 * n:,} unchecked": case(checked, f, 10 * n, False)}, rounds=2)


if __name__ == "__main__":
  main()
