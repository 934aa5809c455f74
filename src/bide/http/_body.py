"""A streamed body as its reader gets it: what was read ahead, then the rest."""

import time
from collections import deque
from collections.abc import Awaitable

from ._adapter import Reader, Release
from ._time import read_in_time


class Body:
    """It frees the connection, and any guards, once the body ends in any way."""

    def __init__(self, reader: Reader, release: Release | None = None) -> None:
        self.chunks: deque[bytes] = deque()  # received, and not yet read
        self._reader: Reader | None = reader
        self._release = release
        self.error: Exception | None = None  # raised once the chunks have been read

    @property
    def is_open(self) -> bool:
        return self._reader is not None

    async def read(self) -> bytes | None:
        """Return the next chunk, which is never empty, or None at the end."""
        while not self.chunks:
            if self.error is not None:
                raise self.error
            if self._reader is None:
                return None
            await self._advance(self._reader)
        return self.chunks.popleft()

    async def read_ahead(self, size: int, seconds: float) -> None:
        """Receive chunks until there are over `size` bytes, or one comes after `seconds`."""
        until, held = time.monotonic() + seconds, 0
        while self._reader is not None and held <= size and time.monotonic() < until:
            count = len(self.chunks)
            await self._advance(self._reader)
            held += len(self.chunks[-1]) if len(self.chunks) > count else 0

    async def _advance(self, reader: Reader) -> None:
        try:
            if not await self._receive(reader):
                await self.close()
        except Exception as error:
            await self.close(error)

    async def _receive(self, reader: Reader) -> bool:
        """Add to `chunks`, and return whether more may follow."""
        chunk = await read_in_time(reader)
        if chunk:
            self.chunks.append(chunk)
        return chunk is not None

    async def close(self, error: BaseException | None = None) -> None:
        """Stop receiving. An `Exception` is what the reader gets after the chunks."""
        if isinstance(error, Exception):
            self.error = error
        if pending := await self.start_closing(error):
            await pending

    async def start_closing(self, error: BaseException | None) -> Awaitable[None] | None:
        """Close the connection, and return the part of freeing the guards that must wait."""
        reader, release, self._reader, self._release = self._reader, self._release, None, None
        try:
            if reader is not None:
                await reader.close()
        finally:
            pending = None if release is None else release(error)
        return pending
