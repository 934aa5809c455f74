"""Sharing an event loop between the requests that it runs and those it has yet to read. No I/O.

A handler that never awaits ends before the next begins, so a bulkhead never fills. The queue is
then in the sockets, where nobody can order or cut it. These rules move it into the process:

- Requests start in turns. A turn begins with its first request and lasts `_TURN`. Requests that
  take next to no time prolong it, since to refuse one would cost as much as to serve it.
- The next turn waits until the loop has made a few passes in which no request arrived. That shows
  that the sockets are drained, which the loop's lag does not: libuv accepts one connection a pass.
- While the loop is busy, starts are also spaced by what a request costs it. Otherwise handlers that
  await first and compute later would all be let in while the first of them sleeps.
"""

import math
from collections.abc import Callable

_TURN = 0.005
_CHEAP = 0.0005
_QUIET_PASSES = 4
# A loop that other work keeps busy is never quiet. After this long, requests get as long again.
_STARVED = 0.1

# What a request costs is measured over this many seconds, if the loop was busy for this share.
_PERIOD, _BUSY = 0.25, 0.7
# The cost is taken low, so that the loop stays full. It is capped, as other work may be the cause.
_COST_SHARE, _MOST_COST = 0.6, 0.01
# The loop's time that the requests which have started may still need.
_MOST_AHEAD = 0.06


class Turns:
    def __init__(self, cpu_time: Callable[[], float]) -> None:
        self.has_arrival = False  # since the last pass
        self.ends = math.inf  # of the present turn. Infinite while the next has yet to begin.
        self.next_start = -math.inf
        self.started = 0  # requests, in the latest turn
        self._length, self._quiet = _TURN, 0
        self._cpu_time, self._cost = cpu_time, 0.0
        self._period, self._starts = (-math.inf, 0.0), 0  # when it began, and the CPU time then

    def delay(self, now: float) -> float:
        """Seconds until a request may start: infinity if that depends on the loop's passes."""
        return math.inf if now > self.ends else max(0.0, self.next_start - now)

    def start(self, now: float) -> bool:
        """Return whether that began a turn. `hear_pass` is then to be called until it is over."""
        is_first = self.ends == math.inf
        if is_first:
            self.ends, self.started = now + self._length, 0
        elif self.ends < now + _TURN:
            self.ends += _CHEAP
        if self._cost > _CHEAP:
            self.next_start = max(self.next_start, now - _MOST_AHEAD) + self._cost
        self.started += 1
        self._starts += 1
        self._quiet = 0
        return is_first

    def hear_pass(self, now: float) -> bool:
        """Return whether the turn is over, and the next may begin."""
        if now - self._period[0] > _PERIOD and self._starts:
            self._measure_cost(now)
        self._quiet = 0 if self.has_arrival else self._quiet + 1
        self.has_arrival = False
        is_drained = self._quiet >= _QUIET_PASSES
        if is_drained or now > self.ends + _STARVED:
            self.ends, self._length = math.inf, _TURN if is_drained else _STARVED
        return self.ends == math.inf

    def _measure_cost(self, now: float) -> None:
        (began, before), self._period = self._period, (now, self._cpu_time())
        spent = self._period[1] - before
        is_busy = spent > _BUSY * (now - began)
        self._cost = min(_COST_SHARE * spent / self._starts, _MOST_COST) if is_busy else 0.0
        self._starts = 0
