"""One request's way through the ASGI middleware: its guards, its response and its refusal."""

import math
from collections.abc import Awaitable, Callable, MutableMapping, Sequence
from http import HTTPStatus
from typing import Any, TypeAlias

from .. import events
from .._errors import GuardKind, OutOfTime, RejectedError, TotalTimeoutError
from .._guards.pending import in_turn
from .._guards.protocol import (
    NEUTRAL,
    NO_OUTCOME,
    SUCCESS,
    TIMER_ERROR,
    UNUSED,
    InnerOutcome,
    Verdict,
    async_caller,
    judge,
)
from .._match import leaves
from .._run.admission import Admission
from .._runtime import read_clock
from .._runtime.context import Limit, Request, seconds_left
from .._telemetry import report
from ._door import Door
from ._faults import wrapped
from ._inbox import ClientLeft, Inbox, Receive, header

Scope: TypeAlias = MutableMapping[str, Any]
Send: TypeAlias = Callable[[Any], Awaitable[None]]
App: TypeAlias = Callable[..., Awaitable[None]]

_BODIES = frozenset({"http.response.body", "http.response.pathsend", "http.response.zerocopysend"})
# A response that has streamed for this many seconds is no longer one of the usual requests.
_LONG_STREAM = 1.0
_BRIEF_WAIT = 0.1
_REFUSALS = (RejectedError, OutOfTime, ClientLeft)
# A guard's name is not the client's business.
_TEXTS = {status: f"{HTTPStatus(status).phrase}\n".encode() for status in (429, 503, 504)}


class Visit(Request):
    __slots__ = ("_forward", "_head", "_streams_since", "door", "limit", "quota", "slot")

    def __init__(self, send: Send) -> None:
        self.priority, self.is_open, self._forward = "normal", True, send
        self.door: Door | None = None
        self.limit: Limit | None = None
        self.quota: Admission | None = None
        self.slot: Admission | None = None
        self._head: Scope | None = None  # of the response, once that has begun
        self._streams_since = math.inf

    # Getting in.

    async def run(self, app: App, scope: Scope, receive: Receive) -> None:
        """Pass the guards and call `app`, or refuse."""
        inbox, has_responded = Inbox(scope, receive), False
        try:
            if await self._get_in(inbox):
                await app(scope, inbox.hand_over(), self.send)
            has_responded = True
        finally:
            await inbox.close(has_responded=has_responded)

    async def _get_in(self, inbox: Inbox) -> bool:
        quota, door, status = self.quota, self.door, 429
        try:
            # The limiters are first, so that a client over quota takes no place from the others.
            if quota is not None and not quota.try_enter():
                await _enter(quota, inbox)
            if door is not None:
                status, self.slot = 503, door.try_pass()
                if self.slot is None:
                    await self._wait_at(door, inbox)
                if door.remote is not None:
                    self.slot = Admission(door.remote, async_caller())
                    await _enter(self.slot, inbox)
            return True
        except BaseException as error:
            if self.slot is not None or quota is not None:
                await in_turn(_release(self.slot, UNUSED), _release(quota, UNUSED))
            if not isinstance(error, _REFUSALS):
                raise
            retry_after = getattr(error, "retry_after", None)
            if report.is_heard() and isinstance(error, RejectedError):
                kind: GuardKind = "limiter" if status == 429 else "bulkhead"
                report.emit(events.Rejected(error.name, kind, retry_after))
        # Also if the client has left: middleware further out expects a response.
        inbox.hand_over()
        await refuse(self._forward, status, retry_after, may_fail=inbox.has_left)
        return False

    async def _wait_at(self, door: Door, inbox: Inbox) -> None:
        async def wait() -> None:
            self.slot = await door.wait(place)

        place = door.join(self.priority)
        try:
            # To watch the client costs more than all the rest, and in a storm most waits are brief.
            if door.line.is_overloaded:
                self.slot = await door.wait(place, _BRIEF_WAIT)
            if self.slot is None:
                if place.is_brief:
                    raise door.bulkhead.rejection(math.inf)
                await inbox.watch(wait)
        finally:
            door.leave(place, is_lost=self.slot is None)

    # The response.

    async def send(self, message: Any) -> None:
        kind = message["type"]
        if kind == "http.response.start":
            self._head = message
        await self._forward(message)
        if kind not in _BODIES:
            return
        if self.limit is not None:  # it would cut a stream short
            self.limit.end()
        slot, door, verdict = self.slot, self.door, SUCCESS
        if message.get("more_body"):
            if slot is None or door is None:
                return
            # A limit that was learned from short requests would be used up by a few long streams.
            self._streams_since = min(self._streams_since, read_clock())
            if not (door.is_adaptive and self._is_long_stream()):
                return
        else:
            self.is_open = False  # what still runs, such as a background task, is not part of it
        if self._streams_since < math.inf and self._is_long_stream():
            verdict = NEUTRAL  # it says nothing of how long a request takes
        self.slot = None
        if slot is None:
            return
        if door is not None and slot is door.reusable:
            door.spare = slot
        elif pending := slot.release(verdict):
            await pending

    async def finish(self) -> None:
        await in_turn(_release(self.slot, SUCCESS), _release(self.quota, SUCCESS))

    async def fail(self, error: BaseException) -> bool:
        """Exit the guards, and return whether the client could be given an answer to `error`."""
        await in_turn(_fail(self.slot, error), _fail(self.quota, error))
        if self._head is not None or (answer := _answer_to(error)) is None:
            return False
        await refuse(self._forward, *answer)
        return True

    def _is_long_stream(self) -> bool:
        has_events = header(self._head or {}, b"content-type").startswith(b"text/event-stream")
        return has_events or read_clock() - self._streams_since >= _LONG_STREAM


def _enter(admission: Admission, inbox: Inbox) -> Awaitable[None]:
    may_queue = any(each.max_wait and each.max_waiters for each in admission.lineup.guards)
    return inbox.watch(admission.enter) if may_queue else admission.enter()


async def _release(admission: Admission | None, verdict: Verdict) -> None:
    if admission is not None and (pending := admission.release(verdict)):
        await pending


async def _fail(admission: Admission | None, error: BaseException) -> None:
    """Only a guard with `on` hears of an error: a dependency's hint must not pause our limiter."""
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
    body = _TEXTS[status]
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
