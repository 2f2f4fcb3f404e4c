"""Whole models of different shapes, given as shapes alone.

``Model.build(wrap)`` gives ``f(params, x, key)`` with ``wrap`` around each
block.
"""

from __future__ import annotations

from collections.abc import Callable
import functools
from typing import Any, NamedTuple

import jax
from jax import lax
import jax.numpy as jnp

import workloads
from workloads import rms_normalize, standardize

ATTENTION: dict[str, Any] = dict(width=512, heads=8, dtype=jnp.bfloat16)


class Model(NamedTuple):
  build: Callable[[Callable], Callable]
  args: tuple[Any, Any, Any]


def _array(*shape: int) -> jax.ShapeDtypeStruct:
  return jax.ShapeDtypeStruct(shape, jnp.bfloat16)


def _key() -> jax.ShapeDtypeStruct:
  return jax.eval_shape(jax.random.key, 0)


def _unrolled(block: Callable, params: Any, x: Any, depth: int) -> Model:
  return Model(lambda wrap: functools.partial(workloads.unrolled, wrap(block)),
               ([params] * depth, x, _key()))


def stack(name: str, depth: int, scan: bool = False, **sizes: Any) -> Model:
  block, params, x, key = workloads.abstract(workloads.WORKLOADS[name], **sizes)
  if not scan:
    return _unrolled(block, params, x, depth)
  params = jax.tree.map(
      lambda a: jax.ShapeDtypeStruct((depth, *a.shape), a.dtype), params)
  return Model(lambda wrap: functools.partial(workloads.scanned, wrap(block)),
               (params, x, key))


def mlp(batch: int = 16384, width: int = 1024) -> Model:
  def block(p: Any, x: jax.Array, key: jax.Array) -> jax.Array:
    return x + jax.nn.gelu(standardize(x) @ p[0]) @ p[1]
  return _unrolled(block, (_array(width, 4 * width), _array(4 * width, width)),
                   _array(batch, width), 10)


def mixer(batch: int = 64, seq: int = 256, width: int = 512) -> Model:
  def block(p: Any, x: jax.Array, key: jax.Array) -> jax.Array:
    h = standardize(x).swapaxes(1, 2)
    x = x + (jax.nn.gelu(h @ p[0]) @ p[1]).swapaxes(1, 2)
    return x + jax.nn.gelu(standardize(x) @ p[2]) @ p[3]
  params = (_array(seq, 2 * seq), _array(2 * seq, seq),
            _array(width, 4 * width), _array(4 * width, width))
  return _unrolled(block, params, _array(batch, seq, width), 6)


def linear_attention(batch: int = 8, seq: int = 2048, width: int = 512,
                     chunk: int = 256) -> Model:
  """Each block has a scan over chunks of the sequence."""
  def step(state: jax.Array, qkv: Any) -> tuple[jax.Array, jax.Array]:
    q, k, v = qkv
    out = q @ state + jnp.tril(q @ k.mT) @ v
    return state * 0.9 + k.mT @ v, out

  def block(p: Any, x: jax.Array, key: jax.Array) -> jax.Array:
    qkv = [rms_normalize(x) @ w for w in p[:3]]
    _, out = lax.scan(
        step, jnp.zeros((batch, width, width), x.dtype),
        tuple(a.reshape(batch, -1, chunk, width).swapaxes(0, 1) for a in qkv))
    x = x + out.swapaxes(0, 1).reshape(x.shape) @ p[3]
    return x + jax.nn.gelu(rms_normalize(x) @ p[4]) @ p[5]
  params = [*[_array(width, width)] * 4, _array(width, 4 * width),
            _array(4 * width, width)]
  return _unrolled(block, params, _array(batch, seq, width), 6)


def language_model(vocabulary: int = 8192) -> Model:
  """Llama blocks between an embedding and a loss, which have no checkpoint."""
  body, (layers, x, key) = stack("llama", 6, batch=8, seq=512, **ATTENTION)
  def build(wrap: Callable) -> Callable:
    def f(params: Any, x: jax.Array, key: jax.Array) -> jax.Array:
      table, layers = params
      tokens = (x[..., 0] * 100).astype(int) % vocabulary
      h = body(wrap)(layers, table[tokens] + x, key)
      logits = (rms_normalize(h) @ table.T).astype("float32")
      return jnp.take_along_axis(jax.nn.log_softmax(logits), tokens[..., None],
                                 -1)
    return f
  return Model(build, ((_array(vocabulary, x.shape[-1]), layers), x, key))


def unet(batch: int = 16, size: int = 128, channels: int = 128) -> Model:
  def block(kernels: Any, x: jax.Array) -> jax.Array:
    for kernel in kernels:
      x = jax.nn.silu(standardize(lax.conv_general_dilated(
          x, kernel, (1, 1), "SAME",
          dimension_numbers=("NHWC", "HWIO", "NHWC"))))
    return x

  def build(wrap: Callable) -> Callable:
    def f(params: Any, x: jax.Array, key: jax.Array) -> jax.Array:
      skips = []
      for kernels in params[:2]:
        skips.append(x := wrap(block)(kernels, x))
        n, h, w, c = x.shape
        x = x.reshape(n, h // 2, 2, w // 2, 2, c).mean((2, 4))
      x = wrap(block)(params[2], x)
      for kernels, skip in zip(params[3:], reversed(skips)):
        x = jnp.concatenate([x.repeat(2, 1).repeat(2, 2), skip], -1)
        x = wrap(block)(kernels, x)
      return x
    return f
  params = [(_array(3, 3, i * channels, o * channels),
             _array(3, 3, o * channels, o * channels))
            for i, o in [(1, 1), (1, 2), (2, 4), (6, 2), (3, 1)]]
  return Model(build, (params, _array(batch, size, size, channels), _key()))


def experts(tokens: int = 8192, width: int = 512, count: int = 8) -> Model:
  """Every expert sees every token, and a router weighs them."""
  def block(p: Any, x: jax.Array, key: jax.Array) -> jax.Array:
    h = rms_normalize(x)
    hidden = jax.nn.relu(jnp.einsum("td,edh->eth", h, p[1])) ** 2
    return x + jnp.einsum("te,eth,ehd->td", jax.nn.softmax(h @ p[0]), hidden,
                          p[2])
  params = (_array(width, count), _array(count, width, width),
            _array(count, width, width))
  return _unrolled(block, params, _array(tokens, width), 4)


def recurrent(steps: int = 256, batch: int = 256, width: int = 512) -> Model:
  """A gated recurrent unit."""
  def build(wrap: Callable) -> Callable:
    def f(p: Any, xs: jax.Array, key: jax.Array) -> jax.Array:
      def cell(h: jax.Array, x: jax.Array) -> tuple[jax.Array, None]:
        keep, reset = jnp.split(jax.nn.sigmoid(jnp.hstack([x, h]) @ p[0]), 2, 1)
        new = jnp.tanh(jnp.hstack([x, reset * h]) @ p[1])
        return keep * h + (1 - keep) * new, None
      return lax.scan(wrap(cell), xs[0], xs)[0]
    return f
  params = _array(2 * width, 2 * width), _array(2 * width, width)
  return Model(build, (params, _array(steps, batch, width), _key()))


def message_passing(nodes: int = 16384, degree: int = 8, width: int = 128
                    ) -> Model:
  def block(p: Any, x: jax.Array, key: jax.Array) -> jax.Array:
    edges = jnp.arange(nodes * degree)
    source, target = edges * 7919 % nodes, edges // degree
    pairs = jnp.hstack([x[source], x[target]])
    messages = jax.nn.silu(pairs @ p[0]) @ p[1]
    return standardize(x + jax.ops.segment_sum(messages, target, nodes))
  single = lambda *shape: jax.ShapeDtypeStruct(shape, "float32")
  params = single(2 * width, 2 * width), single(2 * width, width)
  return _unrolled(block, params, single(nodes, width), 5)


def encoder(batch: int = 32, seq: int = 400, width: int = 384) -> Model:
  """Attention from the library, with the normalization after each part."""
  def block(p: Any, x: jax.Array, key: jax.Array) -> jax.Array:
    q, k, v = jnp.split((x @ p[0]).reshape(batch, seq, -1, 64), 3, 2)
    attended = jax.nn.dot_product_attention(q, k, v).reshape(x.shape)
    x = standardize(x + attended @ p[1])
    return standardize(x + jax.nn.relu(x @ p[2]) @ p[3])
  params = (_array(width, 3 * width), _array(width, width),
            _array(width, 4 * width), _array(4 * width, width))
  return _unrolled(block, params, _array(batch, seq, width), 4)


# No rule of the estimate may be fitted to these, which measure its error.
UNSEEN: dict[str, Callable[[], Model]] = {
    "recurrent": recurrent, "message passing": message_passing,
    "encoder": encoder}

MODELS: dict[str, Callable[[], Model]] = {
    "llama, scanned": lambda: stack("llama", 8, scan=True, batch=4, seq=1024,
                                    **ATTENTION),
    "convolution": lambda: stack("conv", 6, batch=32, size=64, channels=128),
    "ode": lambda: stack("ode", 8, batch=8192, width=256, hidden=1024),
    "mlp": mlp,
    "experts": experts,
    "mixer": mixer,
    "linear attention": linear_attention,
    "language model": language_model,
    "gpt, scanned": lambda: stack("gpt", 8, scan=True, batch=8, seq=512,
                                  **ATTENTION),
    "gpt": lambda: stack("gpt", 6, batch=4, seq=1024, **ATTENTION),
    "u-net": unet,
    "llama, wide": lambda: stack("llama", 6, batch=2, seq=2048, width=1024,
                                 heads=16, kv_heads=4, dtype=jnp.bfloat16),
    "llama, large batch": lambda: stack(
        "llama", 4, batch=8, seq=1024, width=1024, heads=8, dtype=jnp.bfloat16),
    "llama, float32": lambda: stack("llama", 4, batch=16, seq=384, width=768,
                                    heads=12, kv_heads=4),
    "gpt, wide": lambda: stack("gpt", 4, batch=16, seq=256, width=1024, heads=8,
                               dtype=jnp.bfloat16),
    "convolution, deep": lambda: stack("conv", 10, batch=16, size=48,
                                       channels=256, dtype=jnp.bfloat16)}
