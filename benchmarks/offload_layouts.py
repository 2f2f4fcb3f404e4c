"""Device and host memory of offloaded stacks of layers, compiled for an H100.

Exits with 1 if a layout does not compile, or is over its limit.
It uses only stock's API, so that it can measure stock too.
"""

from __future__ import annotations

from collections.abc import Callable
import sys
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import checkpoint_name
import jax.numpy as jnp

from measure import MIB, compiled_memory

POLICY = jax.checkpoint_policies.save_and_offload_only_these_names(
    names_which_can_be_saved=[], names_which_can_be_offloaded=["carry"],
    offload_src="device", offload_dst="pinned_host")


def layer(x: jax.Array, w: jax.Array) -> jax.Array:
  return jnp.tanh(checkpoint_name(x, "carry") @ w)


def scalar_layer(x: jax.Array, w: jax.Array) -> jax.Array:
  return jnp.sin(x * checkpoint_name((x @ w).sum(), "carry"))


def optional(body: Callable) -> Callable:
  return lambda x, w: lax.cond(w.ravel()[0] > 0, body, lambda x, _: x, x, w)


def scanned(body: Callable, **options: Any) -> Callable:
  return lambda x, ws: lax.scan(lambda x, w: (body(x, w), None), x, ws,
                                **options)[0]


def offloaded(body: Callable, **options: Any) -> Callable:
  return scanned(jax.checkpoint(body, policy=POLICY, prevent_cse=False),
                 **options)


# The model, the leading axes of its weights, and the most device MiB allowed.
LAYOUTS = {
    "flat": (offloaded(layer), (48,), 26),
    "nested": (scanned(offloaded(layer)), (16, 3), 26),
    "cond": (offloaded(optional(layer)), (48,), 44),
    "scalar": (offloaded(scalar_layer), (12,), 130),
    "unrolled twice": (offloaded(layer, unroll=2), (48,), 44),
    "scan in cond": (optional(offloaded(layer)), (48,), 26),
    "scan in cond in scan": (scanned(optional(offloaded(layer))), (4, 12), 38),
    "three scans and a cond": (
        scanned(scanned(offloaded(optional(layer)))), (2, 4, 6), 96)}


def main() -> None:
  failed = False
  print("| Layout | Device MiB | Host MiB |")
  for name, (model, leading, limit) in LAYOUTS.items():
    step = jax.grad(lambda ws, x, model=model: model(x, ws).sum())
    args = [jax.ShapeDtypeStruct(shape, "float32")
            for shape in ((*leading, 128, 128), (16384, 128))]
    try:
      memory = compiled_memory(step, *args, platform="gpu")
    except jax.errors.JaxRuntimeError:
      print(f"| {name} | does not compile | |")
      failed = True
      continue
    failed |= memory.temp_size_in_bytes > limit * MIB
    print(f"| {name} | {memory.temp_size_in_bytes / MIB:.0f} | "
          f"{memory.host_temp_size_in_bytes / MIB:.0f} |", flush=True)
  sys.exit(failed)


if __name__ == "__main__":
  main()
