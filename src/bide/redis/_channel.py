"""One guard's requests to the store, which travel over its client's link.

Callers queue operations, and the link sends those that are queued as one batch. Batches are
numbered, and the store keeps its last reply to each guard. That makes it safe to send one twice.
"""

import json
import logging
import math
import secrets
import sys
from collections import OrderedDict
from typing import TYPE_CHECKING, Any, NamedTuple

import anyio

from .._errors import MisuseError, OutOfTime
from .._guards.protocol import BLOCKING_CALLER, InnerCaller, Pending, async_caller
from .._runtime import BLOCKING, Runtime, async_runtime, loop_thread, monotonic, run_blocking
from .._runtime.lock import LOCK
from .._runtime.parking import thread_shield
from ._address import Address
from ._health import log
from ._link import link_to
from ._port import Script, ScriptCall, StoreError
from ._request import OnReply, Operation, Reply, Request
from ._waiting import until_deadline

if TYPE_CHECKING:
    from ._member import Member

# A caller whose deadline has passed still waits this long to see its release arrive.
_GRACE = 0.02


class Batch(NamedTuple):
    channel: "Channel"
    requests: list[Request]
    call: ScriptCall

    def is_awaited(self) -> bool:
        return any(request.parkers for request in self.requests)

    def finish(self) -> None:
        for request in self.requests:
            request.finish()


class Channel:
    def __init__(self, member: "Member", address: Address, script: Script) -> None:
        self.address, self.is_async = address, address.port.is_async
        self._member, self._script = member, script
        self._prefix = address.prefix(script.kind)
        self.link = link_to(address.port)
        self.fleet = 1  # the guards on this key that were last seen active
        self.restart()

    def restart(self) -> None:
        """Become a new member of the fleet, as the child of a fork must."""
        self._id = secrets.token_hex(8)
        self.queue: OrderedDict[Request, None] = OrderedDict()
        self.is_sending = False
        self.sent_at = 0.0
        self._batches = 0
        self._has_lost = False
        self._offset = math.inf  # our clock less the server's

    @property
    def name(self) -> str | None:
        return self._member.name

    @property
    def is_down(self) -> bool:
        return self.link.health.is_down

    @property
    def timeout(self) -> float:
        return self.address.timeout or self.link.health.timeout

    @property
    def _label(self) -> str:
        return f"the Redis {self._script.kind} {self.name!r}"

    def check_form(self, is_async: bool) -> None:
        if is_async != self.is_async:
            raise MisuseError(
                f"{self._label} has an async client: use `async with`, `async for` or `await`"
                if self.is_async
                else f"{self._label} has a blocking client: use `with`, `for` or the `_sync` "
                "methods, or give it an async client"
            )

    def lone_caller(self) -> InnerCaller:
        return async_caller() if self.is_async else BLOCKING_CALLER

    def runtime(self) -> Runtime:
        return async_runtime() if self.is_async else BLOCKING

    def complete(self, coroutine: Any) -> Any:
        """Return `coroutine` to be awaited or, with a blocking client, its result."""
        return coroutine if self.is_async else run_blocking(coroutine)

    # What the guard calls.

    def may_try(self) -> bool:
        """Whether a caller should ask the store, or go by `on_store_error`."""
        self._follow_key()
        if self.link.health.may_try():
            return True
        self.raise_if(self.link.health.login_error)
        return False

    def add(self, operation: Operation, on_reply: OnReply | None = None) -> Request:
        """Queue an operation. Safe under the lock; it may not be sent before `flush`."""
        request = Request(operation, on_reply)
        with LOCK:
            self.queue[request] = None
        return request

    def flush(self) -> None:
        """Send what is queued, and take up the guard's duty as it now is."""
        if self.is_async and not loop_thread():
            return  # the garbage collector is closing a call that has lost its loop
        with LOCK:
            self._schedule()
        self.link.start(self.runtime())

    async def ask(
        self, caller: InnerCaller, request: Request, *, batch_delay: float = 0.0
    ) -> Reply | None:
        """Return the reply, or None in an outage. Others may join it during `batch_delay`."""
        runtime = caller.runtime
        if batch_delay:
            await request.wait(runtime, batch_delay)
        if not request.done:
            self.flush()
        while not request.done:
            if (left := until_deadline(caller)) <= 0:
                raise OutOfTime
            await request.wait(runtime, left)
        if runtime.is_cancelled():  # in the same tick as the reply
            await runtime.checkpoint()
        if request.reply is None:
            self.raise_if(request.mistake or self.link.health.login_error)
        return request.reply

    def tell(self, operation: Operation) -> Request | None:
        """Queue an operation that nobody depends on, unless the store is down."""
        if not self.is_down:
            return self.add(operation)
        with LOCK:
            self._has_lost = True
            if self.queue or self.is_sending:
                self.add(operation)  # it may undo what is being tried right now
        return None

    def deliver(self, request: Request | None, caller: InnerCaller) -> Pending:
        """Send `request`. Awaiting the result sees it arrive; it goes out even if nobody does."""
        if request is None or (self.is_async and not loop_thread()):
            return None
        self.flush()
        if isinstance(sys.exception(), GeneratorExit):
            return None  # a coroutine that is being closed cannot await
        return self.await_shielded(request, caller)

    async def await_shielded(self, request: Request | None, caller: InnerCaller) -> None:
        """Wait for `request` even inside a cancelled scope, and raise no error of the store's."""
        if request is None:
            return
        # Twice the timeout leaves it to the watchdog to find an outage, and ends a wait in a crowd.
        seconds = min(2 * self.timeout, max(_GRACE, until_deadline(caller)))
        if self.is_async:
            with anyio.CancelScope(shield=True):
                await request.wait(async_runtime(), seconds)
        else:
            with thread_shield():
                await request.wait(BLOCKING, seconds)
        if request.mistake is not None:
            kind = type(request.mistake).__name__
            log(logging.ERROR, self.name, "refused with %(error_type)s", error_type=kind)

    def command(self, request: Request) -> Any:
        """Send what the user asked for, even in an outage. The result is whether it arrived."""

        async def arrived() -> bool:
            try:
                return await self.ask(self.lone_caller(), request) is not None
            except OutOfTime:
                return False

        self._follow_key()
        if loop_thread():
            self.flush()  # so that a forgotten `await` does not leave it in the queue
        return self.complete(arrived())

    def raise_if(self, mistake: BaseException | None) -> None:
        if mistake is not None:
            problem = f"{type(mistake).__name__}: {mistake}"
            if isinstance(mistake, RuntimeError):
                problem += " (an async client works on one event loop, and on trio only coredis)"
            raise StoreError(f"{self._label} cannot use Redis: {problem}") from mistake

    def _follow_key(self) -> None:
        """On a Cluster, change to the link of the node that now has this guard's keys."""
        port = self.address.port
        if port.is_cluster and (node := port.node_of(self._prefix)):
            with LOCK:
                old, new = self.link, link_to(port, node)
                if new is old or old.is_carrying(self):
                    return
                old.timetable.set(self, None, 0)
                self.link = new
                new.timetable.set(self, self._member.duty(), self.sent_at)
            if not self.is_async or loop_thread():
                old.start(self.runtime())
                new.start(self.runtime())

    # What the link calls. All but `announce` are called under the lock.

    def pack(self, most: int) -> Batch:
        requests = [self.queue.popitem(last=False)[0] for _ in range(min(most, len(self.queue)))]
        self._batches += 1
        self.is_sending, self.sent_at = True, monotonic()
        settings = self._member.settings(after_loss=self._has_lost)
        self._has_lost = False
        keys = [self._prefix + suffix for suffix in (f"reply:{self._id}", *self._script.suffixes)]
        message = json.dumps([settings, [request.operation for request in requests]])
        args = self._id, str(self._batches), message
        return Batch(self, requests, ScriptCall(self._script, keys, args))

    def receive(self, batch: Batch, result: Reply, received_at: float) -> None:
        now, self.fleet, state, replies = result
        # The script ran between sending and receiving, and the quickest reply so far says best
        # when. So a stall of this process does not make the state look recent.
        self._offset = min(max(self._offset, self.sent_at - now), received_at - now)
        self.is_sending = False
        for request, reply in zip(batch.requests, replies, strict=True):
            request.reply = reply
            if request.on_reply is not None:
                request.on_reply(reply)
        self._member.apply_state(state, now + self._offset)
        self._schedule(anew=True)

    def lose(self, requests: list[Request], mistake: BaseException | None = None) -> None:
        """Fail `requests`, and in an outage also those that have not been sent."""
        if self.is_down or self.link.worker is None:
            requests = [*requests, *self.queue]
            self.queue.clear()
        self._has_lost, self.is_sending = True, False
        for request in requests:
            request.mistake = mistake
            request.finish()
        self._member.lose_store(mistake)
        self._schedule(anew=True)

    def announce(self) -> None:
        self._member.announce()

    def _schedule(self, *, anew: bool = False) -> None:
        timetable, duty = self.link.timetable, self._member.duty()
        entry = timetable.entries.get(self)
        if (entry and entry[1]) != duty or (anew and duty):
            timetable.set(self, duty, self.sent_at)
        if self.queue:
            self.link.enqueue(self)
