"""Noticing that the client of a queued ASGI request has left, and losing none of its body."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import anyio

Receive: TypeAlias = Callable[[], Awaitable[Any]]

# Beyond this many bytes, the body is left with the server, which then slows the client down.
_MOST_READ_AHEAD = 65_536


class Inbox:
    """A disconnect is a message like any other, so the messages before it have to be read and kept.

    A `receive` that is under way when the request starts is not cancelled, which could lose a
    message. The application gets its result.
    """

    def __init__(self, receive: Receive) -> None:
        self._receive = receive
        self._kept: deque[Any] = deque()
        self._is_reading = False
        self._has_read: anyio.Event | None = None
        self.on_disconnect: Callable[[], None] | None = None  # None once the wait is over

    async def read_ahead(self) -> None:
        size, self._is_reading = 0, True
        try:
            while self.on_disconnect is not None and size < _MOST_READ_AHEAD:
                self._kept.append(message := await self._receive())
                if message["type"] == "http.disconnect":
                    if self.on_disconnect is not None:
                        self.on_disconnect()
                    return
                size += max(len(message.get("body", b"")), 256)
                # A stand-in for a server, as in a test, may repeat its last message without end.
                if len(self._kept) > 1 and not self._kept[-2].get("more_body"):
                    return
        except Exception as error:
            self._kept.append(error)
        finally:
            self._is_reading = False
            if self._has_read is not None:
                self._has_read.set()

    async def receive(self) -> Any:
        if self._is_reading and not self._kept:
            self._has_read = self._has_read or anyio.Event()
            await self._has_read.wait()
        if not self._kept:
            return await self._receive()
        if isinstance(message := self._kept.popleft(), Exception):
            raise message
        return message
