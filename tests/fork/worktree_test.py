import os

from absl.testing import absltest, parameterized
import toy


class CheckTest(toy.ToyTest, parameterized.TestCase):

  @parameterized.parameters(
      ({"patches/extra.patch": toy.SECOND}, "extra.patch is not listed"),
      ({"jax/extra.py": ""}, "extra.py is not listed"),
      ({"patches/series": "first\nfirst\n"}, "first twice"),
      ({"patches/series": "ghost\n"}, "ghost.patch is missing"),
      ({"patches/series": "first\n  jax/new.py\nsecond\n  jax/new.py\n"},
       "both first and second"),
      ({"patches/series": "first\n  jax/../pyproject.toml\n"}, "not under"))
  def test_disagreement(self, files, message):
    self.fork("check")
    toy.write(self.root, files)
    self.fork("check", fails=message)

  def test_order_file_saved_on_windows(self):
    text = "\ufeff" + self.read("patches/series").replace("\n", " \r\n")
    toy.write(self.root, {"patches/series": text})
    self.assertIn("2 topics", self.fork("check"))


class WorkTreeTest(toy.ToyTest):

  def setUp(self):
    super().setUp()
    self.fork("edit")
    self.core = self.tree / "jax/core.py"

  def test_round_trip_changes_no_patch(self):
    self.assertEqual(toy.git(self.tree, "log", "--format=%s"),
                     "Set line 28\nSet line 2\nJAX 1.2.3\n")
    self.fork("save")
    self.assertEqual(self.read("patches/first.patch"), toy.FIRST)
    self.assertEqual(self.read("patches/second.patch"), toy.SECOND)

  def test_git_set_up_of_the_user_changes_nothing(self):
    self.fork("save")
    wheel = self.root / "dist" / self.fork("wheel").strip()
    before = wheel.read_bytes()
    toy.write(self.folder, {"xdg/git/attributes": "* text eol=crlf -diff\n",
                            "xdg/git/ignore": "*.py\n"})
    toy.git(self.tree, "config", "diff.context", "1")
    env = dict(os.environ, XDG_CONFIG_HOME=str(self.folder / "xdg"),
               GIT_EXTERNAL_DIFF="echo", GIT_DIFF_OPTS="-u9",
               GIT_CONFIG_COUNT="1", GIT_CONFIG_KEY_0="core.autocrlf",
               GIT_CONFIG_VALUE_0="true",
               GIT_CONFIG_PARAMETERS="'diff.noprefix=true'")
    self.assertIn("Nothing to save", self.fork("save", env=env))
    self.fork("wheel", env=env)
    self.assertEqual(wheel.read_bytes(), before)

  def test_edit_goes_to_the_topic_that_is_named(self):
    toy.replace(self.core, "'first'", "'edited'")
    toy.replace(self.tree / "jax/new.py", "1", "2")
    self.fork("check", fails="unsaved work: edits to jax/core.py, jax/new.py")
    self.fork("wheel", fails="unsaved")
    self.assertIn("Kept your unsaved work", self.fork("edit"))
    self.fork("save", fails="Which topic.*first, second")
    self.fork("save", "--into", "first")
    self.fork("check")
    self.assertIn("+line2 = 'edited'", self.read("patches/first.patch"))
    self.assertEqual(self.read("patches/second.patch"), toy.SECOND)
    self.assertEqual(self.read("jax/new.py"), "value = 2\n")

  def test_adding_and_dropping_a_topic(self):
    toy.git(self.tree, "reset", "--hard", "HEAD~")
    toy.write(self.tree, {"docs/third.md": "text\n"})
    toy.git(self.tree, "add", ".")
    toy.git(self.tree, "commit", "-m", "Add a page")
    self.fork("save", fails="Topic: <new-name>")
    toy.git(self.tree, "commit", "--amend", "-m", "Add a page\n\nTopic: third")
    self.fork("save")
    self.assertEndsWith(self.read("patches/series"), "third\n  docs/third.md\n")
    self.assertFalse((self.root / "tests/second_test.py").exists())
    self.fork("check")

  def test_message_cannot_become_a_patch_or_a_path(self):
    for message, error in [("A\n\ndiff --git a/x b/x\n\nTopic: a", "Indent it"),
                           ("A\n\nTopic: ../a", "not a topic name")]:
      toy.git(self.tree, "commit", "--amend", "-m", message)
      self.fork("save", fails=error)

  def test_changes_on_both_sides_are_both_kept(self):
    toy.replace(self.root / "jax/new.py", "1", "2")
    toy.replace(self.core, "'second'", "'edited'")
    self.fork("edit", fails="unsaved")
    self.fork("save", "--into", "second")
    self.assertEqual((self.tree / "jax/new.py").read_text(), "value = 2\n")
    self.assertIn("'edited'", self.read("patches/second.patch"))

  def test_changes_to_one_file_on_both_sides_are_refused(self):
    toy.replace(self.root / "jax/new.py", "1", "2")
    toy.replace(self.tree / "jax/new.py", "1", "3")
    self.fork("save", fails="both the checkout and the work tree: jax/new.py")
    self.assertEqual(self.read("jax/new.py"), "value = 2\n")
    self.assertEqual((self.tree / "jax/new.py").read_text(), "value = 3\n")

  def test_edit_that_was_interrupted(self):
    (self.tree / ".git/fork-state.json").unlink()
    self.fork("edit")
    self.fork("check")

  def test_rebase_reports_a_topic_that_became_empty(self):
    self.add_release("2.0", toy.CORE.replace("line28 = 28",
                                             "line28 = 'second'"))
    self.assertRegex(self.fork("rebase", "2.0"),
                     "first: applies\nsecond: EMPTY")
    self.assertIn("jax===2.0", self.read("pyproject.toml"))
    self.assertIn("jax-2.0+remat.7", self.fork("wheel"))

  def test_rebase_settles_imports_and_reports_what_changed(self):
    start = "import b\nimport d\n" + toy.CORE + "def _rule(): return 1\n"
    self.add_release("2.0", start + "from x import y as y\n")
    self.fork("rebase", "2.0")
    toy.replace(self.core, "import d", "import c\nimport d")
    toy.write(self.tree, {"jax/new.py": "from jax import core\ncore._rule()\n"})
    self.fork("save", "--into", "first")
    self.assertIn("accepted jax.core._rule", self.fork("accept-borrowed"))
    self.add_release("3.0", start.replace("import b\n", "import a\n")
                     .replace("return 1", "return 2"))
    self.assertStartsWith(self.fork("rebase", "3.0"), (
        "removed from JAX: jax.core.y\nborrowed, and changed: jax.core._rule\n"
        "first: applies"))
    self.assertStartsWith(self.core.read_text(),
                          "import a\nimport c\nimport d\nline0")

  def test_rebase_with_a_conflict(self):
    self.add_release("2.0", toy.CORE.replace("line2 = 2", "line2 = 'theirs'"))
    report = self.fork("rebase", "2.0", fails="conflict: first.*--abort")
    self.assertEqual(report,
                     "first: CONFLICT in jax/core.py\nsecond: applies\n")
    self.assertIn("jax===1.2.3", self.read("pyproject.toml"))
    self.fork("check", fails="rebase")
    toy.git(self.tree, "checkout", "--theirs", "jax/core.py")
    toy.git(self.tree, "add", ".")
    toy.git(self.tree, "-c", "core.editor=true", "rebase", "--continue")
    self.fork("save")
    self.assertIn("jax===2.0", self.read("pyproject.toml"))
    self.assertIn("-line2 = 'theirs'", self.read("patches/first.patch"))


if __name__ == "__main__":
  absltest.main()
