"""The shared concurrency limit. Each holder and waiter has a lease in one line on the server."""

import functools
import itertools
import math
import sys
from time import monotonic
from typing import Any

from .._args import Duration, count, count_limit, duration
from .._errors import BulkheadFullError
from .._guards.base import Activity, BulkheadGuard, Pending, Ticket, Verdict
from .._guards.bulkhead import BulkheadStatistics
from .._runtime import Runtime, loop_thread
from .._runtime.lock import LOCK
from ._health import RETRY_INTERVAL
from ._link import STORE_TIMEOUT, Link, OnStoreError, Reply
from ._port import Script
from ._waiting import Wait

_SCRIPT = Script("bulkhead")
# A script cannot wait, so a process's first waiter asks this often, for all of them.
_POLL_INTERVAL = 0.025
# Renewal also restores the leases after a restart of the store, so it is not left for long.
_LONGEST_RENEWAL = 1.0


class Bulkhead(BulkheadGuard):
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
        store_timeout: How long a call waits for Redis before it counts as unavailable.
    """

    _rejected_error = BulkheadFullError
    _is_remote = True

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
        store_timeout: Duration = STORE_TIMEOUT,
    ) -> None:
        self._link = Link(self, client, _SCRIPT, key, on_store_error, store_timeout)
        self._limit = count("limit", limit)
        self._lease = duration("lease", lease, positive=True)
        self._renew_every = min(self._lease / 3, _LONGEST_RENEWAL)
        self._max_waiters = count_limit("max_waiters", max_waiters, least=0)
        # A ticket is the number of its lease.
        self._numbers = itertools.count(1)
        self._holders: dict[int, int] = {}  # each with the thread whose loop holds it, or 0
        self._waiters: dict[int, Wait] = {}
        self._fleet_in_use = 0
        self._renewed_at = -math.inf
        super().__init__(key if name is None else name, max_wait)

    @property
    def limit(self) -> int:
        """The number of slots."""
        return self._limit

    def statistics(self) -> BulkheadStatistics:
        """Return a frozen snapshot from the latest news. `waiting` counts this process only."""
        with LOCK:
            in_use = len(self._holders) if self._link.health.is_down else self._fleet_in_use
            return BulkheadStatistics(self._limit, in_use, len(self._waiters))

    def _try_enter(self, runtime: Runtime) -> None:
        self._link.check_form(runtime)

    async def _enter(self, runtime: Runtime, patience: float) -> Ticket:
        link = self._link
        link.check_form(runtime)
        if not runtime.may_enter():
            await runtime.checkpoint()
        wait = Wait(self, runtime, patience, self._max_wait)
        with LOCK:
            number = next(self._numbers)
        request = reply = None
        try:
            if link.may_try():
                joined = functools.partial(self._joined, number, wait)
                request = link.add(("join", number, wait.limit > 0), joined)
                reply = await link.ask(runtime, request)
            if reply is None:
                with LOCK:
                    self._waiters[number] = wait
                    self._grant_without_store()
                link.flush()  # the worker tells the store of this lease when it is back
            if number not in self._holders:
                await self._await_slot(number, wait)
            with LOCK:
                self._holders[number] = loop_thread()
            wait.report()
        except BaseException:
            with LOCK:
                if request is not None:
                    request.on_reply = None
            if reply != [] and (pending := self._leave(number)):
                await pending
            raise
        return number

    def _joined(self, number: int, wait: Wait, reply: Reply) -> None:
        if reply == [1]:
            self._holders[number] = 0
        elif reply:
            self._waiters[number] = wait

    async def _await_slot(self, number: int, wait: Wait) -> None:
        link, runtime = self._link, wait.runtime
        with LOCK:
            if self._has_no_room_for(number):
                raise self._rejection(math.inf)
            thread = 0 if runtime.is_async else loop_thread()
            if thread and wait.limit > 0 and [*self._holders.values()].count(thread) >= self._limit:
                raise RuntimeError(
                    f"this would block the event loop while waiting for its own tasks at {self!r}: "
                    "give it an async client, and use `async with`"
                )
        while True:
            with LOCK:
                if number in self._holders:
                    return
                if link.health.is_down and link.on_store_error == "deny":
                    raise self._rejection(RETRY_INTERVAL)
                wait.refuse_if_too_long(math.inf)
                wait.prepare()
                is_first = next(iter(self._waiters)) == number
            await wait.park(_POLL_INTERVAL if is_first else math.inf)
            if is_first and number not in self._holders:
                await self._poll(runtime)

    async def _poll(self, runtime: Runtime) -> None:
        link = self._link
        if not link.may_try() or await link.ask(runtime, link.add(("look",))) is None:
            with LOCK:
                self._grant_without_store()

    def _has_no_room_for(self, number: int) -> bool:
        if len(self._waiters) <= self._max_waiters or number not in self._waiters:
            return False
        return number not in itertools.islice(self._waiters, int(self._max_waiters))

    def _grant(self, numbers: list[int]) -> None:
        for number in numbers:
            self._holders[number] = 0
            self._waiters.pop(number).wake()
        if numbers:
            self._wake_first()

    def _grant_without_store(self) -> None:
        link = self._link
        shares = {"local": max(1, self._limit // link.fleet), "allow": sys.maxsize, "deny": 0}
        free = max(0, shares[link.on_store_error] - len(self._holders))
        self._grant([*itertools.islice(self._waiters, free)])
        self._renewed_at = -math.inf

    def _wake_first(self) -> None:
        """Have the first waiter take over the polling."""
        if self._waiters:
            next(iter(self._waiters.values())).wake()

    def _exit(self, ticket: Ticket, verdict: Verdict) -> Pending:
        return self._leave(ticket)

    def _leave(self, number: int) -> Pending:
        with LOCK:
            self._holders.pop(number, None)
            if self._waiters.pop(number, None):
                self._wake_first()
            if (request := self._link.tell(("leave", number))) is None:
                self._grant_without_store()
        return self._link.deliver(request)

    def _activity(self) -> Activity:
        return Activity.IN_USE if self._holders or self._waiters else Activity.AT_REST

    def _after_fork(self) -> None:
        self._link.restart()
        self._holders.clear()
        self._waiters.clear()

    def _describe(self) -> str:
        return f"{self.statistics().in_use} of {self._limit} in use, on Redis"

    # What the link asks.

    def _settings(self, *, after_loss: bool) -> dict[str, Any]:
        settings: dict[str, Any] = {"limit": self._limit, "lease": self._lease}
        settings["is_waiting"] = bool(self._waiters)
        # Early rather than late: the next batch may be a whole interval away.
        if after_loss or monotonic() - self._renewed_at >= self._renew_every / 2:
            self._renewed_at = monotonic()
            settings |= {"holders": [*self._holders], "waiters": [*self._waiters]}
        if after_loss:
            settings["known"] = [*self._holders, *self._waiters]
        return settings

    def _hear(self, news: Reply, at: float) -> None:
        self._fleet_in_use, granted = news
        self._grant([number for number in granted if number in self._waiters])

    def _announce(self) -> None:
        pass

    def _contact_every(self) -> float:
        return self._renew_every if self._holders or self._waiters else math.inf
