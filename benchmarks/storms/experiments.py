"""What bide's adaptive parts and schedules do beyond the five storms. Each returns its figures."""

import asyncio
import itertools
import math
import statistics

import bide

from .stacks import bide_stack
from .world import QuotaServer, Trace, Unavailable, now


def _until(seconds):
    return itertools.takewhile(lambda _: now() < seconds, itertools.count())


def _lost(*traces):
    return sum(not request.ok for trace in traces for request in trace.requests)


async def changing_quota(rng, *, limit=100, phase=30):
    """The quota halves, and later doubles again."""
    server = QuotaServer(rng, lambda t: limit / 2 if phase <= t < 2 * phase else limit)
    trace = Trace()
    await trace.batch(bide_stack(trace.watch(server)), 100, _until(3 * phase))

    def seconds_to_settle(start, rate):
        """After this, the client sends within 10% of `rate` in each 2 s of the phase."""
        sent = [call - start for call in trace.calls if call >= start]
        off = [
            step / 2 + 0.5
            for step in range(2 * (phase - 2))
            if abs(sum(0 <= call - step / 2 < 2 for call in sent) / (2 * rate) - 1) > 0.1
        ]
        return max(off, default=0.0)

    return {
        "jobs lost": _lost(trace),
        "s to follow the halving": seconds_to_settle(phase, limit / 2),
        "s to follow the doubling": seconds_to_settle(2 * phase, limit),
    }


async def shared_quota(rng, *, limit=100, clients=8, seconds=60):
    """Independent clients, each with a backlog, on one quota."""
    server, traces = QuotaServer(rng, lambda _: limit), [Trace() for _ in range(clients)]
    await asyncio.gather(
        *(trace.batch(bide_stack(trace.watch(server)), 12, _until(seconds)) for trace in traces)
    )
    done = [sum(r.ok and r.finished < seconds for r in trace.requests) for trace in traces]
    return {
        "quota used": sum(done) / (limit * seconds),
        "calls refused": len(server.refused) / sum(len(trace.calls) for trace in traces),
        "least share": min(done) / (limit * seconds / clients),
        "jobs lost": _lost(*traces),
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
    async def call():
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
        await Trace().poisson(call, rng, 3 * capacity, number * phase)
        work, latencies = zip(*served, strict=True)
        figures[f"capacity used, {count} workers"] = sum(work) / (count * (now() - began))
        figures[f"median latency over unloaded, {count}"] = statistics.median(latencies) / service
    return figures


async def llm_limits(rng, *, minutes=10, tokens_per_minute=200_000):
    """Requests and tokens per minute, with 4,000 tokens reserved and about 500 used."""
    rpm, tpm = bide.TokenBucket(1000, per=60), bide.TokenBucket(tokens_per_minute, per=60)
    policy, used, waits = bide.retrying(on=()), [], {4000: [], 400: []}

    async def job():
        reserved = 4000 if rng.random() < 0.8 else 400
        charge, arrived = tpm.take(reserved), now()
        async for attempt in policy.replace(limiter=[rpm, charge]):
            async with attempt:
                waits[reserved].append(now() - arrived)
                await asyncio.sleep(rng.uniform(1, 3))
        actual = reserved * rng.uniform(0.075, 0.175)
        charge.settle(actual)
        used.append(actual if now() < 60 * minutes else 0)

    await Trace().batch(job, 100, _until(60 * minutes))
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
