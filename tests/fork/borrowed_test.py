"""Fails by name when JAX changes a private definition that we rely on."""

from absl.testing import absltest, parameterized
import toy  # Puts build/ on the path.

import borrowed
import environment
from project import Project

PROJECT = Project(toy.ROOT)
CURRENT = borrowed.current(PROJECT, environment.release(PROJECT))


class BorrowedTest(parameterized.TestCase):

  @parameterized.named_parameters((name, name) for name in CURRENT)
  def test_is_as_reviewed(self, name):
    self.assertNotEqual(CURRENT[name], "gone", f"JAX no longer has {name}.")
    self.assertEqual(
        CURRENT[name], borrowed.recorded(PROJECT).get(name),
        f"Check that our code is right for this release's {name}, then run "
        "`python3 build/fork.py accept-borrowed`.")


if __name__ == "__main__":
  absltest.main()
