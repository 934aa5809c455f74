"""An aiohttp client middleware that sends every request under a policy."""

import asyncio
import sys
import traceback
from collections.abc import Awaitable
from contextvars import ContextVar
from typing import Any

import aiohttp
from aiohttp.base_protocol import BaseProtocol

from .._args import flag
from .._errors import BideError
from .._run.hooks import Held
from .._runtime import run_blocking
from ._exchange import DROPPED, READ_AHEAD, Exchange, Rewinds
from ._faults import wrapped
from ._origins import Address, Idempotent, Policies, Settings

__all__ = ["middleware"]

# After these errors a session sends an idempotent request through its middlewares once more.
_RESENT_BY_SESSION = (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError)
_given_up: ContextVar[tuple[object, Exception] | None] = ContextVar("bide.aiohttp", default=None)
_releases: set[asyncio.Task[None]] = set()  # a loop refers to its tasks only weakly


def middleware(
    *, policy: Policies = None, idempotent: Idempotent = False, stream: bool | None = None
) -> aiohttp.ClientMiddlewareType:
    """Make a middleware that retries, paces requests and stops calling a dead origin.

    Args:
        policy: One policy for all origins, or a function or `Keyed` from origin to policy. By
            default each origin gets a `bide.http.policy()`.
        idempotent: Which other requests are safe to repeat: all, or those that a function accepts.
        stream: If False, every body is read inside the attempt, so that one cut short is retried.
            If True, none is. By default, only an uncompressed one that declares up to 4 MiB.
    """
    settings = Settings(policy, idempotent, blocking=False)
    if stream is not None:
        flag("stream", stream)

    def under_policy(
        request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> Awaitable[aiohttp.ClientResponse]:
        return _Exchange(settings, handler, request, stream).run()

    return under_policy


def _rewinds(body: Any) -> Rewinds:
    """A payload's own `consumed` is still false when a generator has been read halfway."""
    if isinstance(body, bytes | aiohttp.BytesPayload):
        return []
    if isinstance(body, aiohttp.MultipartWriter):
        can_repeat = all(_rewinds(part) is not None for part, *_ in body)
    else:
        can_repeat = isinstance(body, aiohttp.IOBasePayload) and body.size is not None
    return [lambda: None] if can_repeat else None  # a payload rewinds its file itself


class _Exchange(Exchange):
    is_streamed = True

    def __init__(
        self,
        settings: Settings,
        handler: aiohttp.ClientHandlerType,
        request: aiohttp.ClientRequest,
        stream: bool | None,
    ) -> None:
        self._handler = handler
        self._stream = stream
        self.settings = settings
        self.request = request
        self.rewinds = _rewinds(request.body)
        if (given_up := _given_up.get()) is not None:
            _given_up.set(None)
            if given_up[0] is self._call():
                raise given_up[1]  # rather than start again, or send the rest of a generator

    def _call(self) -> object:
        """What identifies one `session.request()`. Nothing public does."""
        return getattr(self.request, "_timer", self)

    def failed(self, error: Exception) -> None:
        if (self._tries > 1 or self.rewinds is None) and isinstance(error, _RESENT_BY_SESSION):
            _given_up.set((self._call(), error))

    def address(self) -> Address:
        url = self.request.url
        return url.scheme, url.raw_host, url.port

    async def send(self) -> Any:
        response = await self._handler(self.request)
        if not response.content.is_eof() and self._reads_ahead(response):
            await self.buffer(response)
        return response

    def _reads_ahead(self, response: aiohttp.ClientResponse) -> bool:
        if self._stream is not None:
            return not self._stream
        length = response.content_length
        is_plain = "Content-Encoding" not in response.headers
        return is_plain and length is not None and length <= READ_AHEAD

    def status(self, response: Any) -> int:
        status: int = response.status
        return status

    def status_error(self, response: Any) -> Exception:
        error = aiohttp.ClientResponseError(
            response.request_info,
            response.history,
            status=response.status,
            message=response.reason or "",
            headers=response.headers,
        )
        vars(error)["response"] = response
        return error

    async def buffer(self, response: Any) -> None:
        # Not `response.read()`, after which `response.content` would be silently empty.
        if response.content.is_eof():
            return
        body = bytearray()
        try:
            while chunk := await response.content.readany():
                body += chunk
                if len(body) > READ_AHEAD and self._stream is not False:
                    response.content.set_exception(aiohttp.ClientPayloadError(DROPPED))
                    response.close()
                    return
        except BaseException:
            response.close()
            raise
        loop = asyncio.get_running_loop()
        content = aiohttp.StreamReader(_Unconnected(loop), len(body) + 1, loop=loop)
        content.feed_data(bytes(body))
        content.feed_eof()
        response.content = content

    def hold(self, response: Any, held: Held) -> bool:
        content = response.content
        if content.is_eof() or response.connection is None:
            return False
        loop = asyncio.get_running_loop()

        def release() -> None:
            releasing = held.release(_outcome(content))
            if held.is_remote:
                _releases.add(task := loop.create_task(releasing))
                task.add_done_callback(_releases.discard)
            else:
                run_blocking(releasing)

        response.connection.add_callback(release)
        return True

    def may_retry(self, error: Exception) -> bool:
        # A bare TimeoutError is the session's total timeout, which covers all the attempts.
        is_specific = isinstance(error, aiohttp.ClientError | BideError)
        return (is_specific or not isinstance(error, TimeoutError)) and super().may_retry(error)

    def is_local(self, error: Exception) -> bool:
        # One error stands for a full pool and for a silent server; only where it arose differs.
        return isinstance(error, aiohttp.ConnectionTimeoutError) and any(
            frame.f_code.co_name == "_wait_for_available_connection"
            for link in wrapped(error)
            for frame, _ in traceback.walk_tb(link.__traceback__)
        )


class _Unconnected(BaseProtocol):
    """For a reader that already has all its data, and so has no flow to control."""

    def pause_reading(self, *args: Any, **kwargs: Any) -> None:
        pass

    resume_reading = pause_reading


def _outcome(content: aiohttp.StreamReader) -> BaseException | None:
    """How a stream ended, as its connection is let go."""
    error = content.exception()
    if content.is_eof():
        return None
    if error is not None and type(error) is not aiohttp.ClientConnectionError:
        return error
    # Its reader closed it: in a cancellation or a timeout, or else having read enough.
    interrupted = isinstance(sys.exception(), asyncio.CancelledError | TimeoutError)
    return asyncio.CancelledError() if interrupted else None
