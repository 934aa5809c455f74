"""ASGI middleware: admit inbound requests, and turn a rejection into a polite refusal."""

import math
import threading
from asyncio import _get_running_loop
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, TypeAlias

from .._args import Duration, time_limit
from .._callables import callback
from .._facade import inner_of
from .._guards.protocol import InnerGuard, async_caller
from .._guards.shells import Shell
from .._patterns.keyed import Keyed
from .._run.admission import Admission, Lineup
from .._runtime import current_clock, running_loop
from .._runtime.context import Limit, Priority, changes, clean_priority, seconds_until
from ._door import Door
from ._inbox import Receive
from ._visit import App, Scope, Send, Visit, refuse

__all__ = ["Middleware", "client_address"]

_Limiter: TypeAlias = Shell[InnerGuard] | Keyed[Any, Any]
_USUAL = ("normal", None)


def client_address(scope: Scope) -> str:
    """A `key` for a limiter: the peer's address, or `""` if it has none, as on a Unix socket."""
    client = scope.get("client")
    return str(client[0]) if client else ""


class _PerThread(threading.local):
    _door: Door | None = None

    def find_door(self, bulkhead: InnerGuard) -> Door:
        if self._door is None or self._door.loop is not running_loop():
            if self._door is not None:
                self._door.free_spare()
            self._door = Door(bulkhead)
        return self._door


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
        self._is_exempt = callback("exempt", exempt) if callable(exempt) else None
        self._exempt_paths = _paths(() if exempt is None or callable(exempt) else exempt)
        self._thread = _PerThread()
        self._door: Door | None = None  # that of the latest request

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Every call that is made here shows in the throughput of a cheap handler.
        door = self._door
        if self._bulkhead is not None:
            if door is None or door.loop is not _get_running_loop():
                door = self._door = self._thread.find_door(inner_of(self._bulkhead))
            door.turns.has_arrival = True  # whatever becomes of it
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        visit, outer, paths = Visit(send), changes.get(), self._exempt_paths
        # A server may start a request in the context of the connection's last one.
        if outer is not None and self._priority is None and getattr(outer, "is_open", True):
            visit.priority = outer.situation.priority
        if not (
            (
                paths
                and (
                    scope["path"] in paths or (scope.get("root_path") and _app_path(scope) in paths)
                )
            )
            or (self._is_exempt is not None and self._is_exempt(scope))
        ):
            visit.door = door
            if self._priority is not None and (level := self._priority(scope)) not in _USUAL:
                visit.priority = clean_priority(level)
            if self._limiters:
                # Referred to until the request ends, so that a `Keyed` knows that they are in use.
                limiters = self._limiters_for(scope)
                lineup = self._lineup if self._key is None else None
                visit.quota = Admission(lineup or _lineup(limiters), async_caller())
            if self._deadline is not None and (given := self._deadline(scope)) is not None:
                if not (seconds := seconds_until("deadline", given)):
                    return await refuse(send, 504)
                visit.limit = Limit(seconds, current_clock())

        changes.set(visit)
        try:
            if visit.door is not None and visit.quota is None and visit.door.remote is None:
                visit.slot = visit.door.try_pass()
            if visit.slot is not None:
                await self.app(scope, receive, visit.send)
            else:
                await visit.run(self.app, scope, receive)
        except BaseException as error:
            if not await visit.fail(error):
                raise
        else:
            if visit.slot is not None or visit.quota is not None:
                await visit.finish()
        finally:
            visit.is_open = False
            if changes.get() is visit:  # not if the garbage collector closes this elsewhere
                changes.set(outer)
            if visit.limit is not None:
                visit.limit.end()

    def _limiters_for(self, scope: Scope) -> list[Any]:
        if self._key is None:
            return self._limiters
        key = self._key(scope)
        found = [each[key] if isinstance(each, Keyed) else each for each in self._limiters]
        return list(dict.fromkeys(found))  # a factory may give one of the others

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


def _paths(exempt: Any) -> frozenset[str]:
    """Each with and without a slash at its end."""
    given = list(exempt) if isinstance(exempt, Collection) and type(exempt) is not str else [exempt]
    if not all(isinstance(path, str) and path.startswith("/") for path in given):
        raise TypeError(f"exempt must be paths such as '/health', or a function, not {exempt!r}")
    return frozenset(path.rstrip("/") + end for path in given for end in ("", "/"))


def _app_path(scope: Scope) -> str:
    """The path as the application's routes give it."""
    return str(scope["path"].removeprefix(scope["root_path"].rstrip("/")))
