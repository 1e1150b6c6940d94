"""The wheel has all that the package needs, since the other tests run from the checkout."""

import subprocess
import sys
import zipfile

import pytest

from support.tools import ROOT


def test_the_wheel_has_every_file_of_the_package(tmp_path):
    pytest.importorskip("hatchling")
    command = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    files = (path for path in (ROOT / "src/rivloom").rglob("*.*") if path.suffix != ".pyc")
    with zipfile.ZipFile(wheel) as archive:
        assert {str(path.relative_to(ROOT / "src")) for path in files} <= {*archive.namelist()}
