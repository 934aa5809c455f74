"""Every scenario of the sweep. Importing a file named `scenarios*.py` registers its own."""

import importlib
from pathlib import Path

from .scenarios import SCENARIOS

for path in sorted(Path(__file__).parent.glob("scenarios_*.py")):
    importlib.import_module(f".{path.stem}", __package__)

__all__ = ["SCENARIOS"]
