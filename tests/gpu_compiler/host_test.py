"""Steps with their state on the host, against XLA's compiler for an H100."""

from pathlib import Path
import subprocess
import sys

from absl.testing import absltest, parameterized
import optax

import jax
from jax import lax
from jax.ad_checkpoint import describe_gpus, fit_memory
import jax.numpy as jnp

from fit_programs import needs

GIB = 2**30
ADAM = optax.adamw(1e-3)


def shape(*dims, dtype="float32"):
  return jax.ShapeDtypeStruct(dims, dtype)


def layer(x, ws):
  up, down = (w.astype(x.dtype) for w in ws)
  return x + jax.nn.gelu(x @ up) @ down


def scanned(params, x):
  return lax.scan(lambda x, ws: (layer(x, ws), None), x, params)[0].var()


def unrolled(params, x):
  for ws in params:
    x = layer(x, ws)
  return x.var()


def step_of(loss, optimizer, micro_batches=1):
  def gradient(params, x):
    if micro_batches == 1:
      return jax.grad(loss)(params, x)
    def add(total, x):
      return jax.tree.map(jnp.add, total, jax.grad(loss)(params, x)), None
    return lax.scan(add, jax.tree.map(jnp.zeros_like, params),
                    x.reshape(micro_batches, -1, x.shape[1]))[0]

  def step(params, state, x):
    updates, state = optimizer.update(gradient(params, x), state, params)
    return optax.apply_updates(params, updates), state
  return jax.jit(step, donate_argnums=(0, 1))


class HostTest(parameterized.TestCase):

  def assert_fits(self, step, args, nbytes):
    fitted = fit_memory(step, nbytes, host_bytes="200 GiB")
    self.assertLessEqual(needs(fitted, *args), nbytes)
    self.assertNotIn('_xla_compute_type="host"',
                     fitted.lower(*args).compile().as_text())

  @parameterized.named_parameters(
      ("accumulated", optax.MultiSteps(ADAM, 4), 1),
      ("skipped", optax.apply_if_finite(ADAM, 3), 1),
      ("micro_batches", ADAM, 4))
  def test_gradients_are_never_all_on_the_device(self, optimizer, count):
    """There are 3 GiB of weights."""
    gpus = describe_gpus("H100")
    params = [(shape(4096, 16384), shape(16384, 4096))] * 6
    args = (gpus.put(params),
            gpus.put_on_host(jax.eval_shape(optimizer.init, params)),
            gpus.put(shape(4096, 4096, dtype="bfloat16")))
    self.assert_fits(step_of(unrolled, optimizer, count), args, 5.9 * GIB)

  @parameterized.named_parameters(
      ("accumulated", optax.MultiSteps(ADAM, 4), 1), ("micro_batches", ADAM, 2))
  def test_weights_are_streamed(self, optimizer, count):
    """There are 16 GiB of weights."""
    gpus = describe_gpus("H100")
    params = shape(32, 4096, 16384), shape(32, 16384, 4096)
    args = (*gpus.put_on_host((params, jax.eval_shape(optimizer.init, params))),
            gpus.put(shape(4096, 4096, dtype="bfloat16")))
    self.assert_fits(step_of(scanned, optimizer, count), args, 6 * GIB)

  def test_row_on_its_way_to_the_host_is_not_chunked(self):
    gpus = describe_gpus("H100")
    args = gpus.put(((shape(16, 256, 4096), shape(16, 4096, 256)),
                     shape(2**20, 256, dtype="bfloat16")))
    self.assert_fits(jax.jit(jax.grad(scanned)), args, 4 * GIB)

  def test_largest_depth_is_bounded_by_the_host(self):
    gpus = describe_gpus("H100")
    def arguments(depth):
      params = shape(depth, 4096, 4096), shape(depth, 4096, 4096)
      state = params, jax.eval_shape(ADAM.init, params)
      return (*gpus.put_on_host(state),
              gpus.put(shape(64, 4096, dtype="bfloat16")))
    fitted = fit_memory(step_of(scanned, ADAM), "2 GiB", host_bytes="25 GiB")
    self.assertEqual(fitted.largest(arguments, multiple_of=16), 64)

  def test_million_tokens_do_not_fall_back_on_the_smallest_plan(self):
    """That plan is modelled at 1.4 times the floor."""
    script = Path(__file__).parents[2] / "benchmarks" / "records.py"
    table = subprocess.check_output([sys.executable, script, "8b, 1M tokens"],
                                    text=True)
    *_, gib, _, _, over_the_floor, _ = table.splitlines()[-1].split("|")
    self.assertLessEqual(float(gib), 72)
    self.assertLess(float(over_the_floor), 1.3)


if __name__ == "__main__":
  absltest.main()
