"""Moving the series to another release of JAX."""

from __future__ import annotations

import re

import borrowed
import environment
from project import Project
from release import Release
import series
from shell import ForkError
from worktree import WorkTree


def _offered(release: Release) -> set[str]:
  """Its flags, dependencies and public modules, and what those export."""
  files = release.read("jax")
  flags = re.findall(r"""_state\(\s*(?:name=)?['"](\w+)""",
                     files.get("_src/config.py", b"").decode())
  names = {f"flag {flag}" for flag in flags}
  names.update(f"dependency {name}" for name in re.findall(
      r"(?m)^Requires-Dist: ([\w.-]+)[^;\n]*$",
      release.dist_info()["METADATA"].decode()))
  for path, source in files.items():
    module = f"jax/{path}".removesuffix(".py").removesuffix("/__init__")
    if path.endswith(".py") and "/_" not in module:
      module = module.replace("/", ".")
      exported = re.findall(r"\b([a-zA-Z]\w*) as \1\b", source.decode())
      names.update([module, *(f"{module}.{name}" for name in exported)])
  return names


def rebase(project: Project, version: str) -> None:
  """Reports how each topic fares on ``version``, and moves the series there."""
  tree = WorkTree(project)
  tree.require_saved()
  tree.edit()
  release = environment.release(project, version)
  for name in sorted(_offered(environment.release(project))
                     - _offered(release)):
    print(f"removed from JAX: {name}")
  for name in borrowed.changed(project, release):
    print(f"borrowed, and changed: {name}")
  conflicts = []
  with series.committed(release, []) as trial:
    tree.git("fetch", "--quiet", trial.path, "HEAD")
    trial("fetch", "--quiet", tree.git.path, "HEAD")
    # A real rebase stops at its first conflict; this trial sees them all.
    for name, commit in tree.topic_commits().items():
      trial.attempt("cherry-pick", "--no-commit", commit)
      if files := trial.conflicts():
        conflicts.append(name)
        verdict = "CONFLICT in " + ", ".join(files)
        trial("reset", "--quiet", "--hard")
        trial.attempt(
            "-c", "merge.imports.driver=git merge-file --theirs %A %O %B",
            "cherry-pick", "--no-commit", "-Xtheirs", commit)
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
