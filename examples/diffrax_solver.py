"""Takes a gradient through Diffrax's solver, in a stated amount of memory.

With `ForwardMode`, Diffrax runs one plain `while_loop` inside another, which
JAX cannot reverse. A budget gives both the checkpoints that fit.
"""

from __future__ import annotations

from typing import Any

import diffrax
import jax
from jax.ad_checkpoint import fit_memory
import jax.numpy as jnp

from fitting import needs


def van_der_pol(time: Any, y: Any, damping: Any) -> jax.Array:
  position, speed = y
  return jnp.stack([speed, damping * (1 - position**2) * speed - position])


def loss(damping: float, adjoint: Any = diffrax.ForwardMode) -> jax.Array:
  positions = jnp.linspace(0.5, 2, 2048)
  solution: Any = diffrax.diffeqsolve(
      diffrax.ODETerm(van_der_pol), diffrax.Tsit5(), t0=0, t1=10, dt0=0.01,
      y0=jnp.stack([positions, 0 * positions]), args=damping, adjoint=adjoint(),
      stepsize_controller=diffrax.PIDController(rtol=1e-5, atol=1e-5))
  return jnp.mean(solution.ys**2)


def main() -> None:
  own = jax.jit(jax.grad(lambda d: loss(d, diffrax.RecursiveCheckpointAdjoint)))
  fitted = fit_memory(jax.jit(jax.grad(loss)), "2 MiB")
  for name, step in ("Diffrax's own adjoint", own), ("fit_memory", fitted):
    print(f"{name}: gradient {step(1.2):.6f} "
          f"in {needs(step, 1.2) / 2**20:.2f} MiB")


if __name__ == "__main__":
  main()
