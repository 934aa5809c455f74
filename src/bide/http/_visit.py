"""One request's way through the ASGI middleware: its guards, its response and its refusal."""

import math
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from http import HTTPStatus
from typing import Any, TypeAlias

import anyio

from .._errors import OutOfTime, RejectedError, TotalTimeoutError
from .._guards.adaptive_bulkhead import AdaptiveBulkheadGate
from .._guards.gate import Debit
from .._guards.protocol import (
    NEUTRAL,
    NO_OUTCOME,
    SUCCESS,
    TIMER_ERROR,
    UNUSED,
    InnerCaller,
    InnerGuard,
    InnerOutcome,
    judge,
)
from .._guards.shells import report_rejection
from .._guards.turnstile import Arrival, Turnstile
from .._match import leaves
from .._run.admission import Admission, Lineup
from .._runtime import read_clock
from .._runtime.context import Limit, Request, seconds_left
from ._faults import wrapped
from ._inbox import Inbox, Receive

Scope: TypeAlias = MutableMapping[str, Any]
Send: TypeAlias = Callable[[Any], Awaitable[None]]
App: TypeAlias = Callable[..., Awaitable[None]]

_BODIES = frozenset({"http.response.body", "http.response.pathsend", "http.response.zerocopysend"})
# A response that has streamed for this many seconds is no longer one of the usual requests.
_LONG_STREAM = 1.0


class Door:
    """A bulkhead, as the requests of one event loop meet it."""

    def __init__(self, bulkhead: InnerGuard, loop: object) -> None:
        self.loop = loop
        self.turnstile = Turnstile(bulkhead)
        self.turnstile.queue.now()  # takes this loop's clock
        self.is_adaptive = isinstance(bulkhead, AdaptiveBulkheadGate)
        self.alone = Lineup([bulkhead])
        # A shared bulkhead has a queue of its own, and no slot of it is held in ours.
        is_local = isinstance(bulkhead, Debit) and not bulkhead.is_remote
        pair = [bulkhead, self.turnstile]
        self.with_turnstile = Lineup(pair if is_local else pair[::-1])

    def try_enter(self, caller: InnerCaller) -> Admission | None:
        """What `with_turnstile` would do if nobody waits, for a fraction of the cost."""
        turnstile = self.turnstile
        now = turnstile.queue.clock()
        if turnstile.is_open(now) and (slot := Admission(self.alone, caller)).try_enter():
            turnstile.start(now)
            return slot
        return None


class Visit(Request):
    limit: Limit | None = None
    _quota: Admission | None = None
    _slot: Admission | None = None
    _head: Scope | None = None  # of the response, once that has begun
    _streams_since = math.inf

    def __init__(self, app: App, scope: Scope, send: Send, door: Door | None) -> None:
        self._app, self._scope, self._send, self._door = app, scope, send, door

    async def run(self, receive: Receive, limiters: Lineup | None, caller: InnerCaller) -> None:
        door = self._door
        # The limiters are first, so that a client over its quota takes no place from the others.
        if limiters is not None:
            quota = self._quota = Admission(limiters, caller)
            if not quota.try_enter():
                if any(each.max_wait and each.max_waiters for each in limiters.guards):
                    return await self._queue(receive, quota)
                if not await self._pass(quota, Inbox(receive)):
                    return
        if door is not None:
            self._slot = door.try_enter(caller)
            if self._slot is None:
                return await self._queue(receive, None)
        return await self._serve(receive)

    def close(self) -> None:
        """What runs after the response, such as a background task, is not part of the request."""
        self.is_open = False
        if self.limit is not None:
            self.limit.end()

    # Waiting.

    async def _queue(self, receive: Receive, quota: Admission | None) -> None:
        """Wait while watching the client, and then serve or refuse."""
        inbox, error = Inbox(receive), None
        async with anyio.create_task_group() as group:
            # To read the body would tell such a client to send it.
            if not _header(self._scope, b"expect"):
                group.start_soon(inbox.read_ahead)
            try:
                if (quota is None or await self._pass(quota, inbox)) and await self._get_in(inbox):
                    await self._serve(inbox.receive)
            except BaseException as raised:  # the task group would wrap it
                error = raised
            group.cancel_scope.shield = True  # or a cancellation could take the error's place
            group.cancel_scope.cancel()
        if error is not None:
            try:
                raise error
            finally:
                del error  # a cycle through this frame

    async def _get_in(self, inbox: Inbox) -> bool:
        if self._door is None:
            return True
        turnstile, caller, is_in = self._door.turnstile, Arrival(), False
        self._slot = Admission(self._door.with_turnstile, caller)
        turnstile.hear_join(caller)
        try:
            is_in = await self._pass(self._slot, inbox)
        finally:
            turnstile.hear_leave(caller, is_lost=not is_in)
        return is_in

    async def _pass(self, admission: Admission, inbox: Inbox) -> bool:
        """Enter the limiters or the bulkhead, or else give everything back and refuse."""
        retry_after, is_in = None, False
        try:
            with anyio.CancelScope() as presence:
                inbox.on_disconnect = presence.cancel
                try:
                    await admission.enter()
                    is_in = not presence.cancel_called
                except RejectedError as rejection:
                    retry_after = rejection.retry_after
                    await report_rejection(admission.caller, admission.lineup.guards[0], rejection)
                except OutOfTime:
                    pass
        finally:
            inbox.on_disconnect = None
            if not is_in:
                await _both(_give_back(self._slot), _give_back(self._quota))
        if not is_in:
            # Also if the client has left: middleware further out expects a response.
            status = 429 if admission is self._quota else 503
            await refuse(self._send, status, retry_after, may_fail=presence.cancel_called)
        return is_in

    # Serving.

    async def _serve(self, receive: Receive) -> None:
        try:
            await self._app(self._scope, receive, self.send)
        except BaseException as error:
            await _both(_fail(self._slot, error), _fail(self._quota, error))
            if self._head is not None or (answer := _answer_to(error)) is None:
                raise
            return await refuse(self._send, *answer)
        for admission in (self._slot, self._quota):
            if admission and admission.tickets and (pending := admission.release(SUCCESS)):
                await pending

    async def send(self, message: Any) -> None:
        if message["type"] == "http.response.start":
            self._head = message
        await self._send(message)
        if message["type"] not in _BODIES:
            return
        slot, pending = self._slot, None
        if not message.get("more_body"):
            self.close()
            pending = slot and slot.release(SUCCESS)
        elif slot and slot.tickets and self._is_long_stream():
            pending = slot.release(NEUTRAL)
        if pending:
            await pending

    def _is_long_stream(self) -> bool:
        """A limit that was learned from short requests would be used up by a few of these."""
        if self._door is None or not self._door.is_adaptive:
            return False
        self._streams_since = min(self._streams_since, now := read_clock())
        has_events = _header(self._head or {}, b"content-type").startswith(b"text/event-stream")
        return has_events or now - self._streams_since >= _LONG_STREAM


def _header(message: Scope, name: bytes) -> bytes:
    return next((value for key, value in message.get("headers", ()) if key == name), b"")


async def _both(first: Awaitable[None], second: Awaitable[None]) -> None:
    try:
        await first
    finally:
        await second


async def _give_back(admission: Admission | None) -> None:
    if admission is not None and (pending := admission.release(UNUSED)):
        await pending


async def _fail(admission: Admission | None, error: BaseException) -> None:
    """Only a guard with `on` hears of an error, or a dependency's hint would pause our own limiter."""
    if admission is None:
        return
    lineup, verdicts, outcome = admission.lineup, [], NO_OUTCOME
    try:
        if isinstance(error, Exception) and not admission.caller.runtime.is_cancelled():
            outcome = InnerOutcome(admission.caller, error)
            outcome.is_cut_short = seconds_left() <= TIMER_ERROR
            verdicts = [judge(each, outcome) if each.on else NEUTRAL for each in lineup.guards]
    finally:  # a predicate may raise
        if pending := lineup.release(admission.tickets, NEUTRAL, outcome, verdicts):
            await pending


def _answer_to(error: BaseException) -> tuple[int, float | None] | None:
    """The status and the wait for an error that consists of rejections and timeouts only."""
    causes = [_cause_of(leaf) for leaf in leaves(error)]
    if None in causes:
        return None
    waits = [each.retry_after or 0 for each in causes if isinstance(each, RejectedError)]
    return (503, max(waits)) if len(waits) == len(causes) else (504, None)


def _cause_of(error: BaseException) -> Exception | None:
    """An SDK may wrap one of bide's errors in a connection error of its own."""
    links: Sequence[BaseException] = wrapped(error) if isinstance(error, Exception) else ()
    ours = (RejectedError, TotalTimeoutError)
    return next((link for link in links if isinstance(link, ours)), None)


async def refuse(
    send: Send, status: int, retry_after: float | None = None, *, may_fail: bool = False
) -> None:
    body = f"{HTTPStatus(status).phrase}\n".encode()  # a guard's name is not the client's business
    headers = [
        (b"content-type", b"text/plain; charset=utf-8"),
        (b"content-length", b"%d" % len(body)),
    ]
    if status != 504:
        headers.append((b"retry-after", b"%d" % max(1, math.ceil(retry_after or 0))))
    try:
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})
    except OSError:  # what ASGI has a server raise once the client has left
        if not may_fail:
            raise
