"""The shared concurrency limit. Each holder and waiter has a lease in one line on the server."""

import contextlib
import functools
import itertools
import math
import sys
from collections import OrderedDict
from collections.abc import Collection
from typing import Any

from .. import events
from .._args import Duration, count_limit
from .._errors import BulkheadFullError, MisuseError
from .._guards.bulkhead import BulkheadStatistics
from .._guards.deadlock import Deadlocks, Slot
from .._guards.protocol import Activity, InnerCaller, InnerOutcome, Pending, Ticket, Verdict
from .._runtime import loop_thread, monotonic
from .._runtime.lock import LOCK
from .._telemetry import report
from ._address import Address
from ._health import RETRY_INTERVAL
from ._member import Member
from ._port import Script
from ._request import Reply
from ._timetable import Duty
from ._waiting import Wait

_SCRIPT = Script("bulkhead", "stuck")
# A script cannot wait, so a process that has waiters asks this often.
_POLL_INTERVAL = 0.025
# Renewal also restores the leases after a restart of the store, so it is not left for long.
_LONGEST_RENEWAL = 1.0
# These bound a script's work, however many callers there are.
_HOLDERS_PER_BATCH = 500
_MOST_LISTED = 128
# A line that has stood for this long is searched for a deadlock.
_STANDING = 0.25


class Lease(Slot):
    """The ticket: one caller's place in the line, from when it joins until it leaves."""

    __slots__ = ("is_deadlocked", "number", "wait")

    def __init__(self, number: int, wait: Wait) -> None:
        super().__init__(wait.began)
        self.number, self.wait = number, wait
        self.is_deadlocked = False


class SharedBulkhead(Member):
    """In an outage the same line goes on at this process's share, so that nobody loses a place."""

    kind = "bulkhead"
    rejected_error = BulkheadFullError

    def __init__(
        self,
        address: Address,
        limit: int,
        lease: float,
        max_wait: Duration | None,
        max_waiters: int | None,
        name: str | None,
    ) -> None:
        super().__init__(address, _SCRIPT, name, max_wait)
        self.limit, self._lease = limit, lease
        self.max_waiters = count_limit("max_waiters", max_waiters, least=0)
        self._queue_limits = max_wait, max_waiters
        self._renew_every = min(lease / 3, _LONGEST_RENEWAL)
        self._numbers = itertools.count(1)
        self._holders: dict[int, Lease] = {}
        self._waiters: OrderedDict[int, Lease] = OrderedDict()
        self._deadlocks = Deadlocks()
        self._unrenewed: list[int] = []
        self._mistake: BaseException | None = None
        self._fleet_in_use = self._stuck = 0
        self._renewed_at = -math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        address = self.channel.address
        return SharedBulkhead, (address, self.limit, self._lease, *self._queue_limits, self.name)

    # Entering.

    async def enter(self, caller: InnerCaller) -> Ticket:
        channel, wait = self.channel, Wait(self, caller)
        channel.check_form(caller.is_async)
        with LOCK:
            lease = Lease(number := next(self._numbers), wait)
        request = reply = None
        try:
            if channel.may_try():
                may_wait = wait.left() > 0 and self._has_room()
                request = channel.add(
                    ("join", number, may_wait), functools.partial(self._joined, lease)
                )
                reply = await channel.ask(caller, request)
            if reply is None:
                with LOCK:
                    has_room, self._waiters[number] = self._has_room(), lease
                    self._grant_without_store()
                    if not has_room:
                        self._waiters.pop(number, None)
                channel.flush()  # the worker tells the store of this lease when it is back
            if number not in self._holders:
                await self._await_slot(lease)
            wait.report()
        except BaseException:
            with LOCK:
                if request is not None:
                    request.on_reply = None
            if reply != [] and (pending := self._leave(lease)):
                await pending
            raise
        return lease

    def _has_room(self) -> bool:
        return len(self._waiters) < self.max_waiters

    def _room_for_holders(self) -> int:
        """The store may offer more, if it has lost our leases or they lapsed in a stall."""
        return max(0, self.limit - len(self._holders))

    def _joined(self, lease: Lease, reply: Reply) -> None:
        if reply == [1] and self._room_for_holders():
            self._holders[lease.number] = lease
        elif reply and self._has_room():
            self._waiters[lease.number] = lease

    def _all_slots(self) -> Collection[Lease]:
        """The slots, if this process holds every one."""
        return self._holders.values() if len(self._holders) >= self.limit else ()

    async def _await_slot(self, lease: Lease) -> None:
        channel, wait = self.channel, lease.wait
        if not wait.caller.is_async and wait.left():
            self._refuse_to_block_own_loop()
        is_endless = wait.left() == math.inf
        with self._deadlocks.watch(self._all_slots) if is_endless else contextlib.nullcontext():
            while True:
                with LOCK:
                    if lease.number in self._holders:
                        return
                    if channel.is_down and channel.address.on_store_error == "deny":
                        raise self.rejection(RETRY_INTERVAL)
                    if lease.is_deadlocked:
                        raise MisuseError(
                            "every call that holds a slot of this bulkhead, in any process, waits "
                            "for a second slot, which would last for ever: use the bulkhead once "
                            "on each path"
                        )
                    if lease.number not in self._waiters:
                        wait.refuse_if_too_long(math.inf)
                        raise self.rejection(math.inf)
                    channel.raise_if(self._mistake)
                    wait.refuse_if_too_long(math.inf)
                    wait.prepare()
                await wait.park(math.inf)

    def _count_stuck(self, now: float) -> int:
        """The slots that this process holds, if every holder waits for another. Else 0."""
        first, holders = next(iter(self._waiters.values())), self._holders.values()
        is_standing = now - first.began > _STANDING
        is_stuck = is_standing and all(map(self._deadlocks.blocking_task, holders))
        return len(holders) if is_stuck else 0

    def _break_deadlock(self) -> None:
        """Fail the newest waiter that a holder depends on."""
        tasks = {self._deadlocks.blocking_task(slot) for slot in self._holders.values()}
        for lease in reversed(self._waiters.values()):
            if lease.holder and id(lease.holder()) in tasks:
                lease.is_deadlocked = True
                return lease.wait.wake()

    def _refuse_to_block_own_loop(self) -> None:
        with LOCK:
            thread, slots = loop_thread(), self._all_slots()
            if thread and slots and all(slot.thread == thread for slot in slots):
                raise RuntimeError(
                    "this would block the event loop while waiting for its own tasks at a "
                    "bulkhead: give it an async client, and use `async with`"
                )

    def _grant(self, numbers: list[int]) -> None:
        for number in numbers:
            lease = self._holders[number] = self._waiters.pop(number)
            lease.wait.wake()

    def _grant_without_store(self) -> None:
        channel = self.channel
        shares = {"local": max(1, self.limit // channel.fleet), "allow": sys.maxsize, "deny": 0}
        free = max(0, shares[channel.address.on_store_error] - len(self._holders))
        self._grant([*itertools.islice(self._waiters, free)])
        self._renewed_at = -math.inf

    # Exiting.

    async def answered(self, ticket: Lease) -> Ticket:
        ticket.holder = None
        return ticket

    def exit(self, ticket: Lease, verdict: Verdict, outcome: InnerOutcome) -> Pending:
        return self._leave(ticket)

    def _leave(self, lease: Lease) -> Pending:
        channel = self.channel
        with LOCK:
            self._holders.pop(lease.number, None)
            self._waiters.pop(lease.number, None)
            if (request := channel.tell(("leave", lease.number))) is None:
                self._grant_without_store()
        if request is None:
            channel.flush()  # which may end the renewals
        return channel.deliver(request, lease.wait.caller)

    # What users and policies ask.

    def set_limit(self, limit: int) -> None:
        with LOCK:
            old, self.limit = self.limit, limit
            if self.channel.is_down:
                self._grant_without_store()
        if limit != old:
            report.guard_changed(self)
            report.emit(events.LimitChanged(self.name, self.kind, old, limit))

    def statistics(self) -> BulkheadStatistics:
        with LOCK:
            in_use = len(self._holders) if self.channel.is_down else self._fleet_in_use
            return BulkheadStatistics(self.limit, in_use, len(self._waiters))

    def activity(self) -> Activity:
        return Activity.IN_USE if self._holders or self._waiters else Activity.AT_REST

    def gauges(self) -> dict[str, Any]:
        """`in_use` is this process's part, so that the processes' gauges add up."""
        return {"limit": self.limit, "in_use": len(self._holders), "waiting": len(self._waiters)}

    def after_fork(self) -> None:
        super().after_fork()
        self._holders.clear()
        self._waiters.clear()
        self._deadlocks = Deadlocks()

    def describe(self) -> str:
        return f"{self.statistics().in_use} of {self.limit} in use, on Redis"

    # What the channel calls.

    @property
    def _window(self) -> int:
        """How many of this process's waiters the server knows of."""
        return min(self.limit + 8, _MOST_LISTED)

    def settings(self, *, after_loss: bool) -> dict[str, Any]:
        now, holders = monotonic(), self._holders
        settings: dict[str, Any] = {
            "limit": self.limit,
            "lease": self._lease,
            "window": self._window,
        }
        # Early rather than late: the next batch may be a whole interval away.
        if after_loss or (not self._unrenewed and now - self._renewed_at >= self._renew_every / 2):
            self._renewed_at, self._unrenewed = now, [*holders]
            settings["renews_waiters"] = True
        if renewed := self._unrenewed[-_HOLDERS_PER_BATCH:]:
            settings["holders"] = [number for number in renewed if number in holders]
            del self._unrenewed[-_HOLDERS_PER_BATCH:]
        if listed := [*itertools.islice(self._waiters.items(), settings["window"])]:
            settings["waiters"] = [(number, round(now - each.began, 6)) for number, each in listed]
            settings["has_unlisted"] = len(self._waiters) > len(listed)
        was_stuck, self._stuck = self._stuck, self._count_stuck(now) if listed else 0
        if was_stuck or self._stuck:
            settings["stuck"] = self._stuck
        if after_loss:
            settings["known"] = [*holders, *(number for number, _ in listed)]
        return settings

    def apply_state(self, state: Reply, at: float) -> None:
        self._fleet_in_use, granted, is_deadlocked = state
        self._mistake = None
        if granted:
            waiting = [number for number in granted if number in self._waiters]
            if len(waiting) > (room := self._room_for_holders()):
                self._renewed_at = -math.inf
            self._grant(waiting[:room])
        if is_deadlocked:
            self._break_deadlock()
        if self._unrenewed or (self._waiters and 2 * len(granted) > self._window):
            self.channel.add(("look",))

    def lose_store(self, mistake: BaseException | None) -> None:
        channel, self._mistake = self.channel, mistake
        if channel.is_down:
            self._grant_without_store()
        if mistake or (channel.is_down and channel.address.on_store_error == "deny"):
            for lease in self._waiters.values():
                lease.wait.wake()

    def duty(self) -> Duty | None:
        if self._waiters:
            return Duty(_POLL_INTERVAL, self._lease / 3)
        return Duty(self._renew_every, self._lease / 3) if self._holders else None
