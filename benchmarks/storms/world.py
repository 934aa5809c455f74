"""Virtual time, the errors of a simulated server, and the callers that put load on it."""

import asyncio
import itertools
import math
import random
from dataclasses import dataclass
from unittest import mock

from bide import testing

IN_TIME = 10  # seconds; a later answer is of no use to whoever asked


class Refusal(Exception):
    """An error response, with the attributes by which HTTP errors are recognised."""

    def __init_subclass__(cls, status):
        cls.status_code = status

    def __init__(self, retry_after=None):
        self.headers = {"Retry-After": f"{math.ceil(retry_after)}"} if retry_after else {}


class Unavailable(Refusal, status=503):
    """The server did not handle the call."""


class InternalError(Unavailable, status=500):
    """The call failed, perhaps because of what it asked for."""


class Throttled(Refusal, status=429):
    """The server asks for fewer calls."""


class SlowDown(Throttled, status=503):
    """Throttling as nginx and S3 signal it."""


def now():
    return asyncio.get_running_loop().time()


def simulate(scenario, *args, seed, **settings):
    """Run `scenario(*args, rng, **settings)` on virtual time, with all jitter seeded."""

    async def main():
        clock = asyncio.get_running_loop().time
        with mock.patch("time.monotonic", clock):  # the clock of the other libraries
            return await scenario(*args, random.Random(f"world {seed}"), **settings)

    random.seed(f"peers {seed}")
    with testing.instant(seed=seed):
        return testing.run(main)


@dataclass(slots=True)
class Request:
    arrived: float
    key: int
    finished: float = math.inf
    answered: bool = False

    @property
    def latency(self):
        return self.finished - self.arrived

    @property
    def good(self):
        return self.answered and self.latency <= IN_TIME

    async def send(self, call):
        try:
            await call(self.key)
        except Exception:
            self.answered = False
        else:
            self.answered = True
        self.finished = now()


class Requests(list):
    """What the callers got."""

    def where(self, test):
        return Requests(filter(test, self))

    def since(self, start):
        return self.where(lambda request: request.arrived >= start)

    def success(self):
        return 100 * sum(request.good for request in self) / len(self) if self else 100.0

    def lost(self):
        return sum(not request.answered for request in self)

    def latency(self, quantile):
        """A request that never ended counts as 99 s."""
        ordered = sorted(request.latency for request in self)
        return min(99, ordered[int(quantile * len(ordered))]) if ordered else 0.0

    def served_between(self, start, end):
        return self.where(lambda request: request.good and start <= request.finished < end)

    def recovery(self, back_at):
        """How long after `back_at` the last request arrived that was not good."""
        return max([0.0, *(request.arrived - back_at for request in self if not request.good)])


def poisson(rng, rate, end, start=0.0):
    """Random times of arrival. They are drawn in advance, so every library meets the same."""
    times = itertools.accumulate(iter(lambda: rng.expovariate(rate), None), initial=start)
    return list(itertools.takewhile(lambda time: time < end, times))


async def open_loop(rng, times, *calls, keys=1, grace=IN_TIME):
    """Start a request at each time, whatever became of the earlier ones, through one of `calls`.

    Requests that still run `grace` seconds after the last arrival are cancelled, and have failed.
    """
    requests = Requests(Request(time, rng.randrange(keys)) for time in times)
    routes = rng.choices(calls, k=len(requests))
    try:
        async with asyncio.timeout_at(times[-1] + grace), asyncio.TaskGroup() as group:
            for request, call in zip(requests, routes, strict=True):
                if request.arrived > now():
                    await asyncio.sleep(request.arrived - now())
                group.create_task(request.send(call))
    except TimeoutError:
        pass
    return requests


async def closed_loop(call, keys, tasks):
    """Run a job for each key. A task takes another job when its last one returns or raises."""
    requests, backlog = Requests(), iter(keys)

    async def work():
        for key in backlog:
            requests.append(request := Request(now(), key))
            await request.send(call)

    async with asyncio.TaskGroup() as group:
        for _ in range(tasks):
            group.create_task(work())
    return requests
