"""Test code that uses bide without waiting, and make its dependencies misbehave."""

from ._chaos import Chaos, ChaosStatistics
from ._instant import InstantClock, instant
from ._virtual import run, virtual_backends

__all__ = ["Chaos", "ChaosStatistics", "InstantClock", "instant", "run", "virtual_backends"]
