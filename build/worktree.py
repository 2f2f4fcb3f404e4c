"""The work tree: the release plus one commit per topic, and the way back."""

from __future__ import annotations

from collections.abc import Iterable
import hashlib
import json
import re

import environment
from project import Project
from release import write_files
import series
from series import Topic
from shell import ForkError, Git

_BRANCH = "series"
_PIN = "pyproject.toml"


def _hashes(files: dict[str, bytes], pin: str) -> dict[str, str]:
  hashes = {k: hashlib.sha256(v).hexdigest() for k, v in files.items()}
  return {**hashes, _PIN: pin}


class WorkTree:
  """Remembers the commit and the saved files at which both sides last agreed.

  Either side may have changed since, and neither change is ever overwritten.
  """

  def __init__(self, project: Project) -> None:
    self.project = project
    self.git = Git(project.tree)
    self._state_file = project.tree / ".git" / "fork-state.json"

  def exists(self) -> bool:
    return self._state_file.is_file()

  def _state(self) -> dict:
    return json.loads(self._state_file.read_text())

  def _saved_hashes(self) -> dict[str, str]:
    return self._checkout_hashes(series.dump(series.load(self.project.root)))

  def _checkout_hashes(self, paths: Iterable[str]) -> dict[str, str]:
    root = self.project.root
    files = {p: (root / p).read_bytes() for p in paths if (root / p).is_file()}
    return _hashes(files, self.project.pin)

  def _remember(self, hashes: dict[str, str]) -> None:
    state = {"head": self.git("rev-parse", "HEAD"), "files": hashes}
    partial = self._state_file.with_suffix(".partial")
    partial.write_text(json.dumps(state))
    partial.replace(self._state_file)

  def _uncommitted(self) -> list[str]:
    return sorted({
        *self.git.paths("diff", "--name-only", "--no-renames", "HEAD"),
        *self.git.paths("ls-files", "--others", "--exclude-standard")})

  def unsaved(self) -> str | None:
    """What the work tree holds that is not saved, if anything."""
    if not self.exists():
      return None
    if self.git.busy():
      return "a rebase or merge that is under way"
    if files := self._uncommitted():
      return "edits to " + ", ".join(files)
    if self.git("rev-parse", "HEAD") != self._state()["head"]:
      return "changed commits"
    return None

  def behind(self) -> bool:
    """Whether the saved series has changed since the two last agreed."""
    return self._saved_hashes() != self._state()["files"]

  def require_saved(self) -> None:
    if what := self.unsaved():
      raise ForkError(f"{self.git.path} has unsaved work: {what}. Run "
                      "`python3 build/fork.py save`.")

  def edit(self) -> None:
    """Creates the work tree, or brings it up to date with the saved series."""
    if self.exists() and not self.behind():
      return
    self.require_saved()
    project = self.project
    with series.committed(environment.release(project),
                          series.load(project.root)) as source:
      project.tree.mkdir(parents=True, exist_ok=True)
      self.git.init()
      self.git("fetch", "--quiet", source.path, "HEAD")
    self.git("checkout", "--quiet", "-B", _BRANCH, "FETCH_HEAD")
    self._remember(self._saved_hashes())

  def commits(self) -> list[str]:
    """The release's commit, then the topics'."""
    return self.git("rev-list", "--reverse", "HEAD").split()

  def _named_message(self, commit: str) -> tuple[str | None, str]:
    text = self.git("log", "-1", "--format=%B", commit)
    trailer = re.compile(rf"^{series.TRAILER}(.*)\n?", re.MULTILINE)
    names = trailer.findall(text)
    return names[-1].strip() if names else None, trailer.sub("", text).strip()

  def pin(self) -> str:
    """The release at the bottom of the work tree."""
    return self._named_message(self.commits()[0])[1].removeprefix("JAX ")

  def topic_commits(self) -> dict[str, str]:
    named = ((self._named_message(c)[0], c) for c in self.commits()[1:])
    return {name: commit for name, commit in named if name}

  def changed(self, commit: str, *options: str) -> list[str]:
    return self.git.paths("diff", "--name-only", "--no-renames", *options,
                          f"{commit}^", commit)

  def _commit_edits(self, into: str | None) -> None:
    """Commits each edited file as a fixup of the topic that it belongs to."""
    commits = self.topic_commits()
    if into is not None and into not in commits:
      raise ForkError(f"There is no topic {into}. The topics are: "
                      f"{', '.join(commits)}.")
    touched = {name: self.changed(commit) for name, commit in commits.items()}
    fixups: dict[str, list[str]] = {}
    for path in self._uncommitted():
      names = [name for name, paths in touched.items() if path in paths]
      added = names and path in self.changed(commits[names[0]],
                                             "--diff-filter=A")
      if into and not added:
        names = [into]
      if len(names) != 1:
        raise ForkError(
            f"Which topic do the edits to {path} belong to? Say so with `save "
            f"--into TOPIC` ({', '.join(names or commits)}), or commit them.")
      fixups.setdefault(names[0], []).append(path)
    for name, paths in fixups.items():
      self.git("reset", "--quiet")
      self.git("add", "--all", "--", *paths)
      self.git("commit", "--quiet", "-m", f"fixup! {commits[name]}")

  def _squash(self) -> None:
    subjects = self.git("log", "--format=%s").splitlines()
    if not any(s.startswith(("fixup!", "squash!", "amend!")) for s in subjects):
      return
    if self.git.attempt("rebase", "--interactive", "--autosquash",
                        self.commits()[0]).returncode:
      raise ForkError(
          f"A fixup conflicts in {', '.join(self.git.conflicts())}. In "
          f"{self.git.path}, resolve it and run `git rebase --continue`, then "
          "save again. `git rebase --abort` backs out and keeps the fixup.")

  def _read_topics(self) -> list[Topic]:
    topics: list[Topic] = []
    for commit in self.commits()[1:]:
      name, message = self._named_message(commit)
      if name is None or name in [topic.name for topic in topics]:
        raise ForkError(
            f"Commit {commit[:8]} ({message.partition('\n')[0]}) is neither a "
            f"fixup nor a topic. End its message with a line "
            f"`{series.TRAILER}<new-name>`, or squash it into a topic.")
      added = self.changed(commit, "--diff-filter=A")
      edited = self.changed(commit, "--diff-filter=a")
      for owner in topics:
        if shared := sorted(owner.files.keys() & edited):
          raise ForkError(f"Topic {name} edits {shared[0]}, which belongs to "
                          f"{owner.name}. Make that edit a fixup of its owner.")
      # Unlike `diff`, this ignores how the user has set up the repository.
      diff = self.git.raw("diff-tree", "--patch", "--binary", "--diff-filter=a",
                          f"{commit}^", commit)
      # Blob ids would change in every later patch whenever one topic does.
      diff = re.sub(rb"(?m)^index \w+\.\.\w+.*\n(?=--- )", b"", diff)
      topics.append(Topic(name, message, diff, {
          path: self.git.raw("cat-file", "blob", f"{commit}:{path}")
          for path in added}))
    series.check_needs(topics)
    return topics

  def save(self, into: str | None = None) -> list[str]:
    """Writes the work tree's topics to the checkout. Returns what changed."""
    if not self.exists():
      raise ForkError("There is no work tree yet. Run the `edit` command.")
    if self.git.busy():
      raise ForkError(f"Finish or abort the rebase in {self.git.path} first.")
    self._commit_edits(into)
    self._squash()
    root = self.project.root
    pin = self.pin()
    files = series.dump(self._read_topics())
    old, new = self._state()["files"], _hashes(files, pin)
    changed = sorted(p for p in {*old, *new} if old.get(p) != new.get(p))
    current = self._checkout_hashes(changed)
    if both := [p for p in changed
                if current.get(p) not in (old.get(p), new.get(p))]:
      raise ForkError(
          f"Changed in both the checkout and the work tree: {', '.join(both)}. "
          "Nothing was saved. Set the checkout's changes aside (git stash), "
          "save, and bring them back.")
    for path in changed:
      if path == _PIN:
        self.project.set_pin(pin)
      elif path in files:
        write_files(root, {path: files[path]})
      else:
        (root / path).unlink(missing_ok=True)
    self._remember(new)
    self.edit()
    return changed
