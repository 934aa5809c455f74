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
from ._charge import Charge
from ._health import RETRY_INTERVAL
from ._link import STORE_TIMEOUT, Link, OnStoreError, Reply, Request
from ._port import Script
from ._share import Share, View
from ._waiting import Wait

_SCRIPT = Script("bucket")
# A waiter does not go on news older than this, as the fleet may have been paused since.
_NEWS_LIFE = 1.0
# How long before its turn it asks, so that the reply is there in time.
_ASK_AHEAD = 0.25
# Behind a backlog, a request waits for company for this share of it, and at most this long.
_HOLD_SHARE, _LONGEST_HOLD = 0.25, 0.1


class _Admission:
    """The ticket. `place` is its range's start and the bucket's birth, if the store granted it."""

    __slots__ = ("cost", "is_settled", "local", "place")

    def __init__(self, cost: float, place: Reply | None, local: Ticket = None) -> None:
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
        self._link = Link(self, client, _SCRIPT, key, on_store_error, store_timeout)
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
        self._view = View(0, 0, self._burst, 0, share._quota, share._per, -math.inf)
        self._reported_rate = share._rate
        self._waiters: set[Wait] = set()
        self._outage = 0  # the one that the share is standing in for
        self._asked_at = self._next_in_pace = -math.inf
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
        return self._link.complete(self._try_acquire(self._share._check_cost(cost)))

    async def _try_acquire(self, cost: float) -> bool:
        runtime = self._link.runtime()
        try:
            await self._enter(runtime, 0.0, cost)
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
                self._share.divide(self._view, self._link.fleet)
        return self._link.command(self._link.add(("set_rate", rate, per)))

    def pause(self, seconds: Duration) -> Any:
        """Admit nobody in the fleet for `seconds`. Return whether Redis heard of it."""
        seconds = duration("seconds", seconds)
        self._share.pause(seconds)
        return self._link.command(self._link.add(("pause", seconds, 0)))

    def statistics(self) -> LimiterStatistics:
        """Return a frozen snapshot from the latest news. `waiting` counts this process only."""
        with LOCK:
            own = self._share.statistics()
            waiting = own.waiting + len(self._waiters)
            tokens = own.tokens if self._outage else self._share.tokens_in(self._view, monotonic())
            return LimiterStatistics(own.rate, tokens, waiting, own.paused_for)

    # Entering.

    def _try_enter(self, runtime: Runtime, cost: float = 1) -> None:
        self._link.check_form(runtime)

    async def _enter(self, runtime: Runtime, patience: float, cost: float = 1) -> Ticket:
        link = self._link
        link.check_form(runtime)
        if not runtime.may_enter():
            await runtime.checkpoint()
        wait = Wait(self, runtime, patience, self._max_wait)
        while link.may_try():
            left = 0 if self._is_full() else wait.left()
            request = link.add(("take", cost, left if left < math.inf else -1))
            try:
                if (reply := await link.ask(runtime, request, self._hold(left))) is None:
                    break
                seconds, *place = reply
                if not place or (seconds and self._is_full()):
                    raise self._rejection(seconds)
                if await self._await_turn(wait, cost, *place, is_due=not seconds):
                    wait.report()
                    return _Admission(cost, place)
            except BaseException:
                if pending := link.deliver(self._withdraw(request)):
                    await pending
                raise
        return await self._enter_without_store(runtime, wait, patience, cost)

    def _hold(self, left: float) -> float:
        """How long a request can be put off at no cost, as its turn is much further away."""
        if not self._waiters:
            return 0.0
        view = self._view
        backlog = self._share.due(view, view.spent) - monotonic()
        return min(backlog * _HOLD_SHARE, _LONGEST_HOLD) if 0 < 2 * backlog < left else 0.0

    def _is_full(self) -> bool:
        return len(self._waiters) >= self._share._max_waiters

    async def _await_turn(
        self, wait: Wait, cost: float, start: float, born: float, *, is_due: bool
    ) -> bool:
        """Sleep until a reservation is due. Return False if it has lapsed."""
        share, mark = self._share, start + min(cost, self._burst)
        if is_due and share._paused_until <= monotonic():
            return True
        expected = math.inf
        try:
            while True:
                with LOCK:
                    self._waiters.add(wait)
                    now, view = monotonic(), self._view
                    if view.born != born:  # the store has lost its keys
                        return False
                    due = share.due(view, mark)
                    if due - now <= EPSILON:
                        # Not by `due`, which fresh news moves up to the present.
                        late = now - (due if expected == math.inf else expected)
                        return self._keeps_pace(now, late, cost)
                    if share._refuses(now):
                        raise self._rejection(due - now)
                    wait.refuse_if_too_long(due - now)
                    wait.prepare()
                    expected = wake_at = due
                    must_ask = False
                    if due - max(view.at, self._asked_at) > _NEWS_LIFE:
                        if must_ask := due - now <= _ASK_AHEAD:
                            self._asked_at = now
                        else:
                            wake_at -= _ASK_AHEAD
                if must_ask and self._link.tell(("look",)):
                    self._link.flush()
                await wait.park(wake_at - now)
        finally:
            with LOCK:
                self._waiters.discard(wait)

    def _keeps_pace(self, now: float, late: float, cost: float) -> bool:
        """After a stall, the turns that were missed must not all go at once."""
        rate = self._view.rate
        if late > TIMER_SLACK + (self._burst - 1) / rate and now < self._next_in_pace:
            return False
        self._next_in_pace = now + cost / rate
        return True

    def _withdraw(self, request: Request) -> Request | None:
        """Hand back what `request` reserved, or will have. Return what there is to wait for."""
        give_back = functools.partial(self._give_back, request.operation[1])
        with LOCK:
            if request.reply is not None:
                return give_back(request.reply)
            if request.done:
                return None
            if request in self._link.queue:
                self._link.queue.remove(request)
                return None
            request.on_reply = give_back
            return self._link.tell(("look",))  # goes out in the same batch as the refund

    def _give_back(self, cost: float, reply: Reply) -> Request | None:
        return self._link.tell(("give_back", cost, *reply[1:])) if reply[1:] else None

    async def _enter_without_store(
        self, runtime: Runtime, wait: Wait, patience: float, cost: float
    ) -> Ticket:
        link = self._link
        if link.on_store_error == "deny":
            raise self._rejection(RETRY_INTERVAL)
        if link.on_store_error == "allow":
            return _Admission(cost, None)
        with LOCK:
            if self._outage != link.health.outages:
                self._outage = link.health.outages
                self._share.take_over(self._view, link.fleet)
        try:
            left = wait.left() if patience < self._max_wait else patience
            return _Admission(cost, None, await self._share._enter(runtime, left, cost))
        except RateLimitedError as rejection:
            rejection._guard_id = id(self)
            raise

    # Exiting.

    def _judge(self, error: Exception, context: Context) -> Verdict:
        return self._share._judge(error, context)

    def _exit(self, ticket: Ticket, verdict: Verdict) -> Pending:
        link, share, request = self._link, self._share, None
        if verdict is UNUSED and ticket.place:
            request = link.tell(("give_back", ticket.cost, *ticket.place))
        elif verdict.failed:
            with LOCK:
                before = share._paused_until, share._refusing_until
                share._exit(ticket.local, verdict)
                if (share._paused_until, share._refusing_until) != before:
                    now = monotonic()
                    refusing_for = max(0.0, share._refusing_until - now)
                    request = link.tell(("pause", share._paused_until - now, refusing_for))
        else:
            share._exit(ticket.local, verdict)
        return link.deliver(request)

    def _settle(self, ticket: _Admission, actual: float) -> Any:
        link, request = self._link, None
        if link.health.is_down:
            self._share._settle(ticket.local, actual)
        elif actual != ticket.cost:
            request = link.add(("settle", ticket.cost - actual))
        return link.complete(link.deliver(request) or link.see_through(None))

    # What policies and the link ask.

    def _ready_in(self, cost: float = 1) -> float:
        with LOCK:
            now, view, share = monotonic(), self._view, self._share
            if share._refuses(now):
                return math.inf
            if self._outage:
                return share._ready_in(cost)
            # As for a local bucket, those who are queueing do not count.
            mark = view.earned if self._waiters else view.spent + min(cost, self._burst)
            return max(0.0, share.due(view, mark) - now)

    def _activity(self) -> Activity:
        return Activity.IN_USE if self._waiters or self._blocks else self._share._activity()

    def _after_fork(self) -> None:
        self._link.restart()
        self._waiters.clear()

    def _describe(self) -> str:
        return f"{self._view.quota:g} per {self._view.per:g} s, burst {self._burst:g}, on Redis"

    def _settings(self, *, after_loss: bool) -> dict[str, Any]:
        quota, per = self._view.quota, self._view.per
        return {"quota": quota, "per": per, "burst": self._burst, "declared": self._declared}

    def _hear(self, news: Reply, at: float) -> None:
        born, shifts, earned, spent, quota, per, paused_for, refusing_for = news
        old, share = self._view, self._share
        self._view = view = View(born, shifts, earned, spent, quota, per, at)
        if self._outage and share._waiting:
            # Those who queued during the outage still go at the share's pace. The fleet pays.
            self._link.add(("settle", -share._queued_cost()))
        self._outage = 0
        share.follow(view, paused_for, refusing_for)
        if share._waiting:
            share.divide(view, self._link.fleet)
        if (born, shifts) != (old.born, old.shifts):
            for waiter in self._waiters:
                waiter.wake()

    def _announce(self) -> None:
        old, self._reported_rate = self._reported_rate, self._view.rate
        if old != self._reported_rate:
            report.guard_changed(self._share)
            report.emit(events.LimitChanged(self.name, "limiter", old, self._reported_rate))

    def _contact_every(self) -> float:
        return math.inf
