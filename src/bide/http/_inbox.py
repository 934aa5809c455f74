"""Noticing that the client of a queued ASGI request has left, and losing none of its body."""

from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import anyio

from .._runtime import async_runtime

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

Receive: TypeAlias = Callable[[], Awaitable[Any]]

# Beyond this many bytes, the body is left with the server, which then slows the client down.
_MOST_READ_AHEAD = 65_536


class ClientLeft(Exception):
    pass


def header(message: Mapping[str, Any], name: bytes) -> bytes:
    return next((value for key, value in message.get("headers", ()) if key == name), b"")


class Inbox:
    """A disconnect is a message like any other, so the messages before it have to be read and kept.

    A `receive` that is under way when the request starts is not cancelled, which could lose a
    message. The application gets its result.
    """

    has_left = _is_reading = _is_handed_over = False
    _group: "TaskGroup | None" = None
    _wait: anyio.CancelScope | None = None
    _has_read: anyio.Event | None = None

    def __init__(self, scope: Mapping[str, Any], receive: Receive) -> None:
        self._scope, self._receive = scope, receive

    async def watch(self, wait: Callable[[], Awaitable[None]]) -> None:
        """Await `wait()`, or raise `ClientLeft`. `close` must be called later, in this task."""
        # To read the body would tell a client that expects "100 Continue" to send it.
        if self._group is None and not header(self._scope, b"expect"):
            self._kept: deque[Any] = deque()
            self._group = await anyio.create_task_group().__aenter__()
            self._is_reading = True
            self._group.start_soon(self._read_ahead)
        with anyio.CancelScope() as self._wait:
            if not self.has_left:
                await wait()
        if self.has_left:
            raise ClientLeft

    def hand_over(self) -> Receive:
        """Stop reading ahead, and return the application's `receive`."""
        self._is_handed_over = True
        return self._receive if self._group is None else self._replay

    async def close(self, *, has_responded: bool) -> None:
        if self._group is None:
            return
        scope, self._is_handed_over = self._group.cancel_scope, True
        scope.shield = True  # or a cancellation could take the place of the application's error
        try:
            if self._is_reading and has_responded:  # the server ends the read, which costs less
                await async_runtime().checkpoint()
        finally:
            if self._is_reading:
                scope.cancel()
            await self._group.__aexit__(None, None, None)

    async def _read_ahead(self) -> None:
        kept, size = self._kept, 0
        try:
            while not self._is_handed_over and size < _MOST_READ_AHEAD:
                kept.append(message := await self._receive())
                if message["type"] == "http.disconnect":
                    self.has_left = True
                    if self._wait is not None and not self._is_handed_over:
                        self._wait.cancel()
                    return
                # A stand-in for a server, as in a test, may repeat its last message without end.
                if len(kept) > 1 and not kept[-2].get("more_body"):
                    return
                size += max(len(message.get("body", b"")), 256)
        except Exception as error:
            kept.append(error)
        finally:
            self._is_reading = False
            if self._has_read is not None:
                self._has_read.set()

    async def _replay(self) -> Any:
        if self._is_reading and not self._kept:
            self._has_read = self._has_read or anyio.Event()
            await self._has_read.wait()
        if not self._kept:
            return await self._receive()
        if isinstance(message := self._kept.popleft(), Exception):
            raise message
        return message
