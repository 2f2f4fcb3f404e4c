"""A git merge driver that settles conflicts between import lines.

A topic adds its imports next to upstream's, and next to other topics'. Git
calls any two changes to neighboring lines a conflict, but imports are a set.

Usage: merge_imports.py BASE OURS THEIRS. The result replaces OURS.
"""

from __future__ import annotations

from pathlib import Path
import re
import subprocess
import sys

_CONFLICT = re.compile(
    rb"(?ms)^<{7} \w+\n(.*?)^\|{7} \w+\n(.*?)^={7}\n(.*?)^>{7} \w+\n")
_IMPORT = re.compile(rb"(from [\w.]+ )?import [\w., ]+\n")


def _settle(conflict: re.Match[bytes]) -> bytes:
  ours, base, theirs = (side.splitlines(True) for side in conflict.groups())
  if not all(map(_IMPORT.fullmatch, [*ours, *base, *theirs])):
    return conflict[0]
  removed = {line for line in base if line not in ours or line not in theirs}
  return b"".join(sorted({*ours, *theirs} - removed))


def main(base: str, ours: str, theirs: str) -> bool:
  """Returns whether conflicts remain."""
  done = subprocess.run(
      ["git", "merge-file", "--stdout", "--diff3", "-Lonto", "-Lbefore",
       "-Ltopic", ours, base, theirs], stdout=subprocess.PIPE)
  if done.returncode > 127:  # Below that, it counts the conflicts.
    return True
  merged = _CONFLICT.sub(_settle, done.stdout)
  Path(ours).write_bytes(merged)
  return bool(_CONFLICT.search(merged))


if __name__ == "__main__":
  sys.exit(main(*sys.argv[1:]))
