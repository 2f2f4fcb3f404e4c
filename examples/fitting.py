"""What the examples share: they print memory before and after."""

from __future__ import annotations

from typing import Any


def needs(step: Any, *args: Any) -> int:
  """The bytes that the compiled step takes on each device."""
  compiled = step.lower(*args).compile()
  memory = getattr(compiled, "compiled", compiled).memory_analysis()
  return (memory.argument_size_in_bytes + memory.output_size_in_bytes
          - memory.alias_size_in_bytes + memory.temp_size_in_bytes)


def compare(step: Any, fitted: Any, *args: Any) -> tuple[int, int]:
  before, after = needs(step, *args), needs(fitted, *args)
  print(fitted.report(*args))
  print(f"\nAs written: {before / 2**20:,.0f} MiB. "
        f"Fitted: {after / 2**20:,.0f} MiB.")
  return before, after
