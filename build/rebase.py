"""Moving the series to another release of JAX."""

from __future__ import annotations

import environment
from project import Project
import series
from shell import ForkError
from worktree import WorkTree


def rebase(project: Project, version: str) -> None:
  """Reports how each topic fares on ``version``, and moves the series there."""
  tree = WorkTree(project)
  tree.require_saved()
  tree.edit()
  conflicts = []
  with series.committed(environment.release(project, version), []) as trial:
    tree.git("fetch", "--quiet", trial.path, "HEAD")
    trial("fetch", "--quiet", tree.git.path, "HEAD")
    # A real rebase stops at its first conflict; this trial sees them all.
    for name, commit in tree.topic_commits().items():
      trial.attempt("cherry-pick", "--no-commit", commit)
      if files := trial.conflicts():
        conflicts.append(name)
        verdict = "CONFLICT in " + ", ".join(files)
        trial("reset", "--quiet", "--hard")
        trial.attempt("cherry-pick", "--no-commit", "-Xtheirs", commit)
      elif not trial.paths("diff", "--cached", "--name-only"):
        verdict = "EMPTY: the release has all of it, so it is dropped"
      elif (tree.changed(commit, "--diff-filter=a") and not trial.paths(
          "diff", "--cached", "--name-only", "--diff-filter=a")):
        verdict = "EMPTY patch: only its new files are left"
      else:
        verdict = "applies"
      print(f"{name}: {verdict}")
      trial("add", "--all")
      trial("commit", "--quiet", "--allow-empty", "-m", name)

  if tree.git.attempt("rebase", "--empty=drop", "--onto", "FETCH_HEAD",
                      tree.commits()[0]).returncode:
    raise ForkError(
        f"On JAX {version}, these topics conflict: {', '.join(conflicts)}. "
        f"Nothing is saved yet. In {tree.git.path}, resolve each and run `git "
        "rebase --continue`, then run `python3 build/fork.py save`. To back "
        "out, run `git rebase --abort` there.")
  tree.save()
  print(f"The series and the pin are now on JAX {version}. Test, then commit.")
