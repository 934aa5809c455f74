"""One credential's quota of one resource, with a meter for each count that the replies give."""

import math
from collections import OrderedDict

from ..machine import Machine
from ..protocol import SUCCESS, UNUSED, InnerCaller, InnerOutcome, Ticket, Verdict
from .meters import OVERTAKING, BucketMeter, Call, WindowMeter
from .readings import Reading

_MOST_METERS = 8
# Calls whose end is never reported, as after `acquire()`, must not pile up.
_MOST_UNSEEN = 10_000
# A wait this short is rounding.
_NO_WAIT = 1e-6
# A count that turns callers away is believed for at least this many seconds.
_SHORTEST_TRUST = 10.0


class Quota(Machine):
    """Its ticket is a `Call`. Costs play no part, as the meters measure what a call costs."""

    def __init__(self, max_pause: float | None) -> None:
        self._max_pause = max_pause
        self.restart()

    def restart(self) -> None:
        self._meters: dict[str, BucketMeter | WindowMeter] = {}
        self._count = 0
        # The calls in flight that no count includes yet, the oldest first.
        self._unseen: OrderedDict[Call, None] = OrderedDict()
        self._refused_since = math.inf  # with nothing getting through
        self._heard_at = -math.inf

    def delay(self, now: float, cost: float) -> float:
        return self._delay(now, len(self._unseen))

    def spent_for(self, now: float) -> float:
        """The part of `delay` that no reply to a call in flight could shorten."""
        return min(self._delay(now, 0), self.delay(now, 1))

    def _delay(self, now: float, unseen: int) -> float:
        delay = max([meter.delay(now, unseen) for meter in self._meters.values()], default=0.0)
        return delay if delay > _NO_WAIT else 0.0

    def forecast(self, now: float, cost: float, ahead: float) -> float:
        return self.spent_for(now)

    def available(self, now: float) -> float:
        return 0.0 if self.delay(now, 1) else 1.0

    def refusal(self, now: float, caller: InnerCaller) -> float | None:
        """Nobody waits for a reset that is further off than the longest hint they would accept."""
        most = caller.max_retry_after if self._max_pause is None else self._max_pause
        if (left := self.spent_for(now)) <= most + _NO_WAIT:
            return None
        if now - self._heard_at < max(most, _SHORTEST_TRUST):
            return left
        self._meters.clear()  # the count may be wrong by now, so the server is asked again
        return None

    def stalled_for(self, now: float) -> float:
        return max(0.0, now - self._refused_since)

    def debit(self, now: float, cost: float) -> Call:
        self._count += 1
        call = Call(now, self._count)
        self._unseen[call] = None
        if len(self._unseen) > _MOST_UNSEEN:
            self._unseen.popitem(last=False)
        for meter in self._meters.values():
            meter.debit(now)
        return call

    def read(self, now: float, call: Call, readings: list[Reading]) -> None:
        unseen, meters = self._unseen, self._meters
        self._heard_at = now
        unseen.pop(call, None)
        while unseen and next(iter(unseen)).at < call.at - OVERTAKING:
            unseen.popitem(last=False)
        for reading in readings[:_MOST_METERS]:
            meter = meters.pop(reading.name, None)
            if meter is None or meter.limit != reading.limit:
                meter = (BucketMeter if reading.refills else WindowMeter)(reading)
            meters[reading.name] = meter
            meter.read(now, call, reading, len(unseen))
        while len(meters) > _MOST_METERS:
            del meters[next(iter(meters))]

    def record(self, now: float, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> None:
        """Unless a call's reply was read, the call stays in the meters' tallies."""
        self._unseen.pop(ticket, None)
        if verdict is SUCCESS:
            self.got_through()
        elif verdict is UNUSED:
            for meter in self._meters.values():
                meter.refund()

    def got_through(self) -> None:
        self._refused_since = math.inf

    def refused(self, now: float, call: Call, readings: list[Reading]) -> None:
        """A call was refused, and `readings` say that the quota was spent."""
        self._refused_since = min(self._refused_since, now)
        for reading in readings:
            if call.number and isinstance(meter := self._meters.get(reading.name), BucketMeter):
                meter.refused(reading)
