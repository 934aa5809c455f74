"""The concurrency that a circuit breaker lets grow back after an outage, or under timeouts.

No I/O, no lock and no clock: it is given `now`.
"""

import math

from .._runtime import EPSILON

# With a slow dependency the limit starts higher, so that it doubles back in about this time.
_RAMP_SECONDS = 2.0
_LEAST_MARGIN = 0.05
_LIFT_AFTER = 5.0


class Latency:
    """How long a dependency's successful calls take."""

    __slots__ = ("concurrency", "recent", "samples", "slowest", "unloaded")

    def __init__(self) -> None:
        self.samples = 0
        self.recent = 0.0  # the mean of the last ten or so
        self.concurrency = 0.0  # the calls in flight when those began
        self.unloaded = 0.0  # the lowest that the mean has been
        self.slowest = 0.0  # of the last hundred or so

    def add(self, seconds: float, concurrency: int) -> None:
        self.samples += 1
        weight = max(0.1, 1 / self.samples)
        self.recent += weight * (seconds - self.recent)
        self.concurrency += weight * (concurrency - self.concurrency)
        self.unloaded = self.recent if self.samples <= 5 else min(self.unloaded, self.recent)
        self.slowest = max(seconds, 0.99 * self.slowest)

    def far_longer(self, *, least: float, unknown: float = math.inf) -> float:
        """A time that is far longer than calls take, or `unknown` before any has succeeded."""
        return max(least, 5 * self.slowest) if self.samples else unknown


class Ramp:
    """A limit on the calls in flight, which starts low and follows their latency.

    The first calls meet a light load, so they measure the unloaded latency. A call that takes no
    longer adds one to the limit, which thus doubles with each round trip. A call that is slower by
    a margin adds nothing, and one that is slower by twice the margin takes one away. The limit is
    lifted when no call has reached it for a while.
    """

    __slots__ = ("_latency", "_light_load", "_reached_at", "_samples", "_timeout", "limit")

    def __init__(self, latency: Latency) -> None:
        self._latency = latency
        self.limit = math.inf
        self._light_load = 0.0
        self._samples = 0
        self._timeout = math.inf
        self._reached_at = -math.inf

    def start_after_outage(self, now: float, concurrency: float, timeout: float) -> None:
        """Start below the `concurrency` before it. `timeout` is finite if calls timed out."""
        latency = self._latency
        doublings = _RAMP_SECONDS / max(latency.recent, 0.01)
        if timeout < math.inf:
            self._start(now, latency.concurrency / 2 ** max(2, doublings), timeout)
        else:
            latency.unloaded = latency.recent  # the trouble was not load
            self._start(now, concurrency / 2**doublings, timeout)

    def start_under_timeouts(self, now: float, in_flight: int, timeout: float) -> None:
        self._start(now, in_flight / 4, timeout)

    def _start(self, now: float, limit: float, timeout: float) -> None:
        self.limit = self._light_load = max(1, math.ceil(limit))
        self._samples = 0
        self._timeout, self._reached_at = timeout, now

    def is_overload(self, timeout: float) -> bool:
        """Whether a timeout looks like queueing: even the calls that succeed have become slow."""
        return self._latency.recent > max(timeout / 2, 2 * self._latency.unloaded)

    def has_room(self, now: float, in_flight: int) -> bool:
        if in_flight + 1 >= self.limit:
            self._reached_at = now
        elif now - self._reached_at > max(_LIFT_AFTER, 2 * self._latency.recent):
            self.limit = math.inf
        return in_flight < self.limit

    def measure(self, seconds: float, concurrency: int) -> None:
        """Learn from a successful call, which began as one of `concurrency` in flight."""
        if concurrency <= self._light_load:
            self._samples += 1
            latency, weight = self._latency, max(0.2, 1 / self._samples)
            latency.unloaded += weight * (seconds - latency.unloaded)
            latency.recent = latency.unloaded  # what came before was under another load

    def adjust(self, seconds: float, in_flight: int) -> None:
        """Move the limit for a call that took `seconds`: infinity if it timed out."""
        step = max(-1.0, min(1.0, 1 - (seconds - self._latency.unloaded) / self._margin()))
        if step < 0 or 2 * in_flight >= self.limit:  # a limit that is not used is not tested
            self.limit = max(1.0, self.limit + step)

    def _margin(self) -> float:
        """Enough for the latency to double, but short of the timeout, and above its own noise."""
        unloaded, timeout = self._latency.unloaded, self._timeout
        if timeout == math.inf:
            return max(unloaded, _LEAST_MARGIN)
        halfway_to_timeout = (timeout - unloaded) / 2
        return max(min(max(unloaded, timeout / 4), halfway_to_timeout), unloaded / 3, EPSILON)
