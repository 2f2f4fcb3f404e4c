"""The series as commits for upstream: as mails, or on a branch of a clone."""

from __future__ import annotations

from collections.abc import Generator, Sequence
import contextlib
from pathlib import Path
import shlex
import shutil

import environment
from project import Project
import series
from shell import ForkError, Git


@contextlib.contextmanager
def _mails(project: Project, names: Sequence[str]
           ) -> Generator[tuple[Git, dict[str, Path]]]:
  """A repository with these topics (or all), and a mail for each by name."""
  topics = series.load(project.root)
  chosen = series.with_needs(topics, names) if names else topics
  with series.committed(environment.release(project), topics, False) as git:
    series.Picker(git, topics).pick(chosen)
    mails = {}
    for number, topic in enumerate(chosen, 1):
      mails[topic.name] = git.state_file(f"{number:04}-{topic.name}.patch")
      mails[topic.name].write_bytes(git.raw(
          "format-patch", "--stdout", "--no-signature", "--zero-commit",
          "--full-index", "-1", f"HEAD~{len(chosen) - number}"))
    yield git, mails


def export(project: Project, folder: Path, topics: Sequence[str] = ()
           ) -> list[Path]:
  if folder.is_file():
    raise ForkError(f"{folder} is a file. Name a folder for the patches.")
  with _mails(project, topics) as (_, mails):
    names = {mail.name for mail in mails.values()}
    if others := sorted({p.name for p in folder.glob("*.patch")} - names):
      raise ForkError(f"{folder} holds other patches, which `git am *.patch` "
                      f"would also apply: {', '.join(others)}.")
    folder.mkdir(parents=True, exist_ok=True)
    return [Path(shutil.copy(mail, folder)) for mail in mails.values()]


def apply(project: Project, path: Path, branch: str,
          topics: Sequence[str] = ()) -> None:
  if not (path / "jax").is_dir() or not (path / ".git").exists():
    raise ForkError(f"{path} is not the top folder of a git clone of JAX.")
  clone = Git(path, own=False)
  if clone.busy():
    raise ForkError(f"{path} is in the middle of a rebase, merge or `git am`. "
                    "Finish or abort that first.")
  if dirty := clone("status", "--porcelain"):
    raise ForkError(f"{path} is dirty. Commit or stash its uncommitted changes "
                    f"first:\n{dirty}")
  clone("var", "GIT_COMMITTER_IDENT")  # Fails with git's advice if it is unset.
  start = clone("branch", "--show-current") or clone("rev-parse", "HEAD")
  with _mails(project, topics) as (git, mails):
    # A three-way merge needs the files that each patch was made against.
    clone("fetch", "--quiet", "--no-tags", git.path, "HEAD")
    clone("switch", "--quiet", "--create", branch)
    done = clone.attempt("am", "--3way", "--whitespace=nowarn", *mails.values())
  if done.returncode:
    position = clone.state_file("rebase-apply/next")
    topic = list(mails)[int(position.read_text()) - 1]
    cause = ", ".join(clone.conflicts()) or done.stderr.decode()
    raise ForkError(
        f"Topic {topic} conflicts in {cause}.\nTo go on, in {path}: "
        "resolve it, `git add` the files, and run `git am --continue`.\n"
        f"To back out: git am --abort && git switch {shlex.quote(start)} && "
        f"git branch -D {shlex.quote(branch)}")
