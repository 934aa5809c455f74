"""The sweep's scenarios for `map`, `stream`, `cached` and `delays(stop=)`."""

from functools import partial

import anyio

import bide

from .scenarios import assert_idle, scenario


@scenario(plain_items=(False,), async_items=(True,))
async def batch(is_async, trial):
    bulkhead, taken, seen = bide.Bulkhead(1), [], []
    policy = bide.retrying(on=trial.on, attempts=2, backoff=1, bulkhead=bulkhead)

    async def work(item):
        await policy.call(trial.call, 1, OSError() if item == 1 else None, disguise=True)

    def items():
        for item in range(3):
            taken.append(item)
            yield item

    async def async_items():
        source = items()
        for _ in range(3):
            await anyio.sleep(0)
            yield next(source)

    results = bide.map(
        work, async_items() if is_async else items(), concurrency=2, ordered=is_async
    )

    async def victim():
        async with results:
            async for result in results:
                seen.append(result)
                await anyio.sleep(0.5)

    await trial.run(victim, gated=False, keeps_disguise=False)
    assert sorted([each.item for each in seen] + results.unfinished) == taken
    assert all(each.error is None or each.error in trial.failures for each in seen)
    assert_idle(bulkhead)


@scenario(alone=((),), second=((0, 0),), first=((0.5,),))
async def shared_call(arrivals, trial):
    bulkhead, answers = bide.Bulkhead(1), []

    @bide.cached(on=trial.on, stale_for=60)
    @bulkhead
    async def read():
        await trial.call(1, disguise=True)
        return "ok"

    async def bystander(after):
        await anyio.sleep(after)
        answers.append(await read())

    await trial.run(read, *[partial(bystander, after) for after in arrivals], gated=False)
    assert answers == ["ok"] * len(arrivals)
    assert_idle(bulkhead)


@scenario(untimed=(None, 9), timed=(5, 9), timing_out=(1, 9), timed_with_a_break=(5, 2))
async def stream(attempt_timeout, wanted, trial):
    bulkhead, breaker, connected, seen = bide.Bulkhead(1), bide.CircuitBreaker(), [], []
    policy = bide.retrying(
        on=trial.on, backoff=1, attempt_timeout=attempt_timeout, bulkhead=bulkhead, breaker=breaker
    )

    async def source(last=-1):
        connected.append(last)
        try:
            await trial.call(0.25, disguise=True)
            for item in range(last + 1, 3):
                if (last, item) == (-1, 1):
                    await anyio.sleep(2)
                    trial.failures.append(OSError())
                    raise trial.failures[-1]
                await anyio.sleep(0.5)
                yield item
        finally:
            connected.remove(last)

    async def victim():
        async with policy.stream(source, source) as items:
            async for item in items:
                seen.append(item)
                if len(seen) == wanted:
                    break
                await anyio.sleep(1)

    async def bystander():
        async with bulkhead:
            await anyio.sleep(1)

    await trial.run(victim, bystander, bystander)
    assert seen == list(range(len(seen) if trial.landed else min(wanted, 3)))
    assert not connected
    assert_idle(bulkhead, breaker)


@scenario()
async def delays_with_a_stop(trial):
    stop = anyio.Event()

    async def victim():
        async for _ in bide.delays(2, stop=stop):
            await trial.call(1)

    async def stopper():
        await anyio.sleep(5)
        stop.set()

    await trial.run(victim, stopper)
