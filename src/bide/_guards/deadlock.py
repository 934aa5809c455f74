"""Noticing that every holder of a bulkhead's slots waits for another of them."""

import contextlib
import itertools
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any

from .._errors import MisuseError
from .._runtime import loop_thread
from .._runtime.cancellation import current_task_or_thread
from .._runtime.joins import awaited_tasks
from .._runtime.lock import LOCK

# Of the tasks that a holder awaits, only so many are looked at, which keeps a check quick.
_MOST_CHILDREN = 64


class Slot:
    """A bulkhead's ticket. `holder` is None if another task or thread may be the one to exit."""

    __slots__ = ("began", "holder", "thread")

    def __init__(self, began: float = 0.0) -> None:
        self.began = began
        self.thread = loop_thread()
        self.holder: weakref.ref[Any] | None = weakref.ref(current_task_or_thread())


class Deadlocks:
    def __init__(self) -> None:
        self._waiting: set[int] = set()  # the ids of the tasks that wait without a limit

    def __reduce__(self) -> tuple[Any, ...]:
        return Deadlocks, ()

    @contextlib.contextmanager
    def watch(self, slots: Callable[[], Collection[Slot]]) -> Iterator[Callable[[], None]]:
        """Around a wait without a limit. `slots` gives all of them, or none if one is free.

        It checks at once, and gives the check to repeat: a holder may begin to await this later.
        """

        def check() -> None:
            held = slots()
            if held and all(self.blocking_task(slot) for slot in held):
                raise MisuseError(
                    "every call that holds a slot of this bulkhead waits for a second slot, "
                    "which would last for ever: use the bulkhead once on each path"
                )

        task = id(current_task_or_thread())
        try:
            with LOCK:
                self._waiting.add(task)
                check()
            yield check
        finally:
            self._waiting.discard(task)

    def blocking_task(self, slot: Slot) -> int | None:
        """The id of a task that waits without a limit, and that `slot`'s holder is or awaits."""
        return self._find_waiting(slot.holder()) if slot.holder else None

    def _find_waiting(self, task: object, depth: int = 3) -> int | None:
        if id(task) in self._waiting:
            return id(task)
        children = itertools.islice(awaited_tasks(task) if depth else (), _MOST_CHILDREN)
        return next(filter(None, (self._find_waiting(each, depth - 1) for each in children)), None)
