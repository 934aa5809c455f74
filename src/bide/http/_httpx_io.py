"""The streams and timeouts of httpx and httpx2."""

import contextlib
import functools
from collections.abc import AsyncIterator, Iterator, Mapping
from types import AsyncGeneratorType
from typing import Any

from .._runtime import run_blocking
from .._runtime.context import time_left
from ._body import Body
from ._time import capped


class _Stream:
    """Stands in for a stream, and forwards the rest: httpx2 keeps `elapsed` there."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)

    @classmethod
    def around(cls, library: Any, stream: Any) -> Any:
        kinds = (library.SyncByteStream, library.AsyncByteStream)
        bases: list[Any] = [cls, *(kind for kind in kinds if isinstance(stream, kind))]
        return _subclass(*bases)(stream)


@functools.cache
def _subclass(*bases: type) -> Any:
    return type(bases[0].__name__, bases, {})


class OneShotStream(_Stream):
    """A request's body that can be read once."""

    is_touched = False

    def __iter__(self) -> Iterator[bytes]:
        self.is_touched = True
        chunks: Iterator[bytes] = iter(self._stream)
        return chunks

    def __aiter__(self) -> AsyncIterator[bytes]:
        self.is_touched = True
        chunks: AsyncIterator[bytes] = aiter(self._stream)
        return chunks


class BodyStream(_Stream):
    body: Body

    def __iter__(self) -> Iterator[bytes]:
        while chunk := run_blocking(self._read()):
            yield chunk

    def __aiter__(self) -> AsyncIterator[bytes]:
        return self

    async def __anext__(self) -> bytes:
        if chunk := await self._read():
            return chunk
        raise StopAsyncIteration

    async def _read(self) -> bytes | None:
        try:
            return await self.body.read()
        except GeneratorExit:
            raise
        except BaseException as error:
            await self.body.close(error)
            raise

    def close(self) -> None:
        run_blocking(self.body.close())

    async def aclose(self) -> None:
        await self.body.close()


class Timeouts(Mapping[str, float | None]):
    """httpcore looks up a timeout as each step begins, so each gets the time that is left then."""

    is_capped = True

    def __init__(self, own: Mapping[str, float | None]) -> None:
        self._own = own

    def __getitem__(self, step: str) -> float | None:
        return capped(self._own.get(step)) if self.is_capped else self._own.get(step)

    def __iter__(self) -> Iterator[str]:
        return iter(("connect", "read", "write", "pool"))

    def __len__(self) -> int:
        return 4


@functools.cache
def _with_capped_reads(kind: type) -> type:
    """A body's timeout is looked up once, so it is capped in httpcore's network stream instead."""
    if hasattr(kind, "is_capped"):
        return kind

    class Capped(kind):  # type: ignore[misc]
        is_capped = True

        def read(self, max_bytes: int, timeout: float | None = None) -> Any:
            return super().read(max_bytes, capped(timeout))

    return Capped


class Reader:
    def __init__(self, library: Any, response: Any, decode: bool, is_blocking: bool) -> None:
        self.is_blocking = is_blocking
        self._library = library
        self._request = response.request
        self._source = response if decode else response.stream
        self._network = response.extensions.get("network_stream")
        self._chunks: Any
        if is_blocking:
            self._chunks = response.iter_bytes() if decode else iter(response.stream)
        else:
            self._chunks = response.aiter_bytes() if decode else aiter(response.stream)

    async def read(self) -> Any:
        try:
            if not self.is_blocking:
                return await anext(self._chunks, None)
            if self._network is not None and time_left() is not None:
                with contextlib.suppress(TypeError):  # a stream of the user's, with slots
                    self._network.__class__ = _with_capped_reads(self._network.__class__)
                self._network = None
            return next(self._chunks, None)
        except self._library.RequestError as error:
            error.request = self._request
            raise

    async def close(self) -> None:
        if self.is_blocking:
            self._source.close()
            return
        try:
            if isinstance(self._chunks, AsyncGeneratorType) and not self._chunks.ag_running:
                await self._chunks.aclose()
        finally:
            await self._source.aclose()
