"""Telling an error that an inner policy gave up on from one that another call did.

One error object may be raised by many calls, so the note that giving up leaves says where it was
left. This also holds the try that is running, which is how inner and outer are told apart.
"""

import itertools
import threading
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeAlias

from .._errors import GAVE_UP, find_notes

# A try, or None once it has ended, and the link of the try around it. The context does not hold the
# try itself: a task or a pooled connection may keep a copy for ever, and with it the arguments.
Link: TypeAlias = list[Any]

running: ContextVar[Any] = ContextVar("bide.attempt", default=None)
serials = itertools.count(1)


def innermost_try() -> Any:
    """The `Try` that is running, or None. Each has a `serial`, and the one around it as `outer`."""
    return first_running(running.get())


def first_running(link: Link | None) -> Any:
    while link is not None:
        if (found := link[0]) is not None:
            return found
        link = link[1]
    return None


def forget_ended(link: Link) -> None:
    """Unlink the tries that have ended, or tasks that each start the next would build a chain."""
    while (outer := link[1]) is not None:
        if outer[0] is None:
            link[1] = outer[1]
        else:
            link = outer


class Origin(NamedTuple):
    serial: int
    thread: int
    within: frozenset[int]
    is_inner: bool  # whether its policy is of the kind that others are put around


def origin(*, is_inner: bool = False) -> Origin:
    within, outer = set(), innermost_try()
    while outer is not None:
        within.add(outer.serial)
        outer = outer.outer
    return Origin(next(serials), threading.get_ident(), frozenset(within), is_inner)


def is_within(error: BaseException, serial: int) -> bool:
    """Whether a policy gave up on `error` inside the try that has `serial`.

    The work may have been done without this try's context: in another process or thread, or by a
    task that serves many callers. So a note from there is believed if it is newer than the try.
    """
    for note in find_notes(error, GAVE_UP):
        left: Origin | None = getattr(note, "origin", None)
        if left is None or serial in left.within:
            return True
        is_elsewhere = left.is_inner or left.thread != threading.get_ident() or serial < 0
        if is_elsewhere and left.serial > abs(serial):
            return True
    return False
