"""A small stand-in for JAX, and a checkout that patches it."""

from pathlib import Path
import shutil
import subprocess
import sys
import tempfile

from absl.testing import absltest

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "build"))

from release import record_hash, write_files  # noqa: E402

CORE = "".join(f"line{i} = {i}\n" for i in range(30))
VERSION = """\
_release_version: str = '{}'
__version__ = _release_version
def _version_as_tuple(v):
  return tuple(int(i) for i in v.split(".") if i.isdigit())
__version_info__ = _version_as_tuple(__version__)
"""
FIRST = """\
Set line 2

Because "$(this)" and `that` are <text>.

---
diff --git a/jax/core.py b/jax/core.py
--- a/jax/core.py
+++ b/jax/core.py
@@ -1,6 +1,6 @@
 line0 = 0
 line1 = 1
-line2 = 2
+line2 = 'first'
 line3 = 3
 line4 = 4
 line5 = 5
"""
SECOND = """\
Set line 28

---
diff --git a/jax/core.py b/jax/core.py
--- a/jax/core.py
+++ b/jax/core.py
@@ -26,5 +26,5 @@ line24 = 24
 line25 = 25
 line26 = 26
 line27 = 27
-line28 = 28
+line28 = 'second'
 line29 = 29
"""


def git(path, *args):
  return subprocess.run(
      ["git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid",
       *args], cwd=path, check=True, capture_output=True, text=True).stdout


def write(root, files):
  write_files(root, {name: text.encode() for name, text in files.items()})


def replace(path, old, new):
  assert old in path.read_text()
  path.write_text(path.read_text().replace(old, new))


class ToyTest(absltest.TestCase):
  """The checkout is inside another repository, on a path with spaces."""

  def setUp(self):
    super().setUp()
    self.folder = Path(self.enterContext(tempfile.TemporaryDirectory(" a b")))
    self.root = self.folder / "my checkout"
    self.tree = self.root / ".work" / "tree"
    git(self.folder, "init")
    shutil.copytree(ROOT / "build", self.root / "build")
    write(self.root, {
        "pyproject.toml": ('[build-system]\nrequires = ["jax===1.2.3"]\n'
                           "[tool.fork]\nrevision = 7\n"),
        "patches/series": ("first\n  jax/new.py\n  tests/first_test.py\n"
                           "second\n  tests/second_test.py\n"),
        "patches/first.patch": FIRST, "patches/second.patch": SECOND,
        "jax/new.py": "value = 1\n",
        "tests/first_test.py": "from jax import new\n"
                               "def test(): assert new.value == 1\n",
        "tests/second_test.py": "from jax import core\n"
                                "def test(): assert core.line28 != 28\n"})
    self.release = self.add_release("1.2.3", CORE)

  def add_release(self, version, core):
    info = f"jax-{version}.dist-info"
    files = {
        "jax/__init__.py": "", "jax/core.py": core,
        "jax/version.py": VERSION.format(version),
        f"{info}/licenses/LICENSE": "licence\n",
        f"{info}/licenses/AUTHORS": "authors\n",
        f"{info}/METADATA": (f"Metadata-Version: 2.4\nName: jax\nVersion: "
                             f"{version}\nProvides-Extra: tpu\n"
                             "License-File: LICENSE\nLicense-File: AUTHORS\n")}
    files[f"{info}/RECORD"] = "".join(
        f"{name},sha256={record_hash(text.encode())},{len(text)}\n"
        for name, text in files.items())
    folder = self.root / ".work" / "releases" / version
    write(folder, files)
    return folder

  def fork(self, *args, fails=None, env=None):
    """Runs a command. ``fails`` is a pattern for the error it must give."""
    done = subprocess.run([sys.executable, self.root / "build/fork.py", *args],
                          capture_output=True, text=True, env=env)
    if fails is None:
      self.assertEqual(done.returncode, 0, done.stderr)
    else:
      self.assertNotEqual(done.returncode, 0)
      self.assertRegex(done.stderr, f"(?s)^error: .*{fails}")
    return done.stdout

  def read(self, path):
    return (self.root / path).read_text()
