"""Trains a deep Equinox network within 32 MiB."""

from __future__ import annotations

import equinox as eqx
import jax
from jax.ad_checkpoint import fit_memory
import jax.numpy as jnp

from fitting import compare


@eqx.filter_jit
def train_step(model: eqx.nn.MLP, x: jax.Array) -> tuple[eqx.nn.MLP, jax.Array]:
  loss = lambda model: ((jax.vmap(model)(x) - jnp.sin(3 * x) - 1) ** 2).mean()
  value, grads = eqx.filter_value_and_grad(loss)(model)
  return eqx.apply_updates(model, jax.tree.map(lambda g: -g, grads)), value


def main() -> None:
  model = eqx.nn.MLP(8, 8, 128, 8, jax.nn.gelu, key=jax.random.key(0))
  x = jax.random.normal(jax.random.key(1), (16384, 8))

  step = fit_memory(train_step, "32 MiB")
  compare(train_step, step, model, x)
  for i in range(5):
    model, loss = step(model, x)
    print(f"step {i}: loss {loss:.3f}")


if __name__ == "__main__":
  main()
