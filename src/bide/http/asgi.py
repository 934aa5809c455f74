"""ASGI middleware: admit inbound requests, and turn a rejection into a polite refusal."""

import math
from collections.abc import Awaitable, Callable, Hashable, MutableMapping
from http import HTTPStatus
from typing import Any, TypeAlias, TypeVar

from .._callables import callback
from .._errors import RejectedError
from .._guards.base import NEUTRAL, UNUSED, BulkheadGuard, Guard, LimiterGuard, Ticket, exit_all
from .._match import leaves
from .._patterns.keyed import Keyed
from .._runtime import async_runtime
from ._faults import wrapped

__all__ = ["Middleware"]

G = TypeVar("G", bound=Guard)
Scope: TypeAlias = MutableMapping[str, Any]
Send: TypeAlias = Callable[[Any], Awaitable[None]]


class Middleware:
    """Sheds HTTP load, and answers 503 when the application lets a `RejectedError` escape.

    Every refusal has a `Retry-After`. Each guard needs a `max_wait` or a `max_waiters`.

    Args:
        app: The ASGI application.
        limiter: A request that it refuses gets 429. With `key`, a `Keyed` of limiters.
        bulkhead: A request that it refuses gets 503. A slot is held until `app` returns.
        key: Gives the key of a request's limiter, from its ASGI scope.
    """

    def __init__(
        self,
        app: Callable[..., Awaitable[None]],
        *,
        limiter: LimiterGuard | Keyed[Any, Any] | None = None,
        bulkhead: BulkheadGuard | None = None,
        key: Callable[[Scope], Hashable] | None = None,
    ) -> None:
        if isinstance(limiter, Keyed) != (key is not None):
            raise TypeError(
                "key and a keyed limiter go together, as in "
                "limiter=bide.Keyed(lambda key: bide.TokenBucket(10, max_wait=0)), key=client_of"
            )
        if limiter is not None and not isinstance(limiter, Keyed):
            _check("limiter", limiter, LimiterGuard)
        self.app = app
        self._limiter: Any = limiter
        self._bulkhead = None if bulkhead is None else _check("bulkhead", bulkhead, BulkheadGuard)
        self._key = None if key is None else callback("key", key)

    async def __call__(self, scope: Scope, receive: Any, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        limiter = self._limiter
        if self._key is not None:
            limiter = _check("limiter", limiter[self._key(scope)], LimiterGuard)
        # The limiter is first, so that a client over its quota takes no slot from the others.
        guards = [guard for guard in (limiter, self._bulkhead) if guard is not None]
        tickets: list[Ticket] = []
        runtime = async_runtime()
        try:
            for guard in guards:
                ticket = guard._try_enter(runtime)
                tickets.append(await guard._admit(runtime) if ticket is None else ticket)
        except BaseException as error:
            is_over_quota = guards[len(tickets)] is limiter
            if pending := exit_all(guards, tickets, UNUSED):
                await pending
            if not isinstance(error, RejectedError):
                raise
            return await _refuse(send, 429 if is_over_quota else 503, [error])

        has_started = False

        async def watch(message: Any) -> None:
            nonlocal has_started
            has_started = has_started or message["type"] == "http.response.start"
            await send(message)

        mark = runtime.mark()
        try:
            try:
                await self.app(scope, receive, watch)
            except BaseException as error:
                await _finish(guards, tickets, mark, error)
                raise
            await _finish(guards, tickets, mark, None)
        except Exception as error:
            rejections = [found for leaf in leaves(error) if (found := _rejection_in(leaf))]
            if has_started or len(rejections) < len(list(leaves(error))):
                raise
            await _refuse(send, 503, rejections)

    def __repr__(self) -> str:
        return f"<Middleware: limiter={self._limiter!r}, bulkhead={self._bulkhead!r}>"


def _check(name: str, guard: object, kind: type[G]) -> G:
    if not isinstance(guard, kind):
        raise TypeError(f"{name} must be one of bide's {name}s, not {guard!r}")
    if guard._max_wait == getattr(guard, "_max_waiters", math.inf) == math.inf:
        raise ValueError(
            f"{name} would queue requests without limit: give {guard!r} a max_wait or max_waiters"
        )
    return guard


async def _finish(
    guards: list[Guard], tickets: list[Ticket], mark: Any, error: BaseException | None
) -> None:
    try:
        while tickets:
            ticket = tickets.pop()
            guard = guards[len(tickets)]
            # Or a dependency's Retry-After, in an escaping error, would pause inbound requests.
            ignores_errors = isinstance(guard, LimiterGuard) and guard._on is None
            await guard._finish(async_runtime(), ticket, mark, None if ignores_errors else error)
    finally:
        if pending := exit_all(guards, tickets, NEUTRAL):
            await pending


def _rejection_in(error: BaseException) -> RejectedError | None:
    """An SDK may wrap a rejection in a connection error of its own."""
    return next((link for link in wrapped(error) if isinstance(link, RejectedError)), None)


async def _refuse(send: Send, status: int, rejections: list[RejectedError]) -> None:
    wait = max(1, *(math.ceil(each.retry_after or 0) for each in rejections))
    body = f"{HTTPStatus(status).phrase}\n".encode()  # a guard's name is not the client's business
    headers = [
        (b"content-type", b"text/plain; charset=utf-8"),
        (b"content-length", b"%d" % len(body)),
        (b"retry-after", b"%d" % wait),
    ]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
