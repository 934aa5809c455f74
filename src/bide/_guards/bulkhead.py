"""The concurrency limit."""

import math
from collections import Counter
from dataclasses import dataclass

from .._args import Duration, count
from .._errors import BulkheadFullError
from .._runtime import Runtime, loop_thread
from .._runtime.lock import LOCK
from .base import Activity, BulkheadGuard, Ticket, Verdict
from .queue import Gate, wait_at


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


class Bulkhead(Gate, BulkheadGuard):
    """Admits `limit` calls at a time, in order of arrival, across all threads and loops.

    Args:
        limit: The number of slots.
        max_wait: How long a caller may queue: 0 to try once, `None` for no limit.
        max_waiters: How many callers may queue.
        name: The name in errors, events and metrics.
    """

    _rejected_error = BulkheadFullError
    _keeps_tickets = False

    def __init__(
        self,
        limit: int,
        *,
        max_wait: Duration | None = None,
        max_waiters: int | None = None,
        name: str | None = None,
    ) -> None:
        self._limit = count("limit", limit)
        self._in_use = 0
        self._held_by_loop: Counter[int] = Counter()
        super().__init__(name, max_wait, max_waiters)

    @property
    def limit(self) -> int:
        """The number of slots."""
        return self._limit

    def statistics(self) -> BulkheadStatistics:
        """Return a frozen snapshot."""
        with LOCK:
            return BulkheadStatistics(self._limit, self._in_use, self._waiting)

    def _try_enter(self, runtime: Runtime) -> Ticket | None:
        if runtime.may_enter():
            with LOCK:
                if not self._line and self._in_use < self._limit:
                    return self._occupy()
        return None

    async def _enter(self, runtime: Runtime, patience: float) -> Ticket:
        if not runtime.may_enter():
            await runtime.checkpoint()
        return (await wait_at((self,), (1,), runtime, patience, self._max_wait))[0]

    def _occupy(self) -> Ticket:
        """The ticket is the thread whose loop holds the slot, or 0."""
        thread = loop_thread()
        self._in_use += 1
        self._held_by_loop[thread] += 1
        return thread

    def _exit(self, ticket: Ticket, verdict: Verdict) -> None:
        with LOCK:
            if self._in_use:  # else it was taken before a fork
                self._in_use -= 1
                self._held_by_loop[ticket] -= 1
            if not self._in_use and len(self._held_by_loop) > 1:
                self._held_by_loop.clear()
            if self._line:
                self._wake_first()

    def _blank_ticket(self) -> Ticket:
        return loop_thread()

    def _wait(self, now: float, cost: float) -> float:
        return 0.0 if self._in_use < self._limit else math.inf

    def _take(self, now: float, cost: float) -> Ticket:
        return self._occupy()

    def _spare(self, now: float) -> float:
        return self._limit - self._in_use

    def _is_held_by(self, thread: int) -> bool:
        return self._held_by_loop[thread] >= self._limit

    def _after_fork(self) -> None:
        super()._after_fork()
        self._in_use = 0
        self._held_by_loop.clear()

    def _activity(self) -> Activity:
        return Activity.IN_USE if self._in_use else super()._activity()

    def _describe(self) -> str:
        return f"{self._in_use} of {self._limit} in use"
