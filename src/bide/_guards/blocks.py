"""How a `with` block finds its own ticket again, although its guard is shared.

The frame is the one thing that is the same at both ends of a block, even in generators that
interleave in one task or move between threads, where a context variable would not be. A helper
such as an `ExitStack` enters and exits in two frames, so its blocks go by the helper itself, or
failing that by the task. Only ids are kept, so that an abandoned task can be collected.
"""

from inspect import CO_GENERATOR
from types import FrameType
from typing import Any, TypeAlias

from .._runtime.lock import LOCK
from .protocol import Ticket

# The ticket, the baseline of cancellations, the task's id, and the block around it under one key.
Block: TypeAlias = tuple[Ticket, Any, int, "Block | None"]

_HELPERS = frozenset({"enter_context", "enter_async_context", "__enter__", "__aenter__"})


def may_change_hands(frame: FrameType) -> bool:
    """Whether a block that `frame` enters may be ended by another task or thread."""
    return frame.f_code.co_name in _HELPERS or bool(frame.f_code.co_flags & CO_GENERATOR)


def _helper_of(frame: FrameType) -> int:
    return id(frame.f_locals.get("self", frame))


class Blocks:
    __slots__ = ("_helpers_of_task", "by_frame", "by_helper", "passes")

    def __init__(self) -> None:
        # No lock is needed for these, as whoever pops a block owns it.
        self.by_frame: dict[int, Block] = {}
        self.by_helper: dict[int, Block] = {}
        # For blocks that share a ticket, and so need not be told apart.
        self.passes: list[Ticket] = []
        self._helpers_of_task: dict[int, dict[int, None]] = {}

    def __len__(self) -> int:
        return len(self.by_frame) + len(self.by_helper) + len(self.passes)

    def open(self, frame: FrameType, ticket: Ticket, baseline: Any, task: int) -> None:
        if frame.f_code.co_name not in _HELPERS:
            key = id(frame)
            self.by_frame[key] = (ticket, baseline, task, self.by_frame.pop(key, None))
            return
        key = _helper_of(frame)
        with LOCK:
            self.by_helper[key] = (ticket, baseline, task, self.by_helper.pop(key, None))
            self._helpers_of_task.setdefault(task, {})[key] = None

    def close(self, frame: FrameType) -> Block | None:
        """Take the innermost block that `frame` or its helper entered."""
        key = id(frame)
        if (block := self.by_frame.pop(key, None)) is not None:
            if block[3] is not None:
                self.by_frame[key] = block[3]
            return block
        return self._close_helper(_helper_of(frame)) if self.by_helper else None

    def close_stray(self, task: int) -> Block | None:
        """Take the likeliest block for an exit that came another way, as after `pop_all()`."""
        with LOCK:
            if helpers := self._helpers_of_task.get(task) or self.by_helper:
                return self._close_helper(next(reversed(helpers)))
            # `__enter__` was called by hand.
            blocks = self.by_frame.copy()
            own = (key for key, block in reversed(blocks.items()) if block[2] == task)
            key = next(own, next(iter(blocks), 0))
            block = self.by_frame.pop(key, None)
            if block is not None and block[3] is not None:
                self.by_frame[key] = block[3]
            return block

    def _close_helper(self, key: int) -> Block | None:
        with LOCK:
            if (block := self.by_helper.pop(key, None)) is None:
                return None
            _, _, task, outer = block
            if outer is not None:
                self.by_helper[key] = outer
            if outer is None or outer[2] != task:
                helpers = self._helpers_of_task.get(task, {})
                helpers.pop(key, None)
                if not helpers:
                    self._helpers_of_task.pop(task, None)
            return block
