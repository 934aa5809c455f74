"""How long a batch has got nothing through. The policies beneath a `map` report to this."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeAlias

from .._errors import TotalTimeoutError
from .._runtime import EPSILON
from .._runtime.cancellation import current_task_or_thread
from .._runtime.context import Change
from .._timing.hints import read_hint, retry_after

# A quota that is spent for `max_wait`, such as an hourly one, is asked again a little after that.
_QUOTA_MARGIN = 1.1
# The policies wait this much longer than the map, so that their items end unfinished, not failed.
_POLICY_MARGIN = 120.0
# A server that tells this many items in a row to come back too late would tell all the others.
_MOST_REFUSALS = 10
# At each age of a stall: whether to send a scout, and how many items a worker to hold for the next.
_SCOUTING = ((0.5, False, 4), (1.0, True, 16), (4.0, True, 64), (10.0, True, 0))

# Waits that follow a failure. A healthy batch has the others too.
_TROUBLE = frozenset({"backoff", "hint", "breaker"})
_REASONS = {
    "backoff": "retrying",
    "hint": "the server said to wait",
    "breaker": "the circuit is open",
    "limiter": "the rate limit is reached",
    "bulkhead": "the bulkhead is full",
    "pool": "no target is ready",
}

Wait: TypeAlias = tuple[str, str | None]


class Pause(NamedTuple):
    age: float
    time_left: float
    reason: str


class Scouting(NamedTuple):
    due_in: float
    sends: bool = False
    reach: int = 0


class Stall:
    """A stall begins when a policy has to wait, and ends when anything succeeds.

    A slow call is no stall, nor is a queue behind it. So the time runs out only while some call
    waits after a failure, or while all the `running` items wait.

    Workers that all hold bad items would probe a healthy dependency with them for ever. So a stall
    at a breaker sends a few scouts: items from further on, each of which makes the next probe.
    """

    def __init__(
        self,
        max_wait: float,
        clock: Callable[[], float],
        running: Callable[[], int],
        on_wait: Callable[[], None],
    ) -> None:
        self.max_wait = max_wait * _QUOTA_MARGIN + _POLICY_MARGIN  # as the policies see it
        self._has_begun = False
        self._own_wait, self._clock = max_wait, clock
        self._running, self._on_wait = running, on_wait
        self._since = math.inf
        self._refusals = self._scouting_steps = 0
        self._favoured: dict[object, Change] = {}  # scouts that have yet to pass the breaker
        # The cause and the name of each wait, by its task or thread.
        self._troubled: dict[object, Wait] = {}
        self._paced: dict[object, Wait] = {}
        self._lock = threading.Lock()

    def begin_wait(self, cause: str, name: str | None) -> None:
        waits = self._troubled if cause in _TROUBLE else self._paced
        with self._lock:
            waits[current_task_or_thread()] = cause, name
            self._since, self._has_begun = min(self._since, self._clock()), True
        self._on_wait()

    def end_wait(self) -> None:
        waiter = current_task_or_thread()
        with self._lock:
            self._troubled.pop(waiter, None)
            self._paced.pop(waiter, None)
        if (favour := self._favoured.pop(waiter, None)) is not None:
            favour.end()  # or a scout that is bad too would take every probe

    @contextlib.contextmanager
    def as_scout(self) -> Iterator[None]:
        """Put this call at the head of the first queue that it meets."""
        scout = current_task_or_thread()
        self._favoured[scout] = Change("critical").__enter__()
        try:
            yield
        finally:
            self._favoured.pop(scout, None)

    def scout(self, workers: int) -> Scouting:
        """Return the next step of the scouting. It counts as taken if it is due."""
        with self._lock:
            if self._scouting_steps == len(_SCOUTING) or len(self._troubled) < max(2, workers - 1):
                return Scouting(math.inf)
            if all(cause != "breaker" for cause, _ in self._troubled.values()):
                return Scouting(math.inf)
            age, sends, reach = _SCOUTING[self._scouting_steps]
            due_in = self._since + age - self._clock()
            if due_in > EPSILON:
                return Scouting(due_in)
            self._scouting_steps += 1
        return Scouting(0.0, sends, reach)

    def got_through(self) -> None:
        if self._has_begun:
            with self._lock:
                self._has_begun, self._refusals = bool(self._troubled or self._paced), 0
                self._since = self._clock() if self._has_begun else math.inf
                self._scouting_steps = 0

    def hear_failure(self, error: Exception) -> TotalTimeoutError | None:
        """Return the error to stop with, if waiting for `max_wait` is known to be of no use."""
        hint = read_hint(retry_after, error)
        if hint is None or hint <= self.max_wait:
            return None
        self._has_begun = True
        self._refusals += 1
        if self._refusals < _MOST_REFUSALS:
            return None
        hopeless = TotalTimeoutError(f"nothing will get through for {hint:.0f} s, beyond max_wait")
        hopeless.__cause__ = error
        return hopeless

    def pause(self) -> Pause | None:
        """Describe the stall, if the batch is in one."""
        if not self._has_begun:
            return None
        with self._lock:
            if self._troubled:
                cause, name = next(reversed(self._troubled.values()))
            elif self._paced and len(self._paced) >= self._running():
                cause, name = next(reversed(self._paced.values()))
            else:
                return None
            age = self._clock() - self._since
        reason = _REASONS.get(cause, "waiting for a guard")
        margin = _QUOTA_MARGIN if cause in ("hint", "limiter", "pool") else 1
        return Pause(
            age, self._own_wait * margin - age, reason if name is None else f"{name!r}: {reason}"
        )

    def timed_out(self, pause: Pause) -> TotalTimeoutError:
        problem = f"nothing got through for {self._own_wait:g} s (max_wait)"
        return TotalTimeoutError(f"{problem}: {pause.reason}")
