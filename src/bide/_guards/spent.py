"""While the server's quota is spent: how long calls wait, and what is reported."""

import math
from typing import Literal

from .. import events
from .._errors import RateLimitedError
from .protocol import InnerCaller
from .queue import Queue

# What a call may wait once the limiter has stalled for longer than the call would wait for a hint.
# An instant refusal would let a loop burn through all its jobs.
_EACH_CALL = 0.5
# What a request that is being served may wait in a growing crowd.
_IN_A_CROWD = 1.0


class Stall:
    """The rules for one queue's waiters while nothing at all gets through. Under the lock."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._least_patience = math.inf  # among those who have waited
        self._is_announced = False

    def wait_left(self, caller: InnerCaller, waited: float) -> float:
        queue, situation, patience = self._queue, caller.situation, caller.max_retry_after
        left = _IN_A_CROWD - waited if queue.is_crowded and situation.is_serving else math.inf
        self._least_patience = min(self._least_patience, patience)
        if not (age := queue.machine.stalled_for(queue.clock())):
            self._is_announced = False
            return left
        if any(has_answer(RateLimitedError()) for has_answer in situation.fallbacks):
            patience = min(patience, _IN_A_CROWD)
            return min(left, patience - age)
        own = min(patience, _EACH_CALL)
        if caller.number == 1 and age - waited < patience:  # it stays for its one try
            own = min(patience, max(own, patience - age + waited + _EACH_CALL))
        return min(left, max(patience - age, own - waited))

    def goes_on(self, now: float) -> None:
        """Hear of a refusal. Those who began to wait before the stall have set no timer for it."""
        machine = self._queue.machine
        if not self._is_announced and (age := machine.stalled_for(now)):
            self._is_announced = age + machine.delay(now, 0) >= self._least_patience
            if self._is_announced:
                self._queue.wake_all()


class Pause:
    """Turns a limiter's state into one event as each pause begins, and one as it ends."""

    def __init__(self) -> None:
        self.since: float | None = None

    def begin(
        self, now: float, name: str | None, reason: Literal["spent", "quota"], seconds: float | None
    ) -> list[events.Event]:
        if self.since is not None:
            return []
        self.since = now
        return [events.LimiterPaused(name, reason, seconds)]

    def end(self, sent_at: float, name: str | None) -> list[events.Event]:
        """Hear that a call which was sent at `sent_at` got through."""
        if (since := self.since) is None or sent_at <= since:
            return []
        self.since = None
        return [events.LimiterResumed(name, sent_at - since)]
