"""The shared circuit breaker: a local one that publishes its trips, and follows the fleet's."""

import functools
import itertools
import math
from time import monotonic
from typing import Any

from .._args import Duration
from .._guards import breaker as local
from .._guards.base import NEUTRAL, SUCCESS, UNUSED, Activity, Pending, Ticket, Verdict
from .._guards.circuit import CLOSED, OPEN, Period, Permit
from .._match import On
from .._runtime import Runtime
from .._runtime.lock import LOCK
from .._timing.backoff import Backoff
from ._channel import STORE_TIMEOUT, Channel, OnStoreError, Operation, Reply, Request
from ._health import RETRY_INTERVAL
from ._port import Script
from ._waiting import Wait

_SCRIPT = Script("breaker")
# A call that finds the news older than this asks for more, and goes on without it.
_REFRESH_AFTER = 0.5
# Past this age, it waits for the reply. So a trip reaches every active process within a second.
_NEWS_LIFE = 0.9
_DECISIONS = {"open", "force_open", "reset", "end_probe"}


class _Probe(Permit):
    """A permit that holds lease `number`, from the fleet's period `shared_period`."""

    __slots__ = ("number", "shared_period")
    number: int
    shared_period: int


class CircuitBreaker(local.CircuitBreaker):
    """A breaker that opens, probes and closes for all the processes that use `key`.

    Each process counts its own calls, and any of them can open it. `state` and `statistics()` go by
    the latest news. With an async client, `force_open` and `reset` are awaited.

    Args:
        client: A redis-py, valkey or coredis client. It decides between async and blocking forms.
        key: What the fleet knows this breaker by, and the default `name`.
        probes: The calls that the whole fleet admits at a time while half-open.
        probe_timeout: The lease of a probe, which is how long a killed one keeps the next out.
        on_store_error: While Redis is unavailable: `"local"` goes on as this process's own
            breaker, `"allow"` admits all calls, and `"deny"` none.
        store_timeout: How long a call waits for Redis before it counts as unavailable.

    The other arguments are those of `bide.CircuitBreaker`.
    """

    _is_remote = True

    def __init__(
        self,
        client: object,
        key: str,
        *,
        on: On | None = None,
        consecutive: int | None = 10,
        failure_rate: float | None = 0.5,
        window_calls: int = 100,
        window: Duration | None = None,
        min_calls: int = local._DEFAULT_MIN_CALLS,
        slow_after: Duration | None = None,
        open_for: Backoff = local.DEFAULT_OPEN_FOR,
        probes: int = 1,
        successes: int = 1,
        probe_timeout: Duration = 30,
        max_wait: Duration | None = 0,
        shadow: bool = False,
        name: str | None = None,
        on_store_error: OnStoreError = "local",
        store_timeout: Duration = STORE_TIMEOUT,
    ) -> None:
        self._channel = Channel(self, client, _SCRIPT, key, on_store_error, store_timeout)
        self._period = 0  # the fleet's, as last heard of
        self._fleet_probes = 0
        self._heard_at = -math.inf
        self._refresh: Request | None = None
        self._numbers = itertools.count(1)
        self._leases: set[int] = set()
        self._waiters: set[Wait] = set()
        super().__init__(
            key if name is None else name,
            on=on,
            consecutive=consecutive,
            failure_rate=failure_rate,
            window_calls=window_calls,
            window=window,
            min_calls=min_calls,
            slow_after=slow_after,
            open_for=open_for,
            probes=probes,
            successes=successes,
            probe_timeout=probe_timeout,
            max_wait=max_wait,
            shadow=shadow,
        )

    def force_open(self) -> Any:
        """Reject every call in the fleet until `reset()`. Return whether Redis heard of it."""
        request = self._channel.add(("force_open",))
        super().force_open()
        return self._channel.command(request)

    def reset(self) -> Any:
        """Close the fleet's breaker. Return whether Redis heard of it."""
        request = self._channel.add(("reset",))
        super().reset()
        return self._channel.command(request)

    def _now(self) -> float:
        return monotonic()

    # Entering.

    def _is_passable(self) -> bool:
        return self._circuit.state is CLOSED and monotonic() - self._heard_at < _REFRESH_AFTER

    def _try_enter(self, runtime: Runtime) -> Ticket | None:
        self._channel.check_form(runtime.is_async)
        return super()._try_enter(runtime) if self._is_passable() else None

    async def _pass(self, runtime: Runtime, cost: int, patience: float, max_wait: float) -> Ticket:
        channel = self._channel
        channel.check_form(runtime.is_async)
        wait = Wait(self, runtime, patience, max_wait)
        has_store = await self._catch_up(runtime)
        while True:
            if not has_store and channel.on_store_error != "local":
                if channel.on_store_error == "deny" and not self._shadow:
                    raise super(local.CircuitBreaker, self)._rejection(RETRY_INTERVAL)
                return Permit(None, monotonic())
            with LOCK:
                now, circuit = monotonic(), self._circuit
                seconds, needs_lease = circuit.wait(now), has_store and circuit.state is not CLOSED
                if needs_lease and not seconds and self._fleet_probes >= circuit.rules.probes:
                    seconds = math.inf
                if seconds and self._shadow:
                    return Permit(None, now)
                ticket = None
                if seconds:
                    wait.refuse_if_too_long(seconds)
                    wait.prepare()
                elif cost == local._CHECK or not needs_lease:
                    ticket = self._take(now, cost)
            if seconds:
                await self._park(wait, min(seconds, _REFRESH_AFTER))
                has_store = await self._catch_up(runtime)
            elif ticket is None:
                ticket = await self._ask_to_probe(runtime)
                has_store = not channel.is_down
            if ticket is not None:
                return await self._admitted(wait, ticket)

    async def _admitted(self, wait: Wait, ticket: Ticket) -> Ticket:
        try:
            self._announce()
            wait.report()
        except BaseException:
            if pending := self._exit(ticket, UNUSED):
                await pending
            raise
        return ticket

    async def _park(self, wait: Wait, seconds: float) -> None:
        with LOCK:
            self._waiters.add(wait)
            self._waiting += 1
        try:
            await wait.park(seconds)
        finally:
            with LOCK:
                self._waiters.discard(wait)
                self._waiting -= 1

    async def _catch_up(self, runtime: Runtime) -> bool:
        """See that the news is recent enough, and return whether the store is available."""
        channel, now = self._channel, monotonic()
        age = now - self._heard_at
        if age < _REFRESH_AFTER and not channel.is_down:
            return True
        if not channel.may_try():
            return False
        with LOCK:
            if self._refresh is None or self._refresh.done:
                self._refresh = channel.add(("look",))
            request = self._refresh
            goes_on = age < _NEWS_LIFE and not channel.is_down
        if goes_on:
            channel.flush()
            return True
        return await channel.ask(runtime, request) is not None

    async def _ask_to_probe(self, runtime: Runtime) -> _Probe | None:
        channel, probe = self._channel, _Probe(None, monotonic())
        with LOCK:
            probe.number, probe.shared_period = next(self._numbers), 0
            request = channel.add(("probe", probe.number), functools.partial(self._leased, probe))
        try:
            await channel.ask(runtime, request)
        except BaseException:
            with LOCK:
                request.on_reply = None
            if pending := self._exit(probe, UNUSED):
                await pending
            raise
        return probe if probe.shared_period else None

    def _leased(self, probe: _Probe, reply: Reply) -> None:
        if reply:
            [probe.shared_period], circuit = reply, self._circuit
            self._leases.add(probe.number)
            if probe.shared_period == self._period and circuit.state is not CLOSED:
                permit = circuit.admit(monotonic())
                probe.period, probe.began = permit.period, permit.began
                circuit.probes[-1] = probe

    # Exiting.

    def _exit(self, ticket: Ticket, verdict: Verdict) -> Pending:
        if ticket is self._spotless and verdict is SUCCESS:
            return super()._exit(ticket, verdict)
        channel, request = self._channel, None
        with LOCK:
            now, circuit = monotonic(), self._circuit
            permit = Permit(ticket, now) if type(ticket) is Period else ticket
            counts = permit.period is circuit.period and verdict not in (NEUTRAL, UNUSED)
            circuit.record(now, permit, verdict.failed if counts else None)
            self._refresh_shortcuts()
            if has_tripped := counts and circuit.state is OPEN:
                request = channel.tell(self._opening(now))
            if type(permit) is _Probe:
                self._leases.discard(permit.number)
                succeeded = counts and not has_tripped
                request = channel.tell(
                    ("end_probe", permit.number, permit.shared_period, succeeded)
                )
            self._wake_heads()
        pending = channel.deliver(request)
        self._announce()
        return pending

    def _opening(self, now: float) -> Operation:
        circuit, ladder = self._circuit, self._circuit.open_for
        if circuit.reopens_at == math.inf:
            return ("force_open",)
        seconds = max(0.0, circuit.reopens_at - now)
        return ("open", self._period, seconds, ladder.rung, ladder.latest)

    # What policies and the link ask.

    def _wake_heads(self) -> None:
        for waiter in self._waiters:
            waiter.wake()

    def _rejection(self, wait: float) -> Any:
        if wait == math.inf and not self._is_forced():  # another process is probing
            wait = self._circuit.open_for.latest
        return super()._rejection(wait)

    def _activity(self) -> Activity:
        return Activity.IN_USE if self._leases else super()._activity()

    def _after_fork(self) -> None:
        super()._after_fork()
        self._channel.restart()
        self._refresh = None
        self._leases.clear()
        self._waiters.clear()

    def _describe(self) -> str:
        return f"{super()._describe()}, on Redis"

    def settings(self, *, after_loss: bool) -> dict[str, Any]:
        rules = self._circuit.rules
        settings: dict[str, Any] = {"probes": rules.probes, "successes": rules.successes}
        settings["probe_timeout"] = min(rules.probe_timeout, 1e9)
        if after_loss:
            settings["known"] = [*self._leases]
        return settings

    def apply_state(self, state: Reply, at: float) -> None:
        period, is_open, reopens_in, closed_for, rung, open_for, probes = state
        circuit, is_new = self._circuit, period != self._period
        if probes < self._fleet_probes:
            self._wake_heads()
        self._heard_at, self._fleet_probes = at, probes
        if any(request.operation[0] in _DECISIONS for request in self._channel.queue):
            return  # the news is older than a decision made here
        self._period = period
        if is_open:
            reopens_at = math.inf if reopens_in < 0 else at + reopens_in
            if is_new or circuit.state is CLOSED:
                circuit.open(at, reopens_at - at)
                self._wake_heads()
            elif circuit.reopens_at == math.inf > reopens_at:
                self._channel.add(self._opening(at))
            else:
                circuit.reopens_at = reopens_at
        elif is_new and period:
            circuit.close(at - closed_for)
        elif circuit.state is not CLOSED:
            self._channel.add(self._opening(at))  # the store never heard of it, or has forgotten
        if is_new and period:
            circuit.open_for.rung, circuit.open_for.latest = rung, open_for
        self._refresh_shortcuts()

    def lose_store(self, mistake: BaseException | None) -> None:
        pass

    def announce(self) -> None:
        self._announce()

    def duty(self) -> None:
        return None
