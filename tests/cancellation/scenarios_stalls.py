"""The sweep's scenarios for a map that sends scouts, and a stream that `stop` ends."""

import contextlib

import anyio

import bide

from .scenarios import assert_idle, scenario


@scenario()
async def batch_with_scouts(trial):
    breaker, taken, seen = bide.CircuitBreaker(max_wait=None), [], []
    policy = bide.retrying(on=trial.on, breaker=breaker)
    breaker.force_open()

    def items():
        for item in range(4):
            taken.append(item)
            yield item

    async def work(item):
        started.append(item)
        await policy.call(trial.call, 1)

    async def recover():
        await anyio.sleep(2)
        breaker.reset()

    started, results = [], bide.map(work, items(), concurrency=2)

    async def victim():
        async with results:
            async for result in results:
                seen.append(result.item)

    await trial.run(victim, recover, gated=False)
    assert sorted(seen + results.unfinished) == taken
    assert trial.landed or started == [0, 1, 3, 2]
    assert_idle(breaker)


@scenario()
async def stream_with_a_stop(trial):
    stop, bulkhead, connected = anyio.Event(), bide.Bulkhead(1), []
    policy = bide.retrying(on=trial.on, bulkhead=bulkhead, stop=stop)

    async def source():
        connected.append(True)
        try:
            await trial.call(0.5)
            while True:
                yield
                await anyio.sleep(1)
        finally:
            connected.pop()

    async def victim():
        with contextlib.suppress(bide.GaveUpError):
            async with policy.stream(source) as items:
                async for _ in items:
                    pass

    async def stopper():
        await anyio.sleep(2)
        stop.set()

    await trial.run(victim, stopper)
    assert not connected
    assert_idle(bulkhead)
