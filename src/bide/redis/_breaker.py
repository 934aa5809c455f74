"""The public circuit breaker on Redis."""

import functools
from typing import Any

from .._args import UNSET, Duration, Unset
from .._guards.breaker import BreakerStatistics, breaker_gate
from .._guards.shells import OwnGuard
from .._match import On
from .._timing.backoff import Backoff
from ..events import BreakerState
from ._address import Address, OnStoreError
from ._shared_breaker import SharedBreaker


class CircuitBreaker(OwnGuard[SharedBreaker]):
    """A breaker that opens, probes and closes for all the processes that use `key`.

    Each process counts its own calls, and any of them can open it. `state` and `statistics()` go by
    the latest reply. With an async client, `force_open` and `reset` are awaited.

    Args:
        client: A redis-py, valkey or coredis client. It decides between async and blocking forms.
        key: What the fleet knows this breaker by, and the default `name`.
        probes: The calls that the whole fleet admits at a time while half-open.
        probe_timeout: The lease of a probe, which is how long a killed one keeps the next out.
        on_store_error: While Redis is unavailable: `"local"` goes on as this process's own
            breaker, `"allow"` admits all calls, and `"deny"` none.
        store_timeout: How long Redis may leave a round trip unanswered before it counts as
            unavailable. If unset, 0.2 s, or more for a distant server.

    The other arguments are those of `bide.CircuitBreaker`.
    """

    def __init__(
        self,
        client: object,
        key: str,
        *,
        on: On | None = None,
        consecutive: int | Unset | None = UNSET,
        failure_rate: float | Unset | None = UNSET,
        window_calls: int | Unset = UNSET,
        window: Duration | None = None,
        min_calls: int | Unset = UNSET,
        slow_after: Duration | None = None,
        open_for: Backoff | Unset = UNSET,
        probes: int = 1,
        successes: int = 1,
        probe_timeout: Duration | Unset = UNSET,
        max_wait: Duration | Unset | None = UNSET,
        shadow: bool = False,
        name: str | None = None,
        on_store_error: OnStoreError = "local",
        store_timeout: Duration | Unset = UNSET,
    ) -> None:
        address = Address(client, key, on_store_error, store_timeout)
        make_gate = functools.partial(
            breaker_gate,
            None,
            on=on,
            consecutive=consecutive,
            failure_rate=failure_rate,
            window_calls=window_calls,
            window=window,
            min_calls=min_calls,
            slow_after=slow_after,
            open_for=open_for,
            probes=probes,
            successes=successes,
            probe_timeout=probe_timeout,
            max_wait=max_wait,
            shadow=shadow,
        )
        super().__init__(SharedBreaker(address, make_gate, name))

    @property
    def state(self) -> BreakerState:
        """`"closed"`, `"open"` or `"half_open"`."""
        return self.statistics().state

    def force_open(self) -> Any:
        """Reject every call in the fleet until `reset()`. Return whether Redis heard of it."""
        return self._inner.command("force_open", self._inner.gate.force_open)

    def reset(self) -> Any:
        """Close the fleet's breaker. Return whether Redis heard of it."""
        return self._inner.command("reset", self._inner.gate.reset)

    def statistics(self) -> BreakerStatistics:
        """Return a frozen snapshot of the fleet's state, and of this process's calls."""
        return self._inner.gate.statistics()
