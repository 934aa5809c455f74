"""The retry budget."""

from dataclasses import dataclass

from .._args import Duration, duration, label, number
from .._runtime import EPSILON, Clock, current_clock
from .._runtime.lock import LOCK
from .._timing.rolling import RollingSum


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


class RetryBudget:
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
        self.name = label(name)
        self._ratio = number("ratio", ratio)
        self._window = duration("window", window, positive=True)
        self._reserve = number("min_per_second", min_per_second) * self._window
        self._clock: Clock | None = None

    def statistics(self) -> BudgetStatistics:
        """Return a frozen snapshot."""
        with LOCK:
            now = self._now()
            calls, retries = self._calls.add(now), self._retries.add(now)
            available = max(0.0, self._reserve + self._ratio * calls - retries + EPSILON)
            return BudgetStatistics(round(calls), round(retries), int(available))

    def _now(self) -> float:
        clock = current_clock()
        if clock is not self._clock:
            self._clock = clock
            self._calls, self._retries = RollingSum(self._window), RollingSum(self._window)
        return clock()

    def _count_call(self) -> None:
        with LOCK:
            now = self._now()
            self._calls.add(now, 1)

    def _try_spend(self) -> bool:
        with LOCK:
            if not self.statistics().available:
                return False
            self._retries.add(self._now(), 1)
            return True

    def _refund(self) -> None:
        """Take back the price of a retry that was never made."""
        with LOCK:
            now = self._now()
            self._retries.take_back(now, 1)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_clock": None}  # a copy starts afresh, as it may be on another host

    def __repr__(self) -> str:
        name = "" if self.name is None else f" {self.name!r}"
        return (
            f"<RetryBudget{name}: {self._ratio:.0%} of calls plus {self._reserve:g} "
            f"in {self._window:g} s>"
        )
