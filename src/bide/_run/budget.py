"""The retry budget."""

from dataclasses import dataclass

from .._args import Duration, duration, label, number
from .._facade import Facade, Frozen
from .._guards.protocol import InnerCaller, InnerOutcome
from .._runtime import EPSILON, Clock, current_clock
from .._runtime.lock import LOCK
from .ledger import Allowance


@dataclass(frozen=True)
class BudgetStatistics:
    """A retry budget at one instant.

    Attributes:
        calls: The calls begun in the window.
        retries: The retries and hedges paid for in the window.
        available: How many more could be paid for now.
    """

    calls: int
    retries: int
    available: int


class Budget:
    """What a `RetryBudget` holds, and policies talk to."""

    # How long after its backoff a retry may wait to be paid for.
    patience = 0.0

    def __init__(self, ratio: float, min_per_second: float, window: Duration) -> None:
        self._ratio = number("ratio", ratio)
        self._window = duration("window", window, positive=True)
        self._reserve = number("min_per_second", min_per_second) * self._window
        self._clock: Clock | None = None

    def _now(self) -> float:
        clock = current_clock()
        if clock is not self._clock:
            self._clock = clock
            self._ledger = Allowance(self._ratio, self._reserve, self._window)
        return clock()

    def count_call(self) -> None:
        with LOCK:
            now = self._now()
            self._ledger.calls.add(now, 1)

    def count_success(self, *, is_retry: bool) -> None:
        pass

    def charges(self, caller: InnerCaller, outcome: InnerOutcome) -> bool:
        """Whether the retry after `outcome` must be paid for. One that a limiter paces is free."""
        return "limiter" not in outcome.failed_at

    def try_spend(self, caller: InnerCaller) -> float | None:
        """Pay for a retry or a hedge. Return the price, or None if it cannot be paid."""
        with LOCK:
            now = self._now()
            return self._ledger.try_spend(now, now, caller.number)

    def refund(self, price: float) -> None:
        """Take back the price of a retry that was never made."""
        with LOCK:
            now = self._now()
            self._ledger.refund(now, price)

    def statistics(self) -> BudgetStatistics:
        with LOCK:
            now, ledger = self._now(), self._ledger
            available = int(max(0.0, ledger.balance(now) + EPSILON))
            return BudgetStatistics(
                round(ledger.calls.add(now)), round(ledger.retries.add(now)), available
            )

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_clock": None}  # a copy starts afresh, as it may be on another host

    def describe(self) -> str:
        return f"{self._ratio:.0%} of calls plus {self._reserve:g} in {self._window:g} s"


class RetryBudget(Frozen, Facade[Budget]):
    """Caps retries and hedges at a share of recent calls, across all policies that hold it.

    Args:
        ratio: The retries allowed for each call.
        min_per_second: The retries allowed on top of that, so that a quiet client can retry.
        window: How long calls and retries are remembered.
        name: The name in its `repr`.
    """

    def __init__(
        self,
        ratio: float = 0.3,
        *,
        min_per_second: float = 10,
        window: Duration = 10,
        name: str | None = None,
    ) -> None:
        self._inner = Budget(ratio, min_per_second, window)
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
