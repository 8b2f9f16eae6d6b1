"""The benchmarks are too slow for the tests, which check only that they start."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("module", ["benchmarks", "benchmarks.soak", "benchmarks.learning"])
def test_they_start_beside_an_installed_package_called_tests(module, tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/__init__.py").touch()
    output = subprocess.check_output(
        [sys.executable, "-m", module, "--help"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        text=True,
    )
    assert output.startswith("usage:")
