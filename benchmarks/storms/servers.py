"""Simulated servers. `answer(key)` makes one call, and each server counts calls and errors."""

import asyncio
import heapq
import math
from collections import deque

from .world import Throttled, Unavailable, now

NEVER = 1e6  # the latency of a call that hangs


class Server:
    """Answers after `latency` seconds, which may be a function, or raises what `fault(key)` gives.

    An error takes `error_latency`, or else as long as an answer.
    """

    def __init__(self, fault=lambda key: None, latency=0.02, error_latency=None):
        self.calls = self.errors = 0
        self.fault, self.error_latency = fault, error_latency
        self.latency = latency if callable(latency) else lambda: latency

    async def answer(self, key):
        self.calls += 1
        if error := self.fault(key):
            self.errors += 1
            await asyncio.sleep(self.error_latency or self.latency())
            raise error
        await asyncio.sleep(self.latency())


def down_during(start, end, error=Unavailable):
    return lambda key: start <= now() < end and error


class Workers(Server):
    """Workers with one queue, who also serve callers that have left.

    `work(time)` is how long a call takes that is begun then. A call that would have to queue for
    more than `max_backlog` seconds gets a 503.
    """

    def __init__(self, work, count=1, max_backlog=math.inf):
        super().__init__(self.shed, self.enqueue, error_latency=0.005)
        self.work, self.max_backlog, self.idle_at = work, max_backlog, [0.0] * count

    def shed(self, key):
        return self.idle_at[0] > now() + self.max_backlog and Unavailable

    def enqueue(self):
        turn = max(self.idle_at[0], now())
        done = turn + self.work(turn)
        heapq.heapreplace(self.idle_at, done)
        return done - now()


class ColdServer:
    """Goes down at `fails_at`, and restarts with an empty cache and a tenth of its capacity.

    It is at full speed after `warm_after` calls. A queue of `max_queue` crashes it for 5 s.
    """

    def __init__(self, fails_at, down, capacity, warm_after, max_queue):
        self.fails_at, self.capacity = fails_at, capacity
        self.warm_after, self.max_queue = warm_after, max_queue
        self.crashes = 0
        self.restart(fails_at + down)

    def restart(self, time):
        self.starts_at, self.served, self.due = time, 0, deque()

    async def answer(self, key):
        if now() < self.fails_at:
            await asyncio.sleep(0.02)
            return
        forget(self.due, now())
        if len(self.due) >= self.max_queue:
            self.crashes += 1
            self.restart(now() + 5)
        queue, running = self.due, now() >= self.starts_at
        if running:
            speed = self.capacity * (0.1 + 0.9 * min(1, self.served / self.warm_after))
            queue.append((queue[-1] if queue else now()) + 1 / speed)
            self.served += 1
        await asyncio.sleep(queue[-1] - now() if running else 0.005)
        if not running or queue is not self.due:
            raise Unavailable


class Slots(Server):
    """Refuses a call while `limit` others are in progress."""

    def __init__(self, limit, latency):
        super().__init__(lambda key: self.busy >= limit and Throttled, latency, 0.02)
        self.busy = 0

    async def answer(self, key):
        if self.fault(key):
            return await super().answer(key)
        self.calls += 1
        self.busy += 1
        try:
            await asyncio.sleep(self.latency())
        finally:
            self.busy -= 1


def forget(times, until):
    while times and times[0] <= until:
        times.popleft()


class Quota:
    """`limit` calls `per` seconds. `take()` admits a call and gives 0, or else the wait."""

    def __init__(self, limit, per=1):
        self.limit, self.per = limit, per

    def fault(self, key, error=Throttled, hint=False):
        wait = self.take()
        return wait > 0 and error(wait if hint else None)

    def ideal_time(self, jobs, tasks, latency):
        """What a batch takes if its client knows the quota, and fills each window at its start."""
        full_windows, last = divmod(jobs - 1, self.limit)
        return full_windows * self.per + math.ceil((last + 1) / tasks) * latency


class Bucket(Quota):
    BURST = 10
    empty_at = -math.inf  # when the bucket would have had no tokens

    def take(self):
        interval = self.per / self.limit
        token_at = max(self.empty_at, now() - self.BURST * interval) + interval
        if token_at <= now():
            self.empty_at = token_at
        return max(0, token_at - now())

    def ideal_time(self, jobs, tasks, latency):
        return jobs / self.limit * self.per + latency


class FixedWindow(Quota):
    ends_at = room = 0

    def take(self):
        if now() >= self.ends_at:
            self.ends_at, self.room = (now() // self.per + 1) * self.per, self.limit
        self.room -= 1
        return 0 if self.room >= 0 else self.ends_at - now()


class SlidingWindow(Quota):
    counts_refusals = False

    def __init__(self, limit, per):
        super().__init__(limit, per)
        self.expiries = deque(maxlen=limit)

    def take(self):
        forget(self.expiries, now())
        admitted = len(self.expiries) < self.limit
        if admitted or self.counts_refusals:
            self.expiries.append(now() + self.per)
        return 0 if admitted else self.expiries[0] - now()


class PunishingWindow(SlidingWindow):
    counts_refusals = True
