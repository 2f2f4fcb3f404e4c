"""The released JAX package that the series is applied to."""

from __future__ import annotations

import base64
import csv
import hashlib
from importlib import metadata
from pathlib import Path

from shell import ForkError


def record_hash(data: bytes) -> str:
  """A file's SHA-256 as a wheel's RECORD writes it."""
  digest = hashlib.sha256(data).digest()
  return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()


class Release:
  """An installed copy of JAX, read only through its RECORD."""

  def __init__(self, version: str, search_path: list[str]) -> None:
    found = list(metadata.distributions(name="jax", path=search_path))
    matching = [dist for dist in found if dist.version == version]
    if not matching:
      raise ForkError(
          f"The build needs the released jax {version}, and found "
          f"{[dist.version for dist in found] or 'none'}. Leave build "
          "isolation on, so that the installer provides it.")
    self.version = version
    self._dist = matching[0]

  def read(self, folder: str) -> dict[str, bytes]:
    """The files under a top-level folder, by their path inside it."""
    files = {}
    record = self._dist.read_text("RECORD") or ""
    for path, digest, _ in csv.reader(record.splitlines()):
      top, _, rest = path.partition("/")
      if top != folder or not digest or path.endswith(".pyc"):
        continue
      file = Path(str(self._dist.locate_file(path)))
      data = file.read_bytes() if file.is_file() else None
      if data is None or digest != f"sha256={record_hash(data)}":
        raise ForkError(f"{file} is not as released in jax {self.version}. "
                        "Remove that copy of JAX and run this again.")
      files[rest] = data
    return files

  def dist_info(self) -> dict[str, bytes]:
    return self.read(f"jax-{self.version}.dist-info")

  def unpack(self, destination: Path) -> None:
    write_files(destination / "jax", self.read("jax"))


def write_files(root: Path, files: dict[str, bytes]) -> None:
  for name, data in files.items():
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
