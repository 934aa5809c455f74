"""How a circuit breaker on default settings tells an outage from ordinary failures.

No I/O, no lock and no clock: each machine is given the time.
"""

import math
from enum import Enum, auto
from typing import NamedTuple

from .period import Permit
from .ramp import Latency, Ramp

SHORTEST_SILENCE = 1.25


class Result(Enum):
    """How a call ended, as far as it bears on the dependency's health."""

    SUCCESS = auto()
    REFUSAL = auto()  # such as a 404 or a 429: healthy, but no measure of the latency
    FAILURE = auto()
    REQUEST_FAILURE = auto()  # a 500, which may be the fault of that one request
    TIMEOUT = auto()
    CUT_SHORT = auto()  # by the caller's own deadline
    NOTHING = auto()


ANSWERS = (Result.SUCCESS, Result.REFUSAL)
# What a first attempt's failure adds to a run. Timeouts are slow to collect, and hold callers.
_WEIGHTS = {Result.FAILURE: 1, Result.TIMEOUT: 3.5, Result.REQUEST_FAILURE: 1 / 6}


class Outage(NamedTuple):
    """What is known of an outage."""

    since: float
    timeout: float = math.inf  # after which its calls timed out; infinity if they did not
    fails_in: float = math.inf  # the seconds that its latest failure took
    concurrency: float = 1  # before it began
    first_call: float = math.inf  # the serial number of the first call that it struck
    served_meanwhile: bool = False  # whether an earlier call succeeded while the circuit was open

    def was_hiccup(self, probed_at: float) -> bool:
        """Whether it was over at once, as when a proxy resets its connections: it needs no ramp.

        A server that is full also fails a run of calls at once, but goes on serving the others.
        """
        is_brief = probed_at - self.since < 0.15
        return is_brief and self.timeout == math.inf and not self.served_meanwhile


class FailureRun:
    """The failures since the last success, and whether the recent failure rate explains them.

    If a share p of calls fail at random, the mean run between successes is m = p / (1 - p), and
    fewer than one run in 100,000 reaches 10 + 12 m, whatever p is.

    A retry's failure says little, as that one request may be bad. Only four count for each call
    that has failed in the run, or the bad items that are left at the end of a batch would make one.
    """

    __slots__ = ("_failed_at", "_retries_left", "_shortest", "first", "length", "mean")

    _FORGET_AFTER = 30.0

    def __init__(self, shortest: float) -> None:
        self._shortest = shortest
        self._failed_at = -math.inf
        self.first = 0  # the serial number of the call that began the run
        self.length = self.mean = 0.0
        self._retries_left = 0

    def fail(self, now: float, permit: Permit, result: Result, *, is_retry: bool) -> bool:
        """Add a failure, and return whether the run is now too long to be chance."""
        if not self.length or permit.began - self._failed_at > self._FORGET_AFTER:
            self.first, self.length, self._retries_left = permit.serial, 0.0, 0
        self._failed_at = now
        if not is_retry:
            self.length += _WEIGHTS[result]
            self._retries_left += 4
        elif self._retries_left and result is not Result.REQUEST_FAILURE:
            self.length += 1 / 2
            self._retries_left -= 1
        return self.length > self._shortest + 12 * self.mean - 0.01

    def succeed(self, serial: int) -> None:
        if self.length and serial < self.first:  # it may have been served before the outage began
            self.length = max(0.0, self.length - 1)
        else:
            self.end()

    def end(self, successes: int = 1) -> None:
        self.mean = (0.97 * self.mean + 0.03 * self.length) * 0.97 ** (successes - 1)
        self.length = 0.0


class Silence:
    """The first few calls that began after the last answer, and how long they have all waited."""

    __slots__ = ("_began",)

    _CALLS = 5

    def __init__(self) -> None:
        self._began: dict[int, float] = {}  # by serial number, oldest first

    def send(self, now: float, serial: int) -> None:
        if len(self._began) < self._CALLS:
            self._began[serial] = now

    def withdraw(self, serial: int) -> None:
        """Forget a call that timed out, or was abandoned before it was overdue."""
        self._began.pop(serial, None)

    def end(self) -> None:
        self._began.clear()

    def length(self, now: float) -> float:
        began = self._began
        return now - next(reversed(began.values())) if len(began) == self._CALLS else 0.0


class CallInterval:
    """The usual seconds from one call to the next, not counting retries."""

    __slots__ = ("_latest", "_samples", "seconds")

    _LONGEST = 10.0  # so that one idle spell is soon forgotten

    def __init__(self) -> None:
        self._latest = -math.inf
        self._samples = 0
        self.seconds = 0.0

    def add(self, now: float) -> None:
        if self._samples:
            gap = min(now - self._latest, self._LONGEST)
            self.seconds += max(0.25, 1 / self._samples) * (gap - self.seconds)
        self._latest = now
        self._samples += 1


class Monitor:
    """Watches a closed circuit's calls for an outage, and drives the ramp that follows one."""

    def __init__(self, latency: Latency, shortest_run: float) -> None:
        self.ramp = Ramp(latency)
        self.run = FailureRun(shortest_run)
        self.silence = Silence()
        self.struck = 0  # the different calls that have failed since the last answer
        self._latency = latency
        self._interval = CallInterval()
        self._concurrency = 1.0  # when the run began
        self._newest_success = self._newest_call = self._ramp_after = 0  # serial numbers

    @property
    def overdue_after(self) -> float:
        return self._latency.far_longer(least=SHORTEST_SILENCE)

    def probe_gap(self, outage: Outage) -> float:
        """A quiet client must probe less often than it calls, or a fleet of them sheds nothing."""
        interval = self._interval.seconds
        return min(1.5, interval) if outage.timeout == math.inf else min(15.0, 3 * interval)

    def admit(self, now: float, serial: int) -> None:
        self._newest_call = serial
        self.silence.send(now, serial)

    def count_struck(self, permit: Permit, result: Result, *, is_retry: bool) -> None:
        if result in ANSWERS:
            self.struck = 0
        elif not is_retry and result is not Result.REQUEST_FAILURE:
            self.struck += result is Result.FAILURE or permit.serial > self._newest_success

    def check_silence(self, now: float) -> Outage | None:
        seconds = self.silence.length(now)
        if seconds <= SHORTEST_SILENCE or seconds <= self.overdue_after:
            return None
        return Outage(now, timeout=seconds, first_call=self._newest_success + 1)

    def record(
        self, now: float, permit: Permit, result: Result, in_flight: int, *, is_retry: bool
    ) -> Outage | None:
        """Take in a call's result, and return the outage that it proves."""
        took, timed_out = now - permit.began, result is Result.TIMEOUT
        if not is_retry:
            self._interval.add(now)
        if timed_out:
            self.silence.withdraw(permit.serial)
        else:
            self.silence.end()
        if permit.is_timed and permit.serial > self._ramp_after:
            self._steer_ramp(now, permit, result, in_flight)
        if result in ANSWERS:
            self._newest_success = max(self._newest_success, permit.serial)
            self.run.succeed(permit.serial)
            return None
        if timed_out and permit.serial < self._newest_success:
            return None  # a later call got through, so only this one hung
        if not self.run.length:
            self._concurrency = max(self._latency.concurrency, permit.concurrency, in_flight)
        if timed_out and self._interval.seconds > took:
            is_retry = False  # calls are so rare that no other will come to tell
        if not self.run.fail(now, permit, result, is_retry=is_retry):
            return None
        return Outage(now, took if timed_out else math.inf, took, self._concurrency, self.run.first)

    def record_untimed(self, successes: int) -> None:
        self.run.end(successes)
        self.silence.end()
        self.struck, self._interval = 0, CallInterval()

    def _steer_ramp(self, now: float, permit: Permit, result: Result, in_flight: int) -> None:
        ramp, took = self.ramp, now - permit.began
        if result is Result.TIMEOUT and ramp.is_overload(took):
            ramp.start_under_timeouts(now, in_flight, took)
            self._ramp_after = self._newest_call
        elif ramp.limit < math.inf:
            if result is Result.SUCCESS:
                ramp.measure(took, permit.concurrency)
            if result in ANSWERS or result is Result.TIMEOUT:
                ramp.adjust(took if result in ANSWERS else math.inf, in_flight)

    def resume(self, now: float, outage: Outage | None) -> None:
        """The circuit has closed: after `outage`, or after a false alarm."""
        self.run.end()
        self.silence.end()
        if outage is not None:
            self.ramp.start_after_outage(now, outage.concurrency, outage.timeout)
