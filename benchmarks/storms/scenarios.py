"""The five storms. Each takes a stack, which wraps a server's call in a client."""

import asyncio
import math

from .world import ROUND_TRIP, QuotaServer, Trace, Unavailable, now, quantile

ONSET = 5.0


async def brownout(stack, rng, *, rate=200, seconds=30):
    async def server():
        await asyncio.sleep(ROUND_TRIP)
        if rng.random() < 0.2:
            raise Unavailable

    trace = Trace()
    await trace.poisson(stack(trace.watch(server)), rng, rate, seconds)
    trace.figures = {"success": trace.success_rate()}
    return trace


async def outage(stack, rng, *, rate=200, seconds=30, aftermath=70):
    # The length varies, or a fixed open time could line up with the end of the outage.
    back_at = ONSET + seconds * rng.uniform(0.85, 1.15)

    async def server():
        down = ONSET <= now() < back_at
        await asyncio.sleep(ROUND_TRIP)
        if down:
            raise Unavailable

    trace = Trace()

    def has_recovered():
        latest = trace.requests[-20:]
        return now() > back_at + 10 and all(request.ok for request in latest)

    client = stack(trace.watch(server))
    await trace.poisson(client, rng, rate, back_at + aftermath, stop=has_recovered)
    last_failure = max(request.arrived for request in trace.requests if not request.ok)
    trace.figures = {
        "calls": sum(ONSET <= call < back_at for call in trace.calls),
        "recovery": max(0.0, last_failure - back_at),
    }
    return trace


async def overload(stack, rng, *, rate=200, seconds=45):
    slow_until, free_at = ONSET + 10, 0.0

    async def server():
        # One FIFO queue at 80% load. A caller that gives up is served all the same.
        nonlocal free_at
        start = max(now(), free_at)
        free_at = start + 0.8 / rate * (5 if ONSET <= start < slow_until else 1)
        await asyncio.sleep(free_at - now())

    trace = Trace()
    await trace.poisson(stack(trace.watch(server)), rng, rate, seconds)
    trace.figures = {"success": trace.success_rate(after=slow_until)}
    return trace


async def quota(stack, rng, *, limit=100, seconds=30, tasks=100, retry_after=None):
    server, trace = QuotaServer(rng, lambda _: limit, retry_after=retry_after), Trace()
    await trace.batch(stack(trace.watch(server)), tasks, iter(range(round(limit * seconds))))
    trace.figures = {
        "refused": len(server.refused),
        "lost": sum(not request.ok for request in trace.requests),
        "time": now() / seconds,
    }
    return trace


async def tail(stack, rng, *, rate=200, seconds=30):
    async def server():
        slow = rng.random() < 0.02
        await asyncio.sleep(0.8 if slow else rng.lognormvariate(math.log(ROUND_TRIP), 0.25))

    trace = Trace()
    await trace.poisson(stack(trace.watch(server), hedged=True), rng, rate, seconds)
    trace.figures = {
        "p99": quantile([request.finished - request.arrived for request in trace.requests], 0.99),
        "calls": len(trace.calls) / len(trace.requests),
    }
    return trace


STORMS = (brownout, outage, overload, quota, tail)
