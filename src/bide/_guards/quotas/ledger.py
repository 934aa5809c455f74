"""The quotas that one limiter has heard of, each behind a gate of its own."""

import functools
import math
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any

from ... import events
from ..._errors import RateLimitedError
from ..._runtime.lock import LOCK
from ..._timing.hints import headers_of
from ..._timing.replies import Headers
from ..gate import Gate
from ..protocol import InnerCaller, InnerGuard, Ticket
from ..spent import Pause, Stall
from ..throttling.bucket import AdaptiveBucket
from ..throttling.traffic import Sent
from .meters import Call
from .quota import Quota
from .readings import Reading, readings_in
from .routes import Route, Routes

_MOST_QUOTAS = 1024
# A shorter wait is pacing, and is not reported as a pause.
_SHORTEST_PAUSE = 2.0


class QuotaGate(Gate[Quota]):
    """It is entered just before its limiter, at the same instant, and has that limiter's limits."""

    kind = "limiter"
    rejected_error = RateLimitedError

    def __init__(self, limiter: InnerGuard, max_pause: float | None) -> None:
        super().__init__(Quota(max_pause), limiter.name, None)
        self.max_wait, self.max_waiters = limiter.max_wait, limiter.max_waiters
        self._stall, self._pause = Stall(self.queue), Pause()

    def wait_left(self, caller: InnerCaller, waited: float) -> float:
        if self.max_wait < math.inf:
            return self.max_wait - waited
        with LOCK:
            return self._stall.wait_left(caller, waited)

    def observe(self, ticket: Ticket, reply: object, caller: InnerCaller) -> None:
        caller.notes[self] = ticket  # for the limiter, which is told next and reads the reply

    def read(self, call: Call, readings: list[Reading]) -> list[events.Event]:
        """Under the lock."""
        now, quota = self.queue.now(), self.machine
        quota.read(now, call, readings)
        self.queue.wake_first()
        if (seconds := quota.spent_for(now)) >= _SHORTEST_PAUSE:
            return self._pause.begin(now, self.name, "quota", seconds)
        return self._pause.end(call.at, self.name)

    def refused(self, call: Call, readings: list[Reading]) -> float:
        """Return how long nothing has got through. Under the lock."""
        now = self.queue.now()
        self.machine.refused(now, call, readings)
        self._stall.goes_on(now)
        return self.machine.stalled_for(now)

    def describe(self) -> str:
        return "a quota from headers"


class Ledger:
    """Under the lock. The quota that was used longest ago is forgotten first."""

    def __init__(self, limiter: InnerGuard, max_pause: float | None) -> None:
        self._limiter, self._max_pause = limiter, max_pause
        self._routes = Routes()
        self._gates: OrderedDict[Hashable, QuotaGate] = OrderedDict()

    def gate_for(self, route: Route | None) -> QuotaGate | None:
        return self._gates.get(self._routes.quota_of(route))

    def charged(
        self, route: Route | None, headers: Headers, readings: list[Reading]
    ) -> QuotaGate | None:
        """The gate of the quota that a reply tells of."""
        if (key := self._routes.learn(route, headers, readings)) is None:
            return None
        gate = self._gates.pop(key, None) or QuotaGate(self._limiter, self._max_pause)
        self._gates[key] = gate
        if len(self._gates) > _MOST_QUOTAS:
            self._gates.popitem(last=False)
        return gate


def hear(
    limiter: Gate[Any], sent: Sent, reply: object, route: Route | None, notes: dict[object, Any]
) -> list[events.Event]:
    """Tell an adaptive limiter's ledger of the reply to `sent`. Return the events to report."""
    headers = headers_of(reply)
    readings = readings_in(headers)
    with LOCK:
        limiter.queue.now()  # which starts afresh if the clock has changed
        bucket: AdaptiveBucket = limiter.machine
        if sent.is_read or (bucket.ledger is None and not readings):
            return []
        sent.is_read = True
        ledger = bucket.ledger = bucket.ledger or Ledger(limiter, bucket.given_max_pause)
        gate = ledger.charged(route, headers, readings)
        if route is None:
            in_force = ledger.gate_for(None)
            bucket.announced, bucket.is_free = None if in_force is None else in_force.machine, False
            limiter.queue.wake_first()
        if gate is None:
            return []
        quota, call = sent.debit or (gate.machine, notes.pop(gate, None))
        if call is None or quota is not gate.machine:
            call = Call(sent.at, 0)
        if any(reading.is_spent() for reading in readings):
            sent.spent = functools.partial(gate.refused, call, readings)
        return gate.read(call, readings)
