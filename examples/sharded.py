"""Fits a step whose weights and batch are sharded over four devices."""

from __future__ import annotations

import jax
from jax.ad_checkpoint import fit_memory
import jax.numpy as jnp

from fitting import compare


@jax.jit(donate_argnums=0)
def train_step(weights: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
  def loss(weights: jax.Array) -> jax.Array:
    layer = lambda h, w: (h + jnp.tanh(h @ w) @ w.T / 4, None)
    return ((jax.lax.scan(layer, x, weights)[0] - jnp.cos(x)) ** 2).mean()
  value, grads = jax.value_and_grad(loss)(weights)
  return weights - grads, value


def main() -> None:
  jax.config.update("jax_num_cpu_devices", 4)
  mesh = jax.sharding.Mesh(jax.devices()[:4], "data")
  def normal(spec: jax.P, *shape: int) -> jax.Array:
    return jax.device_put(jax.random.normal(jax.random.key(0), shape),
                          jax.NamedSharding(mesh, spec))
  weights = normal(jax.P(None, "data"), 12, 64, 256) / 16
  x = normal(jax.P("data"), 16384, 64)

  step = fit_memory(train_step, "48 MiB")  # On each device.
  compare(train_step, step, weights, x)
  for i in range(5):
    weights, loss = step(weights, x)
    print(f"step {i}: loss {loss:.3f}")


if __name__ == "__main__":
  main()
