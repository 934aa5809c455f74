"""bide's Redis guards beside limits, pyrate-limiter and interlock-cb, on one redis-server.

Every library is given redis-py, so that the client is not what is compared.
"""

import argparse
import asyncio
import bisect
import contextlib
import functools
import gc
import inspect
import logging
import math
import multiprocessing
import time
import uuid

import interlock
import limits
import limits.aio.strategies
import pyrate_limiter as pyrate
import redis
import redis.asyncio
from interlock.integrations.redis import AsyncRedisStorage, RedisStorage

import bide
import bide.redis
from tests.redis.server import redis_server

from .table import print_table

QUOTA, PROCESSES, WAITERS = 500, 8, 200
PLENTY = 10**7


class Bide:
    def __init__(self, url, client, key, quota, per=1, *, paced=False):
        bucket = bide.redis.TokenBucket(client, key, quota, per, burst=1 if paced else quota)
        self.try_acquire, self.acquire = bucket.try_acquire, bucket.acquire


class Limits:
    def __init__(self, strategy, url, client, key, quota, per=1, *, paced=False):
        if is_async(client):
            storage = limits.storage.storage_from_string(f"async+{url}", implementation="redispy")
            self._limiter = getattr(limits.aio.strategies, strategy)(storage)
        else:
            storage = limits.storage.storage_from_string(url)
            self._limiter = getattr(limits.strategies, strategy)(storage)
        self._limit = (limits.RateLimitItemPerSecond(quota, per), key)
        self.try_acquire = functools.partial(self._limiter.hit, *self._limit)

    async def acquire(self):
        """limits cannot wait, so this sleeps until the reset time that it reports."""
        while not await self.try_acquire():
            window = await self._limiter.get_window_stats(*self._limit)
            await asyncio.sleep(max(0.001, window.reset_time - time.time()))


class Pyrate:
    def __init__(self, algorithm, url, client, key, quota, per=1, *, paced=False):
        rates = [pyrate.Rate(quota, per * 1000)]
        if algorithm == "GCRA":
            bucket = pyrate.StateBucket(rates, store=pyrate.RedisStateStore(client, key))
        else:
            with redis.Redis.from_url(url) as loader:
                script = pyrate.RedisBucket.init(rates, loader, key).script_hash
            bucket = pyrate.RedisBucket(rates, client, key, script)
        limiter = pyrate.Limiter(pyrate.SingleBucketFactory(bucket, schedule_leak=False))
        self.acquire = limiter.try_acquire_async
        attempt = limiter.try_acquire_async if is_async(client) else limiter.try_acquire
        self.try_acquire = functools.partial(attempt, blocking=False)


LIMITERS = {
    "bide": Bide,
    "limits, fixed window": functools.partial(Limits, "FixedWindowRateLimiter"),
    "limits, moving window": functools.partial(Limits, "MovingWindowRateLimiter"),
    "pyrate-limiter, log": functools.partial(Pyrate, "log"),
    "pyrate-limiter, GCRA": functools.partial(Pyrate, "GCRA"),
}


def is_async(client):
    return inspect.iscoroutinefunction(client.execute_command)


def new_key():
    return uuid.uuid4().hex


# A fleet on one quota.


def member(name, url, key, ready, seconds, results):
    logging.disable()
    times, failures = [], 0

    async def work(limiter, end):
        nonlocal failures
        while time.monotonic() < end:  # a peer's own timeout may swallow the cancellation
            try:
                await limiter.acquire()
            except Exception:
                failures += 1
                await asyncio.sleep(0.05)
            else:
                times.append(time.monotonic())

    async def main():
        make = functools.partial(LIMITERS[name], url, redis.asyncio.Redis.from_url(url))
        await make(new_key(), QUOTA).acquire()  # lazy imports
        limiter = make(key, QUOTA, paced=True)
        ready.wait(60)
        end = time.monotonic() + seconds
        tasks = [asyncio.create_task(work(limiter, end)) for _ in range(WAITERS // PROCESSES)]
        await asyncio.wait(tasks, timeout=seconds)
        results.put((times.copy(), failures))

    asyncio.run(main())


def run_fleet(name, warm_up, seconds, *, kill):
    """Return each process's admissions after the warm-up, the failures, and the round trips."""
    context = multiprocessing.get_context("fork")
    with redis_server() as server:
        results, ready = context.Queue(), context.Barrier(PROCESSES + 1)
        arguments = (name, server.url, new_key(), ready, warm_up + seconds, results)
        processes = [context.Process(target=member, args=arguments) for _ in range(PROCESSES)]
        for process in processes:
            process.start()
        ready.wait(60)
        start = time.monotonic() + warm_up
        with redis.Redis.from_url(server.url) as admin:
            reads = []
            for at in (start, start + seconds / (2 if kill else 1)):
                time.sleep(max(0, at - time.monotonic()))
                reads.append(admin.info("stats")["total_reads_processed"])
        if kill:
            server.kill()
        reports = [results.get(timeout=seconds + 60) for _ in processes]
        for process in processes:
            process.kill()
            process.join()
    admitted = [[at for at in times if start <= at < start + seconds] for times, _ in reports]
    return admitted, sum(failures for _, failures in reports), reads[1] - reads[0]


def merged(admitted):
    return sorted(at for times in admitted for at in times)


def busiest_second(times):
    return max((bisect.bisect_left(times, at + 1) - n for n, at in enumerate(times)), default=0)


def beyond_bound(times):
    """The most by which any span exceeds a paced bucket's 1 + rate * (span + 10 ms)."""
    worst, least = 0.0, math.inf
    for count, at in enumerate(times):
        lead = count - QUOTA * at
        least = min(least, lead)
        worst = max(worst, lead - least - QUOTA * 0.01)
    return worst


def fleet_tables(names, warm_up, seconds):
    rows = []
    for name in names:
        admitted, _, round_trips = run_fleet(name, warm_up, seconds, kill=False)
        times = merged(admitted)
        shares = [len(own) * PROCESSES / max(1, len(times)) for own in admitted]
        rows.append(
            [
                name,
                f"{len(times) / QUOTA / seconds:.1%}",
                busiest_second(times),
                f"{beyond_bound(times):.1f}",
                f"{min(shares):.0%} to {max(shares):.0%}",
                f"{round_trips / max(1, len(times)):.2f}",
            ]
        )
    header = ["Limiter", "Quota used", "Busiest second", "Calls beyond a paced bucket's bound"]
    header += ["Of an equal share", "Round trips per call"]
    print_table(f"{PROCESSES} processes, {WAITERS} waiters, {QUOTA} calls a second", header, rows)

    rows = []
    for name in names:
        admitted, failures, _ = run_fleet(name, warm_up, seconds, kill=True)
        times = merged(admitted)
        used, busiest = len(times) / QUOTA / seconds, busiest_second(times) / QUOTA
        rows.append([name, failures, f"{used:.1%}", f"{busiest:.2f}"])
    header = ["Limiter", "Failed calls", "Quota used", "Busiest second / quota"]
    print_table("The same, with Redis killed half-way", header, rows)


# One process.


async def calls_per_second(call, expected, seconds, tasks=1):
    """`call` is async or blocking, and returns whether it was admitted."""

    async def work(end):
        calls = 0
        while not calls or time.perf_counter() < end:
            result = call()
            assert (result if type(result) is bool else await result) is expected
            calls += 1
        return calls

    async def rate(seconds):
        began = time.perf_counter()
        calls = await asyncio.gather(*[work(began + seconds) for _ in range(tasks)])
        return sum(calls) / (time.perf_counter() - began)

    await rate(seconds / 5)  # connects, and loads scripts
    return max([await rate(seconds / 3) for _ in range(3)])


async def resolved(result):
    return await result if inspect.isawaitable(result) else result


def entering(guard, client):
    rejections = (bide.RejectedError, interlock.CircuitOpenError)

    async def enter_async():
        try:
            async with guard:
                return True
        except rejections:
            return False

    def enter_blocking():
        try:
            with guard:
                return True
        except rejections:
            return False

    return enter_async if is_async(client) else enter_blocking


async def limiter_case(make, url, client, admits):
    limiter = make(url, client, new_key(), *((PLENTY, 1) if admits else (1, 3600)))
    await resolved(limiter.try_acquire())
    return limiter.try_acquire


async def breaker_case(make, url, client, admits):
    breaker = make(client)
    for _ in range(0 if admits else 20):
        with contextlib.suppress(Exception):
            if is_async(client):
                async with breaker:
                    raise OSError
            with breaker:
                raise OSError
    return entering(breaker, client)


def bide_breaker(client):
    return bide.redis.CircuitBreaker(client, new_key(), open_for=60)


def interlock_breaker(client):
    storage = (AsyncRedisStorage if is_async(client) else RedisStorage)(client)
    return interlock.CircuitBreaker(name=new_key(), storage=storage)


async def bulkhead_case(url, client, admits):
    bulkhead = bide.redis.Bulkhead(client, new_key(), 1, max_wait=0)
    if not admits:
        await resolved(bulkhead.__aenter__() if is_async(client) else bulkhead.__enter__())
    return entering(bulkhead, client)


CASES = {
    **{f"Limiter: {name}": functools.partial(limiter_case, LIMITERS[name]) for name in LIMITERS},
    "Breaker: bide": functools.partial(breaker_case, bide_breaker),
    "Breaker: interlock-cb": functools.partial(breaker_case, interlock_breaker),
    "Bulkhead: bide": bulkhead_case,
}


async def process_tables(url, seconds):
    clients = [redis.asyncio.Redis.from_url(url), redis.Redis.from_url(url)]
    rows = []
    for name, make in LIMITERS.items():
        call = await limiter_case(make, url, clients[0], True)
        rows.append([name, f"{await calls_per_second(call, True, seconds * 3, tasks=100):,.0f}"])
    print_table("100 tasks in one process, no waiting", ["Limiter", "Acquires per second"], rows)

    rows = []
    for name, case in CASES.items():
        rows.append([name])
        for client in clients:
            for admits in (True, False):
                rate = await calls_per_second(await case(url, client, admits), admits, seconds)
                rows[-1].append(f"{1e6 / rate:.1f}")
    header = ["Guard", "Async, admitted", "Async, rejected"]
    header += ["Blocking, admitted", "Blocking, rejected"]
    print_table("One call at a time, in microseconds", header, rows)
    await clients[0].aclose()
    gc.collect()  # limits has no way to close its connections, which need the loop for that


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    parser.add_argument("--only", choices=["fleet", "process"], help="run one part")
    options = parser.parse_args()
    quick, only = options.quick, options.only
    if only in (None, "fleet"):
        fleet_tables(*((["bide"], 0.2, 0.3) if quick else (LIMITERS, 1, 3)))
    if only in (None, "process"):
        with redis_server() as server:
            asyncio.run(process_tables(server.url, 0.02 if quick else 0.3))


if __name__ == "__main__":
    main()
