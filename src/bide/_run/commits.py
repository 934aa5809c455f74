"""How far `attempt.no_retry()` reaches: to the other copies of a hedge, and to outer policies.

An outer policy learns of it from a note on the error. If it gave up waiting, and so has no such
error, it learns of it from the inner try.
"""

import sys
import threading
import traceback
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from .._errors import NO_RETRY, RejectedError, leave_note, notes_on, related
from .._guards.protocol import TIMER_ERROR
from .._runtime import Clock, current_clock
from .._runtime.lock import LOCK

if TYPE_CHECKING:
    from .trial import Try


class SupersededError(RejectedError):
    """Ends a hedged copy. The caller gets the outcome of the other copy instead."""

    _problem = "another copy of this attempt has passed no_retry()"


class Commits:
    """What a try knows of the points of no return inside it."""

    def __init__(self) -> None:
        self.tries: weakref.WeakSet[Try] = weakref.WeakSet()
        self.copy: int | None = None  # of a hedged attempt, the one that got there first
        self.has_failed = False
        self.was_cut_short = False  # by this try's own time limit


class _Moment(NamedTuple):
    clock: Clock
    time: float
    thread: int


def _outwards(inner: "Try | None") -> Iterator["Try"]:
    """`inner`, and the tries around it that still run."""
    while inner is not None:
        yield inner
        inner = inner.outer


def begin(inner: "Try") -> None:
    """Pass a point of no return, unless another copy of a hedge already has."""
    with LOCK:
        copy = 0
        for each in _outwards(inner):
            if each.copy:  # its `outer` is the first copy, which stands for them all
                copy = each.copy
                continue
            commits = each.commits = each.commits or Commits()
            if commits.copy not in (None, copy):
                raise SupersededError(each.call.name)
            commits.copy, copy = copy, 0
            commits.tries.add(inner)
        inner.call.is_final = True


def note_failure(inner: "Try", error: BaseException) -> None:
    """Let outer policies know that `error` came after a point of no return."""
    clock = current_clock()
    leave_note(error, NO_RETRY, origin=_Moment(clock, clock(), threading.get_ident()))
    for outer in _outwards(inner.outer):
        commits = outer.commits = outer.commits or Commits()
        commits.has_failed = True
        commits.was_cut_short |= outer.time_left() <= TIMER_ERROR


def precedes(outer: "Try", error: BaseException, is_scoped: bool) -> bool:
    """Whether `error` follows a point of no return that a policy inside `outer` passed."""
    if (commits := outer.commits) is not None:
        with LOCK:
            if commits.was_cut_short or any(each.is_running for each in commits.tries):
                return True
    for link in related(error):
        if not (link.__dict__ and (notes := notes_on(link, NO_RETRY))):
            continue
        # The note may be an earlier call's: on an error that is raised again, or is being handled.
        left: _Moment | None = getattr(notes[0], "origin", None)
        if left is None:  # it came from another process
            return True
        if left.clock is not current_clock():
            is_new = left.thread != threading.get_ident()
        elif left.time != outer.call.started:
            is_new = left.time > outer.call.started
        elif is_scoped:  # from here on the clock stands still, as a test's does
            is_new = commits is not None and commits.has_failed
        else:
            is_new = not _is_handled_further_out(link, error)
        if is_new:
            return True
    return False


def _is_handled_further_out(link: BaseException, error: BaseException) -> bool:
    handler = link.__traceback__ and link.__traceback__.tb_frame
    own = error.__traceback__ and error.__traceback__.tb_frame
    stack = traceback.walk_stack(sys._getframe())
    return handler is not own and any(frame is handler for frame, _ in stack)
