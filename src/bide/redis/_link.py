"""One guard's line to the store.

- Callers queue operations. A worker, which is a task or a thread, sends all that are queued as one
  batch, and has one batch out at a time. It exists only while there is work.
- Callers never touch the client. So they can stop waiting for a frozen store even in blocking
  code, and a cancellation cannot lose a reply: what it granted is handed back.
- Batches are numbered, and the store keeps its last reply to each link. That makes it safe for a
  client to send one twice.
"""

import functools
import json
import logging
import math
import secrets
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any, Literal, Protocol, TypeAlias, get_args

import anyio

from .._args import Duration, duration
from .._errors import MisuseError
from .._guards.base import Pending
from .._runtime import BLOCKING, Parker, Runtime, async_runtime, loop_thread, run_blocking
from .._runtime.lock import LOCK
from ._health import Health, health_of, log
from ._port import Port, Script, StoreError, find_mistake, is_about_login

FORMAT = 1
STORE_TIMEOUT = 0.2

OnStoreError: TypeAlias = Literal["local", "allow", "deny"]
Operation: TypeAlias = tuple[Any, ...]  # the name of a Lua function, and its arguments
Reply: TypeAlias = list[Any]
OnReply: TypeAlias = Callable[[Reply], object]

# The timeout is counted in slices, so that time for which this process was stalled does not count.
_SLICES = 4
# Starting a thread costs as much as a round trip, so an idle one waits this long for more work.
_THREAD_LINGERS = 1.0


class Owner(Protocol):
    """The guard, as its link sees it. All but `_announce` are called under the lock."""

    name: str | None

    def _settings(self, *, after_loss: bool) -> dict[str, Any]:
        """What the script is told with each batch. `after_loss`: some operation went missing."""

    def _hear(self, news: Reply, at: float) -> None:
        """Take in the shared state as it was at `at`, on this process's clock."""

    def _announce(self) -> None:
        """Report what `_hear` changed."""

    def _contact_every(self) -> float:
        """The most seconds between two batches, even if there is nothing to send."""


class Request:
    """An operation on its way. Once it is done, `reply` is None if it did not get through."""

    __slots__ = (
        "done",
        "is_spare",
        "mistake",
        "on_reply",
        "operation",
        "outages",
        "parkers",
        "reply",
    )

    def __init__(self, operation: Operation, on_reply: OnReply | None, outages: int) -> None:
        self.operation = operation
        self.outages = outages  # how many there had been when it was made
        self.on_reply = on_reply  # called under the lock
        self.done = False
        self.is_spare = False  # whether its caller has gone on, and loses nothing without it
        self.reply: Reply | None = None
        self.mistake: BaseException | None = None
        self.parkers: list[Parker] = []


class _Worker:
    def __init__(self, loop: object) -> None:
        self.loop = loop
        self.handle: object = None
        self.batch: list[Request] = []
        self.is_sending = False
        self.idle: Parker | None = None


class Link:
    def __init__(
        self,
        owner: Owner,
        client: object,
        script: Script,
        key: str,
        on_store_error: OnStoreError,
        store_timeout: Duration,
    ) -> None:
        self._port = Port(client)
        if not isinstance(key, str):
            raise TypeError(f"key must be a string, not {key!r}")
        if not key:
            raise ValueError("key must not be empty")
        if on_store_error not in get_args(OnStoreError):
            raise ValueError(
                f"on_store_error must be 'local', 'allow' or 'deny', not {on_store_error!r}"
            )
        self.on_store_error = on_store_error
        self._timeout = duration("store_timeout", store_timeout, positive=True)
        self._owner, self._script = owner, script
        # The braces keep a guard's keys on one node of a Cluster, whatever `key` holds.
        self._prefix = f"bide:{FORMAT}:{{{script.kind}:{key}}}:"
        # One node of a Cluster can fail alone.
        self.health = Health() if self._port.is_cluster else health_of(client)
        self.fleet = 1  # the guards on this key that were last seen active
        self.restart()

    def restart(self) -> None:
        """Become a new member of the fleet, as the child of a fork must."""
        self._member = secrets.token_hex(8)
        suffixes = (f"reply:{self._member}", "fleet", "state", "claims")
        self._keys = [self._prefix + suffix for suffix in suffixes]
        self.queue: list[Request] = []
        self._worker: _Worker | None = None
        self._batches = 0
        self._has_lost = self._is_suspect = False
        self._silence = self._listened_at = self._sent_at = 0.0
        self._offset = math.inf  # our clock less the server's

    def check_form(self, runtime: Runtime) -> None:
        if runtime.is_async != self._port.is_async:
            raise MisuseError(
                f"{self._owner!r} has an async client: use `async with`, `async for` or `await`"
                if self._port.is_async
                else f"{self._owner!r} has a blocking client: use `with`, `for` or the `_sync` "
                "methods, or give it an async client"
            )

    def runtime(self) -> Runtime:
        return async_runtime() if self._port.is_async else BLOCKING

    def complete(self, coroutine: Any) -> Any:
        """Return `coroutine` to be awaited or, with a blocking client, its result."""
        return coroutine if self._port.is_async else run_blocking(coroutine)

    # Asking.

    def add(self, operation: Operation, on_reply: OnReply | None = None) -> Request:
        """Queue an operation. Safe under the lock; nothing is sent before `flush`."""
        request = Request(operation, on_reply, self.health.outages)
        with LOCK:
            self.queue.append(request)
        return request

    def may_try(self) -> bool:
        """Whether a caller should ask the store, or go by `on_store_error`."""
        if self.health.may_try():
            return True
        self._raise_if(self.health.login_error)
        return False

    async def ask(self, runtime: Runtime, request: Request, hold: float = 0.0) -> Reply | None:
        """Return the reply, or None in an outage. For `hold` seconds, let others join the batch."""
        if hold:
            parker = runtime.parker()
            request.parkers.append(parker)
            if not request.done:
                await parker.park(hold)
        if not request.done:
            self.flush()
            await self._wait(runtime, request)
        if runtime.is_cancelled():  # in the same tick as the reply
            await runtime.checkpoint()
        if request.reply is None:
            self._raise_if(request.mistake or self.health.login_error)
        return request.reply

    def tell(self, operation: Operation) -> Request | None:
        """Queue an operation that nobody depends on, unless the store is down."""
        if not self.health.is_down:
            return self.add(operation)
        with LOCK:
            self._has_lost = True
            if self.queue or (self._worker is not None and self._worker.is_sending):
                self.add(operation)  # it may undo what is being tried right now
        return None

    def deliver(self, request: Request | None) -> Pending:
        """Send `request`. Awaiting the result sees it arrive; it goes out even if nobody does."""
        if request is None:
            return None
        if self._port.is_async and not loop_thread():
            return None  # the garbage collector is closing a call that has lost its loop
        self.flush()
        if isinstance(sys.exception(), GeneratorExit):
            return None  # a coroutine that is being closed cannot await
        return self.see_through(request)

    async def see_through(self, request: Request | None) -> None:
        """Wait for `request` even inside a cancelled scope, and raise no error of the store's."""
        if request is None:
            return
        if self._port.is_async:
            with anyio.CancelScope(shield=True):
                await self._wait(async_runtime(), request)
        else:
            await self._wait(BLOCKING, request)
        if request.mistake is not None:
            kind = type(request.mistake).__name__
            log(logging.ERROR, self._owner.name, "refused with %(error_type)s", error_type=kind)

    def command(self, request: Request) -> Any:
        """Send what the user asked for, even in an outage. The result is whether it arrived."""

        async def arrived() -> bool:
            return await self.ask(self.runtime(), request) is not None

        if loop_thread():
            self.flush()  # so that a forgotten `await` does not leave it in the queue
        return self.complete(arrived())

    def _raise_if(self, mistake: BaseException | None) -> None:
        if mistake is not None:
            problem = f"{type(mistake).__name__}: {mistake}"
            if isinstance(mistake, RuntimeError):
                problem += " (an async client works on one event loop, and on trio only coredis)"
            raise StoreError(f"{self._owner!r} cannot use Redis: {problem}") from mistake

    async def _wait(self, runtime: Runtime, request: Request) -> None:
        step = self._timeout / _SLICES
        for _ in range(_SLICES):
            with LOCK:
                if request.done:
                    return
                began, parker = monotonic(), runtime.parker()
                request.parkers.append(parker)
                timeout = min(step, self._timeout - self._silence)
            # Another guard on this client may have found the outage meanwhile.
            if timeout <= 0 or (self.health.is_down and self.health.outages != request.outages):
                break
            try:
                await parker.park(timeout)
            finally:
                # Summed over callers, as each of them may be cancelled before the timeout.
                with LOCK:
                    now = monotonic()
                    if not request.done:
                        self._silence += min(step, now - max(began, self._listened_at))
                        self._listened_at = now
        if not request.done:
            self._fail("TimeoutError", request)

    # The worker.

    def flush(self) -> None:
        """See that a worker is on its way."""
        runtime = self.runtime()
        loop = runtime.loop() if runtime.is_async else None
        with LOCK:
            worker = self._worker
            if worker is not None and worker.loop is loop:
                if worker.idle is not None:
                    worker.idle.wake()
                    worker.idle = None
                return
            worker = self._worker = _Worker(loop)
        worker.handle = runtime.spawn(functools.partial(self._work, runtime, worker))

    async def _work(self, runtime: Runtime, worker: _Worker) -> None:
        linger = 0.0 if runtime.is_async else _THREAD_LINGERS
        try:
            while True:
                with LOCK:
                    if self._worker is not worker:
                        return
                    idle_for, every = monotonic() - self._sent_at, self._owner._contact_every()
                    if self.queue or idle_for >= every:
                        parker, arguments = None, self._pack(worker)
                    elif every == math.inf and idle_for >= linger:
                        self._worker = None
                        return
                    else:
                        parker = worker.idle = runtime.parker()
                if parker is None:
                    await self._send(worker, arguments)
                else:
                    await parker.park((linger if every == math.inf else every) - idle_for + 0.001)
        finally:
            with LOCK:
                self.health.overdue.pop(worker, None)
                if self._worker is worker:  # its loop is shutting down
                    self._worker, self._has_lost = None, True
                    _finish(worker.batch)

    def _pack(self, worker: _Worker) -> list[str]:
        worker.batch, self.queue = self.queue, []
        worker.is_sending, worker.idle = True, None
        self._batches += 1
        self._sent_at = monotonic()
        settings = self._owner._settings(after_loss=self._has_lost)
        self._has_lost = False
        operations = [request.operation for request in worker.batch]
        return [self._member, str(self._batches), json.dumps([settings, operations])]

    async def _send(self, worker: _Worker, arguments: list[str]) -> None:
        try:
            text = await self._port.run(self._script, self._keys, arguments)
            received = monotonic()
            if self._worker is not worker:
                return
            now, fleet, news, replies = json.loads(text)
        except Exception as error:
            return self._failed_with(error, worker)
        self.health.answered(self._owner.name)
        with LOCK:
            if self._worker is not worker:
                return
            # The script ran between sending and receiving, and the quickest reply so far says
            # best when. So a stall of this process does not make the news look recent.
            self._offset = min(max(self._offset, self._sent_at - now), received - now)
            self.fleet, self._silence, self._is_suspect = fleet, 0.0, False
            self._owner._hear(news, now + self._offset)
            batch, worker.batch, worker.is_sending = worker.batch, [], False
            for request, reply in zip(batch, replies, strict=True):
                request.reply = reply
                if request.on_reply is not None:
                    request.on_reply(reply)
        try:
            self._owner._announce()
        finally:
            with LOCK:
                _finish(batch)

    def _failed_with(self, error: Exception, worker: _Worker) -> None:
        mistake = find_mistake(error)
        worker.is_sending = False
        if self.health.is_down:
            self.health.login_error = mistake if mistake and is_about_login(mistake) else None
        if self._worker is not worker:
            return
        # Closing the client cuts off a request that nobody awaits, so one such is no outage.
        is_spare = bool(worker.batch) and all(request.is_spare for request in worker.batch)
        if mistake is None and (self._is_suspect or not is_spare):
            return self._fail(type(error).__name__)
        with LOCK:
            self._has_lost, self._is_suspect, self._silence = True, True, 0.0
            for request in worker.batch:
                request.mistake = mistake
            _finish(worker.batch)

    def _fail(self, cause: str, late: Request | None = None) -> None:
        """Begin or prolong an outage. A batch that is out is left to itself."""
        self.health.failed(self._owner.name, cause)
        with LOCK:
            worker, self._worker = self._worker, None
            lost, self.queue = self.queue, []
            if worker is not None:
                lost += worker.batch
                if worker.idle is not None:
                    worker.idle.wake()
                if worker.is_sending:
                    self.health.overdue[worker] = worker.handle
            self._has_lost, self._silence, self._sent_at = True, 0.0, monotonic()
            _finish([*lost, late] if late else lost)
            has_duties = self._owner._contact_every() < math.inf
        if has_duties:
            self.flush()


def _finish(requests: list[Request]) -> None:
    for request in requests:
        request.done, request.on_reply = True, None
        for parker in request.parkers:
            parker.wake()
