"""Guards that a fleet of processes shares, on Redis or Valkey."""

from .._guards.charge import Charge
from ._breaker import CircuitBreaker
from ._bucket import TokenBucket
from ._bulkhead import Bulkhead
from ._port import StoreError

__all__ = ["Bulkhead", "Charge", "CircuitBreaker", "StoreError", "TokenBucket"]
