"""Running git and other programs, and the error that users get to see."""

from __future__ import annotations

import os
from pathlib import Path
import shlex
import shutil
import subprocess
import sys

# The author of the series' commits, until a person takes one over to submit it.
_IDENTITY = {"NAME": "JAX remat patch set", "EMAIL": "remat@example.invalid"}


class ForkError(Exception):
  """A failure whose message is all that the user needs."""


def require_git() -> None:
  if shutil.which("git") is None:
    raise ForkError("git is needed to apply the patches, and is not on PATH.")


def run(*command: str | Path, failure: str, cwd: Path | None = None,
        env: dict[str, str] | None = None) -> None:
  """Runs a command with its output on the terminal."""
  if subprocess.run(command, cwd=cwd, env=env).returncode:
    raise ForkError(failure)


class Git:
  """Git in one directory.

  Unless ``own`` is false, the user's settings are left out, so that the same
  series gives the same bytes everywhere.
  """

  def __init__(self, path: Path, own: bool = True) -> None:
    require_git()
    self.path = path
    # Inside a hook, these would point git at the repository that runs it.
    inherited = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}
    self._env = {k: v for k, v in os.environ.items() if k not in inherited
                 and not (own and k.startswith("GIT_")
                          and k != "GIT_EXEC_PATH")}
    # In a subfolder of another repository, `git apply` would skip every file.
    self._env["GIT_CEILING_DIRECTORIES"] = str(path.resolve().parent)
    if own:
      # Git finds attributes and ignore rules under XDG_CONFIG_HOME by default.
      self._env.update(GIT_CONFIG_GLOBAL=os.devnull, XDG_CONFIG_HOME=os.devnull,
                       GIT_CONFIG_NOSYSTEM="1", GIT_ATTR_NOSYSTEM="1",
                       GIT_EDITOR="true", GIT_SEQUENCE_EDITOR="true",
                       GIT_LITERAL_PATHSPECS="1", LC_ALL="C")
      self._env.update({f"GIT_{role}_{field}": value
                        for role in ("AUTHOR", "COMMITTER")
                        for field, value in _IDENTITY.items()})

  def init(self) -> None:
    """Makes a repository whose merges settle what they can by themselves."""
    self("init", "--quiet", "--template=")
    driver = sys.executable, Path(__file__).with_name("merge_imports.py")
    self("config", "merge.imports.driver",
         shlex.join(map(str, driver)).replace("%", "%%") + " %O %A %B")
    self("config", "rerere.enabled", "true")
    info = self.path / ".git" / "info"
    info.mkdir(exist_ok=True)
    (info / "attributes").write_text("* -text\n*.py merge=imports\n")
    (info / "exclude").write_text("__pycache__/\n.hypothesis/\n.*_cache/\n")

  def attempt(self, *args: str | Path, stdin: bytes = b""
              ) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", *args], cwd=self.path, env=self._env,
                          input=stdin, capture_output=True)

  def raw(self, *args: str | Path, stdin: bytes = b"") -> bytes:
    done = self.attempt(*args, stdin=stdin)
    if done.returncode:
      raise ForkError(f"git {args[0]} failed in {self.path}:\n"
                      + (done.stderr or done.stdout).decode().strip())
    return done.stdout

  def __call__(self, *args: str | Path, stdin: bytes = b"") -> str:
    return self.raw(*args, stdin=stdin).decode().strip()

  def paths(self, command: str, *args: str) -> list[str]:
    """The file names that a git command lists."""
    return [p for p in self.raw(command, "-z", *args).decode().split("\0") if p]

  def conflicts(self) -> list[str]:
    return self.paths("diff", "--name-only", "--diff-filter=U")

  def state_file(self, name: str) -> Path:
    return self.path / self("rev-parse", "--git-path", name)

  def busy(self) -> bool:
    """Whether a rebase, `am`, merge or cherry-pick is under way."""
    marks = "rebase-merge", "rebase-apply", "MERGE_HEAD", "CHERRY_PICK_HEAD"
    return any(self.state_file(mark).exists() for mark in marks)
