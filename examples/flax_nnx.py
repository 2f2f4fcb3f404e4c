"""Trains a Flax NNX language model with Optax, within 48 MiB."""

from __future__ import annotations

from flax import nnx
import jax
from jax.ad_checkpoint import fit_memory
import jax.numpy as jnp
import optax

from fitting import compare


class Block(nnx.Module):

  def __init__(self, width: int, rngs: nnx.Rngs) -> None:
    self.norms = nnx.List([nnx.LayerNorm(width, rngs=rngs) for _ in range(2)])
    self.attention = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
    self.up = nnx.Linear(width, 4 * width, rngs=rngs)
    self.down = nnx.Linear(4 * width, width, rngs=rngs)

  def __call__(self, x: jax.Array) -> jax.Array:
    x += self.attention(self.norms[0](x), mask=nnx.make_causal_mask(x[..., 0]))
    return x + self.down(nnx.gelu(self.up(self.norms[1](x))))


@nnx.jit
def train_step(model: nnx.Sequential, optimizer: nnx.Optimizer,
               tokens: jax.Array) -> jax.Array:
  def loss(model: nnx.Sequential) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(
        model(tokens[:, :-1]), tokens[:, 1:]).mean()
  value, grads = nnx.value_and_grad(loss)(model)
  optimizer.update(model, grads)
  return value


def main() -> None:
  rngs, width, vocabulary = nnx.Rngs(0), 64, 4096
  model = nnx.Sequential(nnx.Embed(vocabulary, width, rngs=rngs),
                         *(Block(width, rngs) for _ in range(3)),
                         nnx.Linear(width, vocabulary, rngs=rngs))
  optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)
  tokens = (jnp.arange(8)[:, None] + 7 * jnp.arange(257)) % 101

  step = fit_memory(train_step, "48 MiB")
  compare(train_step, step, model, optimizer, tokens)
  for i in range(10):
    print(f"step {i}: loss {step(model, optimizer, tokens):.3f}")


if __name__ == "__main__":
  main()
