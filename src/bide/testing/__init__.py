"""Test code that uses bide without waiting, and make its dependencies misbehave."""

from ._chaos import Chaos
from ._instant import instant
from ._virtual import run, virtual_backends

__all__ = ["Chaos", "instant", "run", "virtual_backends"]
