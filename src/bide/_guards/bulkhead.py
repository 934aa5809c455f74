"""The concurrency limit."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

from .. import events
from .._args import Duration, count
from .._errors import BulkheadFullError
from .._runtime.lock import LOCK
from .._telemetry import report
from .deadlock import Deadlocks, Slot
from .gate import Gate, Watch
from .machine import Machine
from .protocol import SUCCESS, Activity, InnerCaller, InnerOutcome, Ticket, Verdict
from .shells import OwnGuard


@dataclass(frozen=True)
class BulkheadStatistics:
    """A bulkhead at one instant.

    Attributes:
        limit: The number of slots.
        in_use: The slots that are held.
        waiting: The callers in the queue.
    """

    limit: int
    in_use: int
    waiting: int


class Slots(Machine):
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held: set[Slot] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"held": set()}

    def delay(self, now: float, cost: float) -> float:
        return 0.0 if len(self.held) < self.limit else math.inf

    def debit(self, now: float, cost: float) -> Slot:
        self.held.add(slot := Slot(now))
        return slot

    def available(self, now: float) -> float:
        return self.limit - len(self.held)

    def record(self, now: float, ticket: Slot, verdict: Verdict, outcome: InnerOutcome) -> None:
        self.held.discard(ticket)  # it may be from before a fork

    def restart(self) -> None:
        pass

    def set_limit(self, limit: int) -> None:
        self.limit = limit

    def holders(self) -> Collection[Slot]:
        return self.held if len(self.held) >= self.limit else ()


class SideLine(Protocol):
    """Callers that wait for a slot outside the bulkhead's queue, as the ASGI middleware's do."""

    waiting: int

    def wake_first(self) -> None: ...


class _SideLines(set[SideLine]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _SideLines, ()


class BulkheadGate(Gate[Slots]):
    kind = "bulkhead"
    rejected_error = BulkheadFullError

    def __init__(
        self, slots: Slots, name: str | None, max_wait: Duration | None, max_waiters: int | None
    ) -> None:
        super().__init__(slots, name, max_wait, max_waiters)
        self._deadlocks = Deadlocks()
        self.side_lines = _SideLines()

    def waiting(self) -> int:
        with LOCK:
            return self.queue.waiting + sum([line.waiting for line in self.side_lines])

    def _wake_first(self, old_limit: int, *, freed: int) -> None:
        self.queue.wake_first()
        if len(self.machine.held) + freed >= old_limit:  # or else they wait for something else
            for line in self.side_lines:
                line.wake_first()

    def exit(self, ticket: Slot, verdict: Verdict, outcome: InnerOutcome) -> None:
        with LOCK:
            now, old = self.queue.now(), self.machine.limit
            self.machine.record(now, ticket, verdict, outcome)
            if self.queue.line or self.side_lines:
                if verdict is SUCCESS:
                    self.durations.add(now - ticket.began)
                self._wake_first(old, freed=1)
        if self.machine.limit != old:
            self._report_limit(old)

    def set_limit(self, limit: int) -> None:
        with LOCK:
            old = self.machine.limit
            self.machine.set_limit(limit)
            self._wake_first(old, freed=0)
        if self.machine.limit != old:
            self._report_limit(old)

    def _report_limit(self, old: int) -> None:
        report.guard_changed(self)
        report.emit(events.LimitChanged(self.name, "bulkhead", old, self.machine.limit))

    def watch_wait(self, caller: InnerCaller) -> Watch:
        if min(self.max_wait, caller.time_left()) < math.inf:
            return super().watch_wait(caller)
        return self._deadlocks.watch(self.machine.holders)

    async def answered(self, ticket: Slot) -> Ticket:
        ticket.holder = None
        return ticket

    def activity(self) -> Activity:
        return Activity.IN_USE if self.machine.held else super().activity()

    def gauges(self) -> dict[str, object]:
        slots = self.machine
        return {"waiting": self.waiting(), "limit": slots.limit, "in_use": len(slots.held)}

    def after_fork(self) -> None:
        super().after_fork()
        self.machine.held.clear()
        self.side_lines.clear()
        self._deadlocks = Deadlocks()

    def describe(self) -> str:
        return f"{len(self.machine.held)} of {self.machine.limit} in use"


class Bulkhead(OwnGuard[BulkheadGate]):
    """Admits `limit` calls at a time, in order of arrival, across all threads and loops.

    Args:
        limit: The number of slots.
        max_wait: How long a caller may queue: 0 to try once, `None` for no limit.
        max_waiters: How many callers may queue.
        name: The name in errors, events and metrics.
    """

    def __init__(
        self,
        limit: int,
        *,
        max_wait: Duration | None = None,
        max_waiters: int | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(BulkheadGate(Slots(count("limit", limit)), name, max_wait, max_waiters))

    @property
    def limit(self) -> int:
        """The number of slots."""
        return self._inner.machine.limit

    def set_limit(self, limit: int) -> None:
        """Change the number of slots. Calls above a lower limit finish, and are not replaced."""
        self._inner.set_limit(count("limit", limit))

    def statistics(self) -> BulkheadStatistics:
        """Return a frozen snapshot."""
        with LOCK:
            slots = self._inner.machine
            return BulkheadStatistics(slots.limit, len(slots.held), self._inner.waiting())
