"""How a pool chooses. No I/O, no lock and no clock: it is given `now`.

- Healthy targets take turns, and one that is clearly dearer than the next few loses its turn.
- A run of failures, silence or spent credit marks a target as down.
- A target that is down or keeps losing its turn gets a probe now and then: a call's first attempt,
  at growing gaps, and only a small share of all calls.
- A tier is passed over when none of its targets can serve within the caller's patience.
- A retry prefers a target that it has not tried, then one whose last call did not fail.
- When every target is down, they take turns all the same. Refusing calls is a breaker's job.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from enum import Enum, auto
from typing import NamedTuple

from ..._timing.backoff import default_rng
from .tier import FIRST_PROBE_GAP, Member, Tier

# The longest that a caller waits for a tier before a lower one serves.
PATIENCE = 1.0

_LONGEST_PROBE_GAP = 5.0
_GAP_DECAY = 0.8  # for each success on merit
_SPENT_PROBE_GAP = 60.0
# After this long, a probe that has not ended no longer holds up the next.
_PROBE_TIMEOUT = 10.0
# A probe costs one credit. Calls and time earn it, and so does a probe that succeeds.
_CREDIT_PER_CALL, _CREDIT_PER_SECOND, _CREDIT_PER_RECOVERY = 0.05, 0.1, 2

# A call turns to the next tier after trying this many targets in one.
_TRIES_IN_A_TIER = 3
# This many different targets failing in a row stand for a tier of any size.
_FAILURES_FOR_A_TIER = 10


class Result(Enum):
    """What a call showed about its target."""

    SUCCESS = auto()
    THROTTLED = auto()
    REFUSAL = auto()  # an error that is not retried, such as a 404
    FAILURE = auto()
    TIMEOUT = auto()
    SPENT = auto()  # it has no credit left
    ABANDONED = auto()  # its caller left, or a hedge's other copy won
    UNUSED = auto()


_UNANSWERED = (Result.TIMEOUT, Result.ABANDONED, Result.UNUSED)


class History:
    """What one call has tried, and until when each target asked it to stay away."""

    def __init__(self) -> None:
        self.tries: Counter[Member] = Counter()
        self.hints: dict[Member, float] = {}


class Pick(NamedTuple):
    member: Member
    is_probe: bool


class Balancer:
    """Chooses among tiers of targets, and learns from each call.

    Attributes:
        changes: The members that went down (True) or came back, and are yet to be reported.
    """

    def __init__(self) -> None:
        self.tiers: list[Tier] = []
        self.members: dict[Hashable, Member] = {}
        self.changes: list[tuple[Member, bool]] = []
        self._credit, self._credited_at = 1.0, math.inf

    def update(self, now: float, tiers: Sequence[Sequence[Hashable]]) -> None:
        """Replace the targets, and keep what is known of those that stay."""
        known, old_tiers = self.members, self.tiers
        self.members, self.tiers = {}, [Tier() for _ in tiers]
        for tier, old in zip(self.tiers, old_tiers, strict=False):
            tier.latency, tier.error_rate = old.latency, old.error_rate
        for rank, (tier, targets) in enumerate(zip(self.tiers, tiers, strict=True)):
            for index, target in enumerate(targets):
                member = self.members[target] = known.get(target) or Member(target)
                member.tier, member.position = tier, (rank, index)
                tier.members.append(member)
            tier.failed = {each for old in old_tiers for each in old.failed if each.tier is tier}
            # Shuffled, or every process of a fleet would begin with the same target.
            shuffled = default_rng.sample(tier.members, len(tier.members))
            for member in sorted(shuffled, key=lambda member: member.picked_at):
                tier.place(member, now)

    # Choosing.

    def choose(self, now: float, history: History, patient_until: float) -> Pick | None:
        """The target for an attempt, or None if it must wait.

        It waits for a busy tier that will be ready by `patient_until`.
        """
        tries, second_best = history.tries, None
        may_probe = not tries and self._credit_at(now) >= 1
        for tier in self.tiers:
            members = self._candidates(now, tier, history)
            if may_probe and (member := tier.down.due(now)):
                return Pick(member, True)
            if members and not tries:
                best = tier.best(now, members)
                for member in members:
                    if member is best or (may_probe and member.probe_at <= now):
                        return Pick(member, member is not best)
            if members:
                ranks = [self._rank(member, history) for member in members]
                least = min(ranks)
                equals = [each for each, rank in zip(members, ranks, strict=True) if rank == least]
                if not any(least):
                    return Pick(tier.best(now, equals), False)
                if second_best is None or least < self._rank(second_best, history):
                    second_best = tier.best(now, equals)
            if self._is_worth_waiting_for(now, tier, history, patient_until):
                # Meanwhile a target that only throttled this call may have room again.
                is_usable = second_best is not None and not second_best.health.streak
                return Pick(second_best, False) if second_best and is_usable else None
        return self._last_resort(now, history, second_best)

    def _candidates(self, now: float, tier: Tier, history: History) -> list[Member]:
        members = tier.next_in_turn(now, history.tries)
        while silent := [member for member in members if member.health.is_silent(now)]:
            for member in silent:
                self._mark_down(now, member, now + member.probe_gap)
            members = tier.next_in_turn(now, history.tries)
        if history.hints:
            return [member for member in members if history.hints.get(member, now) <= now]
        return members

    def _rank(self, member: Member, history: History) -> tuple[int, bool, bool]:
        """How unfit a target is for a retry."""
        tried_in_tier = sum(each.tier is member.tier for each in history.tries)
        has_backup = member.tier is not self.tiers[-1]
        is_tier_spent = has_backup and tried_in_tier >= _TRIES_IN_A_TIER
        return history.tries[member], member.health.streak > 0, is_tier_spent

    def _is_worth_waiting_for(
        self, now: float, tier: Tier, history: History, patient_until: float
    ) -> bool:
        if now >= patient_until or all(member in history.tries for member in tier.busy):
            return False
        return tier.busy.earliest() <= patient_until or bool(tier.busy.endless)

    def _last_resort(self, now: float, history: History, member: Member | None) -> Pick | None:
        if member is not None and member.health.streak < 2:
            return Pick(member, False)
        if member is None and any(tier.rotation or tier.busy for tier in self.tiers):
            due = (tier.down.due(now) for tier in self.tiers)
            return next(
                (Pick(each, True) for each in due if each and each not in history.tries), None
            )
        down = list(self._longest_down(now, history))
        if member is not None:
            down = [each for each in down if each not in history.tries]
        if down:
            return Pick(min(down, key=lambda each: (history.tries[each], each.picked_at)), True)
        return None if member is None else Pick(member, False)

    def _longest_down(self, now: float, history: History) -> Iterator[Member]:
        """In each tier, the usable members that are down, as far as the first untried one."""
        for tier in self.tiers:
            for member in tier.down:
                if max(member.busy_until, history.hints.get(member, now)) <= now:
                    yield member
                    if member not in history.tries:
                        break

    def _credit_at(self, now: float) -> float:
        earned = max(0.0, now - self._credited_at) * _CREDIT_PER_SECOND
        return max(self._credit, min(1.0, self._credit + earned))

    def next_change(self, now: float, history: History) -> float:
        """When time alone could next give a target to a caller that has none."""
        times = [
            time for tier in self.tiers for time in (tier.busy.earliest(), tier.down.earliest())
        ]
        return min(
            (time for time in (*times, *history.hints.values()) if time > now), default=math.inf
        )

    def ready_in(self, now: float, history: History) -> float:
        """The least that a caller must wait, whichever tier it takes."""
        if self.is_waiting_for_a_slot() or self.choose(now, history, -math.inf):
            return 0.0
        return self.next_change(now, history) - now

    def can_fail_over(self, now: float, history: History) -> bool:
        """Whether a retry would soon get a new target that is likely to work."""
        if self.is_failing() or not self.has_untried(history):
            return False
        if pick := self.choose(now, history, now + PATIENCE):
            return pick.member not in history.tries and not pick.member.is_down
        return self.ready_in(now, history) <= PATIENCE

    def is_waiting_for_a_slot(self) -> bool:
        return any(tier.busy.endless or tier.down.endless for tier in self.tiers)

    def has_untried(self, history: History) -> bool:
        """Whether a target that is not down is new to this call."""
        tried = sum(not each.is_down and self._has(each) for each in history.tries)
        return tried < sum(len(tier.members) - len(tier.down) for tier in self.tiers)

    def is_failing(self) -> bool:
        """Whether the pool as a whole has failed since it last got an answer."""
        return all(
            len(tier.failed) >= min(len(tier.members) - len(tier.down), _FAILURES_FOR_A_TIER)
            for tier in self.tiers
        )

    def _has(self, member: Member) -> bool:
        return self.members.get(member.target) is member

    # Learning.

    def begin(self, now: float, pick: Pick, history: History) -> None:
        member, credit = pick.member, self._credit_at(now)
        history.tries[member] += 1
        member.health.begin(now)
        member.picked_at = self._credited_at = now
        member.tier.turn_past(member)
        if not pick.is_probe:
            self._credit = max(credit, min(1.0, credit + _CREDIT_PER_CALL))
            member.probe_at = now + member.probe_gap
            return
        self._credit = max(0.0, credit - 1)
        member.probe_gap = min(2 * member.probe_gap, _LONGEST_PROBE_GAP)
        member.probe_at = now + _PROBE_TIMEOUT
        if member.is_down:
            member.tier.place(member, now)

    def end(self, now: float, pick: Pick, history: History, began: float, result: Result) -> None:
        member, health, tier = pick.member, pick.member.health, pick.member.tier
        if result is Result.ABANDONED and health.is_overdue(now - began):
            result = Result.TIMEOUT
        health.end(now, began, is_answered=result not in _UNANSWERED)
        member.has_just_succeeded = result is Result.SUCCESS
        if member.busy_until > now:  # its guards may have room now
            self.keep_busy(now, member, now)
        if pick.is_probe:
            member.probe_at = began + member.probe_gap * default_rng.uniform(0.8, 1)
            if member.is_down:
                tier.place(member, now)
        if result is Result.UNUSED:
            health.calls -= 1
            history.tries -= Counter([member])
        elif result is Result.SPENT:
            health.count_error(now)
            self._mark_down(now, member, now + _SPENT_PROBE_GAP)
        elif result in (Result.FAILURE, Result.TIMEOUT):
            self._fail(now, member)
        elif result is not Result.ABANDONED:
            if result is Result.SUCCESS:
                health.succeed(now, began)
                tier.count(now - began)
                if not pick.is_probe:
                    member.probe_gap = max(FIRST_PROBE_GAP, member.probe_gap * _GAP_DECAY)
            elif result is Result.REFUSAL:
                health.count_error(now)
                tier.count(None)
            self._answer(now, pick)

    def keep_busy(self, now: float, member: Member, until: float) -> None:
        member.busy_until = max(until, member.hinted_until)
        member.tier.place(member, now)

    def hear_hint(self, now: float, member: Member, history: History, seconds: float) -> None:
        """Pause a target, unless a stray hint would thereby shut the last one that works.

        That one is left to its limiter, which can tell a stray hint from a spent quota.
        """
        history.hints[member] = now + seconds
        tiers = self.tiers if seconds > PATIENCE else [member.tier]
        has_stand_in = any(each is not member for tier in tiers for each in tier.rotation)
        if has_stand_in or not member.has_just_succeeded:
            member.hinted_until = max(member.hinted_until, now + seconds)
            self.keep_busy(now, member, now)

    def _fail(self, now: float, member: Member) -> None:
        tier = member.tier
        member.health.fail(now, tier.error_rate)
        if member.is_down:
            return
        tier.count(None)
        if member.health.is_failing():
            self._mark_down(now, member, now + member.probe_gap)
        elif len(tier.failed) < _FAILURES_FOR_A_TIER:
            tier.failed.add(member)

    def _mark_down(self, now: float, member: Member, probe_at: float) -> None:
        if not member.is_down:
            self.changes.append((member, True))
        member.is_down, member.probe_at = True, probe_at
        member.tier.failed.discard(member)
        member.tier.place(member, now)

    def _answer(self, now: float, pick: Pick) -> None:
        """Hear that a target works."""
        member = pick.member
        if pick.is_probe and (member.is_down or member.health.streak):
            self._credit = min(self._credit + _CREDIT_PER_RECOVERY, len(self.members))
        member.health.streak = 0
        for tier in self.tiers:
            tier.failed.clear()
        if not member.is_down:
            return
        if not self.has_untried(History()):  # what took them all down has probably ended for all
            for other in self.members.values():
                other.probe_at, other.probe_gap = now, FIRST_PROBE_GAP
                other.tier.place(other, now)
        member.is_down = False
        member.tier.place(member, now)
        self.changes.append((member, False))
