from pathlib import Path
import sys

from absl.testing import absltest
import toy  # Puts build/ on the path.

from project import Project
from shell import ForkError
import topic_checks


class TopicsTest(toy.ToyTest):

  def check(self, fails=None):
    run = lambda: topic_checks.check(Project(self.root), Path(sys.executable),
                                     [])
    if fails is None:
      return run()
    self.assertRaisesRegex(ForkError, fails, run)

  def describe_second(self, text):
    toy.replace(self.root / "patches/second.patch", "Set line 28\n",
                f"Set line 28\n\n{text}\n")

  def exported(self, *topics):
    printed = self.fork("export", self.folder / "out", *topics)
    return [Path(line).name for line in printed.splitlines()]

  def test_topic_that_needs_a_later_one(self):
    toy.write(self.root,
              {"tests/first_test.py": self.read("tests/second_test.py")})
    self.check("first need a later topic")

  def test_need_must_be_declared(self):
    toy.write(self.root,
              {"tests/second_test.py": self.read("tests/first_test.py")})
    self.check("second need .* `Needs:` line lacks")
    self.describe_second("Needs: first")
    self.check()

  def test_declared_need_must_be_real(self):
    self.describe_second("Needs: first")
    self.check("second does not need first")

  def test_need_must_be_an_earlier_topic(self):
    self.describe_second("Needs: first, third")
    self.fork("check", fails="needs third, which is not an earlier topic")

  def test_example_must_fail_without_the_fix(self):
    self.describe_second(
        "    from jax import core\n    assert core.line28\n\nEnd")
    self.check("example of second passes without it")
    toy.replace(self.root / "patches/second.patch", "assert core.line28",
                "assert core.line28 != 28")
    self.check()

  def test_one_topic_is_exported_alone(self):
    self.assertEqual(self.exported("second"), ["0001-second.patch"])
    self.fork("export", self.folder / "out", "third", fails="no topic third")

  def test_one_topic_is_exported_with_its_needs(self):
    self.describe_second("Needs: first")
    self.assertEqual(self.exported("second"),
                     ["0001-first.patch", "0002-second.patch"])


if __name__ == "__main__":
  absltest.main()
