"""What differs between the clients: how to send one request, and how to get at a response.

The methods that do I/O are coroutines for the blocking clients too, where they never suspend.
"""

import re
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from ._origins import Address
from ._settings import Settings

if TYPE_CHECKING:
    from ._body import Body

# For each file in a body, the call that takes it back to where it was. None if there is no way.
Rewinds: TypeAlias = list[Callable[[], object]] | None
# Tells the guards how a stream ended. What it returns, if anything, is still to be awaited.
Release: TypeAlias = Callable[[BaseException | None], Awaitable[None] | None]

# The name of a header, or of a parameter in the query.
_CREDENTIAL = re.compile(
    r"(?:^authorization|(?:api|subscription)[-_]?key|(?:access|api|auth|private)[-_]token)$", re.I
)


class Reader(Protocol):
    """The body of one response, as it arrives. A blocking one caps its timeout for each read."""

    is_blocking: bool

    async def read(self) -> bytes | None:
        """Return what has arrived, or None at the end. It raises the client's own errors."""

    async def close(self) -> None: ...


class Adapter:
    """One request of one client, through all its attempts. To a limiter it is the call's route."""

    # For a request that follows a redirect, the origin to go to. A pool must not choose another.
    redirected_to: Address | None = None
    _credential: str | None = None
    may_stream = True  # whether the response may be returned with its body open

    def __init__(self, settings: Settings, request: Any, rewinds: Rewinds) -> None:
        self.settings = settings
        self.request = request
        self.rewinds = rewinds
        self.tries = 0
        # Auth, hooks and middlewares change a request as it is sent.
        self.unsent = vars(request) | {"headers": request.headers.copy()}

    # The request.

    def address(self) -> Address:
        raise NotImplementedError

    @property
    def path(self) -> str:
        path: str = self.unsent["url"].path
        return path

    @property
    def credential(self) -> str:
        """Whatever tells the server whose quota the request is charged to."""
        if self._credential is None:
            self._credential = "\n".join(self.credentials())
        return self._credential

    def credentials(self) -> list[str]:
        pairs = list(self.unsent["headers"].items())
        if query := str(self.unsent["url"]).partition("?")[2]:
            pairs += [part.partition("=")[::2] for part in query.split("&")]
        return [str(value) for name, value in pairs if _CREDENTIAL.search(name)]

    def copy(self) -> Any:
        """A new request, as this one was before it was first sent."""
        request = object.__new__(type(self.request))
        vars(request).update(self.unsent, headers=self.unsent["headers"].copy())
        return request

    def move(self, request: Any, address: Address) -> None:
        """Point a copy at another origin, with that origin's `Host` unless the caller set one."""
        raise NotImplementedError

    def jar_cookies(self, request: Any) -> str:
        """The `Cookie` header that the client's jar now gives for the request's URL."""
        raise NotImplementedError

    def is_body_untouched(self) -> bool:
        """Whether a body that can be read once is whole, after an attempt that sent nothing."""
        return True

    async def send(self, request: Any, is_capped: bool) -> Any:
        """Send the request or a copy, and return the response.

        If `is_capped`, a blocking client caps its own timeouts until the response is returned.
        """
        raise NotImplementedError

    # Errors.

    def was_never_sent(self, request: Any, error: Exception) -> bool:
        """Whether `error` proves that no byte of `request` left in this attempt.

        Its type is no proof. It may be that of a redirect, or of a request that the body, a hook or
        a middleware made, so the proof is where in the client it was raised.
        """
        raise NotImplementedError

    def is_answer_in(self, request: Any, error: Exception) -> bool:
        """Whether `error`, from a hook, carries the response to `request` and not to another."""
        response = getattr(error, "response", None)
        return getattr(response, "request", None) is request

    def is_first_answer(self, request: Any, response: Any) -> bool:
        """Whether `response` answers `request`, and the server had not handled that before."""
        return is_first_sending(request, response.request, response.history)

    def finished(self, response: Any, error: Exception | None) -> None:
        """Hear of the response or the error that the client is about to get."""

    def is_final(self, error: Exception) -> bool:
        """Whether the client itself allows no further attempt."""
        return False

    def is_local(self, error: Exception) -> bool:
        """Whether `error` tells nothing new about the server, though its type suggests so."""
        return False

    def status_error(self, response: Any) -> Exception:
        """The error that the client's `raise_for_status` would raise, with `.response`."""
        raise NotImplementedError

    def read_error(self, message: str) -> Exception:
        """The client's error for a body that ended early."""
        raise NotImplementedError

    # The response.

    def status(self, response: Any) -> int:
        status: int = response.status_code
        return status

    def quota_headers(self, response: Any) -> Any:
        """The response's headers. They may be left out if they plainly tell of no quota."""
        return response.headers

    def is_open(self, response: Any) -> bool:
        """Whether some of the body is still to arrive."""
        raise NotImplementedError

    def is_unread(self, response: Any) -> bool:
        """Whether some of the body is yet to be taken from the response's stream."""
        return self.is_open(response)

    def shares_connection(self, response: Any) -> bool:
        """Whether other requests can use the connection while this body is open."""
        return False

    def wants_whole(self, response: Any) -> bool:
        """Whether the body is to be read inside the attempt."""
        return not self.may_stream

    def reader(self, response: Any, *, decode: bool = False) -> Reader:
        """Take over an open response's body."""
        raise NotImplementedError

    def set_body(self, response: Any, body: bytes) -> None:
        """Give a closed response its whole, decoded body."""
        response._content = body  # httpx and requests have no public way

    def attach(self, response: Any, body: "Body") -> None:
        """Have the caller's reads of `response` served by `body`."""
        raise NotImplementedError

    def watch(self, response: Any, release: Release) -> bool:
        """Arrange to call `release` when a stream ends, if that can be done without `attach`."""
        return False

    def offer_restart(self, response: Any, restart: Callable[[Exception], Awaitable[Any]]) -> None:
        """Where the caller may yet read a stream whole, have a cut call `restart` for another."""

    async def close(self, response: Any) -> None:
        response.close()


def is_same_request(one: Any, other: Any) -> bool:
    """Auth may copy a request, and add to its query."""
    return one is other or (
        one.method == other.method and str(one.url).split("?")[0] == str(other.url).split("?")[0]
    )


def is_first_sending(request: Any, sent: Any, history: list[Any]) -> bool:
    """Whether `sent` is `request`, and no earlier response to that was more than a challenge."""
    return is_same_request(request, sent) and all(
        earlier.status_code in (401, 407) or not is_same_request(request, earlier.request)
        for earlier in history
    )


def is_seekable(file: Any) -> bool:
    try:
        return not hasattr(file, "__aiter__") and bool(file.seekable())
    except (AttributeError, OSError, ValueError):
        return False


def rewinds_for(body: Any) -> Rewinds:
    """How to send `body` again, as httpx and requests take it."""
    if body is None or isinstance(body, bytes | str | bytearray | memoryview | list | tuple):
        return []
    if not is_seekable(body):
        return None
    try:
        start = body.tell()
    except OSError:  # a text file that is being iterated over
        return None
    return [lambda: body.seek(start)]
