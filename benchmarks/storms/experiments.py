"""What bide's parts do in situations that no storm covers. Each experiment returns its figures."""

import asyncio
import functools
import itertools
import math
import statistics

import bide

from ..table import print_table
from .clients import bide_guards
from .servers import Bucket, Server
from .world import Unavailable, closed_loop, now, open_loop, poisson, simulate


def _until(seconds):
    return itertools.takewhile(lambda _: now() < seconds, itertools.count())


async def shared_quota(rng, *, limit=100, clients=8, seconds=60):
    """Independent clients, each with a backlog, on one quota."""
    server = Server(Bucket(limit).fault, lambda: rng.uniform(0.018, 0.022))
    batches = await asyncio.gather(
        *(closed_loop(bide_guards(server.answer), _until(seconds), 12) for _ in range(clients))
    )
    done = [sum(job.answered and job.finished < seconds for job in batch) for batch in batches]
    return {
        "quota used": sum(done) / (limit * seconds),
        "calls refused": server.errors / server.calls,
        "least share": min(done) / (limit * seconds / clients),
        "jobs lost": sum(batch.lost() for batch in batches),
    }


async def healthy_breaker(rng, *, calls=1_000_000):
    """A default breaker before a dependency that fails a tenth of its calls at random."""

    @bide.CircuitBreaker()
    def call():
        if rng.random() < 0.1:
            raise Unavailable

    rejected = 0
    for _ in range(calls):
        try:
            call()
        except Unavailable:
            pass
        except bide.CircuitOpenError:
            rejected += 1
    return {"calls rejected": rejected}


async def worker_pool(rng, *, workers=(10, 40), phase=30, service=0.05, spread=0.25):
    """An adaptive bulkhead before workers with an unbounded queue, at thrice their capacity."""
    bulkhead, free_at, served = bide.AdaptiveBulkhead(max_wait=0), [], []

    @bulkhead
    async def call(key):
        arrived = now()
        worker = min(range(len(free_at)), key=free_at.__getitem__)
        work = rng.lognormvariate(math.log(service), spread)
        free_at[worker] = max(arrived, free_at[worker]) + work
        await asyncio.sleep(free_at[worker] - arrived)
        served.append((work, now() - arrived))

    figures = {}
    for number, count in enumerate(workers, 1):
        free_at[:] = [now()] * count
        served.clear()
        capacity = count / (service * math.exp(spread**2 / 2))
        began = now()
        await open_loop(rng, poisson(rng, 3 * capacity, number * phase, began), call)
        work, latencies = zip(*served, strict=True)
        figures[f"capacity used, {count} workers"] = sum(work) / (count * (now() - began))
        figures[f"median latency over unloaded, {count}"] = statistics.median(latencies) / service
    return figures


async def llm_limits(rng, *, minutes=10, tokens_per_minute=200_000):
    """Requests and tokens per minute, with 4,000 tokens reserved and about 500 used."""
    rpm, tpm = bide.TokenBucket(1000, per=60), bide.TokenBucket(tokens_per_minute, per=60)
    policy, used, waits = bide.retrying(on=()), [], {4000: [], 400: []}

    async def job(key):
        reserved = 4000 if rng.random() < 0.8 else 400
        charge, arrived = tpm.take(reserved), now()
        async for attempt in policy.replace(limiter=[rpm, charge]):
            async with attempt:
                waits[reserved].append(now() - arrived)
                await asyncio.sleep(rng.uniform(1, 3))
        actual = reserved * rng.uniform(0.075, 0.175)
        charge.settle(actual)
        used.append(actual if now() < 60 * minutes else 0)

    await closed_loop(job, _until(60 * minutes), 100)
    return {
        "token quota used": sum(used) / (tokens_per_minute * minutes),
        "wait of large over small": statistics.mean(waits[4000]) / statistics.mean(waits[400]),
    }


async def contention(rng, *, jitter, clients=100):
    """Clients race to update one optimistically locked row: a read, then a write."""
    version = writes = 0

    async def travel():
        await asyncio.sleep(abs(rng.gauss(0.010, 0.002)))

    @bide.retrying(on=(), attempts=None, backoff=bide.Exponential(0.01, 2, jitter=jitter))
    async def update():
        nonlocal version, writes
        await travel()
        seen = version
        await travel()
        await travel()
        writes += 1
        won = seen == version
        version += won
        await travel()
        if not won:
            raise bide.TryAgain

    await asyncio.gather(*(update() for _ in range(clients)))
    return {"writes": writes}


def _run(experiment, settings, seed):
    return simulate(experiment, seed=seed, **settings)


def report(seeds, quick, map=map):
    rows = []
    for experiment, settings in (
        (shared_quota, {"seconds": 5} if quick else {}),
        (healthy_breaker, {"calls": 1000} if quick else {}),
        (worker_pool, {"phase": 1} if quick else {}),
        (llm_limits, {"minutes": 1} if quick else {}),
        *((contention, {"jitter": jitter}) for jitter in ("none", "full", "equal")),
    ):
        runs = list(map(functools.partial(_run, experiment, settings), seeds))
        title = " ".join([experiment.__name__, *(f"{k}={v}" for k, v in settings.items())])
        for name in runs[0]:
            values = [run[name] for run in runs]
            span = f"{min(values):.4g} to {max(values):.4g}"
            rows.append([title, name, f"{statistics.fmean(values):.4g}", span])
    print_table("Further experiments", ["Experiment", "Figure", "Mean", "Range"], rows)
