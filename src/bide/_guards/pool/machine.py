"""Joins a pool's choice to the local guards of the target that it chose. Under the lock."""

import itertools
import math
from collections.abc import Collection, Hashable, Iterable
from typing import Any

from ..._runtime import EPSILON
from ..gate import Debit
from ..machine import Machine
from ..protocol import InnerCaller, InnerGuard, Ticket
from ..queue import Queue
from .balancer import PATIENCE, Balancer
from .history import History, Pick
from .tier import Member

Tiers = tuple[tuple[Hashable, ...], ...]

# How often to look at a guard that is held up by calls from outside the pool.
RECHECK_INTERVAL = 0.1
# How many busy targets stand for all those of a tier.
_SAMPLE = 8


class Guards:
    """One target's limiters and bulkhead. `every` has the local ones first."""

    def __init__(self, guards: Collection[InnerGuard]) -> None:
        local = [each for each in guards if isinstance(each, Debit) and not each.is_remote]
        self.local = [(each, each.gate.queue) for each in local]
        self.remote = [each for each in guards if each not in local]
        self.every = (*local, *self.remote)


class Lease:
    """One attempt's use of a target, and its tickets at the first so many of its guards."""

    __slots__ = ("began", "guards", "history", "is_answered", "pick", "target", "tickets")

    def __init__(self, pick: Pick, history: History, began: float) -> None:
        self.pick, self.history, self.began = pick, history, began
        self.target = pick[0].target
        self.guards: tuple[InnerGuard, ...] = pick[0].guards.every
        self.tickets: list[Ticket] = []
        self.is_answered = False

    def held(self) -> Iterable[tuple[InnerGuard, Ticket]]:
        return zip(self.guards, self.tickets, strict=False)


class Claim(float):
    """A cost of 1 that carries its caller through the queue, and the choice back."""

    __slots__ = ("caller", "history", "patient_until", "pick", "queue")

    caller: InnerCaller
    history: History
    patient_until: float
    pick: Pick
    queue: Queue


class PoolMachine(Machine):
    def __init__(self) -> None:
        self.tiers: Tiers = ()
        self._guards: dict[Hashable, Guards] = {}
        self.restart()

    def __getstate__(self) -> dict[str, Any]:
        return {"tiers": self.tiers, "_guards": self._guards}  # its queue restarts a copy

    def restart(self) -> None:
        self.balancer = Balancer()
        self.update(0, self.tiers, self._guards)
        self.in_flight = 0
        self._recheck_at = math.inf

    def update(self, now: float, tiers: Tiers, guards: dict[Hashable, Guards]) -> None:
        self.tiers, self._guards = tiers, guards
        self.balancer.update(now, tiers)
        for target, member in self.balancer.members.items():
            member.guards = guards[target]

    def _delay_at(self, member: Member, caller: InnerCaller) -> float:
        guards: Guards = member.guards
        longest = 0.0
        for guard, queue in guards.local:
            machine, now = queue.machine, queue.now()
            if not queue.lanes:  # it paces and learns as if the pool's waiters were its own
                machine.has_waiters = machine.is_awaited = self.has_waiters
            delay = RECHECK_INTERVAL if queue.line else machine.delay(now, guard.cost)
            if (
                delay == math.inf
            ):  # until a call ends, which the pool hears of only if it is its own
                delay = machine.recheck_in(now) if member.health.in_flight else RECHECK_INTERVAL
            if delay > longest:
                longest = delay
        for remote in guards.remote:
            longest = max(longest, remote.ready_in(caller))
        return longest

    def delay(self, now: float, cost: Any) -> float:
        if not cost:
            return self.forecast(now, 0, 0)
        claim: Claim = cost
        balancer = self.balancer
        while pick := balancer.choose(now, claim.history, claim.patient_until):
            if not (delay := self._delay_at(pick[0], claim.caller)):
                claim.pick = pick
                return 0.0
            balancer.keep_busy(now, pick[0], now + max(delay, 1e-6))
        may_spill = claim.patient_until > now and len(self.tiers) > 1
        if may_spill and max(1, claim.queue.waiting) > self._room_above_backup(claim.patient_until):
            claim.patient_until = now
            return self.delay(now, claim)
        self._recheck_at = balancer.next_change(now, claim.history)
        if claim.patient_until - now > EPSILON:
            self._recheck_at = min(self._recheck_at, claim.patient_until)
        return math.inf if balancer.is_waiting_for_a_slot() else self._recheck_at - now

    def _room_above_backup(self, until: float) -> float:
        """About how many calls all but the last tier can take by then. No more wait for them."""
        room = 0.0
        for tier in self.balancer.tiers[:-1]:
            if tier.rotation:
                return math.inf
            if sample := list(itertools.islice(tier.busy, _SAMPLE)):
                total = sum(_room_at(member, until) for member in sample)
                room += total * len(tier.busy) / len(sample)
        return room

    def stalled_for(self, now: float) -> float:
        least = math.inf
        for member in self._in_use():
            if not (least := min(least, _stalled_for(member))):
                break
        return least

    def recheck_in(self, now: float) -> float:
        return max(0.0, self._recheck_at - now)

    def debit(self, now: float, cost: Any) -> Lease:
        lease, member = Lease(cost.pick, cost.history, now), cost.pick[0]
        for guard, queue in member.guards.local:
            lease.tickets.append(guard.admitted(queue.machine.debit(queue.clock(), guard.cost)))
        self.in_flight += 1
        if self.has_waiters and (crowd := cost.queue.crowd) and member.busy_until < now - PATIENCE:
            crowd.begin(now)  # a target had room to spare, so the line stands by choice
        self.balancer.begin(now, lease.pick, lease.history)
        if member.guards.remote:
            # One caller at a time asks a server, or every waiter would ask it for the same token.
            self.balancer.keep_busy(now, member, math.inf)
        return lease

    def available(self, now: float) -> float:
        return sum(len(tier.rotation) for tier in self.balancer.tiers)

    def forecast(self, now: float, cost: float, ahead: float) -> float:
        return self.balancer.ready_in(now, History())

    def holders(self) -> Collection[Any]:
        held = [
            [slot for _, queue in guards.local for slot in queue.machine.holders()]
            for guards in self._guards.values()
        ]
        return [slot for slots in held for slot in slots] if all(held) else ()

    def _in_use(self) -> Iterable[Member]:
        """The members that a waiter may get: those that are not down, if there are any."""
        tiers = self.balancer.tiers
        if not any(tier.up for tier in tiers):
            return self.balancer.members.values()
        return (
            member for tier in tiers for group in (tier.rotation, tier.busy) for member in group
        )

    def refusal(self, now: float, caller: InnerCaller) -> float | None:
        """A caller is turned away if it would be by each target."""
        least = math.inf
        for member in self._in_use():
            if (seconds := self._refusal_by(now, member, caller)) is None:
                return None
            least = min(least, seconds)
        return least

    def _refusal_by(self, now: float, member: Member, caller: InnerCaller) -> float | None:
        if member.busy_until - now <= EPSILON:
            return None
        is_long = member.hinted_until - now > caller.max_retry_after + EPSILON
        if is_long and member.paused_until > now:
            return member.hinted_until - now
        for _, queue in member.guards.local:
            if (seconds := queue.machine.refusal(queue.now(), caller)) is not None:
                return float(seconds)
        return None


def _stalled_for(member: Member) -> float:
    queues = [queue for _, queue in member.guards.local]
    return max((queue.machine.stalled_for(queue.clock()) for queue in queues), default=0.0)


def _room_at(member: Member, until: float) -> float:
    """About how many calls a busy target takes in a caller's patience, which ends at `until`."""
    if until < member.busy_until < math.inf or _stalled_for(member):
        return 0.0
    gaps = [queue.machine.recovery(guard.cost) for guard, queue in member.guards.local]
    if member.busy_until == math.inf:
        gaps.append(member.health.latency / max(1, member.health.in_flight))
    gap: float = max(gaps, default=0.0)
    return 1 + PATIENCE / gap if gap else math.inf
