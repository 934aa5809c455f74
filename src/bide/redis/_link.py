"""The one line to a server that all the guards on a client share.

- A worker, which is a task or a thread, sends the guards' batches in one round trip of bounded
  size, and has one round trip out at a time. It exists only while there is work.
- Callers never touch the client. So they can stop waiting for a frozen server even in blocking
  code, and a cancellation cannot lose a reply: what it granted is handed back.
"""

import functools
import math
import os
import weakref
from collections import OrderedDict
from typing import TYPE_CHECKING

from .._runtime import Runtime, monotonic, park
from .._runtime.lock import LOCK
from ._health import Health
from ._port import Port, Result, find_mistake, is_about_login
from ._timetable import Timetable
from ._worker import Worker

if TYPE_CHECKING:
    from ._channel import Batch, Channel

# These keep a round trip to a few milliseconds of the server's time.
GUARDS_PER_TRIP = 100
OPERATIONS_PER_TRIP = 250
# Starting a thread costs as much as a round trip, so an idle one waits this long for more work.
_THREAD_LINGERS = 1.0


class Link:
    def __init__(self) -> None:
        self.health = Health()
        self.restart()

    def restart(self) -> None:
        """Forget all work, as the child of a fork must."""
        self.timetable: Timetable[Channel] = Timetable()
        self.worker: Worker | None = None
        self.health.overdue.clear()
        self._ready: OrderedDict[Channel, None] = OrderedDict()
        self._timeout = math.inf  # the shortest of the guards that have used it since it was idle
        self._has_just_failed = False

    def is_carrying(self, channel: "Channel") -> bool:
        return channel in self._ready or channel.is_sending

    def enqueue(self, channel: "Channel") -> None:
        """Give `channel` a place in a coming round trip. Called under the lock."""
        self._ready[channel] = None
        if (timeout := channel.timeout) < self._timeout:
            self._timeout = timeout
            if self.worker is not None:
                self.worker.shorten_timeout(timeout)

    def start(self, runtime: Runtime) -> None:
        """See that a worker looks at the queue and the timetable."""
        loop = runtime.loop() if runtime.is_async else None
        with LOCK:
            worker = self.worker
            if worker is not None and worker.loop is loop:
                return worker.wake()
            if not self._ready and not self.timetable.entries:
                return
            self._dismiss_worker()
            worker = self.worker = Worker(runtime, loop)
        try:
            worker.tasks["work"] = runtime.spawn(functools.partial(self._work, worker))
        except BaseException:  # such as a KeyboardInterrupt, or no more threads
            self._retire(worker)
            raise

    # The worker.

    async def _work(self, worker: Worker) -> None:
        try:
            with worker.scope():
                await self._send_until_idle(worker)
        finally:
            self._retire(worker)

    async def _send_until_idle(self, worker: Worker) -> None:
        runtime = worker.runtime
        ends_at = 0.0
        while True:
            with LOCK:
                if self.worker is not worker:
                    return
                now = monotonic()
                if trip := self._pack(now):
                    worker.trip, worker.sent_at, worker.idle = trip, now, None
                    ends_at = now + (0 if runtime.is_async else _THREAD_LINGERS)
                    if needs_watchdog := worker.watched_timeout == math.inf:
                        worker.watched_timeout = self._timeout
                else:
                    worker.sent_at = self._timeout = math.inf
                    if not self.timetable.entries and now >= ends_at:
                        return self._dismiss_worker()
                    due = max(self.timetable.next_due(), self.health.next_try())
                    pause = (due if self.timetable.entries else ends_at) - now
                    parker = worker.idle = runtime.parker()
            if not trip:
                await park(parker, monotonic, pause + 0.001, certain=False)
                continue
            if needs_watchdog:
                worker.tasks["watch"] = runtime.spawn(functools.partial(self._watch, worker))
            await self._send(worker, trip)
            if runtime.is_async and not self._ready:
                # A caller that asks again at once then finds this worker, and starts no other.
                worker.sent_at = monotonic()
                await runtime.checkpoint()

    def _pack(self, now: float) -> "list[Batch]":
        if self.timetable.entries:
            self._enqueue_due(now)
        trip: list[Batch] = []
        room = OPERATIONS_PER_TRIP
        while self._ready and room > 0 and len(trip) < GUARDS_PER_TRIP:
            batch = self._ready.popitem(last=False)[0].pack(room)
            room -= len(batch.requests)
            trip.append(batch)
        return trip

    def _enqueue_due(self, now: float) -> None:
        timetable, health = self.timetable, self.health
        if not health.is_down:
            for _ in range(GUARDS_PER_TRIP):
                if (channel := timetable.pop_due(now)) is None:
                    break
                self.enqueue(channel)
                self._ready.move_to_end(channel, last=False)  # a lease cannot wait for a crowd
        elif now >= health.next_try() and (channel := timetable.pop_due(now)) and health.may_try():
            self.enqueue(channel)

    async def _send(self, worker: Worker, trip: "list[Batch]") -> None:
        port, calls = trip[0].channel.address.port, [batch.call for batch in trip]
        results = await port.run(calls)
        failure, mistakes = _sort_errors(results)
        # One failure is no outage. A connection may have been reset while it was idle, which a
        # second try cures. Or the client was closed, which a second try would undo: that is why a
        # round trip that nobody awaits is not repeated.
        health = self.health
        is_forgiven = not self._has_just_failed and not health.is_down
        if failure and is_forgiven and self.worker is worker and any(b.is_awaited() for b in trip):
            results, is_forgiven = await port.run(calls), False
            failure, mistakes = _sort_errors(results)
        received_at = monotonic()
        if not failure:
            health.took(received_at - worker.sent_at)
        if health.is_down:
            health.login_error = next(filter(is_about_login, mistakes.values()), None)
        if self.worker is not worker:
            return
        is_outage = failure is not None and not is_forgiven
        if is_outage:
            health.failed(trip[0].channel.name, type(failure).__name__)
        elif health.is_down and len(mistakes) < len(trip):
            health.answered(trip[0].channel.name)
        with LOCK:
            if self.worker is not worker:
                return
            self._has_just_failed = failure is not None
            for index, batch in enumerate(trip):
                if isinstance(result := results[index], Exception):
                    batch.channel.lose(batch.requests, mistakes.get(index))
                else:
                    batch.channel.receive(batch, result, received_at)
            worker.trip = []
            if is_outage:
                self._lose_the_rest()
        try:
            for batch in trip:
                batch.channel.announce()
        finally:
            with LOCK:
                for batch in trip:
                    batch.finish()

    def _lose_the_rest(self) -> None:
        """Have every guard that is waiting for the store go by `on_store_error`."""
        waiting, self._ready, self._timeout = self._ready, OrderedDict(), math.inf
        for channel in [*waiting, *self.timetable.entries]:
            channel.lose([])

    def _dismiss_worker(self) -> None:
        """Leave the worker, and a round trip that is out, to themselves."""
        worker, self.worker = self.worker, None
        if worker is not None:
            worker.dismiss()
            for batch in worker.trip:
                batch.channel.lose(batch.requests)

    def _retire(self, worker: Worker) -> None:
        with LOCK:
            self.health.overdue.discard(worker)
            if self.worker is worker:  # its loop is shutting down
                self._dismiss_worker()
                self._lose_the_rest()
            elif self.worker is not None:
                self.worker.wake()  # it may have been waiting for an overdue one to end

    async def _watch(self, worker: Worker) -> None:
        if not await worker.watch(lambda: self._timeout):
            return
        trip = worker.trip
        self.health.failed(trip[0].channel.name if trip else None, "TimeoutError")
        with LOCK:
            if self.worker is worker:
                self.health.overdue.add(worker)
                self._dismiss_worker()
                self._lose_the_rest()
        self.start(worker.runtime)


def _sort_errors(results: list[Result]) -> tuple[Exception | None, dict[int, BaseException]]:
    """An error that may show an outage, and the mistakes in the set-up by their index."""
    failure, mistakes = None, {}
    for index, result in enumerate(results):
        if isinstance(result, Exception):
            if (mistake := find_mistake(result)) is None:
                failure = failure or result
            else:
                mistakes[index] = mistake
    return failure, mistakes


_links: "weakref.WeakKeyDictionary[object, dict[str | None, Link]]" = weakref.WeakKeyDictionary()


def link_to(port: Port, node: str | None = None) -> Link:
    """A Cluster has a link for each node, as one can fail alone."""
    with LOCK:
        links = _links.setdefault(port.pool, {})
        return links.get(node) or links.setdefault(node, Link())


def _restart_links() -> None:
    for links in _links.values():
        for link in links.values():
            link.restart()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restart_links)
