import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent

CHECKERS = {
    "mypy": ["--strict", str(HERE / "usage.py")],
    "pyright": ["--pythonpath", sys.executable, "--project", str(HERE)],
}


@pytest.mark.parametrize("checker", CHECKERS)
def test_extras_usage_passes_the_type_checker(checker, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # or it asks PyPI for a new version
    command = [sys.executable, "-m", checker, *CHECKERS[checker]]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
