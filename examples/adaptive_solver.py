"""Fits a parameter through an adaptive-step solver that prints its progress.

The solver runs until it reaches the end time, so its number of steps depends on
the parameter. Without `checkpoints`, reverse mode needs a scan of some maximum
length, which stores every step. Run it with `python adaptive_solver.py`.
"""

from __future__ import annotations

from collections.abc import Callable
import functools
from typing import Any, NamedTuple

import jax
from jax import lax
import jax.numpy as jnp

OSCILLATORS = 2048
END_TIME = 10.0
TOLERANCE = 1e-4
MAX_STEPS = 1000  # Only the scan needs this.
TRUE_DAMPING = 1.5


class State(NamedTuple):
  steps: jax.Array
  time: jax.Array
  dt: jax.Array
  y: jax.Array


def van_der_pol(damping: jax.Array, y: jax.Array) -> jax.Array:
  position, speed = y
  return jnp.stack([speed, damping * (1 - position**2) * speed - position])


def attempt(damping: jax.Array, state: State, verbose: bool = False) -> State:
  """One Bogacki-Shampine step, which is rejected if its error is too large."""
  steps, time, dt, y = state
  dt = jnp.minimum(dt, END_TIME - time)
  k1 = van_der_pol(damping, y)
  k2 = van_der_pol(damping, y + dt / 2 * k1)
  k3 = van_der_pol(damping, y + 3 * dt / 4 * k2)
  new = y + dt * (2 * k1 + 3 * k2 + 4 * k3) / 9
  k4 = van_der_pol(damping, new)
  # The choice of step size is not part of the solution's derivative.
  error = lax.stop_gradient(
      jnp.abs(dt * (-5 * k1 + 6 * k2 + 8 * k3 - 9 * k4) / 72).max() / TOLERANCE)
  if verbose:
    lax.cond(steps % 100 == 0,
             lambda: jax.debug.print("    step {:3}, t = {:.2f}, dt = {:.3f}",
                                     steps, time, dt, ordered=True),
             lambda: None)
  accept = error <= 1
  return State(steps + 1, jnp.where(accept, time + dt, time),
               dt * jnp.clip(0.9 * error ** (-1 / 3), 0.2, 5),
               jnp.where(accept, new, y))


def start() -> State:
  positions = jnp.linspace(0.5, 2, OSCILLATORS)
  return State(jnp.int32(0), jnp.float32(0), jnp.float32(0.01),
               jnp.stack([positions, jnp.zeros_like(positions)]))


def solve(damping: jax.Array, verbose: bool = False) -> jax.Array:
  return lax.while_loop(lambda state: state.time < END_TIME,
                        functools.partial(attempt, damping, verbose=verbose),
                        start(), checkpoints=16).y


def solve_by_scan(damping: jax.Array) -> jax.Array:
  """The usual way round. Once at the end time, each step has size zero."""
  step = lambda state, _: (attempt(damping, state), None)
  return lax.scan(step, start(), length=MAX_STEPS)[0].y


def loss_and_slope(solver: Callable, observed: jax.Array) -> Any:
  loss = lambda damping: jnp.mean((solver(damping) - observed) ** 2)
  return jax.jit(jax.value_and_grad(loss)).lower(jnp.float32(1)).compile()


def main() -> None:
  observed = solve(jnp.float32(TRUE_DAMPING))
  before = loss_and_slope(solve_by_scan, observed)
  after = loss_and_slope(functools.partial(solve, verbose=True), observed)
  for name, step in (f"scan of {MAX_STEPS:,} steps", before), (
      "while_loop with 16 checkpoints", after):
    size = step.memory_analysis().temp_size_in_bytes / 2**20
    print(f"Memory for the gradient, {name}: {size:.2f} MiB")

  damping = jnp.float32(1.2)
  for i in range(10):
    loss, slope = after(damping)
    jax.effects_barrier()
    print(f"Iteration {i}: damping {damping:.4f}, loss {loss:.2e}")
    if loss < 1e-8:
      break
    damping -= 2 * loss / slope  # Newton's step to a double root.
  assert abs(damping - TRUE_DAMPING) < 1e-3


if __name__ == "__main__":
  main()
