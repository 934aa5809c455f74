"""A drop-in requests session that sends every request under a policy."""

import contextlib
import functools
import io
import sys
import weakref
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

import requests
import urllib3

from .._run.hooks import Held
from .._runtime import run_blocking
from ._exchange import DROPPED, READ_AHEAD, Exchange, rewinds_for
from ._origins import Address, Idempotent, Policies, Settings

__all__ = ["Session"]


class Session(requests.Session):
    """A `requests.Session` that retries, paces itself and stops calling a dead origin.

    Args:
        policy: One policy for all origins, or a function or `Keyed` from origin to policy. By
            default each origin gets a `bide.http.policy()`.
        idempotent: Which other requests are safe to repeat: all, or those that a function accepts.
    """

    __attrs__ = [*requests.Session.__attrs__, "_bide"]  # noqa: RUF012 (what is copied and pickled)

    def __init__(self, *, policy: Policies = None, idempotent: Idempotent = False) -> None:
        self._bide = Settings(policy, idempotent, blocking=True)
        super().__init__()

    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        """Send a prepared request under its origin's policy, and each redirect under its own."""
        if isinstance(request, requests.Request):
            return super().send(request, **options)  # which explains the mistake
        # A session follows redirects by calling `send`. From inside an attempt, that would
        # multiply the retries and wait for the bulkhead slot that it already holds.
        follow = options.pop("allow_redirects", True)
        options = {"stream": self.stream, "verify": self.verify, "cert": self.cert} | options
        exchange = _Exchange(self._bide, super().send, request, options)
        response: requests.Response = run_blocking(exchange.run())
        if follow and response.next is not None:
            if "proxies" not in options:
                resolve: Any = requests.utils.resolve_proxies
                options["proxies"] = resolve(request, self.proxies, self.trust_env)
            history = [response, *self.resolve_redirects(response, request, **options)]
            response = history.pop()
            response.history = history
        return response


class _Dropped(io.BytesIO):
    def read(self, size: int | None = -1, /) -> bytes:
        raise OSError(DROPPED)

    read1 = read


def _own_error(error: Exception) -> Exception:
    """The error that requests makes of urllib3's, when it reads a body."""
    if isinstance(error, urllib3.exceptions.ProtocolError):
        return requests.exceptions.ChunkedEncodingError(error)
    return requests.ConnectionError(error)


class _Exchange(Exchange):
    def __init__(
        self, settings: Settings, send: Callable[..., Any], request: Any, options: dict[str, Any]
    ) -> None:
        self._send = send
        self._options = options
        self.settings = settings
        self.request = request
        self.rewinds = rewinds_for(request.body)
        self.is_streamed = options["stream"]

    def address(self) -> Address:
        try:
            return _address(*self.request.url.split("/", 3)[:3])
        except ValueError as error:  # a redirect can name any port
            raise requests.exceptions.InvalidURL(error, request=self.request) from error

    async def send(self) -> Any:
        try:
            return self._send(self.request, allow_redirects=False, **self._options)
        except requests.HTTPError as error:  # from a hook, which leaves the response open
            if error.response is not None:
                with contextlib.suppress(requests.RequestException):
                    await self.buffer(error.response)
            raise

    def status_error(self, response: Any) -> Exception:
        return requests.HTTPError(f"status {response.status_code}", response=response)

    async def buffer(self, response: Any) -> None:
        raw = response.raw
        if not _is_open(raw):
            return
        body = bytearray()
        try:
            for chunk in raw.stream(decode_content=False):
                body += chunk
                if len(body) > READ_AHEAD:
                    break
        except urllib3.exceptions.HTTPError as error:
            raise _own_error(error) from error
        finally:
            response.close()
        response.raw = urllib3.HTTPResponse(
            io.BytesIO(body) if len(body) <= READ_AHEAD else _Dropped(),
            raw.headers,
            raw.status,
            raw.version,
            reason=raw.reason,
            preload_content=False,
            decode_content=False,
            request_method=self.request.method,
        )

    def hold(self, response: Any, held: Held) -> bool:
        if not _is_open(response.raw):
            return False
        # A cycle would keep the slot of a response that is dropped without being closed.
        release_conn = weakref.WeakMethod(response.raw.release_conn)
        handled_before = id(sys.exception())

        def release() -> None:
            """Called at the end of the body, on `close`, and while a failed read is raising."""
            if original := release_conn():
                original()
            error = None if id(sys.exception()) == handled_before else sys.exception()
            if isinstance(error, urllib3.exceptions.HTTPError):
                error = _own_error(error)
            elif not isinstance(error, KeyboardInterrupt):
                error = None
            run_blocking(held.release(error))

        response.raw.release_conn = release
        return True

    def is_about_the_request(self, error: Exception) -> bool:
        # A hook or an auth handler may have made requests of its own, once this one was answered.
        return getattr(error, "request", None) is self.request


@functools.lru_cache(maxsize=128)
def _address(*before_path: str) -> Address:
    url = urlsplit("/".join(before_path))
    return url.scheme, url.hostname, url.port


def _is_open(raw: object) -> bool:
    return isinstance(raw, urllib3.HTTPResponse) and raw.connection is not None
