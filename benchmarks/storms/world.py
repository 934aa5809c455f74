"""The parts that the simulations are made of."""

import asyncio
import random
from dataclasses import dataclass, field

from bide import testing

ROUND_TRIP = 0.02


class Unavailable(Exception):
    pass


class Throttled(Exception):
    def __init__(self, retry_after=None):
        self.retry_after = retry_after


def now():
    return asyncio.get_running_loop().time()


def simulate(scenario, *args, seed, **settings):
    """Run a scenario on virtual time, with its own random numbers and everyone's jitter seeded."""
    random.seed(f"peers {seed}")
    with testing.instant(seed=seed):
        return testing.run(lambda: scenario(*args, random.Random(f"world {seed}"), **settings))


@dataclass
class Request:
    arrived: float
    finished: float
    ok: bool


@dataclass
class Trace:
    """What the server received, and what the callers got."""

    calls: list[float] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    figures: dict[str, float] = field(default_factory=dict)

    def watch(self, server):
        async def call():
            self.calls.append(now())
            await server()

        return call

    async def request(self, client):
        arrived, ok = now(), True
        try:
            await client()
        except Exception:
            ok = False
        self.requests.append(Request(arrived, now(), ok))

    async def poisson(self, client, rng, rate, seconds, stop=lambda: False):
        # Drawn in advance, so that every stack meets the same arrivals.
        gaps = [rng.expovariate(rate) for _ in range(round(rate * seconds * 1.5) + 50)]
        async with asyncio.TaskGroup() as group:
            for gap in gaps:
                await asyncio.sleep(gap)
                if now() >= seconds or stop():
                    break
                group.create_task(self.request(client))

    async def batch(self, client, tasks, jobs):
        """Run `jobs`, an iterator that the tasks share."""

        async def work():
            for _ in jobs:
                await self.request(client)

        await asyncio.gather(*(work() for _ in range(tasks)))

    def success_rate(self, after=0.0):
        outcomes = [request.ok for request in self.requests if request.arrived >= after]
        return sum(outcomes) / len(outcomes)


class QuotaServer:
    """Admits `rate(t)` calls a second with a burst, and refuses the rest."""

    def __init__(self, rng, rate, burst=10, retry_after=None):
        self.accepted, self.refused = [], []
        self._rng, self._rate, self._burst, self._retry_after = rng, rate, burst, retry_after
        self._tokens, self._filled_at = burst, 0.0

    async def __call__(self):
        await asyncio.sleep(ROUND_TRIP * self._rng.uniform(0.45, 0.55))
        earned = (now() - self._filled_at) * self._rate(now())
        self._tokens, self._filled_at = min(self._burst, self._tokens + earned), now()
        admitted = self._tokens >= 1
        self._tokens -= admitted
        (self.accepted if admitted else self.refused).append(now())
        await asyncio.sleep(ROUND_TRIP * self._rng.uniform(0.45, 0.55))
        if not admitted:
            raise Throttled(self._retry_after)


def quantile(values, share):
    return sorted(values)[min(len(values) - 1, int(share * len(values)))]
