"""The public concurrency limit on Redis."""

from .._args import UNSET, Duration, Unset, count, duration
from .._guards.bulkhead import BulkheadStatistics
from .._guards.shells import OwnGuard
from ._address import Address, OnStoreError
from ._shared_bulkhead import SharedBulkhead


class Bulkhead(OwnGuard[SharedBulkhead]):
    """Admits `limit` calls at a time, in order of arrival, across all the processes that use `key`.

    Args:
        client: A redis-py, valkey or coredis client. It decides between async and blocking forms.
        key: What the fleet knows this bulkhead by, and the default `name`.
        limit: The number of slots.
        lease: How long a slot outlives a process that has died. A live one keeps renewing it.
        max_wait: How long a caller may queue: 0 to try once, `None` for no limit.
        max_waiters: How many callers may queue in this process.
        name: The name in errors, events and metrics.
        on_store_error: While Redis is unavailable: `"local"` keeps to this process's share of the
            slots, `"allow"` admits all calls, and `"deny"` none.
        store_timeout: How long Redis may leave a round trip unanswered before it counts as
            unavailable. If unset, 0.2 s, or more for a distant server.
    """

    def __init__(
        self,
        client: object,
        key: str,
        limit: int,
        *,
        lease: Duration = 30,
        max_wait: Duration | None = None,
        max_waiters: int | None = None,
        name: str | None = None,
        on_store_error: OnStoreError = "local",
        store_timeout: Duration | Unset = UNSET,
    ) -> None:
        address = Address(client, key, on_store_error, store_timeout)
        limit, lease = count("limit", limit), duration("lease", lease, positive=True)
        super().__init__(SharedBulkhead(address, limit, lease, max_wait, max_waiters, name))

    @property
    def limit(self) -> int:
        """The number of slots."""
        return self._inner.limit

    def set_limit(self, limit: int) -> None:
        """Change the fleet-wide number of slots that this guard's callers go by.

        Like the constructor's `limit`, it is not stored in Redis: call this in every process.
        """
        self._inner.set_limit(count("limit", limit))

    def statistics(self) -> BulkheadStatistics:
        """Return a frozen snapshot from the latest reply. `waiting` counts this process only."""
        return self._inner.statistics()
