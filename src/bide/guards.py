"""Write your own guard."""

from ._guards.custom import Guard
from ._guards.protocol import Caller, Outcome, Verdict

__all__ = ["Caller", "Guard", "Outcome", "Verdict"]
