import shutil
import zipfile

from absl.testing import absltest
import toy


class SubmitTest(toy.ToyTest):

  def setUp(self):
    super().setUp()
    self.clone = self.folder / "jax clone"
    shutil.copytree(self.release / "jax", self.clone / "jax")
    toy.write(self.clone, {"WORKSPACE": ""})
    toy.git(self.clone, "init", "--initial-branch=main")
    toy.git(self.clone, "config", "user.name", "Test")
    toy.git(self.clone, "config", "user.email", "test@example.invalid")

  def commit(self, old="", new=""):
    toy.replace(self.clone / "jax/core.py", old, new)
    toy.git(self.clone, "add", ".")
    toy.git(self.clone, "commit", "-m", "Upstream")

  def test_export_gives_the_sources_of_the_wheel(self):
    self.commit()
    self.fork("export", self.folder / "out dir")
    mails = sorted(self.folder.glob("out dir/*"))
    self.assertEqual([mail.name for mail in mails],
                     ["0001-first.patch", "0002-second.patch"])
    toy.git(self.clone, "am", *mails)
    wheel = zipfile.ZipFile(self.fork("wheel").strip())
    for name in "jax/core.py", "jax/new.py":
      self.assertEqual((self.clone / name).read_bytes(), wheel.read(name))
    self.assertTrue((self.clone / "tests/first_test.py").exists())
    self.assertEqual(toy.git(self.clone, "log", "-1", "--format=%B", "HEAD~"),
                     toy.FIRST.partition("---")[0])

  def test_export_again_and_over_other_patches(self):
    toy.write(self.folder, {"out/0001-first.patch": "cut short"})
    self.fork("export", self.folder / "out")
    self.assertIn("line2", (self.folder / "out/0001-first.patch").read_text())
    toy.write(self.folder, {"out/0003-old.patch": ""})
    self.fork("export", self.folder / "out", fails="0003-old.patch")

  def test_apply_merges_three_ways(self):
    self.commit("line26 = 26", "line26 = 'upstream'")
    self.fork("apply", self.clone)
    self.assertEqual(toy.git(self.clone, "branch", "--show-current"), "remat\n")
    self.assertRegex((self.clone / "jax/core.py").read_text(),
                     "(?s)'first'.*'upstream'.*'second'")

  def test_apply_one_topic(self):
    self.commit()
    self.fork("apply", self.clone, "second")
    self.assertEqual(toy.git(self.clone, "log", "--format=%s"),
                     "Set line 28\nUpstream\n")

  def test_apply_refuses_a_dirty_clone(self):
    self.commit()
    toy.write(self.clone, {"WORKSPACE": "mine"})
    self.fork("apply", self.clone, fails="dirty.*WORKSPACE")
    self.assertEqual(toy.git(self.clone, "branch"), "* main\n")

  def test_apply_with_a_conflict(self):
    self.commit("line28 = 28", "line28 = 'upstream'")
    self.fork("apply", self.clone, fails=(
        "second conflicts in jax/core.py.*git am --continue.*git am --abort"))
    self.fork("apply", self.clone, fails="in the middle of")
    toy.git(self.clone, "am", "--abort")
    toy.git(self.clone, "switch", "main")
    self.assertEqual(toy.git(self.clone, "status", "--porcelain"), "")


if __name__ == "__main__":
  absltest.main()
