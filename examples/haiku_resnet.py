"""Trains Haiku's ResNet-18, as its authors wrote it, within 400 MiB."""

from __future__ import annotations

from typing import Any

import haiku as hk
import jax
from jax.ad_checkpoint import fit_memory
import jax.numpy as jnp
import numpy as np
import optax

from fitting import compare

network = hk.without_apply_rng(hk.transform_with_state(
    lambda images: hk.nets.ResNet18(10)(images, is_training=True)))


@jax.jit(donate_argnums=(0, 1))
def train_step(params: Any, state: Any, images: jax.Array, labels: jax.Array
               ) -> tuple[Any, Any, jax.Array]:
  def loss(params: Any) -> tuple[jax.Array, Any]:
    logits, new_state = network.apply(params, state, images)
    return optax.softmax_cross_entropy_with_integer_labels(
        logits, labels).mean(), new_state
  (value, state), grads = jax.value_and_grad(loss, has_aux=True)(params)
  return jax.tree.map(lambda p, g: p - 0.05 * g, params, grads), state, value


def main() -> None:
  images = np.random.default_rng(0).normal(size=(48, 128, 128, 3)).astype("f4")
  labels = jnp.arange(len(images)) % 10
  params, state = jax.jit(network.init)(jax.random.key(0), images[:1])

  step = fit_memory(train_step, "400 MiB")
  compare(train_step, step, params, state, images, labels)
  for i in range(3):
    params, state, loss = step(params, state, images, labels)
    print(f"step {i}: loss {loss:.3f}")


if __name__ == "__main__":
  main()
