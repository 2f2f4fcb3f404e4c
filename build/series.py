"""The saved series: its format, its checks, and applying it to a release.

``patches/series`` names the topics in order. Indented under each are the new
modules, tests and docs that it owns. ``patches/<topic>.patch`` holds its commit
message, a line ``---``, and its edits to upstream files. A line ``Needs: a, b``
in the message names the earlier topics that it cannot do without.
"""

from __future__ import annotations

from collections.abc import Generator, Iterable, Sequence
import contextlib
import dataclasses
from pathlib import Path, PurePosixPath
import re
import tempfile
import textwrap

from release import Release, write_files
from shell import ForkError, Git

ORDER_FILE = "patches/series"
TRAILER = "Topic: "
_OWNED_FOLDERS = "jax", "tests", "docs"
_SEPARATOR = b"\n---\n"
_ORDER_HEADER = ("# The topics in order, each with the new files that it owns."
                 "\n# Written by `build/fork.py save`.\n")


@dataclasses.dataclass(frozen=True)
class Topic:
  name: str
  message: str
  diff: bytes
  files: dict[str, bytes]

  def __post_init__(self) -> None:
    check_name(self.name)
    for path in self.files:
      _check_owned_path(self.name, path)
    # `git am` would take such a line for the start of the patch.
    if line := re.search(r"^(---|diff -|Index: |From \S+ .*\d\d:\d\d).*",
                         self.message, re.MULTILINE):
      raise ForkError(f"The message of topic {self.name} has a line that git "
                      f"reads as part of a patch. Indent it: {line[0]}")

  @property
  def tests(self) -> list[str]:
    return [path for path in self.files if path.endswith("_test.py")]

  @property
  def needs(self) -> list[str]:
    lines = re.findall(r"(?m)^Needs:(.*)", self.message)
    return re.findall(r"[^\s,]+", " ".join(lines))

  @property
  def example(self) -> str | None:
    """The indented program in a fix's message, which fails without the fix."""
    block = re.search(r"(?m)^    (import|from) .*\n(    .*\n)*", self.message)
    return textwrap.dedent(block[0]) if block else None


def check_needs(topics: Sequence[Topic]) -> None:
  for i, topic in enumerate(topics):
    if missing := set(topic.needs) - {earlier.name for earlier in topics[:i]}:
      raise ForkError(f"Topic {topic.name} needs {', '.join(sorted(missing))}, "
                      "which is not an earlier topic.")


def with_needs(topics: Sequence[Topic], names: Iterable[str]) -> list[Topic]:
  """The named topics and all that they need, in the order of the series."""
  wanted = {name.removesuffix(".patch") for name in names}
  if unknown := wanted - {topic.name for topic in topics}:
    raise ForkError(f"There is no topic {', '.join(sorted(unknown))}. The "
                    f"topics are: {', '.join(t.name for t in topics)}.")
  for topic in reversed(topics):
    if topic.name in wanted:
      wanted.update(topic.needs)
  return [topic for topic in topics if topic.name in wanted]


def check_name(name: str) -> None:
  if not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
    raise ForkError(f"{name!r} is not a topic name: use lower-case letters, "
                    "digits and hyphens.")


def _check_owned_path(topic: str, path: str) -> None:
  parts = PurePosixPath(path).parts
  if parts[0] not in _OWNED_FOLDERS or ".." in parts:
    raise ForkError(f"Topic {topic} adds {path}, which is not under "
                    f"{'/, '.join(_OWNED_FOLDERS)}/.")


def _read_order(root: Path) -> dict[str, list[str]]:
  order: dict[str, list[str]] = {}
  for line in _read(root, ORDER_FILE).decode("utf-8-sig").splitlines():
    entry = line.strip()
    if not entry or entry.startswith("#"):
      continue
    if line[0].isspace() and order:
      order[next(reversed(order))].append(entry)
    elif (name := entry.removesuffix(".patch")) in order:
      raise ForkError(f"{ORDER_FILE} lists topic {name} twice.")
    else:
      order[name] = []
  return order


def _read(root: Path, path: str, topic: str | None = None) -> bytes:
  if not (root / path).is_file():
    listed = f", but {ORDER_FILE} lists it for topic {topic}" if topic else ""
    raise ForkError(f"{path} is missing{listed}.")
  return (root / path).read_bytes()


def load(root: Path) -> list[Topic]:
  """Reads the series, and checks it against the files that are there."""
  topics = []
  owners: dict[str, str] = {}
  for name, paths in _read_order(root).items():
    patch = f"patches/{name}.patch"
    message, separator, diff = _read(root, patch, name).partition(_SEPARATOR)
    if not separator:
      raise ForkError(f"{patch} has no line `---` after its message.")
    for path in (patch, *paths):
      if path in owners:
        raise ForkError(f"{ORDER_FILE} lists {path} for both {owners[path]} "
                        f"and {name}.")
      owners[path] = name
    topics.append(Topic(name, message.decode().strip(), diff,
                        {path: _read(root, path, name) for path in paths}))
  for file in (*root.glob("patches/**/*.patch"), *root.glob("jax/**/*.py")):
    if (path := file.relative_to(root).as_posix()) not in owners:
      raise ForkError(f"{path} is not listed in {ORDER_FILE}.")
  check_needs(topics)
  return topics


def dump(topics: Iterable[Topic]) -> dict[str, bytes]:
  """The files that `load` would read these topics from."""
  files, order = {}, _ORDER_HEADER
  for topic in topics:
    order += f"\n{topic.name}\n" + "".join(f"  {p}\n" for p in topic.files)
    files[f"patches/{topic.name}.patch"] = (
        topic.message.encode() + b"\n" + _SEPARATOR + topic.diff)
    files.update(topic.files)
  return {ORDER_FILE: order.encode(), **files}


def apply(topic: Topic, git: Git) -> None:
  if topic.diff.strip():
    done = git.attempt("apply", "--whitespace=nowarn", stdin=topic.diff)
    if done.returncode:
      raise ForkError(f"Topic {topic.name} does not apply "
                      f"(patches/{topic.name}.patch):\n{done.stderr.decode()}")
  for path in topic.files:
    if (git.path / path).exists():
      raise ForkError(f"Topic {topic.name} adds {path}, which the release has.")
  write_files(git.path, topic.files)


@contextlib.contextmanager
def assembled(release: Release, topics: Iterable[Topic]) -> Generator[Path]:
  """A temporary folder with the topics applied to the release."""
  with tempfile.TemporaryDirectory() as folder:
    git = Git(Path(folder))
    release.unpack(git.path)
    for topic in topics:
      apply(topic, git)
    yield git.path


@contextlib.contextmanager
def committed(release: Release, topics: Iterable[Topic], trailers: bool = True
              ) -> Generator[Git]:
  """A temporary repository: the release, then one commit per topic."""
  with tempfile.TemporaryDirectory() as folder:
    git = Git(Path(folder))
    def commit(message: str) -> None:
      git("add", "--all", "--force")
      git("commit", "--quiet", "--allow-empty", "--cleanup=whitespace",
          "--file=-", stdin=message.encode())
    git.init()
    release.unpack(git.path)
    commit(f"JAX {release.version}")
    for topic in topics:
      apply(topic, git)
      commit(topic.message + trailers * f"\n\n{TRAILER}{topic.name}")
    yield git


class Picker:
  """Checks out the release with some topics, merged three ways without others.

  ``git`` is a repository that `committed` made of all the ``topics``.
  """

  def __init__(self, git: Git, topics: Sequence[Topic]) -> None:
    self.git = git
    self._release, *commits = git("rev-list", "--reverse", "HEAD").split()
    self._commits = {t.name: commit for t, commit in zip(topics, commits)}

  def pick(self, topics: Iterable[Topic]) -> None:
    self.git("reset", "--quiet", "--hard", self._release)
    for topic in topics:
      if self.git.attempt("cherry-pick", "--ff", "--keep-redundant-commits",
                          self._commits[topic.name]).returncode:
        raise ForkError(
            f"Topic {topic.name} conflicts in {', '.join(self.git.conflicts())}"
            ". Its `Needs:` line lacks a topic that edits the same lines.")
