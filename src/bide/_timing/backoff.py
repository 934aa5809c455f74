"""Backoff schedules: endless, immutable sequences of delays."""

import itertools
import math
import os
import random
from collections.abc import Iterable, Iterator, Mapping, Set
from datetime import timedelta
from numbers import Number
from typing import Any, Literal, TypeAlias

from .._args import Duration, duration, number

Jitter: TypeAlias = Literal["full", "equal", "none"] | float
Backoff: TypeAlias = Iterable[Duration] | Duration

_SPREADS = {"full": 1.0, "equal": 0.5, "none": 0.0}

# Not the `random` module's own: a program that seeds that in each worker would retry in step.
default_rng = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=default_rng.seed)


class Schedule:
    """What the built-in schedules share. The instance's `__dict__` holds exactly its arguments."""

    base_delay: float
    max_delay: float
    jitter: Jitter
    rng: random.Random | None

    def _ceiling(self, n: int) -> float:
        """Delay `n` before the cap and the jitter. May overflow."""
        raise NotImplementedError

    def _range(self, n: int) -> tuple[float, float]:
        """The least and the most that delay `n` can be."""
        try:
            most = min(self.max_delay, self._ceiling(n))
        except OverflowError:
            most = self.max_delay if self.base_delay else 0.0
        spread = _SPREADS[self.jitter] if isinstance(self.jitter, str) else self.jitter
        return most * (1 - spread), most

    def _draw(self, n: int, previous: float) -> float:
        least, most = self._range(n)
        return most - (most - least) * (self.rng or default_rng).random()

    def __iter__(self) -> Iterator[float]:
        delay = 0.0
        for n in itertools.count():
            delay = self._draw(n, delay)
            yield delay

    def _freeze(self, **arguments: Any) -> None:
        rng, jitter = arguments["rng"], arguments.get("jitter", "none")
        if rng is not None and not isinstance(rng, random.Random):
            raise TypeError(f"rng must be a random.Random, not {rng!r}")
        if not isinstance(jitter, str | bool | None):
            arguments["jitter"] = number("jitter", jitter, most=1)
        elif jitter not in _SPREADS:
            raise ValueError(f"jitter must be 'full', 'equal', 'none' or 0 to 1, not {jitter!r}")
        vars(self).update(arguments)

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError(f"a schedule is immutable: make a new {type(self).__name__}")

    __delattr__ = __setattr__

    def _settings(self) -> tuple[tuple[str, Any], ...]:
        return tuple(item for item in vars(self).items() if item[0] != "rng")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._settings() == other._settings()

    def __hash__(self) -> int:
        return hash(self._settings())

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings())
        return f"{type(self).__name__}({settings})"


def _bounds(base_delay: Duration, max_delay: Duration) -> dict[str, float]:
    base, cap = duration("base_delay", base_delay), duration("max_delay", max_delay)
    if cap < base:
        raise ValueError(f"max_delay must be at least base_delay ({base:g}), not {max_delay!r}")
    return {"base_delay": base, "max_delay": cap}


class Exponential(Schedule):
    """Delay n is `min(max_delay, base_delay * factor**n)`, then jittered."""

    factor: float

    def __init__(
        self,
        base_delay: Duration = 0.1,
        max_delay: Duration = 10,
        *,
        factor: float = 2,
        jitter: Jitter = "full",
        rng: random.Random | None = None,
    ) -> None:
        factor = number("factor", factor, least=1)
        self._freeze(**_bounds(base_delay, max_delay), factor=factor, jitter=jitter, rng=rng)

    def _ceiling(self, n: int) -> float:
        return self.base_delay * self.factor**n


class Linear(Schedule):
    """Delay n is `min(max_delay, base_delay + step * n)`, then jittered.

    `step` defaults to `base_delay`.
    """

    step: float

    def __init__(
        self,
        base_delay: Duration = 0.1,
        max_delay: Duration = 10,
        *,
        step: Duration | None = None,
        jitter: Jitter = "full",
        rng: random.Random | None = None,
    ) -> None:
        bounds = _bounds(base_delay, max_delay)
        step = bounds["base_delay"] if step is None else duration("step", step)
        self._freeze(**bounds, step=step, jitter=jitter, rng=rng)

    def _ceiling(self, n: int) -> float:
        return self.base_delay + self.step * n


class Fibonacci(Schedule):
    """Delays are `base_delay` times 1, 1, 2, 3, 5 and so on, capped, then jittered."""

    def __init__(
        self,
        base_delay: Duration = 0.1,
        max_delay: Duration = 10,
        *,
        jitter: Jitter = "full",
        rng: random.Random | None = None,
    ) -> None:
        self._freeze(**_bounds(base_delay, max_delay), jitter=jitter, rng=rng)

    def _ceiling(self, n: int) -> float:
        root = math.sqrt(5)
        return self.base_delay * round(math.pow((1 + root) / 2, n + 1) / root)  # Binet's formula


class Constant(Schedule):
    """Every delay is `delay`, then jittered."""

    delay: float

    def __init__(
        self, delay: Duration, *, jitter: Jitter = "none", rng: random.Random | None = None
    ) -> None:
        self._freeze(delay=duration("delay", delay), jitter=jitter, rng=rng)

    @property
    def max_delay(self) -> float:  # type: ignore[override]
        return self.delay

    def _ceiling(self, n: int) -> float:
        return self.delay


class Decorrelated(Schedule):
    """Each delay is uniform from `base_delay` to three times the one before, capped."""

    jitter = "none"

    def __init__(
        self,
        base_delay: Duration = 0.1,
        max_delay: Duration = 10,
        *,
        rng: random.Random | None = None,
    ) -> None:
        self._freeze(**_bounds(base_delay, max_delay), rng=rng)

    def _ceiling(self, n: int) -> float:
        return self.base_delay * math.pow(3, n + 1)

    def _range(self, n: int) -> tuple[float, float]:
        return self.base_delay, super()._range(n)[1]

    def _draw(self, n: int, previous: float) -> float:
        most = min(self.max_delay, 3 * max(previous, self.base_delay))
        return min(most, (self.rng or default_rng).uniform(self.base_delay, most))


DEFAULT_BACKOFF = Exponential()


def schedule(name: str, value: Any, *, reusable: bool = True) -> Iterable[Duration]:
    """Check a backoff argument. A lone duration means that delay every time."""
    if isinstance(value, Schedule):
        return value
    if isinstance(value, list | tuple):
        return tuple(duration(name, delay) for delay in value)
    if isinstance(value, Number | timedelta):
        return Constant(duration(name, value))
    if not isinstance(value, Iterable) or isinstance(value, str | bytes | Set | Mapping):
        raise TypeError(
            f"{name} must be a schedule such as Exponential(), or seconds in order, not {value!r}"
        )
    if reusable and isinstance(value, Iterator):
        raise TypeError(
            f"{name} is used more than once, but {value!r} can be iterated only once: "
            "pass a list, or an object whose __iter__ starts afresh"
        )
    return value


class Ladder:
    """A guard's place on its schedule. The last value of a finite schedule repeats."""

    _MOST_RUNGS = 1000

    def __init__(self, name: str, backoff: Backoff) -> None:
        source = schedule(name, backoff)
        self._source: Schedule | tuple[float, ...]
        if isinstance(source, Schedule):
            self._source = source
        else:
            # Copied now, because guards climb under the lock, where no user code may run.
            rungs = itertools.islice(source, self._MOST_RUNGS)
            self._source = tuple(duration(name, delay) for delay in rungs)
            if not self._source:
                raise ValueError(f"{name} needs at least one duration, not {backoff!r}")
        self.rung = 0
        self.latest = 0.0

    def climb(self) -> float:
        if isinstance(self._source, Schedule):
            self.latest = self._source._draw(self.rung, self.latest if self.rung else 0.0)
        else:
            self.latest = self._source[min(self.rung, len(self._source) - 1)]
        self.rung += 1
        return self.latest
