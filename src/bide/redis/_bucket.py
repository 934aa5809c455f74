"""The shared token bucket. Callers reserve on the server, and sleep here."""

import functools
import math
from time import monotonic
from typing import Any

from .. import events
from .._args import Duration, duration, number
from .._errors import RateLimitedError
from .._guards.base import (
    UNUSED,
    Activity,
    Context,
    LimiterGuard,
    Pending,
    Ticket,
    Verdict,
)
from .._guards.bucket import TIMER_SLACK
from .._guards.limiter import DEFAULT_PENALTY, LimiterStatistics
from .._match import On
from .._runtime import BLOCKING, EPSILON, Runtime, async_runtime, run_blocking
from .._runtime.lock import LOCK
from .._telemetry import report
from .._timing.backoff import Backoff
from ._channel import STORE_TIMEOUT, Channel, OnStoreError, Reply, Request
from ._charge import Charge
from ._health import RETRY_INTERVAL
from ._port import Script
from ._reservations import Place, Reservation, Reservations, View
from ._share import Share
from ._timetable import Duty
from ._waiting import Wait

_SCRIPT = Script("bucket", "places", "leases")
# A process with waiters renews their lease this often, and so also hears of a pause or a gap.
RENEW_EVERY = 1.0
_RENEWALS_PER_LEASE = 4
# Behind a backlog, a request waits for company for this share of it, and at most this long.
_HOLD_SHARE, _LONGEST_HOLD = 0.25, 0.1


class _Admission:
    """The ticket. `place` is its range's start and the bucket's birth, if the store granted it."""

    __slots__ = ("cost", "is_settled", "local", "place")

    def __init__(self, cost: float, place: Place | None, local: Ticket = None) -> None:
        self.cost = cost
        self.place = place
        self.local = local or [monotonic(), cost]  # as the share knows it
        self.is_settled = False


class TokenBucket(LimiterGuard):
    """Admits `rate` calls every `per` seconds, across all the processes that use `key`.

    With an async client, `try_acquire`, `pause`, `set_rate` and a charge's `settle` are awaited.

    Args:
        client: A redis-py, valkey or coredis client. It decides between async and blocking forms.
        key: What the fleet knows this bucket by, and the default `name`.
        max_waiters: How many callers may queue in this process.
        on_store_error: While Redis is unavailable: `"local"` keeps to this process's share of the
            rate, `"allow"` admits all calls, and `"deny"` none.
        store_timeout: How long a call waits for Redis before it counts as unavailable.

    The other arguments are those of `bide.TokenBucket`.
    """

    _rejected_error = RateLimitedError
    _is_remote = True

    def __init__(
        self,
        client: object,
        key: str,
        rate: float,
        per: Duration = 1,
        *,
        burst: float = 1,
        on: On | None = None,
        penalty: Backoff = DEFAULT_PENALTY,
        max_pause: Duration = 120,
        max_wait: Duration | None = None,
        max_waiters: int | None = None,
        name: str | None = None,
        on_store_error: OnStoreError = "local",
        store_timeout: Duration = STORE_TIMEOUT,
    ) -> None:
        self._channel = Channel(self, client, _SCRIPT, key, on_store_error, store_timeout)
        name = key if name is None else name
        self._share = share = Share(
            rate,
            per,
            burst=burst,
            on=on,
            penalty=penalty,
            max_pause=max_pause,
            max_wait=max_wait,
            max_waiters=max_waiters,
            name=name,
        )
        self._on, self._declared = share._on, share._rate
        self._burst = share.fleet_burst = share._burst
        self._view = View(0, 0, self._burst, 0, share._quota, share._per)
        self._reported_rate = share._rate
        self._line = Reservations()
        self._had_places = False  # at some time since the last batch
        self._lease = self._leased_until = math.inf
        self._outage = False  # whether the share is standing in
        self._next_in_pace = -math.inf
        super().__init__(name, max_wait)

    # The public calls.

    async def acquire(self, cost: float = 1) -> None:
        """Wait until `cost` is admitted, or raise `RateLimitedError`."""
        await self.take(cost)._admit(async_runtime())

    def acquire_sync(self, cost: float = 1) -> None:
        """Block until `cost` is admitted, or raise `RateLimitedError`."""
        run_blocking(self.take(cost)._admit(BLOCKING))

    def try_acquire(self, cost: float = 1) -> Any:
        """Take `cost` if that needs no wait, and return whether it did."""
        return self._channel.complete(self._try_acquire(self._share._check_cost(cost)))

    async def _try_acquire(self, cost: float) -> bool:
        runtime = self._channel.runtime()
        try:
            await self._enter(runtime, math.inf, cost, 0)
        except RateLimitedError:
            await runtime.checkpoint()
            return False
        return True

    def take(self, cost: float) -> Charge:
        """Return a guard for one call that costs `cost`, which can be settled afterwards."""
        return Charge(self, self._share._check_cost(cost))

    def set_rate(self, rate: float, per: Duration = 1) -> Any:
        """Change the fleet's limit, also for waiters. Return whether Redis heard of it."""
        rate, per = number("rate", rate, positive=True), duration("per", per, positive=True)
        with LOCK:
            self._view = self._view._replace(quota=rate, per=per)
            if self._outage:
                self._share.divide(self._view, self._channel.fleet)
        return self._channel.command(self._channel.add(("set_rate", rate, per)))

    def pause(self, seconds: Duration) -> Any:
        """Admit nobody in the fleet for `seconds`. Return whether Redis heard of it."""
        seconds = duration("seconds", seconds)
        self._share.pause(seconds)
        return self._channel.command(self._channel.add(("pause", seconds, 0)))

    def statistics(self) -> LimiterStatistics:
        """Return a frozen snapshot from the latest news. `waiting` counts this process only."""
        with LOCK:
            own = self._share.statistics()
            waiting = own.waiting + len(self._line.waiting)
            tokens = own.tokens if self._outage else self._share.tokens_in(self._view, monotonic())
            return LimiterStatistics(own.rate, tokens, waiting, own.paused_for)

    # Entering.

    def _try_enter(self, runtime: Runtime, cost: float = 1) -> None:
        self._channel.check_form(runtime.is_async)

    async def _enter(
        self, runtime: Runtime, patience: float, cost: float = 1, max_wait: float | None = None
    ) -> Ticket:
        channel = self._channel
        channel.check_form(runtime.is_async)
        if not runtime.may_enter():
            await runtime.checkpoint()
        wait = Wait(self, runtime, patience, self._max_wait if max_wait is None else max_wait)
        while channel.may_try():
            reservation = Reservation(wait.wake, cost)
            left = 0 if self._is_full() else wait.left()
            self._request(reservation, "take", left if left < math.inf else -1)
            try:
                request, hold = reservation.request, self._batch_delay(left)
                reply = await channel.ask(runtime, request, hold=hold, time_left=wait.time_left())
                if reply is None:
                    break
                if reservation.place is None or (reply[0] and not reservation.has_queued):
                    raise self._rejection(reply[0])
                if await self._await_turn(wait, reservation):
                    wait.report()
                    return _Admission(cost, reservation.place)
            except BaseException:
                if pending := channel.deliver(self._withdraw(reservation)):
                    await pending
                raise
        return await self._enter_without_store(runtime, wait, patience, cost)

    def _request(self, reservation: Reservation, name: str, *arguments: float) -> None:
        on_reply = functools.partial(self._reserved, reservation)
        reservation.request = self._channel.add((name, reservation.cost, *arguments), on_reply)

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
        backlog = view.due(view.spent, self._share.paused_until) - monotonic()
        return min(backlog * _HOLD_SHARE, _LONGEST_HOLD) if 0 < 2 * backlog < left else 0.0

    def _is_full(self) -> bool:
        return len(self._line.waiting) >= self._share._max_waiters

    async def _await_turn(self, wait: Wait, reservation: Reservation) -> bool:
        """Sleep until a reservation is due. Return False if it has lapsed."""
        share, line, channel, cost = self._share, self._line, self._channel, reservation.cost
        if not reservation.has_queued and share.paused_until <= monotonic():
            return True
        try:
            while True:
                with LOCK:
                    now, view, place = monotonic(), self._view, reservation.place
                    assert place is not None
                    if place.is_void(view):
                        return False
                    line.release(view, share.paused_until, now)
                    due = view.due(reservation.due_at_token, share.paused_until)
                    if due - now <= EPSILON and now < self._leased_until:
                        late = now - min(due, reservation.released_at)
                        return self._keeps_pace(now, late, cost)
                    if share._refuses(now):
                        raise self._rejection(due - now)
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
                    await channel.ask(wait.runtime, reservation.request, time_left=wait.time_left())
                elif due <= now:  # after a stall, its place may have gone to another process
                    await channel.ask(
                        wait.runtime, channel.add(("look",)), time_left=wait.time_left()
                    )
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
        request, channel = reservation.request, self._channel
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
        return self._channel.tell(("give_back", cost, *reply[1:])) if reply[1:] else None

    async def _enter_without_store(
        self, runtime: Runtime, wait: Wait, patience: float, cost: float
    ) -> Ticket:
        channel = self._channel
        if channel.on_store_error == "deny":
            raise self._rejection(RETRY_INTERVAL)
        if channel.on_store_error == "allow":
            return _Admission(cost, None)
        with LOCK:
            if not self._outage:
                self._outage = True
                self._share.take_over(self._view, channel.fleet)
        try:
            left = wait.left() if wait.limit < self._max_wait else patience
            return _Admission(cost, None, await self._share._enter(runtime, left, cost))
        except RateLimitedError as rejection:
            rejection._guard_id = id(self)
            raise

    # Exiting.

    def _judge(self, error: Exception, context: Context) -> Verdict:
        return self._share._judge(error, context)

    def _exit(self, ticket: Ticket, verdict: Verdict) -> Pending:
        channel, share, request = self._channel, self._share, None
        if verdict is UNUSED and ticket.place:
            request = channel.tell(("give_back", ticket.cost, *ticket.place))
        elif verdict.failed:
            with LOCK:
                before = share._paused_until, share._refusing_until
                share._exit(ticket.local, verdict)
                if (share._paused_until, share._refusing_until) != before:
                    now = monotonic()
                    refusing_for = max(0.0, share._refusing_until - now)
                    request = channel.tell(("pause", share._paused_until - now, refusing_for))
        else:
            share._exit(ticket.local, verdict)
        return channel.deliver(request)

    def _settle(self, ticket: _Admission, actual: float) -> Any:
        channel, request = self._channel, None
        if channel.is_down:
            self._share._settle(ticket.local, actual)
        elif actual != ticket.cost:
            request = channel.add(("settle", ticket.cost - actual))
        return channel.complete(channel.deliver(request) or channel.await_shielded(None))

    # What policies and the link ask.

    def _ready_in(self, cost: float = 1) -> float:
        with LOCK:
            now, view, share = monotonic(), self._view, self._share
            if share._refuses(now):
                return math.inf
            if self._outage:
                return share._ready_in(cost)
            # As for a local bucket, those who are queueing do not count.
            token = view.earned if view.has_waiters else view.spent + min(cost, self._burst)
            return max(0.0, view.due(token, share.paused_until) - now)

    def _activity(self) -> Activity:
        return Activity.IN_USE if self._line.waiting or self._blocks else self._share._activity()

    def _after_fork(self) -> None:
        self._channel.restart()
        self._line = Reservations()

    def _describe(self) -> str:
        return f"{self._view.quota:g} per {self._view.per:g} s, burst {self._burst:g}, on Redis"

    def settings(self, *, after_loss: bool) -> dict[str, Any]:
        view, has_places = self._view, self._had_places or bool(self._line.waiting)
        self._had_places = bool(self._line.waiting)
        interval = self._channel.link.timetable.interval(Duty(RENEW_EVERY))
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
        *fields, paused_for, refusing_for, is_freeing = state
        old, share, line, channel = self._view, self._share, self._line, self._channel
        self._view = view = View._make([*fields, at])
        self._leased_until = channel.sent_at + self._lease
        if line.waiting:
            # By the old view first: the new one would hide how long ago a stalled waiter was due.
            line.release(old, share.paused_until, monotonic())
            if (view.created_at, view.term) != (old.created_at, old.term):
                line.drop_void(view)
            line.wake_first()
        if self._outage and share._waiting:
            # Those who queued during the outage still go at the share's pace. The fleet pays.
            channel.add(("settle", -share._queued_cost()))
        self._outage = False
        share.follow(view, paused_for, refusing_for)
        if share._waiting:
            share.divide(view, channel.fleet)
        if is_freeing:
            channel.add(("look",))

    def lose_store(self, mistake: BaseException | None) -> None:
        self._leased_until = math.inf  # waiters go by the reservations that they have

    def announce(self) -> None:
        old, self._reported_rate = self._reported_rate, self._view.rate
        if old != self._reported_rate:
            report.guard_changed(self._share)
            report.emit(events.LimitChanged(self.name, "limiter", old, self._reported_rate))

    def duty(self) -> Duty | None:
        return Duty(RENEW_EVERY) if self._line.waiting else None
