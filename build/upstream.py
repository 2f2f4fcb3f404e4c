"""JAX's own tests on stock and on the fork, compared by test id."""

from __future__ import annotations

import dataclasses
import json
import os
from pathlib import Path
import subprocess
import tempfile
from xml.etree import ElementTree

import environment
from shell import ForkError

# The files that cover what the series touches.
DEFAULT_FILES = tuple(f"{name}_test.py" for name in (
    "api", "api_util", "custom_api", "debug_info", "key_reuse",
    "lax_control_flow", "memories", "mutable_array", "name_stack", "tree_util"))
_FINISHED = 0, 1, 5  # pytest's exit codes for passed, failed, and no tests
_USAGE_ERROR = 4

Outcomes = dict[str, str]


@dataclasses.dataclass
class Comparison:
  lost: list[str] = dataclasses.field(default_factory=list)
  gained: list[str] = dataclasses.field(default_factory=list)
  failing_on_both: list[str] = dataclasses.field(default_factory=list)
  not_checked: list[str] = dataclasses.field(default_factory=list)
  passing_on_both: int = 0

  def add(self, file: str, stock: Outcomes, fork: Outcomes) -> None:
    if not set(stock.values()) - {"skipped"}:
      why = "skipped whole" if stock else "not collected, or nothing selected"
      self.not_checked.append(f"{file} ({why})")
    for test in sorted({*stock, *fork}):
      before, after = stock.get(test), fork.get(test, "did not run")
      if before == after == "passed":
        self.passing_on_both += 1
      elif before == after == "failed":
        self.failing_on_both.append(test)
      elif before == "passed" or (before, after) == ("skipped", "failed"):
        self.lost.append(f"{test} ({after})")
      elif after == "passed":
        self.gained.append(test)

  def __str__(self) -> str:
    groups = {"failing on both": self.failing_on_both, "gained": self.gained,
              "files not checked": self.not_checked, "lost": self.lost}
    lines = [f"{title}: {item}" for title in groups for item in groups[title]]
    counts = ", ".join(f"{len(v)} {title}" for title, v in groups.items())
    return "\n".join([*lines, f"{self.passing_on_both} pass on both, {counts}"])


def _read_outcomes(report: Path, file: str) -> Outcomes:
  outcomes = {}
  module = Path(file).stem
  for case in ElementTree.parse(report).iter("testcase"):
    if not (scope := case.get("classname")):
      continue  # The file itself, when it is skipped or cannot be imported.
    classes = f".{scope}.".partition(f".{module}.")[2].split(".")[:-1]
    test = "::".join([file, *classes, case.get("name", "")])
    tags = {child.tag for child in case}
    if tags & {"failure", "error"}:
      outcomes[test] = "failed"
    else:
      outcomes.setdefault(test, "skipped" if "skipped" in tags else "passed")
  return outcomes


def _run_pytest(python: Path, jax: Path, folder: Path, target: str,
                options: list[str]) -> Outcomes | None:
  """Each test's outcome, or None if pytest did not get to the end."""
  with tempfile.TemporaryDirectory() as scratch:
    report = Path(scratch, "report.xml")
    # `-p jax` imports JAX first, so a clone around `folder` cannot shadow it.
    code = subprocess.run(
        [python, "-P", "-m", "pytest", "-p", "jax", "-p", "no:cacheprovider",
         "-qq", "--tb=no", "-rN", "--disable-warnings", "--maxfail=0",
         "--continue-on-collection-errors", f"--junitxml={report}", *options,
         target], cwd=folder, env=environment.variables(jax)).returncode
    if code == _USAGE_ERROR:
      raise ForkError(f"pytest could not start on {target} with {options}.")
    if code not in _FINISHED or not report.is_file():
      return None
    return _read_outcomes(report, target.partition("::")[0])


def compare(python: Path, stock: Path, fork: Path, folder: Path,
            arguments: list[str], cache: Path) -> Comparison:
  """Runs each selected file with ``stock`` and then ``fork`` on the path."""
  if not folder.is_dir():
    raise ForkError(f"{folder} is not a folder. Name JAX's tests/ folder.")
  if (folder / "tests").is_dir():
    folder /= "tests"
  targets = [a for a in arguments
             if a.partition("::")[0].endswith(".py") and a[0] != "-"]
  options = [a for a in arguments if a not in targets]
  packages = subprocess.check_output([python, "-m", "pip", "freeze"], text=True)
  setting = environment.digest(
      str(stock), options,
      [line for line in packages.splitlines() if not line.startswith("jax ")],
      sorted(i for i in os.environ.items() if i[0].startswith(("JAX", "XLA"))),
      [p.read_bytes() for p in sorted(folder.rglob("*.py"))],
      [p.read_bytes() for p in folder.parent.glob("conftest.py")])
  cache.mkdir(parents=True, exist_ok=True)

  result = Comparison()
  selection = [t.removeprefix("tests/") for t in targets] or DEFAULT_FILES
  for number, target in enumerate(selection, 1):
    progress = f"[{number}/{len(selection)}] {target}"
    if not (folder / target.partition("::")[0]).is_file():
      result.not_checked.append(f"{target} (no such file)")
      continue
    cached = cache / f"{environment.digest(setting, target)}.json"
    print(progress, "on stock" + cached.is_file() * " (cached)", flush=True)
    if not cached.is_file():
      before = _run_pytest(python, stock, folder, target, options)
      if before is None:
        result.not_checked.append(f"{target} (pytest died on stock)")
        continue
      partial = cached.with_suffix(".partial")
      partial.write_text(json.dumps(before))
      partial.replace(cached)
    print(progress, "on the fork", flush=True)
    result.add(target, json.loads(cached.read_text()),
               _run_pytest(python, fork, folder, target, options) or {})
  return result
