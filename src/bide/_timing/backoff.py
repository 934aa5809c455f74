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
_RANGES_KEPT = 8

# Not the `random` module's own: a program that seeds that in each worker would retry in step.
default_rng = random.Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=default_rng.seed)


class Schedule:
    """What the built-in schedules share. The instance's `__dict__` holds its arguments.

    Schedules are plain data. `delay_range` and `draw` compute their delays.
    """

    base_delay: float
    max_delay: float
    min_delay: float = 0.0
    jitter: Jitter
    rng: random.Random | None
    known_ranges: dict[int, tuple[float, float]]  # of the first delays, as far as they were drawn

    def __iter__(self) -> Iterator[float]:
        delay = 0.0
        for n in itertools.count():
            delay = draw(self, n, delay)
            yield delay

    def _freeze(self, **arguments: Any) -> None:
        rng, jitter = arguments["rng"], arguments.get("jitter", "none")
        if rng is not None and not isinstance(rng, random.Random):
            raise TypeError(f"rng must be a random.Random, not {rng!r}")
        if not isinstance(jitter, str | bool | None):
            arguments["jitter"] = number("jitter", jitter, most=1)
        elif jitter not in _SPREADS:
            raise ValueError(f"jitter must be 'full', 'equal', 'none' or 0 to 1, not {jitter!r}")
        vars(self).update(arguments, known_ranges={})

    def __setattr__(self, name: str, value: object = None) -> None:
        raise AttributeError(
            f"a schedule is immutable: for another {name}, make a new {type(self).__name__}"
        )

    __delattr__ = __setattr__

    def _settings(self) -> tuple[tuple[str, Any], ...]:
        return tuple(item for item in vars(self).items() if item[0] not in ("rng", "known_ranges"))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._settings() == other._settings()

    def __hash__(self) -> int:
        return hash(self._settings())

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self._settings())
        return f"{type(self).__name__}({settings})"


def _floor(min_delay: Duration, cap_name: str, cap: float) -> dict[str, float]:
    floor = duration("min_delay", min_delay)
    if floor > cap:
        raise ValueError(f"min_delay must be at most {cap_name} ({cap:g}), not {min_delay!r}")
    return {"min_delay": floor} if floor else {}  # a repr need not mention a floor of 0


def _bounds(base_delay: Duration, max_delay: Duration, min_delay: Duration) -> dict[str, float]:
    base, cap = duration("base_delay", base_delay), duration("max_delay", max_delay)
    if cap < base:
        raise ValueError(f"max_delay must be at least base_delay ({base:g}), not {max_delay!r}")
    return {"base_delay": base, "max_delay": cap, **_floor(min_delay, "max_delay", cap)}


class Exponential(Schedule):
    """Delay n is `min(max_delay, base_delay * factor**n)`, then jittered above `min_delay`."""

    factor: float

    def __init__(
        self,
        base_delay: Duration = 0.1,
        max_delay: Duration = 10,
        *,
        min_delay: Duration = 0,
        factor: float = 2,
        jitter: Jitter = "full",
        rng: random.Random | None = None,
    ) -> None:
        factor = number("factor", factor, least=1)
        bounds = _bounds(base_delay, max_delay, min_delay)
        self._freeze(**bounds, factor=factor, jitter=jitter, rng=rng)


class Linear(Schedule):
    """Delay n is `min(max_delay, base_delay + step * n)`, then jittered above `min_delay`.

    `step` defaults to `base_delay`.
    """

    step: float

    def __init__(
        self,
        base_delay: Duration = 0.1,
        max_delay: Duration = 10,
        *,
        min_delay: Duration = 0,
        step: Duration | None = None,
        jitter: Jitter = "full",
        rng: random.Random | None = None,
    ) -> None:
        bounds = _bounds(base_delay, max_delay, min_delay)
        step = bounds["base_delay"] if step is None else duration("step", step)
        self._freeze(**bounds, step=step, jitter=jitter, rng=rng)


class Fibonacci(Schedule):
    """Delays are `base_delay` times 1, 1, 2, 3, 5 ..., capped, then jittered above `min_delay`."""

    def __init__(
        self,
        base_delay: Duration = 0.1,
        max_delay: Duration = 10,
        *,
        min_delay: Duration = 0,
        jitter: Jitter = "full",
        rng: random.Random | None = None,
    ) -> None:
        self._freeze(**_bounds(base_delay, max_delay, min_delay), jitter=jitter, rng=rng)


class Constant(Schedule):
    """Every delay is `delay`, then jittered above `min_delay`."""

    delay: float

    def __init__(
        self,
        delay: Duration,
        *,
        min_delay: Duration = 0,
        jitter: Jitter = "none",
        rng: random.Random | None = None,
    ) -> None:
        delay = duration("delay", delay)
        self._freeze(delay=delay, **_floor(min_delay, "delay", delay), jitter=jitter, rng=rng)

    @property
    def max_delay(self) -> float:  # type: ignore[override]
        return self.delay


class Decorrelated(Schedule):
    """Each delay is uniform from `base_delay` to three times the one before, capped.

    A `min_delay` above `base_delay` takes its place.
    """

    jitter = "none"

    def __init__(
        self,
        base_delay: Duration = 0.1,
        max_delay: Duration = 10,
        *,
        min_delay: Duration = 0,
        rng: random.Random | None = None,
    ) -> None:
        self._freeze(**_bounds(base_delay, max_delay, min_delay), rng=rng)


DEFAULT_BACKOFF = Exponential()


def _uncapped(curve: Schedule, n: int) -> float:
    """The formula's delay `n`, before the floor, the cap and the jitter. May overflow."""
    match curve:
        case Exponential():
            return curve.base_delay * curve.factor**n
        case Linear():
            return curve.base_delay + curve.step * n
        case Fibonacci():  # by Binet's formula
            root = math.sqrt(5)
            return curve.base_delay * round(math.pow((1 + root) / 2, n + 1) / root)
        case Decorrelated():
            return max(curve.base_delay, curve.min_delay) * math.pow(3, n + 1)
    return curve.max_delay


def delay_range(curve: Schedule, n: int) -> tuple[float, float]:
    """The least and the most that delay `n` can be."""
    floor, cap = curve.min_delay, curve.max_delay
    try:
        most = _uncapped(curve, n)
    except OverflowError:
        most = cap if _uncapped(curve, 1) else 0.0
    if isinstance(curve, Decorrelated):
        return max(floor, curve.base_delay), min(cap, most)
    spread = _SPREADS[curve.jitter] if isinstance(curve.jitter, str) else curve.jitter
    # Jitter needs room above the floor, or clients that failed together would retry together.
    most = min(cap, max(most, floor * (1 + spread)))
    return max(floor, most * (1 - spread)), most


def draw(curve: Schedule, n: int, previous: float) -> float:
    """Delay `n`, which follows a delay of `previous`."""
    if (known := curve.known_ranges.get(n)) is None:
        known = delay_range(curve, n)
        if n < _RANGES_KEPT:
            curve.known_ranges[n] = known
    least, most = known
    if isinstance(curve, Decorrelated):
        most = min(curve.max_delay, 3 * max(previous, least))
    delay = most - (most - least) * (curve.rng or default_rng).random()
    return delay if delay > least else least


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
            self.latest = draw(self._source, self.rung, self.latest if self.rung else 0.0)
        else:
            self.latest = self._source[min(self.rung, len(self._source) - 1)]
        self.rung += 1
        return self.latest
