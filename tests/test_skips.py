"""The rule on skips, in a run of pytest with workers as `.ci/run` has them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from skips import is_expected

CONFTEST = """
from skips import StrictSkips
def pytest_configure(config):
    if not hasattr(config, "workerinput"):
        config.pluginmanager.register(StrictSkips())
"""


@pytest.mark.parametrize(
    ("body", "status"),
    [
        ("def test_a(): pytest.skip('needs a GPU')\ndef test_b(): pytest.xfail('a known miss')", 0),
        ("def test_a(): pytest.skip('no chromium on PATH')", 1),
        ("pytest.importorskip('no_such_module')", 1),
    ],
)
def test_only_an_unexpected_skip_fails_the_run(write, tmp_path, body, status):
    write("conftest.py", CONFTEST)
    write("pytest.ini", "")
    write("tests/kernels/test_it.py", f"import pytest\n{body}\n")
    write("tests/test_other.py", "def test_passes(): pass\n")
    settings = {"PYTHONPATH": str(Path(__file__).parent), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    command = [sys.executable, "-m", "pytest", "-p", "xdist.plugin", "-n", "1"]
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True)
    assert (done.returncode, "does not expect" in done.stdout) == (status, bool(status)), done.stdout


def test_tests_on_real_files_may_skip_only_without_the_folder(monkeypatch):
    monkeypatch.delenv("FABRICSIM_DATA", raising=False)
    assert is_expected("tests/test_a.py", "needs the public traces")
    monkeypatch.setenv("FABRICSIM_DATA", "data")
    assert not is_expected("tests/test_a.py", "needs the public traces")
