"""The Redis guards in the cancellation sweep."""

import functools
import threading

import anyio
import pytest

import bide
from bide._runtime.parking import is_abandoned
from tests.cancellation.harness import MODES, sweep

from .fleet import Fleet, channel_of, connect, until
from .server import wait_until
from .test_contract import HOUR


async def bucket_gets_its_tokens_back(trial, fleet):
    bucket = fleet.bucket(1, HOUR, burst=10)

    async def use():
        async with bucket:
            await trial.call()

    await trial.run(use, use)
    await is_at_rest(bucket)
    assert bucket.statistics().tokens == pytest.approx(10 - trial.calls, abs=0.1)


async def bucket_forgets_its_waiter(trial, fleet):
    bucket = fleet.bucket(400)

    async def use():
        await bucket.acquire()
        await trial.call()

    await trial.run(use, use, use)
    await is_at_rest(bucket)


async def bulkhead_gets_its_slot_back(trial, fleet):
    bulkhead = fleet.bulkhead(1)

    async def use():
        async with bulkhead:
            await trial.call()

    await trial.run(use, use)
    await is_at_rest(bulkhead)
    assert bulkhead.statistics().in_use == 0


async def probe_is_freed(trial, fleet):
    breaker = fleet.breaker(consecutive=1, open_for=0)
    await fleet.fail(breaker)

    async def use():
        async with breaker:
            await trial.call(disguise=True)

    await trial.run(use, gated=False)
    await is_at_rest(breaker)
    assert await fleet.admits(fleet.breaker())


async def breaker_forgets_its_waiter(trial, fleet):
    breaker = fleet.breaker(consecutive=1, open_for=0, max_wait=None)
    await fleet.fail(breaker)

    async def use():
        async with breaker:
            await trial.call()

    await trial.run(use, use, gated=False)
    await is_at_rest(breaker)
    assert breaker.statistics().probes == 0
    assert await fleet.admits(fleet.breaker())


async def policy_releases_everything(trial, fleet):
    bucket, bulkhead, breaker = fleet.bucket(1, HOUR, burst=10), fleet.bulkhead(1), fleet.breaker()
    policy = bide.retrying(on=trial.on, limiter=bucket, bulkhead=bulkhead, breaker=breaker)
    await trial.run(functools.partial(policy.call, trial.call))
    for guard in (bucket, bulkhead, breaker):
        await is_at_rest(guard)
    assert bucket.statistics().tokens == pytest.approx(10 - trial.calls, abs=0.1)
    assert bulkhead.statistics().in_use == breaker.statistics().failures == 0


async def is_at_rest(guard):
    await anyio.lowlevel.checkpoint()
    await until(lambda: channel_of(guard).link.worker is None)
    assert guard.statistics().waiting == 0
    assert not guard._blocks


@pytest.mark.parametrize(
    "scenario",
    [
        bucket_gets_its_tokens_back,
        bucket_forgets_its_waiter,
        bulkhead_gets_its_slot_back,
        probe_is_freed,
        breaker_forgets_its_waiter,
        policy_releases_everything,
    ],
)
@pytest.mark.parametrize(("backend", "way"), MODES)
def test_sweep(server, scenario, backend, way):
    client = functools.partial(connect, "coredis" if backend == "trio" else "redis", server)
    run = lambda trial: scenario(trial, Fleet(trial.shared))  # noqa: E731
    sweep(run, backend, way, virtual=False, around=client)


@pytest.mark.parametrize("kind", ["redis-blocking"])
@pytest.mark.parametrize(
    "point", ["bide.redis._channel.Channel.ask", "bide.redis._waiting.Wait.park"]
)
async def test_keyboard_interrupt_gives_everything_back(fleet, admin, monkeypatch, point):
    async def interrupt(*args, **options):
        raise KeyboardInterrupt

    bucket, bulkhead = fleet.bucket(1, HOUR), fleet.bulkhead(2)
    bucket.acquire_sync()
    async with fleet.holding(bulkhead), fleet.holding(bulkhead):
        with monkeypatch.context() as patch:
            patch.setattr(point, interrupt)
            for guard in (bucket, bulkhead):
                with pytest.raises(KeyboardInterrupt), guard:
                    pass
    assert not bucket.try_acquire()
    assert bucket.statistics().tokens == pytest.approx(0, abs=0.1)
    assert not admin.keys(f"*{fleet.key}*:claims")


@pytest.mark.parametrize("kind", ["redis", "coredis-trio"])
async def test_nobody_is_admitted_inside_a_cancelled_scope(fleet):
    for guard in (fleet.bucket(1), fleet.bulkhead(1)):
        with anyio.CancelScope() as scope:
            scope.cancel()
            async with guard:
                raise AssertionError("admitted")
        assert scope.cancelled_caught


@pytest.mark.parametrize("kind", ["redis-blocking"])
async def test_call_that_finishes_after_its_map_has_stopped_keeps_its_result(fleet):
    has_begun, bulkhead = threading.Event(), fleet.bulkhead(2)

    @bulkhead
    def job(index):
        if index:
            has_begun.set()
            wait_until(is_abandoned)
        return index

    with bide.map(job, range(2)) as results:
        assert next(results).value == 0
        has_begun.wait(20)
    assert [result.value for result in results.drain()] == [1]
    assert bulkhead.statistics().in_use == 0
