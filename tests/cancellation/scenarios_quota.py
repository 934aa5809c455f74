"""The adaptive limiter while its quota is spent."""

import anyio

import bide

from .scenarios import scenario


class Throttled(Exception):
    pass


@scenario()
async def spent_window(trial):
    """A probe that is cancelled must not leave the others held."""
    policy, began = bide.policy(on=(), throttled=Throttled, backoff=0), anyio.current_time()

    async def call():
        if anyio.current_time() - began < 1:
            raise Throttled
        await trial.call(1, disguise=True)

    async def use():
        await policy.call(call)

    await trial.run(use, use)
    await anyio.sleep(1)
    with bide.deadline(1):
        await policy.call(anyio.sleep, 0)
    assert policy.limiter.statistics().waiting == 0


@scenario()
async def announced_quota(trial):
    """A waiter that is cancelled must use none of the next window."""
    policy, began, times = bide.policy(on=()), anyio.current_time(), []

    async def call():
        times.append(elapsed := anyio.current_time() - began)
        headers = {"RateLimit": f"limit=1, remaining=0, reset={5 - elapsed % 5}"}
        bide.current_attempt().observe(headers)

    async def use():
        await policy.call(call)
        await trial.call(1)

    await policy.call(call)
    await trial.run(use, use)
    assert [round(time, 1) for time in times] == [0, 5, 10][: len(times)]
    assert policy.limiter.statistics().waiting == 0
