"""Test code that uses bide without waiting, and make its dependencies misbehave."""

from ._chaos import Chaos, ChaosStatistics
from ._check import check_guard
from ._instant import InstantClock, instant
from ._virtual import run, virtual_backends

__all__ = [
    "Chaos",
    "ChaosStatistics",
    "InstantClock",
    "check_guard",
    "instant",
    "run",
    "virtual_backends",
]
