"""Steps whose gradients and optimizer state fill an H100. Compiled, not run.

By hand, each layer is updated as soon as its gradient exists, and the moments
may wait on the host. `fit_memory` gets that memory and the plain Optax step.
"""

from __future__ import annotations

import dataclasses
import sys
from typing import Any

import jax
from jax import lax
from jax.ad_checkpoint import fit_memory
import jax.numpy as jnp
import optax

import measure
import roofline
import steps
from steps import GIB, Llama

LARGE = Llama(32, 4096, 14_336, batch=8, seq=4096)
# The model, its optimizer, and whether the moments are on the host.
CASES = {
    "1b, AdamW": (Llama(), optax.adamw(1e-4), False),
    "8b, SGD": (dataclasses.replace(LARGE, batch=2, seq=2048), optax.sgd(1e-4),
                False),
    "8b, AdamW": (LARGE, optax.adamw(1e-4), True)}


def by_hand(model: Llama, optimizer: Any, on_host: bool) -> Any:
  """Its moments are a pair: the table's, and a stack of each layer's."""
  tuning = steps.Tuning(loss_chunks=16, attention_chunks=8)
  def to(space: Any, tree: Any) -> Any:
    return jax.tree.map(
        lambda x: jax.device_put(x, space) if on_host and x.ndim > 1 else x,
        tree)

  def update(params: Any, grads: Any, moments: Any) -> tuple[Any, Any]:
    updates, moments = optimizer.update(
        grads, to(jax.memory.Space.Device, moments), params)
    return optax.apply_updates(params, updates), to(jax.memory.Space.Host,
                                                    moments)

  def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
    params, (table_moments, layer_moments) = state
    layer = model.layer(tuning)
    x, inputs = lax.scan(lambda x, p: (layer(x, p), x),
                         params["table"][tokens].astype(jnp.bfloat16),
                         params["layers"])
    value, (dx, dtable) = jax.value_and_grad(
        lambda x, table: model.head(x, table.astype(x.dtype), tokens, tuning),
        (0, 1))(x, params["table"])

    def back(carry: Any, i: jax.Array) -> tuple[Any, None]:
      dx, stacks = carry
      p, moments = jax.tree.map(
          lambda s: lax.dynamic_index_in_dim(s, i, 0, False), stacks)
      dx, dp = jax.vjp(layer, inputs[i], p)[1](dx)
      return (dx, jax.tree.map(
          lambda s, row: lax.dynamic_update_index_in_dim(s, row, i, 0),
                               stacks, update(p, dp, moments))), None
    (dx, (layers, layer_moments)), _ = lax.scan(
        back, (dx, (params["layers"], layer_moments)), jnp.arange(model.layers),
        reverse=True)
    table, table_moments = update(
        params["table"], dtable.at[tokens].add(dx.astype("float32")),
        table_moments)
    return (dict(table=table, layers=layers),
            (table_moments, layer_moments)), value
  return step


def placed(tree: Any, on_host: bool = False) -> Any:
  gpus = jax.ad_checkpoint.describe_gpus("H100")
  return jax.tree.map(  # The counts of steps stay on the device.
      lambda x: (gpus.put_on_host if on_host and x.ndim > 1 else gpus.put)(x),
      tree)


def plain(model: Llama, optimizer: Any, on_host: bool) -> tuple[Any, Any]:
  params, tokens = placed(model.shapes())
  moments = placed(jax.eval_shape(optimizer.init, params), on_host)
  return (jax.jit(steps.training_step(model.loss, optimizer), donate_argnums=0),
          ((params, moments), tokens))


def figures(step: Any, *args: Any) -> tuple[int, int]:
  compiled = step.lower(*args).compile()
  device, host = measure.device_bytes(compiled), measure.host_bytes(compiled)
  print(f" {device / GIB:.1f}, {host / GIB:.1f}, "
        f"{roofline.seconds(compiled) * 1e3:,.0f} |", end="", flush=True)
  return device, host


def row(name: str) -> None:
  model, optimizer, on_host = CASES[name]
  step, args = plain(model, optimizer, on_host)
  (params, _), tokens = args
  moments = placed((jax.eval_shape(optimizer.init, params["table"]),
                    jax.eval_shape(jax.vmap(optimizer.init), params["layers"])),
                   on_host)
  print(f"| {name} |", end="")
  device, host = figures(
      jax.jit(by_hand(model, optimizer, on_host), donate_argnums=0),
      (params, moments), tokens)
  figures(fit_memory(step, device, host_bytes=host), *args)
  print()


def main() -> None:
  print("| Step | By hand: GiB, on the host, ms | fit_memory |")
  for name in sys.argv[1:] or CASES:
    row(name)


if __name__ == "__main__":
  main()
