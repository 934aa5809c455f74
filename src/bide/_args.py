"""Checks of arguments. Each returns the clean form, or raises naming the argument and value."""

import math
import operator
from datetime import timedelta
from enum import Enum
from typing import Any, Final, TypeAlias

Duration: TypeAlias = float | timedelta


class Unset(Enum):
    """The default of an argument whose value bide chooses call by call."""

    UNSET = "unset"

    def __repr__(self) -> str:
        return "unset"


UNSET: Final = Unset.UNSET


def number(
    name: str, value: Any, *, positive: bool = False, least: float = 0, most: float = math.inf
) -> float:
    """Return `value` as a finite float from `least` to `most`."""
    if isinstance(value, bool) or not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be a number, not {value!r}")
    try:
        clean = float(value)
    except OverflowError:
        clean = math.inf
    if not least <= clean <= most or clean == math.inf or (positive and clean == 0):
        lower = "above 0" if positive else f"at least {least:g}"
        upper = "finite" if most == math.inf else f"at most {most:g}"
        raise ValueError(f"{name} must be {lower} and {upper}, not {value!r}")
    return clean


def duration(name: str, value: Any, *, positive: bool = False) -> float:
    """Return seconds or a `timedelta` as finite seconds."""
    if isinstance(value, timedelta):
        value = value.total_seconds()
    elif not hasattr(value, "__float__"):
        raise TypeError(f"{name} must be seconds or a timedelta, not {value!r}")
    return number(name, value, positive=positive)


def time_limit(name: str, value: Any, *, positive: bool = False) -> float:
    """Like `duration`, for a limit that `None` or infinity turns off."""
    if value is None or value == math.inf:
        return math.inf
    return duration(name, value, positive=positive)


def count(name: str, value: Any, *, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value!r}")
    return operator.index(value)


def count_limit(name: str, value: Any, *, least: int = 1) -> float:
    """Like `count`, for a limit that `None` or infinity turns off."""
    return math.inf if value is None or value == math.inf else count(name, value, least=least)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return value


def label(value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise TypeError(f"name must be a string, not {value!r}")
    return value
