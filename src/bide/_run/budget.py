"""The retry budget."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from .._args import UNSET, Duration, Unset, duration, label, number
from .._errors import TryAgain
from .._facade import Facade, Frozen
from .._guards.protocol import InnerOutcome
from .._runtime import EPSILON, Clock, current_clock
from .._runtime.lock import LOCK
from .ledger import FREE, RETRY_EARNS, SUCCESS_EARNS, Allowance, Earnings, Grant

if TYPE_CHECKING:
    from .call import Call


@dataclass(frozen=True)
class BudgetStatistics:
    """A retry budget at one instant.

    Attributes:
        calls: The calls begun in the window, or in all if the budget is earned.
        retries: The retries and hedges paid for in that time.
        available: How many more could be paid for now.
    """

    calls: int
    retries: int
    available: int


class Budget:
    """What a `RetryBudget` holds, and policies talk to."""

    _ledger: Allowance | Earnings
    _clock: Clock | None = None

    def _now(self) -> float:
        clock = current_clock()
        if clock is not self._clock:
            self._clock = clock
            self._ledger.restart()
        return clock()

    def count_call(self) -> None:
        raise NotImplementedError

    def count_success(self, *, is_retry: bool) -> None:
        pass

    def count_end(self) -> None:
        """Hear that a call which was counted is over, with no success."""

    def charges(self, call: "Call", outcome: InnerOutcome) -> bool:
        """Whether the retry after `outcome` must be paid for. One that a limiter paces is free."""
        return "limiter" not in outcome.failed_at

    def try_spend(self, call: "Call") -> Grant | None:
        """Pay for a retry or a hedge, or return None if it may not be made."""
        with LOCK:
            return self._ledger.try_spend(self._now(), call.started, call.number)

    def refund(self, price: float) -> None:
        """Take back the price of a retry that was never made."""
        with LOCK:
            self._ledger.refund(self._now(), price)

    def statistics(self) -> BudgetStatistics:
        with LOCK:
            now = self._now()
            available = int(max(0.0, self._ledger.balance(now) + EPSILON))
            return BudgetStatistics(*self._ledger.counts(now), available)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_clock": None}  # a copy may be on another host

    def describe(self) -> str:
        raise NotImplementedError


class FixedBudget(Budget):
    _ledger: Allowance

    def __init__(self, ratio: float, min_per_second: float, window: Duration) -> None:
        ratio, window = number("ratio", ratio), duration("window", window, positive=True)
        self._ledger = Allowance(ratio, number("min_per_second", min_per_second) * window, window)

    def count_call(self) -> None:
        with LOCK:
            now = self._now()
            self._ledger.calls.add(now, 1)

    def describe(self) -> str:
        ledger = self._ledger
        return f"{ledger.ratio:.0%} of calls plus {ledger.reserve:g} in {ledger.window:g} s"


class EarnedBudget(Budget):
    """A success takes no lock. Without the GIL two may be counted as one, which is harmless."""

    _ledger: Earnings

    def __init__(self) -> None:
        self._ledger = Earnings()

    def count_call(self) -> None:
        ledger = self._ledger
        ledger.calls += 1
        if ledger.calls >= ledger.review_at:
            with LOCK:
                ledger.review(self._now())

    def count_success(self, *, is_retry: bool) -> None:
        ledger = self._ledger
        if is_retry:
            ledger.earned += RETRY_EARNS
            return self.count_end()
        ledger.earned += SUCCESS_EARNS
        ledger.ended += 1

    def count_end(self) -> None:
        with LOCK:
            self._ledger.end_troubled_call(self._now())

    def charges(self, call: "Call", outcome: InnerOutcome) -> bool:
        """A retry is free if it adds no load to a failing dependency.

        A batch that gave up on an item would only send the next one.
        """
        if call.situation.batch is not None or "limiter" in outcome.failed_at:
            return False
        if call.has_advanced or call.operation.weight(cast(Exception, outcome.error)) < 1:
            return False
        if call.plan.breaker is None:
            return not (outcome.is_throttling or isinstance(outcome.error, TryAgain))
        return "breaker" in outcome.failed_at

    def try_spend(self, call: "Call") -> Grant | None:
        breaker = None if call.lineup is None else call.lineup.breaker
        if breaker is not None and breaker.gauges()["state"] != "closed":
            return FREE  # it sets the pace
        return super().try_spend(call)

    def describe(self) -> str:
        return "earned by successes"


class RetryBudget(Frozen, Facade[Budget]):
    """Caps retries and hedges, across all policies that hold it.

    By default they are paid for by successes, above all by retries that succeeded. With any of the
    first three arguments, the budget is a fixed allowance instead.

    Args:
        ratio: The retries allowed for each call; 0.3 if unset.
        min_per_second: The retries allowed on top of that, for a quiet client; 10 if unset.
        window: How long calls and retries are remembered; 10 s if unset.
        name: The name in its `repr`.
    """

    def __init__(
        self,
        ratio: float | Unset = UNSET,
        *,
        min_per_second: float | Unset = UNSET,
        window: Duration | Unset = UNSET,
        name: str | None = None,
    ) -> None:
        if ratio is UNSET and min_per_second is UNSET and window is UNSET:
            self._inner = EarnedBudget()
        else:
            self._inner = FixedBudget(
                0.3 if ratio is UNSET else ratio,
                10 if min_per_second is UNSET else min_per_second,
                10 if window is UNSET else window,
            )
        self._name = label(name)

    @property
    def name(self) -> str | None:
        """The name in its `repr`."""
        return self._name

    @name.setter
    def name(self, name: str | None) -> None:
        self._name = label(name)

    def statistics(self) -> BudgetStatistics:
        """Return a frozen snapshot."""
        return self._inner.statistics()

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return f"<RetryBudget{name}: {self._inner.describe()}>"
