"""ASGI middleware: admit inbound requests, and turn a rejection into a polite refusal."""

import math
import threading
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias

from .._args import Duration, time_limit
from .._callables import callback
from .._facade import inner_of
from .._guards.protocol import InnerGuard, async_caller
from .._guards.shells import Shell
from .._patterns.keyed import Keyed
from .._run.admission import Lineup
from .._runtime import current_clock
from .._runtime.context import Change, Limit, Priority, clean_priority, seconds_until
from ._inbox import Receive
from ._visit import App, Door, Scope, Send, Visit, refuse

__all__ = ["Middleware", "client_address"]

_Limiter: TypeAlias = Shell[InnerGuard] | Keyed[Any, Any]


def client_address(scope: Scope) -> str:
    """A `key` for a limiter: the peer's address, or `""` where there is none, as on a Unix socket."""
    client = scope.get("client")
    return str(client[0]) if client else ""


class _PerThread(threading.local):
    door: Door | None = None


class Middleware:
    """Sheds HTTP load, and gives each request a priority and a deadline.

    It answers 503 when the application lets a `RejectedError` escape, and 504 for a
    `TotalTimeoutError`. Each guard needs a `max_wait` or a `max_waiters`.

    Args:
        app: The ASGI application.
        limiter: A request that it refuses gets 429. It may be a `Keyed`, or a list of both kinds.
        bulkhead: A request that it refuses gets 503. It also protects the event loop.
        key: Gives a request's key for the `Keyed` limiters, from its ASGI scope.
        priority: Gives a request's priority, from its scope.
        deadline: Seconds from a request's arrival, or a function of its scope that gives them.
        exempt: Paths, or a predicate of the scope. All of the above leave such a request alone.
    """

    def __init__(
        self,
        app: App,
        *,
        limiter: _Limiter | Sequence[_Limiter] | None = None,
        bulkhead: Shell[InnerGuard] | None = None,
        key: Callable[[Scope], Hashable] | None = None,
        priority: Callable[[Scope], Priority | None] | None = None,
        deadline: Duration | Callable[[Scope], Duration | None] | None = None,
        exempt: str | Collection[str] | Callable[[Scope], object] | None = None,
    ) -> None:
        given = limiter if isinstance(limiter, list | tuple) else [limiter]
        self._limiters: list[Any] = [each for each in given if each is not None]
        plain = [each for each in self._limiters if not isinstance(each, Keyed)]
        if (len(plain) < len(self._limiters)) != (key is not None):
            raise TypeError(
                "key and a keyed limiter go together, as in "
                "limiter=bide.Keyed(lambda key: bide.TokenBucket(10, max_wait=0)), "
                "key=client_address"
            )
        self.app = app
        self._lineup = _lineup(plain) if plain else None
        self._bulkhead = None if bulkhead is None else _check("bulkhead", bulkhead)
        self._key = None if key is None else callback("key", key)
        self._priority = None if priority is None else callback("priority", priority)
        self._deadline = None if deadline is None else _deadline_reader(deadline)
        self._is_exempt = None if exempt is None else _exempt_test(exempt)
        self._thread = _PerThread()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        caller, door = async_caller(), None
        if self._bulkhead is not None:
            door, loop = self._thread.door, caller.runtime.loop()
            if door is None or door.loop is not loop:
                door = self._thread.door = Door(inner_of(self._bulkhead), loop)
            door.turnstile.machine.has_arrival = True  # whatever becomes of it
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        lineup, level, seconds = None, None, math.inf
        if self._is_exempt is not None and self._is_exempt(scope):
            door = None
        else:
            lineup = self._lineup
            if self._key is not None:
                key = self._key(scope)
                # Referred to until the request ends, so that a `Keyed` knows that they are in use.
                own = [each[key] if isinstance(each, Keyed) else each for each in self._limiters]
                lineup = _lineup(list(dict.fromkeys(own)))
            if self._priority is not None and (chosen := self._priority(scope)) is not None:
                level = clean_priority(chosen)
            if self._deadline is not None and (given := self._deadline(scope)) is not None:
                seconds = seconds_until("deadline", given)
                if not seconds:
                    return await refuse(send, 504)

        visit = Visit(self.app, scope, send, door)
        with Change(priority=level, request=visit):
            if seconds < math.inf:
                visit.limit = Limit(seconds, current_clock())
            try:
                await visit.run(receive, lineup, caller)
            finally:
                visit.close()

    def __repr__(self) -> str:
        limiter = self._limiters[0] if len(self._limiters) == 1 else self._limiters or None
        return f"<Middleware: limiter={limiter!r}, bulkhead={self._bulkhead!r}>"


def _check(kind: str, guard: object) -> Shell[InnerGuard]:
    if not isinstance(guard, Shell) or inner_of(guard).kind != kind:
        raise TypeError(f"{kind} must be one of bide's {kind}s, not {guard!r}")
    getattr(guard, "__bide_refuse__", bool)()
    if inner_of(guard).max_wait == inner_of(guard).max_waiters == math.inf:
        raise ValueError(
            f"{kind} would queue requests without limit: give {guard!r} a max_wait or max_waiters"
        )
    return guard


def _lineup(limiters: Sequence[object]) -> Lineup:
    return Lineup([inner_of(_check("limiter", each)) for each in limiters])


def _deadline_reader(deadline: Any) -> Callable[[Scope], Any]:
    if callable(deadline):
        return callback("deadline", deadline)  # type: ignore[no-any-return]
    seconds = time_limit("deadline", deadline, positive=True)
    return lambda scope: seconds


def _exempt_test(exempt: Any) -> Callable[[Scope], object]:
    if callable(exempt):
        return callback("exempt", exempt)  # type: ignore[no-any-return]
    given = list(exempt) if isinstance(exempt, Collection) and type(exempt) is not str else [exempt]
    if not all(isinstance(path, str) and path.startswith("/") for path in given):
        raise TypeError(f"exempt must be paths such as '/health', or a function, not {exempt!r}")
    paths = {path.rstrip("/") for path in given}

    def is_exempt(scope: Scope) -> object:
        path, root = scope["path"].rstrip("/"), scope.get("root_path")
        return path in paths or (root and path.removeprefix(root.rstrip("/")) in paths)

    return is_exempt
