"""The shared breaker holds a local one, publishes its changes of state, and follows the fleet's.

The local gate judges the calls, queues the callers and picks the probes. A probe then needs a lease
from the store as well.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._errors import CircuitOpenError, RejectedError
from .._guards import nesting
from .._guards.breaker import BreakerGate
from .._guards.circuit import CLOSED, HALF_OPEN, OPEN
from .._guards.period import Pass
from .._guards.permits import UNCOUNTED
from .._guards.protocol import (
    NO_OUTCOME,
    SUCCESS,
    UNUSED,
    Activity,
    InnerBreaker,
    InnerCaller,
    InnerOutcome,
    Pending,
    Ticket,
    Verdict,
)
from .._runtime import monotonic
from .._runtime.lock import LOCK
from ._address import Address
from ._health import RETRY_INTERVAL
from ._member import Member
from ._port import Script
from ._request import Operation, Reply, Request
from ._timetable import Duty
from ._waiting import having_waited, keep_real_time

_SCRIPT = Script("breaker")
# A call that finds the state older than this asks for it again, and goes on meanwhile.
_REFRESH_AFTER = 0.5
# Past this age, it waits for the reply. So a trip reaches every active process within a second.
_STALE_AFTER = 0.9
# How often a process whose callers wait for another's probe asks how that went.
_PROBE_POLL_INTERVAL = 0.1
_DECISIONS = {"open", "close", "force_open", "reset", "end_probe"}


class _Lease(NamedTuple):
    number: int
    period: int  # the fleet's


class SharedBreaker(Member, InnerBreaker):
    rejected_error = CircuitOpenError

    def __init__(
        self, address: Address, make_gate: Callable[[], BreakerGate], name: str | None
    ) -> None:
        self._make_gate, self.gate = make_gate, make_gate()
        gate = self.gate
        keep_real_time(gate)
        super().__init__(address, _SCRIPT, name, gate.max_wait)
        gate.reported_as, self.on = self, gate.on
        self._circuit, self._is_shadow = gate.circuit, gate.machine.shadow
        self._published = self._circuit.period, CLOSED  # the local state that needs no publishing
        self._has_closed = False  # and has yet to hear the fleet say so
        self._period = 0  # the fleet's, as last heard of
        self._heard_at = -math.inf
        self._refresh: Request | None = None
        self._numbers = itertools.count(1)
        self._leases: dict[Ticket, _Lease] = {}
        self._queued = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedBreaker, (self.channel.address, self._make_gate, self.name)

    @property
    def name(self) -> str | None:
        return self.gate.name

    @name.setter
    def name(self, name: str | None) -> None:
        self.gate.name = name

    # Entering.

    def is_passable(self) -> bool:
        return monotonic() - self._heard_at < _REFRESH_AFTER and self.gate.is_passable()

    def try_enter(self, caller: InnerCaller, cost: float = 1) -> Ticket | None:
        self.channel.check_form(caller.is_async)
        is_recent = monotonic() - self._heard_at < _REFRESH_AFTER
        return self.gate.try_enter(caller) if is_recent else None

    async def enter(self, caller: InnerCaller) -> Ticket:
        began = monotonic()
        while await self._uses_gate(caller):
            self._refuse_if_impatient(caller)
            with self._queueing(caller, monotonic() - began) as waiter:
                ticket = await self.gate.enter(waiter)
            if await self._confirm(ticket, caller):
                return ticket
        return UNCOUNTED

    async def check(self, caller: InnerCaller) -> None:
        if await self._uses_gate(caller):
            self._refuse_if_impatient(caller)
            with self._queueing(caller, caller.waited_for(self)) as waiter:
                await self.gate.check(waiter)

    async def permit(self, caller: InnerCaller) -> Ticket | None:
        if not await self._uses_gate(caller):
            return UNCOUNTED
        ticket = await self.gate.permit(caller)
        return ticket if ticket is not None and await self._confirm(ticket, caller) else None

    def _refuse_if_impatient(self, caller: InnerCaller) -> None:
        """Rejections come in floods, so the commonest kind skips the queue."""
        gate = self.gate
        if gate.max_wait or (caller.may_retry and not gate.is_certain) or gate.machine.shadow:
            return
        circuit = self._circuit
        if circuit.changes or circuit.period is not self._published[0] or nesting.holds(gate):
            return
        if (seconds := circuit.reopens_at - monotonic()) > 0:
            raise self.rejection(seconds)

    async def _uses_gate(self, caller: InnerCaller) -> bool:
        """Bring the state up to date. False if `on_store_error` admits the caller instead."""
        self.channel.check_form(caller.is_async)
        on_store_error = self.channel.address.on_store_error
        if await self._catch_up(caller) or on_store_error == "local":
            return True
        if on_store_error == "deny" and not self._is_shadow:
            raise self.rejection(RETRY_INTERVAL)
        return False

    async def _catch_up(self, caller: InnerCaller) -> bool:
        """See that the state is recent enough, and return whether the store is available."""
        channel, age = self.channel, monotonic() - self._heard_at
        if age < _REFRESH_AFTER and not channel.is_down:
            return True
        if not channel.may_try():
            return False
        with LOCK:
            if self._refresh is None or self._refresh.done:
                self._refresh = channel.add(("look",))
            request = self._refresh
            goes_on = age < _STALE_AFTER and not channel.is_down
        if goes_on:
            channel.flush()
            return True
        return await channel.ask(caller, request) is not None

    @contextlib.contextmanager
    def _queueing(self, caller: InnerCaller, waited: float) -> Iterator[InnerCaller]:
        """Around a wait at the gate, which must go on hearing from the fleet."""
        gate, waiter = self.gate, having_waited(caller, waited)
        may_queue = not gate.is_passable() and gate.wait_left(waiter, 0.0) > 0
        try:
            self._count_queued(may_queue)
            yield waiter
        finally:
            self._count_queued(-may_queue)

    def _count_queued(self, change: int) -> None:
        with LOCK:
            had_duty, self._queued = self._queued > 0, max(0, self._queued + change)
            # The time that has passed may have changed the state, as a caller looked at it.
            has_news = self._publish() is not None or had_duty != (self._queued > 0)
        if has_news:
            self.channel.flush()

    async def _confirm(self, ticket: Ticket, caller: InnerCaller) -> bool:
        """Get a lease if `ticket` is a probe. If there is none, exit it and return False."""
        channel, request, is_confirmed = self.channel, None, False
        if ticket not in self._circuit.probes or channel.is_down:
            return True
        try:
            with LOCK:
                self._publish()
                number = next(self._numbers)
                on_reply = functools.partial(self._leased, ticket, number)
                request = channel.add(("probe", number), on_reply)
            is_confirmed = bool(await channel.ask(caller, request))
        finally:
            if not is_confirmed:
                with LOCK:
                    if request is not None and not request.done:  # it may yet be granted
                        request.on_reply, self._leases[ticket] = None, _Lease(number, 0)
                if pending := self._exit(ticket, UNUSED, NO_OUTCOME, caller):
                    await pending
        return is_confirmed

    def _leased(self, ticket: Ticket, number: int, reply: Reply) -> None:
        if reply:
            self._leases[ticket] = _Lease(number, *reply)

    # Exiting.

    def judge(self, outcome: InnerOutcome) -> Verdict:
        return self.gate.judge(outcome)

    def exit(self, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> Pending:
        if verdict is SUCCESS and type(ticket) is Pass:  # no probe, and seldom a change of state
            self.gate.exit(ticket, verdict, outcome)
            if self._circuit.period is self._published[0]:
                return None
            return self.channel.deliver(self._report(ticket, succeeded=False), outcome.caller)
        return self._exit(ticket, verdict, outcome, outcome.caller)

    def _exit(
        self, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome, caller: InnerCaller
    ) -> Pending:
        succeeded = verdict is SUCCESS and self._is_counted_probe(ticket)
        try:
            self.gate.exit(ticket, verdict, outcome)
        finally:  # a listener may raise
            request = self._report(ticket, succeeded=succeeded)
        return self.channel.deliver(request, caller)

    async def answered(self, ticket: Ticket) -> Ticket:
        succeeded = self._is_counted_probe(ticket)
        try:
            return await self.gate.answered(ticket)
        finally:
            self._report(ticket, succeeded=succeeded)

    def _is_counted_probe(self, ticket: Ticket) -> bool:
        return ticket in self._leases and self._circuit.counts(ticket)

    def _report(self, ticket: Ticket, *, succeeded: bool) -> Request | None:
        """Tell the fleet what came of a call, if that concerns it."""
        if self._circuit.period is self._published[0] and not self._leases:
            return None
        with LOCK:
            request = self._publish()
            if (lease := self._leases.pop(ticket, None)) is not None:
                succeeded = succeeded and self._circuit.state is not OPEN  # else it was too slow
                request = self.channel.tell(("end_probe", *lease, succeeded))
        if request is not None:
            self.channel.flush()
        return request

    def _publish(self) -> Request | None:
        """Queue the change of state that the local circuit has made. Called under the lock."""
        circuit, (period, state) = self._circuit, self._published
        self._published = circuit.period, circuit.state
        if circuit.period is period or (state, circuit.state) == (OPEN, HALF_OPEN):
            return None
        self._has_closed = circuit.state is CLOSED
        return self.channel.tell(("close", self._period) if self._has_closed else self._opening())

    def _opening(self) -> Operation:
        circuit, ladder = self._circuit, self._circuit.open_for
        if circuit.reopens_at == math.inf:
            return ("force_open",)
        seconds = max(0.0, circuit.reopens_at - monotonic())
        return ("open", self._period, seconds, ladder.rung, ladder.latest)

    # What users and policies ask.

    def command(self, name: str, locally: Callable[[], None]) -> Any:
        request = self.channel.add((name,))  # first, so that no older state undoes it
        locally()
        with LOCK:
            self._published = self._circuit.period, self._circuit.state
        return self.channel.command(request)

    def ready_in(self, caller: InnerCaller) -> float:
        return self.gate.ready_in(having_waited(caller, caller.waited_for(self)))

    def owns(self, rejection: RejectedError) -> bool:
        return super().owns(rejection) or self.gate.owns(rejection)

    def activity(self) -> Activity:
        return Activity.IN_USE if self._leases else self.gate.activity()

    def gauges(self) -> dict[str, Any]:
        return self.gate.gauges()

    def after_fork(self) -> None:
        super().after_fork()
        self.gate.after_fork()
        self._refresh, self._queued = None, 0
        self._leases.clear()

    def describe(self) -> str:
        return f"{self.gate.describe()}, on Redis"

    # What the channel calls.

    def settings(self, *, after_loss: bool) -> dict[str, Any]:
        rules = self._circuit.rules
        settings: dict[str, Any] = {"probes": rules.probes, "successes": rules.successes}
        settings["probe_timeout"] = min(self._circuit.probe_timeout, 1e9)
        if after_loss:
            settings["known"] = [lease.number for lease in self._leases.values()]
        return settings

    def apply_state(self, state: Reply, at: float) -> None:
        period, is_open, reopens_in, closed_for, rung, open_for, probes = state
        circuit, is_new = self._circuit, period != self._period
        self._heard_at, self.gate.machine.shadow = at, self._is_shadow
        own_probes = sum(lease.period == period for lease in self._leases.values())
        circuit.probes_elsewhere = max(0, probes - own_probes) if is_open and not reopens_in else 0
        self.gate.queue.wake_first()
        self._publish()
        if any(request.operation[0] in _DECISIONS for request in self.channel.queue):
            return  # this state is older than a decision that was made here
        self._period = period
        if is_open:
            self._follow_opening(at, math.inf if reopens_in < 0 else reopens_in, is_new=is_new)
        elif is_new and period:
            if circuit.state is not CLOSED or not self._has_closed:
                circuit.close(at - closed_for)
        elif circuit.state is not CLOSED:
            self.channel.add(self._opening())  # the store never heard of it, or has forgotten
        if is_new and period:
            circuit.open_for.rung, circuit.open_for.latest = rung, open_for
        self._published, self._has_closed = (circuit.period, circuit.state), False

    def _follow_opening(self, at: float, reopens_in: float, *, is_new: bool) -> None:
        circuit = self._circuit
        was_forced = circuit.reopens_at == math.inf
        if was_forced and reopens_in < math.inf and not is_new:
            self.channel.add(self._opening())
            return
        has_old_probe = any(lease.period != self._period for lease in self._leases.values())
        is_probing_early = circuit.state is HALF_OPEN and (reopens_in or has_old_probe)
        if circuit.state is CLOSED or is_probing_early:
            circuit.open(at, reopens_in)
        circuit.reopens_at = at + reopens_in
        if reopens_in == math.inf and not was_forced:
            self.gate.queue.wake_all()

    def lose_store(self, mistake: BaseException | None) -> None:
        channel = self.channel
        self._circuit.probes_elsewhere = 0
        if channel.is_down and channel.address.on_store_error == "allow":
            self.gate.machine.shadow = True  # which lets the waiters go
        self.gate.queue.wake_first()

    def announce(self) -> None:
        self.gate.announce()

    def duty(self) -> Duty | None:
        if not self._queued:
            return None
        return Duty(_PROBE_POLL_INTERVAL if self._circuit.probes_elsewhere else _REFRESH_AFTER)
