from pathlib import Path
import sys

from absl.testing import absltest
import toy  # Puts build/ on the path.

import upstream

TESTS = """\
import os, pathlib, unittest
from jax import core
class Case(unittest.TestCase):
  def test_kept(self):
    with open(pathlib.Path(__file__).with_name("runs"), "a") as runs:
      runs.write(f"{core.line2} ")
  def test_lost(self): assert core.line2 == 2
  def test_gained(self): assert core.line2 != 2
  def test_broken(self): assert False
  @unittest.skipIf(core.line2 != 2, "")
  def test_now_skipped(self): pass
"""


class UpstreamTest(toy.ToyTest):

  def compare(self, files, *options):
    patched = self.add_release("9", toy.CORE.replace("line2 = 2", "line2 = 0"))
    toy.write(self.folder / "their tests", files)
    return upstream.compare(Path(sys.executable), self.release, patched,
                            self.folder / "their tests", [*files, *options],
                            self.folder / "cache")

  def test_report_and_cache(self):
    self.compare({"a_test.py": TESTS})
    self.assertEqual(self.compare({"a_test.py": TESTS}), upstream.Comparison(
        lost=["a_test.py::Case::test_lost (failed)",
              "a_test.py::Case::test_now_skipped (skipped)"],
        gained=["a_test.py::Case::test_gained"], passing_on_both=1,
        failing_on_both=["a_test.py::Case::test_broken"]))
    self.assertEqual((self.folder / "their tests/runs").read_text(), "2 0 0 ")

  def test_files_that_do_not_run_are_not_checked(self):
    result = self.compare({
        "a_test.py": "import missing\n",
        "b_test.py": "import pytest\ndef test(): pytest.skip()\n",
        "c_test.py": "def test(): raise KeyboardInterrupt\n"}, "absent_test.py")
    self.assertEqual([line.split()[0] for line in result.not_checked],
                     ["a_test.py", "b_test.py", "c_test.py", "absent_test.py"])
    self.assertEqual(result.passing_on_both, 0)
    self.assertLen(list(self.folder.glob("cache/*")), 2)  # Not the interrupted.

  def test_crash_on_the_fork_loses_the_file(self):
    result = self.compare({"a_test.py": (
        "import os\nfrom jax import core\n"
        "def test(): core.line2 == 2 or os._exit(0)\n")})
    self.assertEqual(result.lost, ["a_test.py::test (did not run)"])


if __name__ == "__main__":
  absltest.main()
