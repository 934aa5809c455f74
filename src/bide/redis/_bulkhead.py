"""The shared concurrency limit. Each holder and waiter has a lease in one line on the server."""

import functools
import itertools
import math
import sys
from collections import OrderedDict
from time import monotonic
from typing import Any

from .._args import Duration, count, count_limit, duration
from .._errors import BulkheadFullError
from .._guards.base import Activity, BulkheadGuard, Pending, Ticket, Verdict
from .._guards.bulkhead import BulkheadStatistics
from .._runtime import Runtime, loop_thread
from .._runtime.lock import LOCK
from ._channel import STORE_TIMEOUT, Channel, OnStoreError, Reply
from ._health import RETRY_INTERVAL
from ._port import Script
from ._timetable import Duty
from ._waiting import Wait

_SCRIPT = Script("bulkhead")
# A script cannot wait, so a process that has waiters asks this often.
_POLL_INTERVAL = 0.025
# Renewal also restores the leases after a restart of the store, so it is not left for long.
_LONGEST_RENEWAL = 1.0
# These bound a script's work, however many callers there are.
_HOLDERS_PER_BATCH = 500
_MOST_LISTED = 128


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
        self._channel = Channel(self, client, _SCRIPT, key, on_store_error, store_timeout)
        self._limit = count("limit", limit)
        self._lease = duration("lease", lease, positive=True)
        self._renew_every = min(self._lease / 3, _LONGEST_RENEWAL)
        self._max_waiters = count_limit("max_waiters", max_waiters, least=0)
        # A ticket is the number of its lease.
        self._numbers = itertools.count(1)
        self._holders: dict[int, int] = {}  # each with the thread whose loop holds it, or 0
        self._waiters: OrderedDict[int, Wait] = OrderedDict()
        self._window = min(self._limit + 8, _MOST_LISTED)  # the waiters that the server knows
        self._unrenewed: list[int] = []
        self._mistake: BaseException | None = None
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
            in_use = len(self._holders) if self._channel.is_down else self._fleet_in_use
            return BulkheadStatistics(self._limit, in_use, len(self._waiters))

    def _try_enter(self, runtime: Runtime) -> None:
        self._channel.check_form(runtime.is_async)

    async def _enter(self, runtime: Runtime, patience: float) -> Ticket:
        channel = self._channel
        channel.check_form(runtime.is_async)
        if not runtime.may_enter():
            await runtime.checkpoint()
        wait = Wait(self, runtime, patience, self._max_wait)
        with LOCK:
            number = next(self._numbers)
        request = reply = None
        try:
            if channel.may_try():
                joined = functools.partial(self._joined, number, wait)
                request = channel.add(("join", number, wait.limit > 0 and self._has_room()), joined)
                reply = await channel.ask(runtime, request, time_left=wait.time_left())
            if reply is None:
                with LOCK:
                    has_room, self._waiters[number] = self._has_room(), wait
                    self._grant_without_store()
                    if not has_room:
                        self._waiters.pop(number, None)
                channel.flush()  # the worker tells the store of this lease when it is back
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

    def _has_room(self) -> bool:
        return len(self._waiters) < self._max_waiters

    def _joined(self, number: int, wait: Wait, reply: Reply) -> None:
        if reply == [1]:
            self._holders[number] = 0
        elif reply and self._has_room():
            self._waiters[number] = wait

    async def _await_slot(self, number: int, wait: Wait) -> None:
        channel, runtime = self._channel, wait.runtime
        with LOCK:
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
                if channel.is_down and channel.on_store_error == "deny":
                    raise self._rejection(RETRY_INTERVAL)
                if number not in self._waiters:
                    raise self._rejection(math.inf)
                channel.raise_if(self._mistake)
                wait.refuse_if_too_long(math.inf)
                wait.prepare()
            await wait.park(math.inf)

    def _grant(self, numbers: list[int]) -> None:
        for number in numbers:
            self._holders[number] = 0
            self._waiters.pop(number).wake()

    def _grant_without_store(self) -> None:
        channel = self._channel
        shares = {"local": max(1, self._limit // channel.fleet), "allow": sys.maxsize, "deny": 0}
        free = max(0, shares[channel.on_store_error] - len(self._holders))
        self._grant([*itertools.islice(self._waiters, free)])
        self._renewed_at = -math.inf

    def _exit(self, ticket: Ticket, verdict: Verdict) -> Pending:
        return self._leave(ticket)

    def _leave(self, number: int) -> Pending:
        with LOCK:
            self._holders.pop(number, None)
            self._waiters.pop(number, None)
            if (request := self._channel.tell(("leave", number))) is None:
                self._grant_without_store()
        if request is None:
            self._channel.flush()  # which may end the renewals
        return self._channel.deliver(request)

    def _activity(self) -> Activity:
        return Activity.IN_USE if self._holders or self._waiters else Activity.AT_REST

    def _after_fork(self) -> None:
        self._channel.restart()
        self._holders.clear()
        self._waiters.clear()

    def _describe(self) -> str:
        return f"{self.statistics().in_use} of {self._limit} in use, on Redis"

    # What the link asks.

    def settings(self, *, after_loss: bool) -> dict[str, Any]:
        now, holders = monotonic(), self._holders
        # Early rather than late: the next batch may be a whole interval away.
        is_due = not self._unrenewed and now - self._renewed_at >= self._renew_every / 2
        if renews := after_loss or is_due:
            self._renewed_at, self._unrenewed = now, [*holders]
        renewed = [number for number in self._unrenewed[-_HOLDERS_PER_BATCH:] if number in holders]
        del self._unrenewed[-_HOLDERS_PER_BATCH:]
        listed = [*itertools.islice(self._waiters.items(), self._window)]
        settings = {
            "limit": self._limit,
            "lease": self._lease,
            "holders": renewed,
            "waiters": [(number, round(now - wait.began, 6)) for number, wait in listed],
            "renews_waiters": renews,
            "window": self._window,
            "has_unlisted": len(self._waiters) > self._window,
        }
        if after_loss:
            settings["known"] = [*holders, *(number for number, _ in listed)]
        return settings

    def apply_state(self, state: Reply, at: float) -> None:
        self._fleet_in_use, granted = state
        self._mistake = None
        self._grant([number for number in granted if number in self._waiters])
        if self._unrenewed or (self._waiters and 2 * len(granted) > self._window):
            self._channel.add(("look",))

    def lose_store(self, mistake: BaseException | None) -> None:
        channel, self._mistake = self._channel, mistake
        if channel.is_down:
            self._grant_without_store()
        if mistake or (channel.is_down and channel.on_store_error == "deny"):
            for wait in self._waiters.values():
                wait.wake()

    def announce(self) -> None:
        pass

    def duty(self) -> Duty | None:
        if self._waiters:
            return Duty(_POLL_INTERVAL, self._lease / 3)
        return Duty(self._renew_every, self._lease / 3) if self._holders else None
