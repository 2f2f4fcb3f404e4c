"""The series as commits for upstream: as mails, or on a branch of a clone."""

from __future__ import annotations

from pathlib import Path
import shlex
import shutil

import environment
from project import Project
import series
from shell import ForkError, Git


def _format_patches(git: Git, topics: list[series.Topic]) -> list[Path]:
  """Writes one mail per topic inside the temporary repository."""
  mails = []
  for number, topic in enumerate(topics, 1):
    mail = git.state_file(f"{number:04}-{topic.name}.patch")
    mail.write_bytes(git.raw(
        "format-patch", "--stdout", "--no-signature", "--zero-commit",
        "--full-index", "-1", f"HEAD~{len(topics) - number}"))
    mails.append(mail)
  return mails


def export(project: Project, folder: Path) -> list[Path]:
  topics = series.load(project.root)
  if folder.is_file():
    raise ForkError(f"{folder} is a file. Name a folder for the patches.")
  with series.committed(environment.release(project), topics, False) as git:
    mails = _format_patches(git, topics)
    names = {mail.name for mail in mails}
    if others := sorted({p.name for p in folder.glob("*.patch")} - names):
      raise ForkError(f"{folder} holds other patches, which `git am *.patch` "
                      f"would also apply: {', '.join(others)}.")
    folder.mkdir(parents=True, exist_ok=True)
    return [Path(shutil.copy(mail, folder)) for mail in mails]


def apply(project: Project, path: Path, branch: str) -> None:
  topics = series.load(project.root)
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
  with series.committed(environment.release(project), topics, False) as git:
    mails = _format_patches(git, topics)
    # A three-way merge needs the files that each patch was made against.
    clone("fetch", "--quiet", "--no-tags", git.path, "HEAD")
    clone("switch", "--quiet", "--create", branch)
    done = clone.attempt("am", "--3way", *mails)
  if done.returncode:
    position = clone.state_file("rebase-apply/next")
    topic = topics[int(position.read_text()) - 1]
    cause = ", ".join(clone.conflicts()) or done.stderr.decode()
    raise ForkError(
        f"Topic {topic.name} conflicts in {cause}.\nTo go on, in {path}: "
        "resolve it, `git add` the files, and run `git am --continue`.\n"
        f"To back out: git am --abort && git switch {shlex.quote(start)} && "
        f"git branch -D {shlex.quote(branch)}")
