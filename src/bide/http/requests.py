"""A drop-in requests session that sends every request under a policy."""

import contextlib
import copy
import functools
import http.client
import io
import operator
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from .._runtime import run_blocking
from .._runtime.context import time_left
from ._adapter import Adapter, Release, rewinds_for
from ._body import Body
from ._faults import frames_of, wrapped
from ._fetch import Fetch
from ._origins import Address, origin_of
from ._requests_auth import Signer
from ._settings import Idempotent, Policies, Pools, Settings
from ._time import capped

__all__ = ["Session"]

_BLOCK = 2**16  # bytes
# `raw.connection.sock` is None if the server has said that it will close the connection.
_socket_of = operator.attrgetter("_fp.fp.raw._sock")


class Session(requests.Session):
    """A `requests.Session` that retries, paces itself and stops calling a dead origin.

    Args:
        policy: One policy for all origins, or a function or `Keyed` from origin to policy. By
            default each origin gets a `bide.http.policy()`.
        idempotent: Which other requests are safe to repeat: all, or those that a function accepts.
        pool: A `bide.Pool` of origins. A request to any of them goes to the one that it chooses.
    """

    __attrs__ = [*requests.Session.__attrs__, "_bide"]  # noqa: RUF012 (what is copied and pickled)

    def __init__(
        self, *, policy: Policies = None, idempotent: Idempotent = False, pool: Pools = None
    ) -> None:
        self._bide = Settings(policy, idempotent, pool, blocking=True)
        super().__init__()

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        """Prepare a request, and remember its auth, which is to sign each attempt anew."""
        auth: Any = request.auth or self.auth
        if callable(auth):
            request = copy.copy(request)
            request.auth = Signer(auth)
        return super().prepare_request(request)

    def rebuild_auth(self, prepared_request: Any, response: requests.Response) -> None:
        """Prepare the auth of a request that follows a redirect."""
        super().rebuild_auth(prepared_request, response)  # type: ignore[no-untyped-call,unused-ignore]
        prepared_request.bide_is_redirect = True
        before: Any = response.request
        if _address(before.url) == _address(prepared_request.url):
            prepared_request.bide_signer = _signer(before)

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        """Send a prepared request under its origin's policy, and each redirect under its own."""
        if isinstance(request, requests.Request):
            return super().send(request, **options)  # which explains the mistake
        # A session follows redirects by calling `send`. From inside an attempt, that would
        # multiply the retries and wait for the bulkhead slot that it already holds.
        follow = options.pop("allow_redirects", True)
        options = {"stream": self.stream, "verify": self.verify, "cert": self.cert} | options
        adapter = _Adapter(self, self._bide, super().send, request, options)
        response: requests.Response = run_blocking(Fetch(adapter).run())
        if follow and response.next is not None:
            if "proxies" not in options:
                resolve: Any = requests.utils.resolve_proxies
                options["proxies"] = resolve(request, self.proxies, self.trust_env)
            history = [response, *self.resolve_redirects(response, adapter.sent, **options)]
            response = history.pop()
            response.history = history
        return response


def _signer(request: object) -> Signer | None:
    return getattr(request, "bide_signer", None)


def _own_error(error: Exception) -> Exception:
    """The error that requests makes of urllib3's, when it reads a body."""
    if isinstance(error, urllib3.exceptions.ProtocolError):
        return requests.exceptions.ChunkedEncodingError(error)
    if isinstance(error, urllib3.exceptions.DecodeError):
        return requests.exceptions.ContentDecodingError(error)
    if isinstance(error, urllib3.exceptions.SSLError):
        return requests.exceptions.SSLError(error)
    return requests.ConnectionError(error)


def _set_timeout(raw: Any, timeout: float | None) -> None:
    with contextlib.suppress(AttributeError):  # the body has ended, or comes from no socket
        _socket_of(raw).settimeout(timeout)


class _Reader:
    is_blocking = True

    def __init__(self, raw: Any, decode: bool, timeout: float | None) -> None:
        self._raw = raw
        self._timeout = self._capped = timeout
        # While it decodes, urllib3 holds back a short block, which a cut would then lose.
        decode = decode and "Content-Encoding" in raw.headers
        self._chunks: Iterator[bytes]
        # Only `read1` returns as soon as it has anything. It is new in urllib3 2.2, and would
        # bypass an adapter that wraps the file, as CacheControl's does.
        if hasattr(raw, "read1") and isinstance(vars(raw).get("_fp"), http.client.HTTPResponse):
            self._chunks = iter(lambda: raw.read1(_BLOCK, decode_content=decode) or None, None)
        else:
            self._chunks = raw.stream(2**14 if time_left() is None else 128, decode_content=decode)

    async def read(self) -> bytes | None:
        if (timeout := capped(self._timeout)) != self._capped:
            self._capped = timeout
            _set_timeout(self._raw, timeout)
        try:
            return next(self._chunks, None)
        except urllib3.exceptions.HTTPError as error:
            raise _own_error(error) from error

    async def close(self) -> None:
        self._raw.close()  # which spares a connection that the body's end has given back
        self._raw.release_conn()


class _BodyFile:
    """As much of a file as urllib3 needs."""

    closed = False

    def __init__(self, body: Body) -> None:
        self._body = body
        self._chunk = io.BytesIO()

    def read1(self, size: int = -1) -> bytes:
        if data := self._chunk.read(size):
            return data
        try:
            self._chunk = io.BytesIO(run_blocking(self._body.read()) or b"")
        except requests.RequestException as error:
            raise _urllib3_error(error)  # noqa: B904 (it has its own cause)
        return self._chunk.read(size)

    def read(self, size: int = -1) -> bytes:
        parts = []
        while size and (part := self.read1(size)):
            parts.append(part)
            size -= len(part) if size > 0 else 0
        return b"".join(parts)

    def close(self) -> None:
        self.closed = True
        run_blocking(self._body.close())


def _urllib3_error(error: Exception) -> Exception:
    """Undo `_own_error`, which `iter_content` will do again."""
    if isinstance(error.__cause__, urllib3.exceptions.HTTPError):
        return error.__cause__
    broken = urllib3.exceptions.ProtocolError(str(error), error)
    broken.__cause__ = error
    return broken


class _Raw(urllib3.HTTPResponse):
    """A `response.raw` that reads from a `Body`."""

    def __init__(self, raw: Any, body: Body, method: str) -> None:
        self.body = body
        self._file = _BodyFile(body)
        super().__init__(
            self._file,  # type: ignore[arg-type]
            raw.headers,
            raw.status,
            raw.version,
            reason=raw.reason,
            preload_content=False,
            decode_content=False,
            request_method=method,
        )

    def stream(self, amt: int | None = 2**16, decode_content: bool | None = None) -> Any:
        """A chunked body is handed on as it arrives, as urllib3 does from a socket."""
        if self.chunked or amt is None:
            if hasattr(self, "read1"):
                return iter(lambda: self.read1(amt or _BLOCK, decode_content) or None, None)
            vars(self._file)["read"] = self._file.read1  # before urllib3 2.2
        return super().stream(amt or _BLOCK, decode_content)

    def _error_catcher(self) -> Any:
        """The body's errors are urllib3's already, but for that of a deadline."""
        return contextlib.nullcontext()

    def __del__(self) -> None:
        """Do not close it: the collector must not call a shared guard's server."""


class _Adapter(Adapter):
    def __init__(
        self,
        session: Session,
        settings: Settings,
        send: Callable[..., Any],
        request: Any,
        options: dict[str, Any],
    ) -> None:
        super().__init__(settings, request, rewinds_for(request.body))
        self.sent = request  # the latest
        self._session = session
        self._send = send
        self._options = options
        self.may_stream = options["stream"]
        if hasattr(request, "bide_is_redirect"):
            self.redirected_to = self.address()

    def address(self) -> Address:
        return _address(self.unsent["url"])

    @property
    def path(self) -> str:
        path: str = urlsplit(self.unsent["url"]).path
        return path

    def copy(self) -> Any:
        request = super().copy()
        if (signer := _signer(request)) and not signer.undo(request):
            request.bide_signer = None
        return request

    def move(self, request: Any, address: Address) -> None:
        url = urlsplit(request.url)
        request.url = origin_of(address) + url._replace(scheme="", netloc="").geturl()

    def jar_cookies(self, request: Any) -> str:
        header_for: Any = requests.cookies.get_cookie_header
        return header_for(self._session.cookies, requests.Request("GET", request.url)) or ""

    def _timeouts(self) -> tuple[Any, Any]:
        """The caller's timeouts to connect and to read."""
        timeout = self._options.get("timeout")
        if isinstance(timeout, urllib3.Timeout):
            (timeout := timeout.clone()).start_connect()
            both = timeout.connect_timeout, timeout.read_timeout
            connect, read = (each if isinstance(each, int | float) else None for each in both)
            return connect, read
        return timeout if isinstance(timeout, tuple) else (timeout, timeout)

    async def send(self, request: Any, is_capped: bool) -> Any:
        if request is not self.request and (signer := _signer(request)):
            signer.redo(request)
        self.sent = request
        options = self._options | {"stream": True, "allow_redirects": False}
        if is_capped:
            connect, read = self._timeouts()
            options["timeout"] = urllib3.Timeout(capped(None), connect, read)
        try:
            response = self._send(request, **options)
        except requests.HTTPError as error:  # from a hook, which leaves the response open
            if error.response is not None and not self.may_stream:
                with contextlib.suppress(requests.RequestException):
                    error.response.content  # noqa: B018
            raise
        if is_capped:
            _set_timeout(response.raw, read)
        if response.is_redirect and response.request is not None:  # Digest sends a copy
            response.request.bide_signer = _signer(request)
        if self.is_open(response):
            response.raw.enforce_content_length = True  # urllib3 1.26 would take a cut for the end
        elif not self.may_stream:
            response.content  # noqa: B018 (that of a mounted adapter)
        return response

    def was_never_sent(self, request: Any, error: Exception) -> bool:
        if getattr(error, "request", None) is not request:
            return False
        if any(frame.f_code.co_name == "dispatch_hook" for frame in frames_of(error)):
            return False  # a hook sent it again, once it had been answered
        # urllib3 connects before it takes anything from the body. If the body made a request of its
        # own, its code stands between this request's connection and the one that failed.
        for link in wrapped(error):
            has_connection = False
            for frame in frames_of(link):
                module = frame.f_globals.get("__name__")
                if module == "urllib3.connection" and frame.f_code.co_name == "connect":
                    return True
                if module in ("urllib3.connection", "http.client"):
                    has_connection = True
                elif has_connection:
                    return False
        return False

    def status_error(self, response: Any) -> Exception:
        return requests.HTTPError(f"status {response.status_code}", response=response)

    def read_error(self, message: str) -> Exception:
        return requests.exceptions.ChunkedEncodingError(message)

    def is_open(self, response: Any) -> bool:
        raw = response.raw
        if isinstance(raw, _Raw):
            return raw.body.is_open
        return isinstance(raw, urllib3.HTTPResponse) and raw.connection is not None

    def reader(self, response: Any, *, decode: bool = False) -> Any:
        return _Reader(response.raw, decode, self._timeouts()[1])

    def set_body(self, response: Any, body: bytes) -> None:
        super().set_body(response, body)
        response.content  # noqa: B018 (it marks the body as read)

    def attach(self, response: Any, body: Body) -> None:
        response.raw = _Raw(response.raw, body, self.request.method)

    def watch(self, response: Any, release: Release) -> bool:
        """Some libraries reach into `raw` for its socket, so it stays urllib3's own."""
        if isinstance(response.raw, _Raw):
            return False
        # A cycle would keep the slot of a response that is dropped without being closed.
        release_conn = weakref.WeakMethod(response.raw.release_conn)
        handled_before = id(sys.exception())

        async def end(error: BaseException | None) -> None:
            if pending := release(error):
                await pending

        def on_release() -> None:
            """Called at the end of the body, on `close`, and while a failed read is raising."""
            if original := release_conn():
                original()
            error = None if id(sys.exception()) == handled_before else sys.exception()
            if isinstance(error, urllib3.exceptions.HTTPError):
                error = _own_error(error)
            elif not isinstance(error, KeyboardInterrupt):
                error = None
            run_blocking(end(error))

        response.raw.release_conn = on_release
        return True


def _address(url: str) -> Address:
    try:
        return _parse_address(*url.split("/", 3)[:3])
    except ValueError as error:  # a redirect can name any port
        raise requests.exceptions.InvalidURL(error) from error


@functools.lru_cache(maxsize=128)
def _parse_address(*before_path: str) -> Address:
    url = urlsplit("/".join(before_path))
    return url.scheme, url.hostname or "", url.port
