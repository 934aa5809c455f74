"""The shared token bucket. Callers reserve on the server, and sleep here."""

import functools
import math
from collections.abc import Callable
from typing import Any

from .. import events
from .._errors import OutOfTime, RateLimitedError, RejectedError
from .._guards.bucket import TIMER_SLACK
from .._guards.limiter import LimiterStatistics
from .._guards.protocol import (
    FAILURE,
    UNUSED,
    Activity,
    InnerCaller,
    InnerOutcome,
    Pending,
    Ticket,
    Verdict,
)
from .._runtime import EPSILON, monotonic
from .._runtime.lock import LOCK
from .._telemetry import report
from ._address import Address
from ._health import RETRY_INTERVAL
from ._member import Member
from ._port import Script
from ._request import Reply, Request
from ._reservations import Place, Reservation, Reservations, View
from ._share import Share
from ._timetable import Duty
from ._waiting import Wait

_SCRIPT = Script("bucket", "places", "leases")
# A process with waiters renews their lease this often, and so also hears of a pause or a gap.
RENEW_EVERY = 1.0
_RENEWALS_PER_LEASE = 4
# Behind a backlog, a request waits for company for this share of it, and at most this long.
_DELAY_SHARE, _LONGEST_DELAY = 0.25, 0.1


class _Trier(InnerCaller):
    """The caller of `try_acquire`, which does not queue, but has a deadline for its round trip."""


class SharedBucket(Member):
    """A ticket is the local bucket's, followed by the `Place` that the store granted, or None."""

    kind = "limiter"
    rejected_error = RateLimitedError

    def __init__(self, address: Address, make_share: Callable[[], Share], name: str | None) -> None:
        self._make_share, self._share = make_share, make_share()
        self._gate, self._bucket = gate, bucket = self._share.gate, self._share.bucket
        super().__init__(address, _SCRIPT, name, gate.max_wait)
        self.on, self.max_waiters, self.check_cost = gate.on, gate.max_waiters, bucket.check_cost
        self.hears_success, self.reads_ticket = gate.hears_success, gate.reads_ticket
        self._declared = self._reported_rate = bucket.rate
        self._burst = bucket.burst
        self._view = View(0, 0, self._burst, 0, bucket.quota, bucket.per)
        self._line = Reservations()
        self._had_places = False  # at some time since the last batch
        self._lease = self._leased_until = math.inf
        self._next_in_pace = -math.inf

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedBucket, (self.channel.address, self._make_share, self.name)

    # Entering.

    def wait_left(self, caller: InnerCaller, waited: float) -> float:
        return 0.0 if type(caller) is _Trier else self.max_wait - waited

    async def try_acquire(self, cost: float) -> bool:
        caller = _Trier(runtime := self.channel.runtime())
        if not runtime.may_enter():
            await runtime.checkpoint()
        try:
            await self.enter(caller, cost)
        except (RateLimitedError, OutOfTime):
            await runtime.checkpoint()
            return False
        return True

    async def enter(self, caller: InnerCaller, cost: float = 1) -> Ticket:
        channel, wait = self.channel, Wait(self, caller)
        channel.check_form(caller.is_async)
        while channel.may_try():
            reservation = Reservation(wait.wake, cost)
            left = 0 if self._is_full() else wait.left()
            self._request(reservation, "take", left if left < math.inf else -1)
            try:
                request, delay = reservation.request, self._batch_delay(left)
                if (reply := await channel.ask(caller, request, batch_delay=delay)) is None:
                    break
                if reservation.place is None or (reply[0] and not reservation.has_queued):
                    with LOCK:
                        raise self.rejection(self._bucket.refusal(monotonic(), caller) or reply[0])
                if await self._await_turn(wait, reservation):
                    wait.report()
                    return [monotonic(), cost, reservation.place]
            except BaseException:
                if pending := channel.deliver(self._withdraw(reservation), caller):
                    await pending
                raise
        return await self._enter_without_store(wait, cost)

    def _request(self, reservation: Reservation, name: str, *arguments: float) -> None:
        on_reply = functools.partial(self._reserved, reservation)
        reservation.request = self.channel.add((name, reservation.cost, *arguments), on_reply)

    def _reserved(self, reservation: Reservation, reply: Reply) -> None:
        seconds, *place = reply
        if place:
            reservation.place = Place(*place)
            reservation.due_at_token = place[0] + min(reservation.cost, self._burst)
            if seconds and not reservation.has_queued and not self._is_full():
                self._line.waiting[reservation] = None
                reservation.has_queued = self._had_places = True

    def _batch_delay(self, left: float) -> float:
        """How long a request can be put off at no cost, as its turn is much further away."""
        view = self._view
        if not self._line.waiting or view.gap_stop:
            return 0.0
        backlog = view.due(view.spent, self._bucket.paused_until) - monotonic()
        return min(backlog * _DELAY_SHARE, _LONGEST_DELAY) if 0 < 2 * backlog < left else 0.0

    def _is_full(self) -> bool:
        return len(self._line.waiting) >= self.max_waiters

    async def _await_turn(self, wait: Wait, reservation: Reservation) -> bool:
        """Sleep until a reservation is due. Return False if it has lapsed."""
        bucket, line, channel, cost = self._bucket, self._line, self.channel, reservation.cost
        if not reservation.has_queued and bucket.paused_until <= monotonic():
            return True
        try:
            while True:
                with LOCK:
                    now, view, place = monotonic(), self._view, reservation.place
                    assert place is not None
                    if place.is_void(view):
                        return False
                    line.release(view, bucket.paused_until, now)
                    due = view.due(reservation.due_at_token, bucket.paused_until)
                    if due - now <= EPSILON and now < self._leased_until:
                        late = now - min(due, reservation.released_at)
                        return self._keeps_pace(now, late, cost)
                    if (retry_after := bucket.refusal(now, wait.caller)) is not None:
                        raise self.rejection(retry_after)
                    if due > now:
                        wait.refuse_if_too_long(due - now)
                        line.line_up(reservation)
                    is_first = line.first() is reservation
                    fits = view.gap_start + cost <= view.gap_stop <= place.start
                    if moves_up := is_first and fits and not channel.is_down:
                        line.step_out(reservation)
                        self._request(reservation, "move_up", *place)
                    wait.prepare()
                if moves_up:
                    await channel.ask(wait.caller, reservation.request)
                elif due <= now:  # after a stall, its place may have gone to another process
                    await channel.ask(wait.caller, channel.add(("look",)))
                else:
                    await wait.park(due - now if is_first else math.inf)
        finally:
            with LOCK:
                line.remove(reservation)
                is_last = not line.waiting
            if is_last:
                channel.flush()  # which ends the renewals

    def _keeps_pace(self, now: float, late: float, cost: float) -> bool:
        """After a stall, the turns that were missed must not all go at once."""
        rate = self._view.rate
        if late > TIMER_SLACK + (self._burst - 1) / rate and now < self._next_in_pace:
            return False
        self._next_in_pace = now + cost / rate
        return True

    def _withdraw(self, reservation: Reservation) -> Request | None:
        """Hand back what was reserved, or will have been. Return what there is to wait for."""
        request, channel = reservation.request, self.channel
        give_back = functools.partial(self._give_back, reservation.cost)
        with LOCK:
            self._line.remove(reservation)
            if request.reply is not None:
                return give_back(request.reply)
            if request.done:
                return None
            if request in channel.queue and reservation.place is None:
                del channel.queue[request]
                return None
            request.on_reply = give_back
            return channel.tell(("look",))  # goes out in the same batch as the refund

    def _give_back(self, cost: float, reply: Reply) -> Request | None:
        return self.channel.tell(("give_back", cost, *reply[1:])) if reply[1:] else None

    async def _enter_without_store(self, wait: Wait, cost: float) -> Ticket:
        channel, gate, caller = self.channel, self._gate, wait.caller
        if channel.address.on_store_error == "deny":
            raise self.rejection(RETRY_INTERVAL)
        if channel.address.on_store_error == "allow":
            return [monotonic(), cost, None]
        with LOCK:
            gate.name = self.name
            self._share.take_over(self._view, channel.fleet)
        if type(caller) is _Trier:
            caller.may_wait = False
        return [*await gate.enter(caller, cost), None]

    def owns(self, rejection: RejectedError) -> bool:
        return super().owns(rejection) or self._gate.owns(rejection)

    # Exiting.

    def judge(self, outcome: InnerOutcome) -> Verdict:
        return self._gate.judge(outcome)

    def exit(self, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> Pending:
        channel, share, request = self.channel, self._share, None
        if verdict is UNUSED and ticket[2]:
            request = channel.tell(("give_back", ticket[1], *ticket[2]))
        elif verdict is FAILURE:
            with LOCK:
                before = share.pause_in_force(now := monotonic())
                self._gate.exit(ticket, verdict, outcome)
                if (pause := share.pause_in_force(now)) != before:
                    request = channel.tell(("pause", *pause))
        else:
            self._gate.exit(ticket, verdict, outcome)
        return channel.deliver(request, outcome.caller)

    def settle(self, ticket: Ticket, actual: float) -> Any:
        channel, request = self.channel, None
        if channel.is_down:
            self._gate.settle(ticket, actual)
        elif actual != ticket[1]:
            request = channel.add(("settle", ticket[1] - actual))
        caller = channel.lone_caller()
        pending = channel.deliver(request, caller) or channel.await_shielded(None, caller)
        return channel.complete(pending)

    # What users and policies ask.

    def set_rate(self, quota: float, per: float) -> Any:
        with LOCK:
            self._view = self._view._replace(quota=quota, per=per)
            if self._share.is_standing_in:
                self._share.divide(self._view, self.channel.fleet)
                self._gate.queue.wake_first()
        return self.channel.command(self.channel.add(("set_rate", quota, per)))

    def pause(self, seconds: float) -> Any:
        self._gate.pause(seconds)
        return self.channel.command(self.channel.add(("pause", seconds, 0, 0)))

    def statistics(self) -> LimiterStatistics:
        with LOCK:
            own, share = self._gate.statistics(), self._share
            tokens = (
                own.tokens if share.is_standing_in else share.tokens_in(self._view, monotonic())
            )
            waiting = own.waiting + len(self._line.waiting)
            return LimiterStatistics(own.rate, tokens, waiting, own.paused_for)

    def ready_in(self, caller: InnerCaller, cost: float = 1) -> float:
        with LOCK:
            now, view, bucket = monotonic(), self._view, self._bucket
            if self._share.is_standing_in or bucket.refusal(now, caller) is not None:
                return self._gate.ready_in(caller, cost)
            # As for a local bucket, those who are queueing do not count.
            token = view.earned if view.has_waiters else view.spent + min(cost, self._burst)
            return max(0.0, view.due(token, bucket.paused_until) - now)

    def activity(self) -> Activity:
        return Activity.IN_USE if self._line.waiting else self._gate.activity()

    def gauges(self) -> dict[str, Any]:
        waiting = len(self._line.waiting) + self._gate.queue.waiting
        return {"rate": self._bucket.rate, "waiting": waiting}

    def after_fork(self) -> None:
        super().after_fork()
        self._gate.after_fork()
        self._line = Reservations()

    def describe(self) -> str:
        return f"{self._view.quota:g} per {self._view.per:g} s, burst {self._burst:g}, on Redis"

    # What the channel calls.

    def settings(self, *, after_loss: bool) -> dict[str, Any]:
        view, has_places = self._view, self._had_places or bool(self._line.waiting)
        self._had_places = bool(self._line.waiting)
        interval = self.channel.link.timetable.interval(Duty(RENEW_EVERY))
        self._lease = _RENEWALS_PER_LEASE * interval
        return {
            "quota": view.quota,
            "per": view.per,
            "burst": self._burst,
            "declared": self._declared,
            "term": view.term,
            "lease": self._lease,
            "has_places": has_places,
        }

    def apply_state(self, state: Reply, at: float) -> None:
        *fields, is_freeing, paused_for, refusing_for, hinted_for = state
        old, share, line, channel = self._view, self._share, self._line, self.channel
        self._view = view = View._make([*fields, at])
        self._leased_until = channel.sent_at + self._lease
        if line.waiting:
            # By the old view first: the new one would hide how long ago a stalled waiter was due.
            line.release(old, self._bucket.paused_until, monotonic())
            if (view.created_at, view.term) != (old.created_at, old.term):
                line.drop_void(view)
            line.wake_first()
        queue = self._gate.queue
        if share.is_standing_in and queue.waiting:
            # Those who queued during the outage still go at the share's pace. The fleet pays.
            channel.add(("settle", -queue.cost_ahead()))
        share.follow(view, paused_for, refusing_for, hinted_for)
        if queue.waiting:
            share.divide(view, channel.fleet)
        if is_freeing:
            channel.add(("look",))

    def lose_store(self, mistake: BaseException | None) -> None:
        self._leased_until = math.inf  # waiters go by the reservations that they have

    def announce(self) -> None:
        old, self._reported_rate = self._reported_rate, self._view.rate
        if old != self._reported_rate:
            report.guard_changed(self)
            report.emit(events.LimitChanged(self.name, "limiter", old, self._reported_rate))

    def duty(self) -> Duty | None:
        return Duty(RENEW_EVERY) if self._line.waiting else None
