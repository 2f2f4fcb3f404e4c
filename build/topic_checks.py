"""Proves what each topic says of itself: its needs, and the fault it fixes."""

from __future__ import annotations

from collections.abc import Sequence
import dataclasses
from pathlib import Path
import subprocess

import environment
from project import Project
import series
from series import Topic
from shell import ForkError


@dataclasses.dataclass
class _Trial:
  project: Project
  python: Path
  picker: series.Picker

  def _error(self, *args: str | Path) -> str | None:
    tree = self.picker.git.path
    done = subprocess.run([self.python, *args], cwd=tree, text=True,
                          env=environment.variables(tree),
                          stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    return (done.stdout or "It died.") if done.returncode else None

  def example_error(self, topic: Topic) -> str | None:
    return self._error("-B", "-c", topic.example or "import jax")

  def error(self, topics: Sequence[Topic]) -> str | None:
    """What goes wrong for the last of ``topics``, with only these applied."""
    try:
      self.picker.pick(topics)
    except ForkError as e:
      return str(e)
    return self.example_error(topics[-1]) or self._error(
        "-B", "-m", "pytest", "-qx", "-p", "no:cacheprovider", "-c",
        self.project.pyproject, *topics[-1].tests)


def _check(trial: _Trial, topics: Sequence[Topic], topic: Topic) -> None:
  if not topic.tests:
    raise ForkError(f"Topic {topic.name} has no tests of its own.")
  *needed, _ = series.with_needs(topics, [topic.name])
  if topic.example:
    trial.picker.pick(needed)
    if not trial.example_error(topic):
      raise ForkError(f"The example of {topic.name} passes without it. If JAX "
                      "has fixed the fault, drop the patch and keep the test.")
  if error := trial.error([*needed, topic]):
    raise ForkError(f"The tests of {topic.name} need a later topic or one that "
                    f"its `Needs:` line lacks, or they fail:\n{error}")
  for name in topic.needs:
    others = series.with_needs(topics, set(topic.needs) - {name})
    if name in [other.name for other in others]:
      raise ForkError(f"Topic {topic.name} lists {name}, which another of its "
                      "needs brings in.")
    if not trial.error([*(t for t in needed if t.name != name), topic]):
      raise ForkError(f"Topic {topic.name} does not need {name}.")


def check(project: Project, python: Path, names: list[str]) -> None:
  topics = series.load(project.root)
  series.with_needs(topics, names)  # Refuses unknown names.
  with series.committed(environment.release(project), topics) as git:
    trial = _Trial(project, python, series.Picker(git, topics))
    for topic in topics:
      if not names or {topic.name, f"{topic.name}.patch"} & set(names):
        print(f"{topic.name}: needs {', '.join(topic.needs) or 'nothing'}",
              flush=True)
        _check(trial, topics, topic)
