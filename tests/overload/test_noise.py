"""Refusals that slowing down does not cure cost the default policy no more than plain retries."""

import asyncio
import random

import pytest

import bide
from benchmarks.storms.servers import Bucket
from benchmarks.storms.world import now, simulate

from ..core.support import Throttled


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level("ERROR", "bide")


def default():
    return bide.policy(on=ConnectionError, throttled=Throttled)


def plain():
    return bide.retrying(on=Throttled)


def server(rng, is_refused, hint):
    async def answer(job):
        if is_refused(job):
            await asyncio.sleep(0.02)
            raise Throttled(hint)
        await asyncio.sleep(rng.uniform(0.05, 0.15))

    return answer


async def batch(call, jobs, workers):
    """Return the jobs that were lost, and the seconds that it took."""
    todo, lost, start = iter(range(jobs)), set(), now()

    async def work():
        for job in todo:
            try:
                await call(job)
            except (Throttled, bide.RejectedError):
                lost.add(job)

    await asyncio.gather(*(work() for _ in range(workers)))
    return lost, now() - start


async def arrivals(rng, call, rate, jobs):
    """Return the jobs that succeeded within ten seconds."""
    in_time, tasks = set(), []

    async def make(job):
        async with asyncio.timeout(10):
            await call(job)
        in_time.add(job)

    for job in range(jobs):
        tasks.append(asyncio.create_task(make(job)))
        await asyncio.sleep(rng.expovariate(rate))
    await asyncio.gather(*tasks, return_exceptions=True)
    return in_time


@pytest.mark.parametrize("hint", [None, 1])
@pytest.mark.parametrize(("share", "workers", "jobs"), [(0.5, 10, 600), (0.3, 100, 1500)])
def test_random_refusals_slow_a_batch_little_more_than_with_plain_retries(
    share, workers, jobs, hint
):
    async def run(rng, policy):
        call = policy()(server(rng, lambda _: rng.random() < share, hint))
        return await batch(call, jobs, workers)

    lost, took = simulate(run, seed=1, policy=default)
    assert not lost
    assert took < 1.5 * simulate(run, seed=1, policy=plain)[1]


@pytest.mark.parametrize("hint", [None, 1])
@pytest.mark.parametrize(("share", "rate"), [(0.1, 1), (0.1, 5), (0.3, 0.2), (0.3, 5), (0.5, 5)])
def test_random_refusals_lose_no_more_arrivals_than_plain_retries(share, rate, hint):
    async def run(rng, policy):
        call = policy()(server(rng, lambda _: rng.random() < share, hint))
        return len(await arrivals(rng, call, rate, 120))

    gains = [
        simulate(run, seed=seed, policy=default) - simulate(run, seed=seed, policy=plain)
        for seed in (1, 2, 3)
    ]
    assert sum(gains) >= 0, gains


@pytest.mark.parametrize("hint", [None, 1])
@pytest.mark.parametrize("length", [10, 25])
def test_a_run_of_items_that_are_always_refused_loses_no_other(length, hint):
    bad = set(range(50, 50 + length))

    async def run(rng):
        return await batch(default()(server(rng, bad.__contains__, hint)), 150, 10)

    assert simulate(run, seed=1)[0] == bad


@pytest.mark.parametrize("hint", [None, 1, 30])
@pytest.mark.parametrize("rate", [5, 40])
def test_half_of_the_tenants_shut_out_starve_no_other(rate, hint):
    shut_out = {job for job in range(15, 200) if random.Random(job).random() < 0.5}

    async def run(rng):
        return await arrivals(rng, default()(server(rng, shut_out.__contains__, hint)), rate, 200)

    assert simulate(run, seed=1) == set(range(200)) - shut_out


@pytest.mark.parametrize(("share", "slowest"), [(0.02, 1.2), (0.2, 1.6)])
def test_random_refusals_on_top_of_a_quota_do_not_stall_a_batch(share, slowest):
    async def run(rng):
        quota = Bucket(50)
        call = default()(server(rng, lambda _: rng.random() < share or quota.take(), None))
        return await batch(call, 3000, 20)

    lost, took = simulate(run, seed=1)
    assert not lost
    assert took < slowest * 3000 / 50
