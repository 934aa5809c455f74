"""A bulkhead, as the requests of one event loop meet it: each needs a slot and the loop's turn."""

import math
import time

from .. import events
from .._errors import OutOfTime
from .._guards.adaptive_bulkhead import AdaptiveBulkheadGate
from .._guards.bulkhead import BulkheadGate
from .._guards.protocol import NEUTRAL, InnerGuard, async_caller
from .._run.admission import NO_GUARDS, Admission, Lineup
from .._runtime import EPSILON, current_clock, monotonic, park
from .._runtime.context import Priority
from .._runtime.lock import LOCK
from .._runtime.passes import each_pass
from .._telemetry import report
from ._line import STANDING, Line, Place
from ._turns import Turns

_RECHECK = 0.001
# So many requests that follow each other within `_RUSH_GAP`, each in a task of its own, are a rush.
_RUSH, _RUSH_GAP = 100, 0.005


class Door:
    """To take a slot and give it back costs a fifth of what the cheapest handlers do.

    So in a rush, a request that ends in the pass in which it began leaves its slot for the next.
    That spare slot is freed when the loop makes a pass without an arrival, or no other is left.
    """

    def __init__(self, bulkhead: InnerGuard) -> None:
        self.bulkhead, self._caller, self._clock = bulkhead, async_caller(), current_clock()
        self.loop = self._caller.runtime.loop()
        self.is_adaptive = isinstance(bulkhead, AdaptiveBulkheadGate)
        self.turns = Turns(time.thread_time if self._clock is monotonic else float)
        self.line = Line()
        # A bulkhead on a server has a queue of its own, which a request joins after its turn.
        self._gate = bulkhead if isinstance(bulkhead, BulkheadGate) else None
        self.lineup = Lineup([bulkhead]) if self._gate else NO_GUARDS
        self.remote = None if self._gate else Lineup([bulkhead])
        self.spare: Admission | None = None
        self.reusable: Admission | None = None  # the slot that may become the spare one
        self._streak, self._last_task, self._last_start = 0, None, -math.inf

    def try_pass(self) -> Admission | None:
        now, turns, slot = self._clock(), self.turns, self.spare
        if self.line.waiting or not turns.next_start <= now <= turns.ends:
            self.free_spare()
            return None
        if slot is None:
            return self._take_slot(now)
        self.spare, self.reusable, self._last_start = None, slot, now
        slot.tickets[0].began = now
        turns.start(now)
        return slot

    def _take_slot(self, now: float) -> Admission | None:
        slot = Admission(self.lineup, self._caller)
        if not slot.try_enter():
            return None
        if self.turns.start(now):
            each_pass(self._hear_pass)
        for ticket in slot.tickets:
            follows = ticket.holder is not self._last_task and now < self._last_start + _RUSH_GAP
            self._streak = self._streak + 1 if follows else 0
            self._last_task, self._last_start = ticket.holder, now
            is_rush = self._streak > _RUSH and self._clock is monotonic
            if is_rush and self.spare is None and self._free() > 0:
                self.reusable, ticket.holder = slot, None
        return slot

    def free_spare(self) -> None:
        slot, self.spare, self.reusable = self.spare, None, None
        if slot is not None:
            self.lineup.abandon(slot.tickets, NEUTRAL)

    def _free(self) -> float:
        return self._gate.machine.available(0.0) if self._gate else math.inf

    def _hear_pass(self) -> bool:
        had_arrival, self.reusable = self.turns.has_arrival, None
        is_over = self.turns.hear_pass(self._clock())
        if self.spare is not None and (is_over or not had_arrival or self._free() <= 0):
            self.free_spare()
        if is_over and self.line.waiting:
            with LOCK:  # all at once, since other work may make each pass longer than a turn
                self._wake(self.turns.started * 3 // 2)
        return not is_over

    def _wake(self, most: int) -> None:
        self.line.wake_first(int(max(0, min(most, self._free()))))

    # Waiting.

    def join(self, priority: Priority) -> Place:
        """Take a place in the line, to be given to `wait` and then to `leave`. Or raise."""
        gate, line = self._gate, self.line
        with LOCK:
            is_full = False
            if gate is not None:  # those for whom there is a slot wait only for the loop
                room = max(0, self._free()) + (gate.max_waiters if gate.max_wait else 0)
                is_full = gate.waiting() >= room
            place = line.join(priority, self._clock(), is_full=is_full)
            if place is None:
                raise self.bulkhead.rejection(math.inf)
            if gate is not None:
                gate.side_lines.add(line)
        return place

    def leave(self, place: Place, *, is_lost: bool) -> None:
        line = self.line
        with LOCK:
            was_first = line.first() is place
            line.leave(place, self._clock(), is_lost=is_lost)
            if was_first:
                self._wake(self.turns.started // 2 + 1)
            if self._gate is not None and not line.waiting:
                self._gate.side_lines.discard(line)

    async def wait(self, place: Place, at_most: float = math.inf) -> Admission | None:
        """Raise if the request is refused, or return None once it has waited for `at_most`."""
        runtime = self._caller.runtime
        while True:
            with LOCK:
                now, delay = self._clock(), math.inf
                if place.is_dropped:
                    raise self.bulkhead.rejection(math.inf)
                if self.line.first() is place and self._free() > 0:
                    delay = self.turns.delay(now)
                if delay > EPSILON:
                    if (left := place.since + at_most - now) <= EPSILON:
                        return None
                    timeout = min(delay, left, self._patience(place, now))
                    parker = place.parker = runtime.parker()
            if delay > EPSILON:
                await park(parker, self._clock, timeout, certain=delay < math.inf)
                continue
            self._refuse_if_too_late(place)
            if (slot := self._take_slot(now)) is not None:
                self._report_wait(slot, now - place.since)
                return slot
            await runtime.checkpoint()  # which the guard may be asking for
            if self._gate and self._gate.queue.line:  # whose first is about to take a slot
                await self._caller.sleep(min(_RECHECK, self._patience(place, now)))

    def _report_wait(self, slot: Admission, waited: float) -> None:
        try:
            if report.listeners:
                report.emit(events.Waited(self.bulkhead.name, "bulkhead", waited))
        except BaseException:
            self.lineup.abandon(slot.tickets, NEUTRAL)
            raise

    def _patience(self, place: Place, now: float) -> float:
        """How much longer it may wait. It raises if that is no time."""
        most = self.bulkhead.max_wait
        if self._gate is None and most == math.inf:
            most = STANDING
        elif self._free() > 0:  # even `max_wait=0` means a request that has a slot to be served
            most = max(most, STANDING)
        left = place.since + most - now
        if left <= EPSILON:
            raise self.bulkhead.rejection(math.inf)
        if (time_left := self._caller.time_left()) <= EPSILON:
            raise OutOfTime
        return min(left, time_left)

    def _refuse_if_too_late(self, place: Place) -> None:
        """A request that may not finish in its time gives way to a newer one of its priority.

        Routes differ, so this is a guess, and no critical request is refused on it.
        """
        lane, caller = place.lane, self._caller
        if self._gate is None or lane.is_overloaded or len(lane.places) <= self._free():
            return
        if caller.time_left() <= self._gate.durations.most and caller.priority != "critical":
            raise self.bulkhead.rejection(math.inf)
