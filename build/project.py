"""Where things are in a checkout, and what its pyproject.toml says."""

from __future__ import annotations

import dataclasses
from pathlib import Path
import tomllib
from typing import Any

_PIN = "jax==="


@dataclasses.dataclass(frozen=True)
class Project:
  root: Path

  @property
  def work(self) -> Path:
    """The ignored folder for everything that the commands generate."""
    return self.root / ".work"

  @property
  def tree(self) -> Path:
    return self.work / "tree"

  @property
  def pyproject(self) -> Path:
    return self.root / "pyproject.toml"

  @property
  def settings(self) -> dict[str, Any]:
    return tomllib.loads(self.pyproject.read_text("utf-8"))

  @property
  def pin(self) -> str:
    """The JAX release that the series applies to."""
    requirement, = self.settings["build-system"]["requires"]
    return requirement.removeprefix(_PIN)

  @property
  def version(self) -> str:
    return f"{self.pin}+remat.{self.settings['tool']['fork']['revision']}"

  def set_pin(self, version: str) -> None:
    text = self.pyproject.read_text("utf-8")
    self.pyproject.write_text(
        text.replace(f'"{_PIN}{self.pin}"', f'"{_PIN}{version}"'), "utf-8")
