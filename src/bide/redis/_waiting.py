"""Waiting at a shared guard. It runs on real time, as the server does."""

import math
from typing import Any, cast

from .. import events
from .._errors import OutOfTime
from .._guards.gate import Gate
from .._guards.protocol import InnerCaller, InnerGuard
from .._guards.queue import Queue
from .._runtime import Parker, monotonic, park
from .._telemetry import report


def until_deadline(caller: InnerCaller) -> float:
    """What bounds a round trip, as `max_wait` does not. A hedge's copy only refuses to queue."""
    return caller.time_left() if caller.may_wait else math.inf


class Wait:
    """One caller's time in a line that is on the server."""

    __slots__ = ("_guard", "_has_parked", "_parker", "began", "caller")

    def __init__(self, guard: InnerGuard, caller: InnerCaller) -> None:
        self._guard, self.caller = guard, caller
        self.began = monotonic()
        self._has_parked = False
        self._parker: Parker | None = None

    def _allowance(self) -> float:
        return self._guard.wait_left(self.caller, monotonic() - self.began)

    def left(self) -> float:
        return max(0.0, min(self._allowance(), self.caller.time_left()))

    def refuse_if_too_long(self, seconds: float) -> None:
        """`seconds` is the wait as far as it is known, or infinity if it depends on other calls."""
        left = self.left()
        if left < seconds < math.inf:
            raise self._guard.rejection(seconds)
        if not left:
            is_deadline = until_deadline(self.caller) < self._allowance()
            raise OutOfTime if is_deadline else self._guard.rejection(seconds)

    def prepare(self) -> None:
        """Make `wake` end the next `park`. Called under the lock, as the state is read."""
        self._parker = self.caller.runtime.parker()

    def wake(self) -> None:
        if self._parker is not None:
            self._parker.wake()

    async def park(self, seconds: float) -> None:
        assert self._parker is not None
        self._has_parked, runtime = True, self.caller.runtime
        await park(self._parker, monotonic, min(seconds, self.left()), certain=False)
        if runtime.is_cancelled():  # in the same tick as the wake-up
            await runtime.checkpoint()

    def report(self) -> None:
        if self._has_parked and report.listeners:
            guard = self._guard
            report.emit(events.Waited(guard.name, guard.kind, monotonic() - self.began))


class _RealTimeQueue(Queue):
    def now(self) -> float:
        return monotonic()


def keep_real_time(gate: Gate[Any]) -> None:
    """Keep a local gate that a shared guard holds from following a test's clock."""
    gate.queue = _RealTimeQueue(gate.machine, watches_crowd=gate.queue.crowd is not None)


class _Waited:
    def __init__(self, caller: InnerCaller, seconds: float) -> None:
        self._caller, self._seconds = caller, seconds

    def waited_for(self, guard: InnerGuard) -> float:
        return self._seconds

    def __getattr__(self, name: str) -> Any:
        return getattr(self._caller, name)


def having_waited(caller: InnerCaller, seconds: float) -> InnerCaller:
    """`caller`, as a held gate must see it: its earlier waits were at the guard that holds it."""
    return cast(InnerCaller, _Waited(caller, seconds))
