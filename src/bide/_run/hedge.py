"""When to start a second copy of a slow call. `race` runs the copies."""

import math
from collections import deque

from .._args import Duration, count, duration, number
from .._facade import Facade, Frozen
from .._runtime.lock import LOCK

_LATENCIES_KEPT = 1000
_SAMPLES_PER_UPDATE = 20
# Hedges that may be saved up, for slow calls that come together.
_MOST_CREDIT = 10.0


class Hedger:
    def __init__(
        self, after: Duration | None, quantile: float, extra: int, max_load: float
    ) -> None:
        self._learns = after is None
        self._after = math.inf if after is None else duration("after", after)
        self._quantile = number("quantile", quantile, positive=True, most=1)
        self.extra = count("extra", extra)
        self._max_load = number("max_load", max_load, positive=True)
        self._most_credit = max(_MOST_CREDIT, self.extra)
        self._credit = max(_MOST_CREDIT / 2, self.extra)
        self._latencies: deque[float] = deque(maxlen=_LATENCIES_KEPT)
        self._samples = 0

    def begin(self) -> float:
        """Count an attempt, and return how long it may run before it is hedged."""
        with LOCK:
            self._credit = min(self._most_credit, self._credit + self._max_load)
            return self._after

    def try_spend(self) -> bool:
        with LOCK:
            affordable = self._credit >= 1
            self._credit -= affordable
            return affordable

    def refund(self) -> None:
        with LOCK:
            self._credit += 1

    def record(self, latency: float) -> None:
        if self._learns:
            with LOCK:
                self._latencies.append(latency)
                self._samples = (self._samples + 1) % _SAMPLES_PER_UPDATE
                if not self._samples:
                    ranked = sorted(self._latencies)
                    self._after = ranked[math.ceil(self._quantile * len(ranked)) - 1]

    def __repr__(self) -> str:
        when = f"the {self._quantile:g} quantile" if self._learns else f"{self._after:g} s"
        return f"<Hedge: {self.extra} extra after {when}, {self._max_load:.0%} of calls at most>"


class Hedge(Frozen, Facade[Hedger]):
    """Starts extra copies of a slow async call. The first success wins.

    Args:
        after: How long to wait before each extra copy. If unset, `quantile` of recent latencies;
            there is no hedging until 20 calls have been seen.
        quantile: The share of calls that should finish without a hedge.
        extra: The most extra copies of one attempt.
        max_load: The most extra copies, as a share of attempts.
    """

    def __init__(
        self,
        after: Duration | None = None,
        *,
        quantile: float = 0.95,
        extra: int = 1,
        max_load: float = 0.1,
    ) -> None:
        self._inner = Hedger(after, quantile, extra, max_load)

    def __repr__(self) -> str:
        return repr(self._inner)
