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

_BRIEF_WAIT, _RECHECK = 0.1, 0.001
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
        self._line = Line()
        # A bulkhead on a server has a queue of its own, which a request joins after its turn.
        self._gate = bulkhead if isinstance(bulkhead, BulkheadGate) else None
        self._lineup = Lineup([bulkhead]) if self._gate else NO_GUARDS
        self.remote = None if self._gate else Lineup([bulkhead])
        self.spare: Admission | None = None
        self.reusable: Admission | None = None  # the slot that may become the spare one
        self._streak, self._last_task, self._last_start = 0, None, -math.inf

    def try_pass(self) -> Admission | None:
        now, turns, slot = self._clock(), self.turns, self.spare
        if self._line.waiting or not turns.next_start <= now <= turns.ends:
            self.free_spare()
            return None
        if slot is None:
            return self._take_slot(now)
        self.spare, self.reusable, self._last_start = None, slot, now
        slot.tickets[0].began = now
        turns.start(now)
        return slot

    def _take_slot(self, now: float) -> Admission | None:
        slot = Admission(self._lineup, self._caller)
        if not slot.try_enter():
            return None
        if self.turns.start(now):
            each_pass(self._hear_pass)
        for ticket in slot.tickets:
            follows = ticket.holder is not self._last_task and now < self._last_start + _RUSH_GAP
            self._streak = self._streak + 1 if follows else 0
            self._last_task, self._last_start = ticket.holder, now
            if self._streak > _RUSH and self._free() > 0 and self._clock is monotonic:
                self.reusable, ticket.holder = slot, None
        return slot

    def free_spare(self) -> None:
        slot, self.spare, self.reusable = self.spare, None, None
        if slot is not None:
            self._lineup.abandon(slot.tickets, NEUTRAL)

    def _free(self) -> float:
        return self._gate.machine.available(0.0) if self._gate else math.inf

    def _hear_pass(self) -> bool:
        had_arrival, self.reusable = self.turns.has_arrival, None
        is_over = self.turns.hear_pass(self._clock())
        if self.spare is not None and (is_over or not had_arrival or self._free() <= 0):
            self.free_spare()
        if is_over and self._line.waiting:
            with LOCK:  # all at once, since other work may make each pass longer than a turn
                self._wake(2 * self.turns.started)
        return not is_over

    def _wake(self, most: int) -> None:
        self._line.wake_first(int(max(0, min(most, self._free()))))

    # Waiting.

    def join(self, priority: Priority) -> Place:
        """Take a place in the line, to be given to `wait` and then to `leave`. Or raise."""
        gate, line = self._gate, self._line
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
        line = self._line
        with LOCK:
            was_first = line.first() is place
            line.leave(place, self._clock(), is_lost=is_lost)
            if was_first:
                self._wake(max(1, self.turns.started))
            if self._gate is not None and not line.waiting:
                self._gate.side_lines.discard(line)

    async def wait(self, place: Place) -> Admission:
        runtime, has_waited = self._caller.runtime, False
        while True:
            with LOCK:
                now, place.parker = self._clock(), runtime.parker()
                parker, delay = place.parker, math.inf
                if place.is_dropped:
                    raise self.bulkhead.rejection(math.inf)
                if self._line.first() is place and self._free() > 0:
                    delay = self.turns.delay(now)
            if delay <= EPSILON:
                self._refuse_if_too_late()
                if (slot := self._take_slot(now)) is not None:
                    break
                await runtime.checkpoint()  # which a guard may be asking for
                if not (self._gate and self._gate.queue.line):
                    continue
                delay = _RECHECK  # somebody in the bulkhead's own queue is about to take a slot
            timeout = min(delay, self._patience(place, now))
            await park(parker, self._clock, timeout, certain=delay < math.inf)
            has_waited = True
        if has_waited and report.listeners:
            try:
                report.emit(events.Waited(self.bulkhead.name, "bulkhead", now - place.since))
            except BaseException:
                self._lineup.abandon(slot.tickets, NEUTRAL)
                raise
        return slot

    def _patience(self, place: Place, now: float) -> float:
        """How much longer it may wait. It raises if that is no time."""
        most = self.bulkhead.max_wait
        if self._gate is None and most == math.inf:
            most = STANDING
        elif self._free() > 0:  # even `max_wait=0` means a request that has a slot to be served
            most = max(most, STANDING)
        left = place.since + (min(most, _BRIEF_WAIT) if place.is_brief else most) - now
        if left <= EPSILON:
            raise self.bulkhead.rejection(math.inf)
        if (time_left := self._caller.time_left()) <= EPSILON:
            raise OutOfTime
        return min(left, time_left)

    def _refuse_if_too_late(self) -> None:
        """A request that will not finish in its time would only take another's turn."""
        if (gate := self._gate) is not None:
            is_contended = self._line.waiting > max(1, self._free())
            need = gate.durations.most if is_contended else gate.durations.least
            if self._caller.time_left() <= need:
                raise gate.rejection(math.inf)
