"""Batches against servers that announce their quota in headers, on virtual time.

python -m benchmarks.header_quotas [--quick] [--only NAME,NAME] [--seeds 1,2]

A server stamps its headers when a request arrives and answers after a log-normal time, so replies
come late and out of order. 100 workers are split among clients that know nothing of each other.
"""

import argparse
import asyncio
import collections
import logging
import math
import statistics
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from email.utils import formatdate

import httpx

from bide.http.httpx import AsyncClient

from .storms.world import now, simulate
from .table import print_table

WORKERS = 100
# The servers' clock at virtual time 0. It is years off the local one, which must not matter.
EPOCH = 1_600_000_000.4


@dataclass
class Limit:
    """`size` requests or tokens for each `per` seconds."""

    size: int
    per: float
    unit: str = "requests"
    is_shown: bool = True

    def wait(self, cost):
        """The seconds until `cost` fits."""
        return 0 if self.left() >= cost else self.reset()


@dataclass
class Window(Limit):
    used: collections.Counter = field(default_factory=collections.Counter, init=False)

    def _position(self):
        return divmod(now() + self.per / 4, self.per)  # the batch starts in mid-window

    def left(self):
        return self.size - self.used[self._position()[0]]

    def reset(self):
        return self.per - self._position()[1]

    def take(self, cost):
        self.used[self._position()[0]] += cost


@dataclass
class Sliding(Limit):
    """Its reset is when the oldest request leaves the window."""

    times: collections.deque = field(default_factory=collections.deque, init=False)

    def left(self):
        while self.times and self.times[0] <= now() - self.per:
            self.times.popleft()
        return self.size - len(self.times)

    def reset(self):
        return self.times[0] + self.per - now() if self.times else self.per

    def take(self, cost):
        self.times.append(now())


@dataclass
class Bucket(Limit):
    """Its reset is when it is whole again."""

    whole_at: float = field(default=0.0, init=False)

    def left(self):
        return self.size * (1 - self.reset() / self.per)

    def reset(self):
        return max(0.0, self.whole_at - now())

    def wait(self, cost):
        return max(0.0, cost - self.left()) * self.per / self.size

    def take(self, cost):
        self.whole_at = max(self.whole_at, now()) + cost * self.per / self.size


# The services' spellings of one limit.


def github(limit):
    yield "x-ratelimit-limit", limit.size
    yield "x-ratelimit-remaining", int(limit.left())
    yield "x-ratelimit-reset", math.ceil(EPOCH + now() + limit.reset())
    yield "x-ratelimit-resource", "core"


def openai(limit):
    yield f"x-ratelimit-limit-{limit.unit}", limit.size
    yield f"x-ratelimit-remaining-{limit.unit}", int(limit.left())
    yield f"x-ratelimit-reset-{limit.unit}", "{:.0f}m{:.3f}s".format(*divmod(limit.reset(), 60))


def anthropic(limit):
    left = int(limit.left()) if limit.unit == "requests" else int(round(limit.left(), -3))
    whole_at = datetime.fromtimestamp(math.ceil(EPOCH + now() + limit.reset()), UTC)
    yield f"anthropic-ratelimit-{limit.unit}-limit", limit.size
    yield f"anthropic-ratelimit-{limit.unit}-remaining", left
    yield f"anthropic-ratelimit-{limit.unit}-reset", f"{whole_at:%Y-%m-%dT%H:%M:%SZ}"


def ietf(limit):
    yield "RateLimit-Policy", f'"{limit.per}s";q={limit.size};w={limit.per}'
    yield "RateLimit", f'"{limit.per}s";r={int(limit.left())};t={math.ceil(limit.reset())}'


@dataclass(frozen=True)
class Scenario:
    spelling: object
    limits: list
    jobs: int = 3000
    clients: int = 1
    most_refused: int = 2
    most_time: float = 1.03  # over the ideal
    hints: bool = True
    lag: float = 0  # the age of the counts in the headers


class Server:
    def __init__(self, scenario, rng, shows_headers=True):
        self.scenario, self.rng, self.refused = scenario, rng, 0
        self.limits = [replace(limit) for limit in scenario.limits]
        self._shown = [limit for limit in self.limits if limit.is_shown and shows_headers]
        self._stamps = collections.deque()

    def cost(self, limit, job):
        return 1 if limit.unit == "requests" else 200 + job * 1237 % 2800

    def wait(self, job):
        return max(limit.wait(self.cost(limit, job)) for limit in self.limits)

    def take(self, job):
        for limit in self.limits:
            limit.take(self.cost(limit, job))

    async def work(self):
        await asyncio.sleep(0.5 * self.rng.lognormvariate(0, 0.8))

    async def __call__(self, request):
        await asyncio.sleep(self.rng.uniform(0.005, 0.05))
        job = int(request.url.path.rpartition("/")[2])
        if not (wait := self.wait(job)):
            self.take(job)
        headers = [*self._quota_headers(), ("Date", formatdate(EPOCH + now(), usegmt=True))]
        if not wait:
            await self.work()
            return httpx.Response(200, headers=headers)
        self.refused += 1
        await asyncio.sleep(0.03)
        hint = [("Retry-After", f"{math.ceil(wait)}")] * self.scenario.hints
        return httpx.Response(429, headers=headers + hint)

    def _quota_headers(self):
        spell, stamps, lag = self.scenario.spelling, self._stamps, self.scenario.lag
        stamps.append((now(), [(k, f"{v}") for limit in self._shown for k, v in spell(limit)]))
        while len(stamps) > 1 and (stamps[1][0] <= now() - lag or stamps[0][0] < now() - 2 * lag):
            stamps.popleft()
        return stamps[0][1]


MINUTE, REFILLING = Window(600, 60), Bucket(600, 60)
TOKENS = Bucket(300_000, 60, "tokens")
HOURLY = Window(5000, 3600)
SCENARIOS = {
    "window": Scenario(github, [MINUTE]),
    "window, 4 clients": Scenario(github, [MINUTE], clients=4, most_refused=25),
    "bucket": Scenario(openai, [REFILLING]),
    "bucket, 4 clients": Scenario(openai, [REFILLING], clients=4, most_refused=25),
    "no hints, 4 clients": Scenario(openai, [REFILLING], clients=4, most_refused=25, hints=False),
    "tokens": Scenario(openai, [TOKENS], 1000),
    "tokens, 4 clients": Scenario(openai, [TOKENS], 1000, clients=4, most_refused=50),
    "requests and tokens": Scenario(openai, [Bucket(200, 60), TOKENS], 1000),
    "Anthropic": Scenario(anthropic, [Bucket(200, 60), TOKENS], 1000),
    "Anthropic, 4 clients": Scenario(anthropic, [REFILLING, TOKENS], 1000, 4, most_refused=50),
    "IETF, two windows": Scenario(ietf, [Window(200, 10), MINUTE]),
    "IETF, sliding": Scenario(ietf, [Sliding(600, 60)], most_refused=25, most_time=1.1),
    "stale window": Scenario(github, [MINUTE], lag=1),
    "stale bucket": Scenario(openai, [REFILLING], lag=1),
    "unshown limit": Scenario(
        github, [HOURLY, Sliding(20, 1, is_shown=False)], 1000, most_refused=150, most_time=1.35
    ),
    "ample quota": Scenario(github, [HOURLY], 1000, most_refused=0, most_time=1.2),
}


async def run_batch(scenario, calls):
    """Return the jobs that were lost, and the seconds that the batch took."""
    jobs, lost = iter(range(scenario.jobs)), 0

    async def work(call):
        nonlocal lost
        for job in jobs:
            try:
                await call(job)
            except Exception:
                lost += 1

    await asyncio.gather(*(work(calls[index % len(calls)]) for index in range(WORKERS)))
    return lost, now()


async def ideal_time(scenario, rng):
    """Of a client that sees the server's own counters, with no delay."""
    server, line = Server(scenario, rng), asyncio.Lock()

    async def call(job):
        async with line:
            while wait := server.wait(job):
                await asyncio.sleep(wait + 1e-6)
            server.take(job)
        await server.work()

    return (await run_batch(scenario, [call]))[1]


async def through_bide(scenario, rng, shows_headers):
    server = Server(scenario, rng, shows_headers)

    def new_client():
        client = AsyncClient(transport=httpx.MockTransport(server), base_url="http://api.test")

        async def call(job):
            (await client.get(f"/jobs/{job}")).raise_for_status()

        return call

    lost, took = await run_batch(scenario, [new_client() for _ in range(scenario.clients)])
    return lost, server.refused, took


def measure(scenario, seed, shows_headers=True):
    """Return the jobs lost, the requests refused, and the time over the ideal."""
    lost, refused, took = simulate(through_bide, scenario, seed=seed, shows_headers=shows_headers)
    return lost, refused, took / simulate(ideal_time, scenario, seed=seed)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="two scenarios and one seed")
    parser.add_argument("--only", default="", help="starts of the scenarios' names")
    parser.add_argument("--seeds", default="1,2")
    options = parser.parse_args()
    if options.quick:
        options.only, options.seeds = "Anthropic", "1"
    seeds = [int(seed) for seed in options.seeds.split(",")]
    logging.disable()

    def means(scenario, shows_headers):
        runs = [measure(scenario, seed, shows_headers) for seed in seeds]
        return [statistics.mean(figures) for figures in zip(*runs, strict=True)]

    def row(name, scenario):
        lost, refused, time = means(scenario, shows_headers=True)
        is_met = not lost and refused <= scenario.most_refused and time <= scenario.most_time
        target = f"{scenario.most_refused}; {scenario.most_time}{'' if is_met else ' MISS'}"
        _, blind_refused, blind_time = means(scenario, shows_headers=False)
        blind = f"{blind_refused:.0f}; {blind_time:.2f}"
        return name, f"{lost:g}", f"{refused:g}", f"{time:.2f}", target, blind

    starts = tuple(options.only.split(","))
    print_table(
        "Quotas from headers",
        ["Quota", "Jobs lost", "Refused", "Time over the ideal", "Target", "Without the headers"],
        [row(name, scenario) for name, scenario in SCENARIOS.items() if name.startswith(starts)],
    )


if __name__ == "__main__":
    main()
