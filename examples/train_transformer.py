"""Trains a small transformer with dropout, as written and in less memory."""

from __future__ import annotations

from collections.abc import Callable
import functools
import time
from typing import Any, NamedTuple

import jax
from jax.ad_checkpoint import fit_memory
import jax.numpy as jnp
import numpy as np

from fitting import needs

TEXT = b"recompute what is cheap, and save what is dear. "
HEADS = 4
MIB = 2**20

Params = dict[str, Any]


class Size(NamedTuple):
  layers: int = 4
  width: int = 64
  batch: int = 8
  length: int = 64


class Run(NamedTuple):
  name: str
  losses: list[float]
  seconds_per_step: float
  gradient_error: float
  device_bytes: int
  report: Any


def normalize(x: jax.Array) -> jax.Array:
  return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)


def dropout(key: jax.Array, x: jax.Array, rate: float = 0.1) -> jax.Array:
  keep = jax.random.bernoulli(key, 1 - rate, x.shape)
  return jnp.where(keep, x / (1 - rate), 0)


def block(p: Params, x: jax.Array, key: jax.Array, training: bool) -> jax.Array:
  q, k, v = (t.reshape(*x.shape[:2], HEADS, -1)
             for t in jnp.split(normalize(x) @ p["qkv"], 3, -1))
  attention = jax.nn.dot_product_attention(q, k, v, is_causal=True)
  x += attention.reshape(x.shape) @ p["out"]
  hidden = normalize(x) @ p["up"]
  update = jax.nn.gelu(hidden) @ p["down"]
  # A Python branch, so `training` must be static.
  return x + (dropout(key, update) if training else update)


def loss(layer: Callable, params: Params, tokens: jax.Array, key: jax.Array
         ) -> jax.Array:
  def step(x: jax.Array, inputs: Any) -> tuple[jax.Array, None]:
    return layer(inputs[0], x, inputs[1], training=True), None
  keys = jax.random.split(key, len(params["layers"]["up"]))
  x, _ = jax.lax.scan(step, params["embed"][tokens[:, :-1]],
                      (params["layers"], keys))
  log_p = jax.nn.log_softmax(normalize(x) @ params["unembed"])
  return -jnp.take_along_axis(log_p, tokens[:, 1:, None], -1).mean()


def initial_params(size: Size) -> Params:
  rng, n, w = np.random.default_rng(0), size.layers, size.width
  def normal(*shape: int) -> np.ndarray:
    return (rng.normal(size=shape) / shape[-2] ** 0.5).astype(np.float32)
  return dict(embed=8 * normal(128, w), unembed=normal(w, 128), layers=dict(
      qkv=normal(n, w, 3 * w), out=normal(n, w, w), up=normal(n, w, 4 * w),
      down=normal(n, 4 * w, w)))


def compare(size: Size, steps: int) -> list[Run]:
  text = np.frombuffer(TEXT, np.uint8).astype(np.int32)
  offsets = 5 * np.arange(size.batch)[:, None] + np.arange(size.length + 1)
  tokens = text[offsets % len(text)]
  keys = jax.random.split(jax.random.key(0, impl="rbg"), steps)

  def step_with(layer: Callable) -> Any:
    return jax.jit(jax.value_and_grad(functools.partial(loss, layer)))
  args = initial_params(size), tokens, keys[0]
  by_hand = step_with(jax.checkpoint(block, static_argnames="training"))
  variants = {"as written": step_with(block), "each layer": by_hand,
              "fit_memory": fit_memory(step_with(block), needs(by_hand, *args))}

  runs, reference = [], None
  for name, step in variants.items():
    print(f"{name}: compiling", flush=True)
    params = jax.device_put(initial_params(size))
    first = np.concatenate(
        [g.ravel() for g in jax.tree.leaves(step(params, tokens, keys[0])[1])])
    reference = first if reference is None else reference
    losses, seconds = [], []
    for i, key in enumerate(keys):
      start = time.perf_counter()
      value, grads = jax.block_until_ready(step(params, tokens, key))
      seconds.append(time.perf_counter() - start)
      params = jax.tree.map(lambda p, g: p - 0.1 * g, params, grads)
      losses.append(float(value))
      if i % 10 == 0 or i == steps - 1:
        print(f"  step {i:2}  loss {value:.4f}", flush=True)
    runs.append(Run(name, losses, float(np.median(seconds)),
                    float(abs(first - reference).max() / abs(reference).max()),
                    needs(step, *args),
                    step.report(*args) if name == "fit_memory" else None))
  return runs


def main() -> None:
  print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}")
  runs = compare(Size(), steps=30)
  print(f"\n{'':14}{'memory':>12}{'step':>10}{'final loss':>12}"
        f"{'gradient error':>16}")
  for run in runs:
    print(f"{run.name:14}{run.device_bytes / MIB:8.1f} MiB"
          f"{run.seconds_per_step * 1e3:7.0f} ms{run.losses[-1]:12.4f}"
          f"{run.gradient_error:16.1e}")
  if max(run.gradient_error for run in runs) > 1e-4:
    raise SystemExit("The gradients disagree.")
  print("The gradients agree.")
  print(f"\nThe plan of {runs[-1].name}:\n{runs[-1].report}")


if __name__ == "__main__":
  main()
