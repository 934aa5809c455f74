"""The fallbacks that enclose a call, so that it need not wait for a guard if one has an answer.

A fallback is on the path of every success, so each is a bare list: `[on, outer]`. Its `on` becomes
`None` when its function returns, because a task that the function started may go on.
"""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from .._errors import RejectedError
from .._match import Matcher, matches

innermost: ContextVar[list[Any] | None] = ContextVar("bide.fallbacks", default=None)


def enter(on: Matcher) -> list[Any]:
    """Say that the errors which `on` accepts have an answer, until `leave` is given the result."""
    outer = innermost.get()
    while outer is not None and outer[0] is None:
        outer = outer[1]
    innermost.set(fallback := [on, outer])
    return fallback


def leave(fallback: list[Any]) -> None:
    fallback[0] = None


def in_force() -> tuple[Callable[[RejectedError], bool], ...]:
    """Each says whether its fallback has an answer for a rejection."""
    found, fallback = [], innermost.get()
    while fallback is not None:
        on, fallback = fallback
        if on is not None:
            found.append(functools.partial(_answers, on))
    return tuple(found)


def _answers(on: Matcher, rejection: RejectedError) -> bool:
    with contextlib.suppress(Exception):  # a predicate may expect another kind of error
        return matches(on, rejection)
    return False
