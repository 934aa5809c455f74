"""The clients of httpx and httpx2, which have the same shape but unrelated classes.

They override `send`. A transport would be bypassed by proxies and mounts, would make the client
ignore `verify` and `limits`, and would return before the body is read.
"""

import contextlib
import functools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from .._run.hooks import Held
from .._runtime import run_blocking
from ._exchange import DROPPED, READ_AHEAD, Exchange, Rewinds, is_seekable, rewinds_for
from ._origins import Address, Idempotent, Policies, Settings

_BODY = "bide.body"  # a request extension: the stream, and the arguments that it was made from


class _Stream:
    """Stands in for a response's stream, and forwards the rest: httpx2 keeps `elapsed` there."""

    def __init__(self, stream: Any) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)


class _HeldStream(_Stream):
    held: Held

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except GeneratorExit:
            raise
        except BaseException as error:
            run_blocking(self.held.release(error))
            raise

    async def __aiter__(self) -> AsyncIterator[bytes]:
        try:
            async with contextlib.aclosing(aiter(self._stream)) as chunks:
                async for chunk in chunks:
                    yield chunk
        except GeneratorExit:
            raise
        except BaseException as error:
            await self.held.release(error)
            raise

    def close(self) -> None:
        try:
            self._stream.close()
        finally:
            run_blocking(self.held.release())

    async def aclose(self) -> None:
        try:
            await self._stream.aclose()
        finally:
            await self.held.release()


class _BufferedStream(_Stream):
    body: bytes | Exception

    def __iter__(self) -> Iterator[bytes]:
        if isinstance(self.body, Exception):
            raise self.body
        yield self.body

    async def __aiter__(self) -> AsyncIterator[bytes]:
        for chunk in self:
            yield chunk

    def close(self) -> None:
        pass

    async def aclose(self) -> None:
        pass


@functools.cache
def _stream_type(library: Any, kind: type) -> Any:
    return type(kind.__name__, (kind, library.SyncByteStream, library.AsyncByteStream), {})


def _rewinds(library: Any, request: Any) -> Rewinds:
    if type(request.stream) is library.ByteStream:
        return []
    stream, content, files = request.extensions.get(_BODY, (None, None, None))
    if stream is not request.stream:
        return None
    if content is not None:

        def renew() -> None:  # httpx2 will not read one stream twice, even if its file is rewound
            request.stream = library.Request("PUT", request.url, content=content).stream
            request.extensions[_BODY] = (request.stream, content, None)

        rewinds = rewinds_for(content)
        return [*rewinds, renew] if rewinds else rewinds
    if not isinstance(files, Mapping | list | tuple):
        return None
    for _, part in files.items() if isinstance(files, Mapping) else files:
        file = part[1] if isinstance(part, tuple) else part
        if not (isinstance(file, bytes | str) or is_seekable(file)):
            return None
    return [lambda: None]  # the client rewinds the files of a form itself


class _Exchange(Exchange):
    def __init__(
        self, client: "Mixin", send: Callable[..., Any], request: Any, options: dict[str, Any]
    ) -> None:
        self._library = client._library
        self._send = send
        self._options = options
        self.settings = client._bide
        self.request = request
        self.rewinds = _rewinds(client._library, request)
        self.is_streamed = options.get("stream", False)

    def address(self) -> Address:
        url = self.request.url
        return url.scheme, url.raw_host, url.port

    async def send(self) -> Any:
        sent = self._send(self.request, **self._options)
        return sent if self.settings.is_blocking else await sent

    def status_error(self, response: Any) -> Exception:
        error: Exception = self._library.HTTPStatusError(
            f"status {response.status_code}", request=response.request, response=response
        )
        return error

    async def buffer(self, response: Any) -> None:
        if response.is_closed:  # a hook has read it
            return
        body = bytearray()
        if self.settings.is_blocking:
            with contextlib.closing(response.iter_raw()) as chunks:
                for chunk in chunks:
                    body += chunk
                    if len(body) > READ_AHEAD:
                        break
        else:
            async with contextlib.aclosing(response.aiter_raw()) as chunks:
                async for chunk in chunks:
                    body += chunk
                    if len(body) > READ_AHEAD:
                        break
        await self.close(response)
        response.stream = _stream_type(self._library, _BufferedStream)(response.stream)
        is_whole = len(body) <= READ_AHEAD
        response.stream.body = bytes(body) if is_whole else self._library.ReadError(DROPPED)
        response.is_closed = response.is_stream_consumed = False

    async def close(self, response: Any) -> None:
        if self.settings.is_blocking:
            response.close()
        else:
            await response.aclose()

    def hold(self, response: Any, held: Held) -> bool:
        if response.is_closed:
            return False
        response.stream = _stream_type(self._library, _HeldStream)(response.stream)
        response.stream.held = held
        return True

    def is_about_the_request(self, error: Exception) -> bool:
        try:
            return getattr(error, "request", None) is self.request
        except RuntimeError:  # the property of an error that has no request
            return False


class Mixin:
    _library: Any
    _is_blocking: ClassVar[bool]

    def __init__(
        self, *, policy: Policies = None, idempotent: Idempotent = False, **options: Any
    ) -> None:
        self._bide = Settings(policy, idempotent, blocking=self._is_blocking)
        super().__init__(**options)

    # Here and below, type checkers are left to see the client's own signatures.
    if not TYPE_CHECKING:

        def build_request(self, method, url, **options):
            # Only here is it public whether a body is a file that can be rewound.
            request = super().build_request(method, url, **options)
            if type(request.stream) is not self._library.ByteStream:
                source = (options.get("content"), options.get("files"))
                request.extensions[_BODY] = (request.stream, *source)
            return request


class BlockingMixin(Mixin):
    _is_blocking = True

    if not TYPE_CHECKING:

        def send(self, request, **options):
            return run_blocking(_Exchange(self, super().send, request, options).run())


class AsyncMixin(Mixin):
    _is_blocking = False

    if not TYPE_CHECKING:

        async def send(self, request, **options):
            return await _Exchange(self, super().send, request, options).run()
