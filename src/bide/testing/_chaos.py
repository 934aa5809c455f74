"""A guard that makes calls fail or drag."""

import functools
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from .._args import Duration, duration, number
from .._guards.protocol import InnerCaller, InnerGuard, InnerOutcome, Ticket, Verdict
from .._guards.shells import OwnGuard
from .._runtime.lock import LOCK


@dataclass(frozen=True)
class ChaosStatistics:
    """The calls that a `Chaos` has seen, and how many of them it failed and delayed."""

    calls: int
    errors: int
    delays: int


def _error_maker(error: Any) -> Callable[[], Exception]:
    make = functools.partial(_copy, error) if isinstance(error, Exception) else error
    if make is not error or isinstance(error, type):
        try:
            is_valid = isinstance(make(), Exception)
        except TypeError as problem:
            raise TypeError(
                f"error must be something that Chaos can make, not {error!r}: "
                "pass a function that makes one"
            ) from problem
    else:
        is_valid = callable(error)
    if not is_valid:
        raise TypeError(f"error must be an exception, its class or a function, not {error!r}")
    return make


def _copy(error: Exception) -> Exception:
    """So that tracebacks and notes do not pile up on one object.

    `copy.copy` would pass `error.args` to a constructor that often takes something else.
    """
    builtin: Any = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    args = builtin.__reduce__(error)[1]
    twin: Exception = builtin.__new__(type(error), *args)
    builtin.__init__(twin, *args)
    vars(twin).update(vars(error))
    if hasattr(error, "__notes__"):
        vars(twin)["__notes__"] = list(error.__notes__)
    return twin


class _Injector(InnerGuard):
    kind = "custom"
    is_checkpoint = hears_success = reads_ticket = False

    def __init__(
        self,
        error_rate: float,
        error: object,
        latency: Duration,
        latency_rate: float,
        seed: int | None,
        name: str | None,
    ) -> None:
        super().__init__(name, None)
        self._make_error = _error_maker(error)
        self._error_rate = number("error_rate", error_rate, most=1)
        self._latency = duration("latency", latency)
        self._latency_rate = number("latency_rate", latency_rate, most=1) * bool(self._latency)
        self._rng = random.Random(seed)
        self.seen = ChaosStatistics(0, 0, 0)

    async def enter(self, caller: InnerCaller) -> Ticket:
        with LOCK:
            fails = self._rng.random() < self._error_rate
            drags = self._rng.random() < self._latency_rate
            seen = self.seen
            self.seen = ChaosStatistics(seen.calls + 1, seen.errors + fails, seen.delays + drags)
        await caller.sleep(drags * self._latency)
        if fails:
            raise self._make_error()
        return True

    def exit(self, ticket: Ticket, verdict: Verdict, outcome: InnerOutcome) -> None:
        pass

    def describe(self) -> str:
        return f"{self._error_rate:.0%} fail, {self._latency_rate:.0%} wait {self._latency:g} s"


class Chaos(OwnGuard[_Injector]):
    """Injects errors and latency ahead of a call. Use it inside the policy that is under test.

    Args:
        error_rate: The share of calls that raise `error` instead of running.
        error: An exception, its class, or a function that makes one.
        latency: How long a delayed call waits first. `instant()` and virtual time skip it.
        latency_rate: The share of calls that are delayed.
        seed: The same seed picks the same calls. `None` picks others in each run.
        name: The name in its `repr`.
    """

    def __init__(
        self,
        *,
        error_rate: float = 0,
        error: Exception | Callable[[], Exception] = ConnectionError,
        latency: Duration = 0,
        latency_rate: float = 1,
        seed: int | None = 0,
        name: str | None = None,
    ) -> None:
        injector = _Injector(error_rate, error, latency, latency_rate, seed, name)
        super().__init__(injector, is_listed=False)

    def __bide_refuse__(self) -> NoReturn:
        raise TypeError(
            "a policy would not retry what its own guard raises: put the Chaos inside the policy, "
            "as in policy(chaos(fn)), or `async with attempt, chaos:`"
        )

    def statistics(self) -> ChaosStatistics:
        """Return a frozen snapshot."""
        return self._inner.seen
