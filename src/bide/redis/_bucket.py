"""The public token bucket on Redis."""

import functools
from typing import Any

from .._args import UNSET, Duration, Unset, duration, number
from .._guards.charge import Charge, InnerCharge
from .._guards.limiter import DEFAULT_PENALTY, LimiterStatistics, refuse_overridden_acquire
from .._guards.protocol import BLOCKING_CALLER, async_caller
from .._guards.shells import OwnGuard, enter_alone
from .._match import On
from .._runtime import run_blocking
from .._timing.backoff import Backoff
from ._address import Address, OnStoreError
from ._share import Share
from ._shared_bucket import SharedBucket


class TokenBucket(OwnGuard[SharedBucket]):
    """Admits `rate` calls every `per` seconds, across all the processes that use `key`.

    With an async client, `try_acquire`, `pause`, `set_rate` and a charge's `settle` are awaited.

    Args:
        client: A redis-py, valkey or coredis client. It decides between async and blocking forms.
        key: What the fleet knows this bucket by, and the default `name`.
        max_waiters: How many callers may queue in this process.
        on_store_error: While Redis is unavailable: `"local"` keeps to this process's share of the
            rate, `"allow"` admits all calls, and `"deny"` none.
        store_timeout: How long Redis may leave a round trip unanswered before it counts as
            unavailable. If unset, 0.2 s, or more for a distant server.

    The other arguments are those of `bide.TokenBucket`.
    """

    def __init__(
        self,
        client: object,
        key: str,
        rate: float,
        per: Duration = 1,
        *,
        burst: float = 1,
        on: On | None = None,
        penalty: Backoff = DEFAULT_PENALTY,
        max_pause: Duration | Unset = UNSET,
        max_wait: Duration | None = None,
        max_waiters: int | None = None,
        name: str | None = None,
        on_store_error: OnStoreError = "local",
        store_timeout: Duration | Unset = UNSET,
    ) -> None:
        address = Address(client, key, on_store_error, store_timeout)
        settings = rate, per, burst, on, penalty, max_pause, max_wait, max_waiters
        super().__init__(SharedBucket(address, functools.partial(Share, *settings), name))

    def __init_subclass__(cls) -> None:
        refuse_overridden_acquire(cls)

    async def acquire(self, cost: float = 1) -> None:
        """Wait until `cost` is admitted, or raise `RateLimitedError`."""
        await enter_alone(self._charge(cost), async_caller())

    def acquire_sync(self, cost: float = 1) -> None:
        """Block until `cost` is admitted, or raise `RateLimitedError`."""
        run_blocking(enter_alone(self._charge(cost), BLOCKING_CALLER))

    def try_acquire(self, cost: float = 1) -> Any:
        """Take `cost` if that needs no wait, and return whether it did."""
        inner = self._inner
        return inner.channel.complete(inner.try_acquire(inner.check_cost(cost)))

    def take(self, cost: float) -> Charge:
        """Return a guard for one call that costs `cost`, which can be settled afterwards."""
        return Charge(self, self._charge(cost))

    def _charge(self, cost: float) -> InnerCharge:
        return InnerCharge(self._inner, self._inner.check_cost(cost))

    def set_rate(self, rate: float, per: Duration = 1) -> Any:
        """Change the fleet's limit, also for waiters. Return whether Redis heard of it."""
        rate, per = number("rate", rate, positive=True), duration("per", per, positive=True)
        return self._inner.set_rate(rate, per)

    def pause(self, seconds: Duration) -> Any:
        """Admit nobody in the fleet for `seconds`. Return whether Redis heard of it."""
        return self._inner.pause(duration("seconds", seconds))

    def statistics(self) -> LimiterStatistics:
        """Return a frozen snapshot from the latest reply. `waiting` counts this process only."""
        return self._inner.statistics()
