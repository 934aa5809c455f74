"""One operation on its way to the store."""

from collections.abc import Callable
from typing import Any, TypeAlias

from .._runtime import Parker, Runtime, monotonic, park
from .._runtime.lock import LOCK

Operation: TypeAlias = tuple[Any, ...]  # the name of a Lua function, and its arguments
Reply: TypeAlias = list[Any]
OnReply: TypeAlias = Callable[[Reply], object]


class Request:
    """Once it is done, `reply` is None if it did not get through."""

    __slots__ = ("done", "mistake", "on_reply", "operation", "parkers", "reply")

    def __init__(self, operation: Operation, on_reply: OnReply | None) -> None:
        self.operation = operation
        self.on_reply = on_reply  # called under the lock
        self.done = False
        self.reply: Reply | None = None
        self.mistake: BaseException | None = None
        self.parkers: list[Parker] = []

    def finish(self) -> None:
        self.done, self.on_reply = True, None
        for parker in self.parkers:
            parker.wake()

    async def wait(self, runtime: Runtime, seconds: float) -> None:
        with LOCK:
            if self.done:
                return
            self.parkers.append(parker := runtime.parker())
        await park(parker, monotonic, seconds, certain=False)
