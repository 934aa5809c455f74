"""An aiohttp client middleware that sends every request under a policy."""

import asyncio
import functools
import sys
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import aiohttp
import yarl
from aiohttp.base_protocol import BaseProtocol

from .._args import flag
from .._errors import BideError
from .._runtime import run_blocking
from ._adapter import Adapter, Release, Rewinds, is_same_request
from ._body import Body
from ._exchange import READ_AHEAD
from ._faults import frames_of, wrapped
from ._fetch import Fetch
from ._origins import Address
from ._settings import Idempotent, Policies, Pools, Settings

__all__ = ["middleware"]

# After these errors a session sends an idempotent request through its middlewares once more.
_RESENT_BY_SESSION = (aiohttp.ClientOSError, aiohttp.ServerDisconnectedError)
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
# What the latest pass through the middleware left for the next pass of the same call: the error
# that it gave up on, or the response that redirects.
_handed_on: ContextVar[tuple[object, Exception | Address | None] | None]
_handed_on = ContextVar("bide.aiohttp", default=None)
_releases: set[asyncio.Future[None]] = set()  # a loop refers to its tasks only weakly


def middleware(
    *,
    policy: Policies = None,
    idempotent: Idempotent = False,
    pool: Pools = None,
    stream: bool | None = None,
) -> aiohttp.ClientMiddlewareType:
    """Make a middleware that retries, paces requests and stops calling a dead origin.

    Args:
        policy: One policy for all origins, or a function or `Keyed` from origin to policy. By
            default each origin gets a `bide.http.policy()`.
        idempotent: Which other requests are safe to repeat: all, or those that a function accepts.
        pool: A `bide.Pool` of origins. A request to any of them goes to the one that it chooses.
        stream: If False, every body is read inside the attempt. If True, none is. By default, only
            an uncompressed one that declares up to 4 MiB.
    """
    settings = Settings(policy, idempotent, pool, blocking=False)
    if stream is not None:
        flag("stream", stream)

    def under_policy(
        request: aiohttp.ClientRequest, handler: aiohttp.ClientHandlerType
    ) -> Awaitable[aiohttp.ClientResponse]:
        return Fetch(_Adapter(settings, handler, request, stream)).run()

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


def _address(url: yarl.URL) -> Address:
    return url.scheme, url.raw_host or "", url.port


def _in_background(pending: Awaitable[None] | None) -> None:
    if pending is not None:
        _releases.add(task := asyncio.ensure_future(pending))
        task.add_done_callback(_releases.discard)


class _Reader:
    is_blocking = False

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self._content = response.content
        self._response = response

    async def read(self) -> bytes | None:
        content = self._content
        if (error := content.exception()) is not None:
            content.set_exception(None)  # type: ignore[arg-type]
            try:
                if arrived := content.read_nowait():  # before the cut, which would hide it
                    return arrived
            finally:
                content.set_exception(error)
        return await content.readany() or None

    async def close(self) -> None:
        response = self._response
        if response.content is self._content:
            response.close()
        elif response.connection is not None and not self._content.is_eof():
            # Closing the response would end its new content too.
            self._content.set_exception(aiohttp.ClientConnectionError("Connection closed"))
            response.connection.close()


class _Unconnected(BaseProtocol):
    """For a reader that has no flow to control."""

    connected = True

    def pause_reading(self, *args: Any, **kwargs: Any) -> None:
        pass

    resume_reading = pause_reading


class _Content(aiohttp.StreamReader):
    """A `response.content` that asks a `Body` for more whenever it would wait for the socket."""

    def __init__(self, body: Body, limit: int, timer: Any, on_end: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(_Unconnected(loop), limit, timer=timer, loop=loop)
        self.body = body
        self._on_end = on_end

    async def _wait(self, func_name: str) -> None:
        try:
            with self._timer:
                chunk = await self.body.read()
        except Exception as error:
            self.set_exception(error)
            raise
        if (closed := self.exception()) is not None:
            raise closed
        if chunk is None:
            self.feed_eof()
            self._on_end()
        else:
            self.feed_data(chunk)

    async def wait_eof(self) -> None:
        while not self.is_eof():
            await self._wait("wait_eof")

    def set_exception(self, *args: Any, **kwargs: Any) -> None:
        """This is also how it hears that the response was closed."""
        super().set_exception(*args, **kwargs)
        _in_background(run_blocking(self.body.start_closing(_outcome(self))))
        self._on_end()


class _Adapter(Adapter):
    def __init__(
        self,
        settings: Settings,
        handler: aiohttp.ClientHandlerType,
        request: aiohttp.ClientRequest,
        stream: bool | None,
    ) -> None:
        super().__init__(settings, request, _rewinds(request.body))
        self._handler = handler
        self._stream = stream
        self._sent = request
        self._body = request.body
        # The session's total timeout. It is also all that identifies one `session.request()`.
        self._timer = vars(request)["_timer"]
        self._on_release: list[Callable[[], None]] = []
        self._is_reading_whole = False
        if (handed_on := _handed_on.get()) is not None:
            _handed_on.set(None)
            call, previous = handed_on
            if call is self._timer:
                if isinstance(previous, Exception):
                    raise previous  # rather than start again, or send the rest of a generator
                self.redirected_to = previous or self.address()

    def finished(self, response: Any, error: Exception | None) -> None:
        if error is not None:
            if (self.tries > 1 or self.rewinds is None) and isinstance(error, _RESENT_BY_SESSION):
                _handed_on.set((self._timer, error))
        elif hasattr(response, "__notes__"):
            response.raise_for_status = functools.partial(_raise_with_notes, response)
        elif response.status in _REDIRECTS:
            # The session joins a relative location to the URL that it asked for, not the pool's.
            is_relative = "//" not in response.headers.get("Location", "").split("?")[0][:8]
            _handed_on.set((self._timer, _address(response.url) if is_relative else None))

    def address(self) -> Address:
        return _address(self.unsent["url"])

    def copy(self) -> Any:
        request = super().copy()
        request.update_expect_continue()  # it waits on a future, which works once
        return request

    def move(self, request: Any, address: Address) -> None:
        before = request.url
        url = before.with_scheme(address[0]).with_host(address[1]).with_port(address[2])
        request.url = request.original_url = url
        if request.headers.get("Host") == before.host_port_subcomponent:
            request.headers["Host"] = url.host_port_subcomponent

    def jar_cookies(self, request: Any) -> str:
        cookies = request.session.cookie_jar.filter_cookies(request.url)
        return "; ".join(f"{name}={morsel.coded_value}" for name, morsel in cookies.items())

    async def send(self, request: Any, is_capped: bool) -> Any:
        if self.rewinds and self._sent is not request:
            await self._sent.close()  # the task that was writing the file must have stopped
        self._sent = request
        try:
            response = await self._handler(request)
        finally:
            if self.rewinds != [] and not self.is_body_untouched():
                self.rewinds = None  # a middleware has replaced the body, which closes it
        if response.status >= 400 and "Set-Cookie" in response.headers:
            # The session stores only those of the response that it gets.
            request.session.cookie_jar.update_cookies(response.cookies, response.url)
        return response

    def is_body_untouched(self) -> bool:
        return self._sent.body is self._body

    def was_never_sent(self, request: Any, error: Exception) -> bool:
        # A request gets its `response` as it is written. Where there is none, the connector must
        # still have failed on this request, since a middleware may have sent a copy.
        return request.response is None and any(
            frame.f_code.co_name == "connect" and frame.f_locals.get("req") is request
            for frame in frames_of(*wrapped(error))
        )

    def is_answer_in(self, request: Any, error: Exception) -> bool:
        response = request.response
        return (
            response is not None and getattr(error, "request_info", None) is response.request_info
        )

    def is_first_answer(self, request: Any, response: Any) -> bool:
        return is_same_request(request, response.request_info)

    def is_final(self, error: Exception) -> bool:
        # A bare TimeoutError is the session's total timeout, which covers all the attempts.
        is_specific = isinstance(error, aiohttp.ClientError | BideError)
        return (isinstance(error, TimeoutError) and not is_specific) or self.request.session.closed

    def is_local(self, error: Exception) -> bool:
        # One error stands for a full pool and for a silent server; only where it arose differs.
        return isinstance(error, aiohttp.ConnectionTimeoutError) and any(
            frame.f_code.co_name == "_wait_for_available_connection"
            for frame in frames_of(*wrapped(error))
        )

    def status(self, response: Any) -> int:
        status: int = response.status
        return status

    def status_error(self, response: Any) -> Exception:
        error = aiohttp.ClientResponseError(
            response.request_info,
            (),
            status=response.status,
            message=response.reason or "",
            headers=response.headers,
        )
        vars(error)["response"] = response
        return error

    def read_error(self, message: str) -> Exception:
        return aiohttp.ClientPayloadError(message)

    def is_open(self, response: Any) -> bool:
        content = response.content
        return content.body.is_open if isinstance(content, _Content) else not content.is_eof()

    def is_unread(self, response: Any) -> bool:
        return not response.content.at_eof()

    def wants_whole(self, response: Any) -> bool:
        if self._stream is not None:
            return not self._stream
        length = response.content_length
        is_plain = response.status < 400 and "Content-Encoding" not in response.headers
        return is_plain and length is not None and length <= READ_AHEAD

    def reader(self, response: Any, *, decode: bool = False) -> Any:
        return _Reader(response)

    def set_body(self, response: Any, body: bytes) -> None:
        # Not through `response.read()`, after which `response.content` would be silently empty.
        loop = asyncio.get_running_loop()
        content = aiohttp.StreamReader(_Unconnected(loop), len(body) + 1, loop=loop)
        content.feed_data(body)
        content.feed_eof()
        vars(response).update(content=content, _released=False)

    def attach(self, response: Any, body: Body) -> None:
        limit = response.content.get_read_buffer_limits()[0]
        response.content = _Content(body, limit, self._timer, self._end)
        self._outlast_connection(response)

    def watch(self, response: Any, release: Release) -> bool:
        content = response.content
        if isinstance(content, _Content) or response.connection is None:
            return False

        def on_release() -> None:
            _in_background(release(_outcome(content)))
            self._end()

        response.connection.add_callback(on_release)
        self._outlast_connection(response)
        return True

    def _outlast_connection(self, response: Any) -> None:
        """The session stops its total timeout when the connection ends, but the body may go on."""
        if (connection := response.connection) is not None:
            vars(connection)["add_callback"] = self._on_release.append

    def _end(self) -> None:
        while self._on_release and not self._is_reading_whole:
            self._on_release.pop()()

    def offer_restart(self, response: Any, restart: Callable[[Exception], Awaitable[Any]]) -> None:
        async def read() -> bytes:
            vars(response).pop("read", None)
            self._is_reading_whole = True
            is_unread = getattr(response.content, "_cursor", None) == 0
            try:
                body: bytes = await response.read()
            except Exception as cut:
                if not is_unread or _is_closed_by_reader(cut):
                    raise
                self._stream = False
                with self._timer:
                    again = await restart(cut)
                body = await again.read()
                vars(response).update(vars(again), _released=False)  # its headers fit its body
            finally:
                self._is_reading_whole = False
                self._end()
            return body

        response.read = read  # which `text` and `json` call


def _raise_with_notes(response: Any) -> None:
    """aiohttp's error does not lead to its response, whose note an outer policy looks for."""
    try:
        type(response).raise_for_status(response)
    except aiohttp.ClientResponseError as error:
        error.__notes__ = list(response.__notes__)
        raise


def _is_closed_by_reader(error: BaseException) -> bool:
    return type(error) is aiohttp.ClientConnectionError


def _outcome(content: aiohttp.StreamReader) -> BaseException | None:
    """How a stream ended, as its connection is let go."""
    error = content.exception()
    if content.is_eof():
        return None
    if error is not None and not _is_closed_by_reader(error):
        return error
    # Its reader closed it: in a cancellation or a timeout, or else having read enough.
    interrupted = isinstance(sys.exception(), asyncio.CancelledError | TimeoutError)
    return asyncio.CancelledError() if interrupted else None
