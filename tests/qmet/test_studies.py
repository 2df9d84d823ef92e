"""qmet's simulation studies run."""

import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("script", "studies", "expected"),
    [
        ("dependence_study.py", ["variants", "sampling", "power"], "family-wise"),
        ("qmet_thresholds.py", ["method", "weights", "tails", "selection"], "noise enters"),
    ],
)
def test_study_script_prints_tables(script, studies, expected, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    command = [sys.executable, EXAMPLES / script, *studies, "--runs", "1"]
    assert expected in subprocess.run(command, capture_output=True, text=True, check=True).stdout
