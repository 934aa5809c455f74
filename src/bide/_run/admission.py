"""Entering and exiting one try's guards, in this order:

    breaker check -> bulkhead -> limiters -> custom guards -> pool -> breaker permit -> the call

So every attempt pays a token, the rate holds at the wire, and waiting for a breaker holds nothing.
A local bulkhead and the local limiters are debited at one instant, so that no slot is held through
a wait for a token. Shared quota is taken after them, so that a paused local limiter holds none.
"""

import weakref
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from .._errors import RejectedError
from .._guards.gate import Debit, debit_now, wait_at
from .._guards.pending import both
from .._guards.protocol import (
    FAILURE,
    NEUTRAL,
    NO_OUTCOME,
    SUCCESS,
    UNUSED,
    InnerBreaker,
    InnerCaller,
    InnerGuard,
    InnerOutcome,
    Pending,
    Ticket,
    Verdict,
    judge,
)
from .._runtime.lock import LOCK

T = TypeVar("T")


class _Debits:
    """Guards that are debited at one instant."""

    def __init__(self, guards: Sequence[Debit]) -> None:
        self.guards = guards
        self._gates = [guard.gate for guard in guards]
        self._costs = [guard.cost for guard in guards]
        if len(set(self._gates)) < len(guards):
            raise ValueError("limiter has the same limiter twice: use take(cost) to pay more")

    def try_enter(self) -> list[Ticket] | None:
        with LOCK:
            for gate in self._gates:
                now = gate.queue.now()
            tickets = debit_now(self._gates, self._costs, now, may_pass=False)
        return tickets and self._admitted(tickets)

    async def enter(self, caller: InnerCaller) -> list[Ticket]:
        return self._admitted(await wait_at(self._gates, self._costs, caller))

    def _admitted(self, tickets: list[Ticket]) -> list[Ticket]:
        return [guard.admitted(ticket) for guard, ticket in zip(self.guards, tickets, strict=True)]


class Lineup:
    """A policy's guards in order. A list of tickets holds those of the first so many.

    The decorator calls `try_enter` and `succeed` itself, and makes an `Admission` only if it must.
    """

    def __init__(self, guards: Sequence[InnerGuard], breaker: InnerBreaker | None = None) -> None:
        """`guards` are the bulkhead, the limiters and then the others."""
        self._given, self.breaker = guards, breaker
        # A custom guard's `try_enter` cannot be asked without also being taken.
        local = [each for each in guards if isinstance(each, Debit) and not each.is_remote]
        first = [each for each in guards[:1] if each.kind == "bulkhead" and each not in local]
        rest = [each for each in guards if each not in local and each not in first]
        self.guards = (*first, *local, *rest, *((breaker,) if breaker else ()))
        self._debits = _Debits(local) if len(local) > 1 else None
        self._debits_at = self.guards[len(first)] if self._debits else None
        self.is_checkpoint = any(guard.is_checkpoint for guard in guards)
        self.is_remote = any(guard.is_remote for guard in self.guards)
        self.reads_result = any(guard.reads_result for guard in self.guards)
        # Bound once, since a loop over guards of several classes defeats the interpreter's caches.
        self._entries = [guard.try_enter for guard in self.guards]
        self._success_exits = [
            (index, guard.exit) for index, guard in enumerate(self.guards) if guard.hears_success
        ][::-1]
        self.pool: Any = next((guard for guard in guards if guard.kind == "pool"), None)
        self.has_pool = self.pool is not None

    def for_route(self, caller: InnerCaller) -> "Lineup":
        parts = [part for guard in self._given for part in guard.parts(caller)]
        return self if parts == self._given else Lineup(parts, self.breaker)

    def owns(self, rejection: RejectedError) -> bool:
        return any(guard.owns(rejection) for guard in self.guards)

    def try_enter(self, tickets: list[Ticket], caller: InnerCaller) -> bool:
        """Pass as many guards as need no wait, and return whether that was all of them."""
        if tickets or (self.breaker is not None and not self.breaker.is_passable()):
            return False
        if self.is_checkpoint and not caller.runtime.may_enter():
            return False
        try:
            entries = self._entries
            if (debits := self._debits) is not None:
                if self.guards[0] is not self._debits_at or (taken := debits.try_enter()) is None:
                    return False
                tickets += taken
                entries = entries[len(taken) :]
            for try_enter in entries:
                if (ticket := try_enter(caller)) is None:
                    return False
                tickets.append(ticket)
        except BaseException:  # a KeyboardInterrupt, or a remote guard in the wrong form
            self.abandon(tickets, UNUSED)
            raise
        return True

    async def enter_next(self, tickets: list[Ticket], caller: InnerCaller) -> None:
        guard = self.guards[len(tickets)]
        if guard is self._debits_at and self._debits is not None:
            last = self._debits.guards[-1]
            tickets += await _in_batch(caller, last, self._debits.enter(caller))
        else:
            tickets.append(await _in_batch(caller, guard, guard.enter(caller)))

    def release(
        self,
        tickets: list[Ticket],
        verdict: Verdict,
        outcome: InnerOutcome = NO_OUTCOME,
        verdicts: Sequence[Verdict] = (),
    ) -> Pending:
        """Exit the guards, last first, with one `verdict` or each with its own of `verdicts`."""
        pending = None
        try:
            while tickets:
                ticket = tickets.pop()
                guard = self.guards[len(tickets)]
                if verdicts:
                    verdict = verdicts[len(tickets)]
                if (guard.hears_success or verdict is not SUCCESS) and (
                    more := guard.exit(ticket, verdict, outcome)
                ):
                    pending = both(pending, more)
        except BaseException:
            self.abandon(tickets, NEUTRAL)
            raise
        return pending

    def succeed(self, tickets: list[Ticket]) -> None:
        """`release` after a success, if no guard is remote or reads the result."""
        index = 0
        try:
            for index, exit_ in self._success_exits:
                exit_(tickets[index], SUCCESS, NO_OUTCOME)
        except BaseException:
            self.abandon(tickets[:index], NEUTRAL)
            raise

    def abandon(self, tickets: list[Ticket], verdict: Verdict) -> None:
        """Exit the guards where nothing can be awaited. A lease on a server is left to expire."""
        while tickets:
            ticket = tickets.pop()
            if pending := self.guards[len(tickets)].exit(ticket, verdict, NO_OUTCOME):
                pending.close()


NO_GUARDS = Lineup(())


async def _in_batch(caller: InnerCaller, guard: InnerGuard, wait: Coroutine[Any, Any, T]) -> T:
    """Tell a `bide.map` that is further out what its item waits for."""
    if (batch := caller.situation.batch) is None:
        return await wait
    batch.begin_wait(guard.kind, guard.name)
    try:
        return await wait
    finally:
        batch.end_wait()


class Admission:
    """One try's tickets. Each goes back once, so only the first release counts."""

    __slots__ = ("__weakref__", "caller", "lineup", "tickets")

    def __init__(
        self, lineup: Lineup, caller: InnerCaller, tickets: list[Ticket] | None = None
    ) -> None:
        self.lineup, self.caller = lineup, caller
        self.tickets = [] if tickets is None else tickets

    def try_enter(self) -> bool:
        """If this is False, call `enter`, which goes on from the tickets that were taken."""
        return self.lineup.try_enter(self.tickets, self.caller)

    async def enter(self, *, is_checked: bool = False) -> None:
        """Pass all the guards or none. `is_checked` says that `check` has just passed."""
        lineup, caller, tickets = self.lineup, self.caller, self.tickets
        breaker = lineup.breaker
        try:
            if lineup.is_checkpoint and not tickets and not caller.runtime.may_enter():
                await caller.runtime.checkpoint()
                if self.try_enter():
                    return
            while True:
                if not tickets and not is_checked:
                    await self.check()
                while len(tickets) < len(lineup.guards) - (breaker is not None):
                    await lineup.enter_next(tickets, caller)
                if breaker is None:
                    return
                if (permit := await breaker.permit(caller)) is not None:
                    return tickets.append(permit)
                # The breaker opened, or its probe was taken, while this attempt was queueing.
                if pending := self.release(UNUSED):
                    await pending
                is_checked = False
                await caller.runtime.checkpoint()
        except BaseException:
            if pending := self.release(UNUSED):
                await pending
            raise
        finally:
            if breaker is not None and breaker.max_wait:  # one that was given is for each attempt
                caller.notes.pop((breaker, "waited"), None)

    async def check(self) -> None:
        """Wait until the breaker would admit a call, and take nothing."""
        breaker, caller = self.lineup.breaker, self.caller
        if breaker is not None and not breaker.is_passable():
            began = caller.now()
            try:
                await _in_batch(caller, breaker, breaker.check(caller))
            finally:
                caller.notes[breaker, "waited"] = caller.waited_for(breaker) + caller.now() - began

    def release(self, verdict: Verdict, outcome: InnerOutcome = NO_OUTCOME) -> Pending:
        return self.lineup.release(self.tickets, verdict, outcome)

    async def fail(self, outcome: InnerOutcome) -> None:
        """Exit the guards after a call that raised, each with its own verdict."""
        guards = self.lineup.guards[: len(self.tickets)]
        verdicts = [NEUTRAL] * len(guards)
        try:
            verdicts = [self._judge(guard, outcome) for guard in guards]
            judged = zip(guards, verdicts, strict=True)
            outcome.failed_at = tuple([guard.kind for guard, each in judged if each is FAILURE])
            if self._is_one_targets_failure(outcome):
                verdicts[-1] = NEUTRAL
        finally:  # a predicate may raise
            if pending := self.lineup.release(self.tickets, NEUTRAL, outcome, verdicts):
                await pending

    def _judge(self, guard: InnerGuard, outcome: InnerOutcome) -> Verdict:
        if self.lineup.has_pool and self._is_left_to_targets(guard):
            return NEUTRAL
        return judge(guard, outcome)

    def _is_left_to_targets(self, guard: InnerGuard) -> bool:
        """Throttling concerns one target, unless the user told a limiter of all to react to it."""
        return guard.kind == "limiter" and guard.on in (None, self.caller.rules.throttled)

    def _is_one_targets_failure(self, outcome: InnerOutcome) -> bool:
        """The breaker stands for a whole pool, so it hears of failures only while none works."""
        pool = self.lineup.pool
        if pool is None or "breaker" not in outcome.failed_at:
            return False
        return not pool.is_failing(self.ticket_of("pool"))

    def observe(self, reply: object) -> None:
        for guard, ticket in zip(self.lineup.guards, self.tickets, strict=False):
            if not (self.lineup.has_pool and self._is_left_to_targets(guard)):
                guard.observe(ticket, reply, self.caller)

    def ticket_of(self, kind: str) -> Ticket | None:
        for index, ticket in enumerate(self.tickets):
            if self.lineup.guards[index].kind == kind:
                return ticket
        return None

    # Work that outlasts its call, such as a stream.

    def detach(self) -> "Admission":
        """Move the tickets to a new admission, which frees them if it is dropped before `end`."""
        detached = Admission(self.lineup, self.caller, self.tickets.copy())
        self.tickets.clear()
        weakref.finalize(detached, self.lineup.abandon, detached.tickets, NEUTRAL).atexit = False
        return detached

    async def answered(self) -> None:
        """Tell the guards that the dependency has answered, so that a probe holds up nobody."""
        for index, guard in enumerate(self.lineup.guards[: len(self.tickets)]):
            self.tickets[index] = await guard.answered(self.tickets[index])

    async def end(self, error: BaseException | None = None) -> None:
        """Exit the guards, from any thread. An error that is no `Exception` is neutral."""
        with LOCK:  # one thread may close a stream while another reads it
            own = Admission(self.lineup, self.caller, self.tickets.copy())
            self.tickets.clear()
        if isinstance(error, Exception):
            await own.fail(InnerOutcome(self.caller, error))
        elif pending := own.release(SUCCESS if error is None else NEUTRAL):
            await pending
