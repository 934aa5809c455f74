"""How a pool chooses. No I/O, no lock and no clock: it is given `now`.

- Healthy targets take turns, and one that is clearly dearer than the next few loses its turn.
- A run of failures, silence or spent credit marks a target as down.
- A target that is down or keeps losing its turn gets a probe now and then: a call's first attempt,
  at growing gaps, and only a small share of all calls.
- A hint pauses its target. A lone hint may be a stray one, so it makes no other caller wait.
- A tier is passed over when none of its targets can serve within the caller's patience.
- A retry prefers a target that it has not tried, then one whose last call did not fail.
- When every target is down, they take turns all the same. Refusing calls is a breaker's job.
"""

import math
from collections.abc import Hashable, Iterator, Sequence

from ..._timing.backoff import default_rng
from .health import LEAST_LATENCY
from .history import History, Pick, Result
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
# When this many different targets of each tier have failed in a row, retries back off.
_FAILURES_FOR_A_TIER = 5
_HINTS_TO_TRUST = 3
_SOUND_ERROR_RATE = 0.1
# While no latency is known, a call that a deadline ended has failed if it had run for this long.
_OVERDUE_UNKNOWN = 0.999

_SUCCESS = Result.SUCCESS
_LEFT = (Result.CUT_SHORT, Result.ABANDONED)
_UNANSWERED = (*_LEFT, Result.TIMEOUT, Result.UNUSED)


class Balancer:
    """Chooses among tiers of targets, and learns from each call.

    Attributes:
        changes: The members that went down (True) or came back, and are yet to be reported.
    """

    def __init__(self) -> None:
        self.tiers: list[Tier] = []
        self.members: dict[Hashable, Member] = {}
        self.changes: list[tuple[Member, bool]] = []
        self._spent: set[Member] = set()
        self._lone_hints: dict[Member, None] = {}  # those that are paused by one, oldest first
        self._credit, self._credited_at = 1.0, math.inf
        self._failing_since = math.inf

    def update(self, now: float, tiers: Sequence[Sequence[Hashable]]) -> None:
        """Replace the targets, and keep what is known of those that stay."""
        known, old_tiers = self.members, self.tiers
        self.members, self.tiers = {}, [Tier() for _ in tiers]
        for tier, old in zip(self.tiers, old_tiers, strict=False):
            tier.latency, tier.error_rate = old.latency, old.error_rate
        for rank, (tier, targets) in enumerate(zip(self.tiers, tiers, strict=True)):
            for index, target in enumerate(targets):
                member = known.pop(target) if target in known else Member(target)
                self.members[target] = member
                member.tier, member.position = tier, (rank, index)
                tier.members.append(member)
            tier.failed = {each for old in old_tiers for each in old.failed if each.tier is tier}
            # Shuffled, or every process of a fleet would begin with the same target.
            shuffled = default_rng.sample(tier.members, len(tier.members))
            for member in sorted(shuffled, key=lambda member: member.picked_at):
                tier.place(member, now)
        for member in known.values():
            member.is_removed = True
            self._spent.discard(member)
            self._lone_hints.pop(member, None)

    # Choosing.

    def choose(self, now: float, history: History, patient_until: float) -> Pick | None:
        """The target for an attempt, or None if it must wait.

        It waits for a busy tier that will be ready by `patient_until`.
        """
        choose = self._choose_again if history.tries else self._choose_first
        while (pick := choose(now, history, patient_until)) is None:
            member = next((each for each in self._lone_hints if each not in history.hints), None)
            if member is None:
                break
            del self._lone_hints[member]
            member.hinted_until = member.paused_until = -math.inf
            self.keep_busy(now, member, now)
        return pick

    def _choose_first(self, now: float, history: History, patient_until: float) -> Pick | None:
        may_probe = self._credit >= 1 or self._credit_at(now) >= 1
        for tier in self.tiers:
            members = self._candidates(now, tier, history)
            if may_probe and (member := tier.down.due(now)):
                return member, True
            if members:
                best = tier.best(now, members)
                for member in members:
                    if member is best or (may_probe and member.probe_at <= now):
                        return member, member is not best
            if self._is_worth_waiting_for(now, tier, history, patient_until):
                return None
        return self._last_resort(now, history, None)

    def _choose_again(self, now: float, history: History, patient_until: float) -> Pick | None:
        so_far = None
        for tier in self.tiers:
            ranks = {
                each: self._rank(each, history) for each in self._candidates(now, tier, history)
            }
            if ranks:
                least = min(ranks.values())
                best = tier.best(now, [each for each, rank in ranks.items() if rank == least])
                if not any(least):
                    return best, False
                if so_far is None or least < self._rank(so_far, history):
                    so_far = best
            if self._is_worth_waiting_for(now, tier, history, patient_until):
                # Meanwhile a target that only throttled this call may have room again.
                return (so_far, False) if so_far and not so_far.health.streak else None
        return self._last_resort(now, history, so_far)

    def _candidates(self, now: float, tier: Tier, history: History) -> list[Member]:
        while True:
            members = tier.next_in_turn(now, len(history.tries))
            for member in members:
                if member.health.unanswered and member.health.is_silent(now):
                    self._mark_down(now, member, now + member.probe_gap)
                    break
            else:
                hints = history.hints
                return (
                    [each for each in members if hints.get(each, now) <= now] if hints else members
                )

    def _rank(self, member: Member, history: History) -> tuple[int, bool, bool]:
        """How unfit a target is for a retry."""
        has_backup = member.tier is not self.tiers[-1]
        tried_in_tier = has_backup and sum(each.tier is member.tier for each in history.tries)
        has_failed = member.health.streak > 0
        return history.tries.get(member, 0), has_failed, tried_in_tier >= _TRIES_IN_A_TIER

    def _is_worth_waiting_for(
        self, now: float, tier: Tier, history: History, patient_until: float
    ) -> bool:
        if now >= patient_until or all(member in history.tries for member in tier.busy):
            return False
        return tier.busy.earliest() <= patient_until or bool(tier.busy.endless)

    def _last_resort(self, now: float, history: History, member: Member | None) -> Pick | None:
        """No target is both new to the call and well. `member` is the best that is not down."""
        tries = history.tries
        if any(tier.up for tier in self.tiers):
            for tier in self.tiers:
                if (due := tier.down.due(now)) and due not in tries:
                    return due, True
            if member is None:
                return None
            if member.health.streak < 2:
                return member, False
        down = [
            each for each in self._longest_down(now, history) if not member or each not in tries
        ]
        if down:
            return min(down, key=lambda each: (tries.get(each, 0), each.picked_at)), True
        return None if member is None else (member, False)

    def _longest_down(self, now: float, history: History) -> Iterator[Member]:
        """In each tier, the usable members that are down, as far as the first untried one."""
        hopeless = self._spent if self.has_credit() else ()
        for tier in self.tiers:
            for member in tier.down:
                is_free = max(member.busy_until, history.hints.get(member, now)) <= now
                if is_free and (member not in hopeless or member.probe_at <= now):
                    yield member
                    if member not in history.tries:
                        break

    def _credit_at(self, now: float) -> float:
        earned = max(0.0, now - self._credited_at) * _CREDIT_PER_SECOND
        return max(self._credit, min(1.0, self._credit + earned))

    # What is known of the whole pool.

    def next_change(self, now: float, history: History) -> float:
        """When time alone could next give a target to a caller that has none."""
        times = list(history.hints.values())
        for tier in self.tiers:
            times += tier.busy.earliest(), tier.down.earliest()
        if not any(tier.up for tier in self.tiers):  # then none waits for its probe
            times += [each.busy_until for each in self.members.values()]
        return min((time for time in times if time > now), default=math.inf)

    def ready_in(self, now: float, history: History) -> float:
        """The least that a caller must wait, whichever tier it takes."""
        if self.is_waiting_for_a_slot() or self.choose(now, history, -math.inf):
            return 0.0
        return self.next_change(now, history) - now

    def can_fail_over(self, now: float, history: History) -> bool:
        """Whether a retry would soon get a new target that is likely to work."""
        if history.has_restarted or not self._has_untried(history):
            return False
        if all(len(tier.failed) >= min(tier.up, _FAILURES_FOR_A_TIER) for tier in self.tiers):
            return False
        if pick := self.choose(now, history, now + PATIENCE):
            return pick[0] not in history.tries and not pick[0].is_down
        return self.ready_in(now, history) <= PATIENCE

    def has_sound_target(self, now: float, history: History) -> bool:
        """Whether a retry can choose a new target that seldom fails."""
        return any(
            member.health.error_rate < _SOUND_ERROR_RATE and member not in history.tries
            for tier in self.tiers
            for member in self._candidates(now, tier, history)
        )

    def is_waiting_for_a_slot(self) -> bool:
        return any(tier.busy.endless or tier.down.endless for tier in self.tiers)

    def has_credit(self) -> bool:
        return len(self._spent) < len(self.members)

    def is_failing(self, member: Member) -> bool:
        """Whether, if `member` fails, every target has failed since the pool last got an answer."""
        left = sum(tier.up - len(tier.failed) for tier in self.tiers)
        return left <= (not (member.is_down or member.is_removed or member in member.tier.failed))

    def _has_untried(self, history: History) -> bool:
        """Whether a target that is not down is new to this call."""
        tried = sum(not (each.is_down or each.is_removed) for each in history.tries)
        return tried < sum(tier.up for tier in self.tiers)

    # Learning.

    def begin(self, now: float, pick: Pick, history: History) -> None:
        member, is_probe = pick
        credit = self._credit if self._credit >= 1 else self._credit_at(now)
        history.tries[member] = history.tries.get(member, 0) + 1
        member.health.begin(now, member.tier.latency)
        member.picked_at = self._credited_at = now
        member.tier.turn_past(member)
        if not is_probe:
            self._credit = credit if credit >= 1 else min(1.0, credit + _CREDIT_PER_CALL)
            member.probe_at = now + member.probe_gap
            return
        self._credit = max(0.0, credit - 1)
        member.probe_gap = min(2 * member.probe_gap, _LONGEST_PROBE_GAP)
        member.probe_at = now + _PROBE_TIMEOUT
        if member.is_down:
            member.tier.place(member, now)

    def end(self, now: float, pick: Pick, history: History, began: float, result: Result) -> None:
        member, is_probe = pick
        health, tier = member.health, member.tier
        is_answered = result is _SUCCESS or result not in _UNANSWERED
        if not is_answered and result in _LEFT and self._is_overdue(member, now - began, result):
            result = Result.TIMEOUT
        health.end(now, began, is_answered=is_answered)
        if member.is_removed:
            return
        self.recheck(now, member)
        if is_probe:
            member.probe_at = began + member.probe_gap * default_rng.uniform(0.8, 1)
            if member.is_down:
                tier.place(member, now)
        if result is _SUCCESS:
            health.succeed(now, latency := max(now - began, LEAST_LATENCY))
            tier.count_success(latency, health.streak)
            member.hints = 0
            if not is_probe and member.probe_gap > FIRST_PROBE_GAP:
                member.probe_gap = max(FIRST_PROBE_GAP, member.probe_gap * _GAP_DECAY)
            self._answer(now, pick, began)
        elif result is Result.UNUSED:
            health.calls -= 1
            if (tries := history.tries.pop(member, 0)) > 1:
                history.tries[member] = tries - 1
        elif result is Result.THROTTLED:
            self._answer(now, pick, began)
        elif result not in _LEFT:
            self._fail(now, pick, history, began, result)

    def _is_overdue(self, member: Member, seconds: float, result: Result) -> bool:
        limit = member.health.overdue_after(member.tier.latency)
        if limit == math.inf and result is Result.CUT_SHORT:
            limit = _OVERDUE_UNKNOWN
        return seconds > limit

    def recheck(self, now: float, member: Member) -> None:
        """A call has ended, so the target's guards may have room."""
        if member.busy_until > now:
            self.keep_busy(now, member, now)

    def keep_busy(self, now: float, member: Member, until: float) -> None:
        member.busy_until = max(until, member.paused_until)
        member.tier.place(member, now)

    def hear_hint(
        self, now: float, member: Member, history: History, seconds: float, longest_pause: float
    ) -> None:
        history.hints[member] = now + seconds
        member.hints += 1
        member.hinted_until = max(member.hinted_until, now + seconds)
        member.paused_until = max(member.paused_until, now + min(seconds, longest_pause))
        self.keep_busy(now, member, now)
        if member.hints < _HINTS_TO_TRUST and member.health.latency and not member.is_removed:
            self._lone_hints[member] = None
        else:
            self._lone_hints.pop(member, None)

    def _fail(self, now: float, pick: Pick, history: History, began: float, result: Result) -> None:
        member, health, tier = pick[0], pick[0].health, pick[0].tier
        health.count_error(now)
        if result is Result.SPENT:
            self._spent.add(member)
            self._mark_down(now, member, now + _SPENT_PROBE_GAP)
        elif result is Result.REFUSAL:
            tier.count_errors(1)
            self._answer(now, pick, began)
        else:
            self._spent.discard(member)
            if history.tries.get(member, 0) < 2:  # else that one request may be bad
                health.extend_streak(tier.error_rate)
            if not member.is_down:
                tier.failed.add(member)
                self._failing_since = min(now, self._failing_since)
                if health.is_failing():
                    self._mark_down(now, member, now + member.probe_gap)
        # Silence alone is not reported, as it is often over at once.
        if member.is_down and not member.is_reported:
            member.is_reported = True
            self.changes.append((member, True))

    def _mark_down(self, now: float, member: Member, probe_at: float) -> None:
        member.is_down, member.probe_at = True, probe_at
        member.tier.failed.discard(member)
        member.tier.place(member, now)

    def _answer(self, now: float, pick: Pick, began: float) -> None:
        """Hear that a target works."""
        member, is_probe = pick
        if member in self._spent and not is_probe:
            return  # the call began before the credit ran out
        if is_probe and (member.is_down or member.health.streak):
            self._credit = min(self._credit + _CREDIT_PER_RECOVERY, len(self.members))
        member.health.streak = 0
        if self._failing_since < math.inf:
            member.tier.failed.discard(member)
            if began >= self._failing_since:  # else it may have been served before an outage
                self._failing_since = math.inf
                for tier in self.tiers:
                    tier.failed.clear()
        if not member.is_down:
            return
        self._spent.discard(member)
        if not any(tier.up for tier in self.tiers):  # what took them all down has probably ended
            for other in self.members.values():
                if other not in self._spent:
                    other.probe_at, other.probe_gap = now, FIRST_PROBE_GAP
                    other.tier.place(other, now)
        if member.is_reported:
            self.changes.append((member, False))
        member.is_down = member.is_reported = False
        member.tier.place(member, now)
