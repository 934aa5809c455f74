"""What several members of a fleet see of each other."""

import os
import subprocess
import sys
import time

import anyio
import pytest

import bide

from .fleet import scripts_run, until
from .test_contract import HOUR, Throttled, about, rejection, until_told

# Where the runtime makes no difference.
once = pytest.mark.parametrize("kind", ["redis"])


async def test_members_share_the_rate(fleet):
    buckets, began = [fleet.bucket(300) for _ in range(3)], time.monotonic()
    times = await fleet.crowd(buckets * 6)
    assert all(at - began >= index / 300 - 1e-4 for index, at in enumerate(times))


async def test_settlements_pauses_and_rates_are_fleet_wide(fleet):
    one, other = fleet.bucket(100, HOUR, max_wait=0), fleet.bucket(100, HOUR, max_wait=0)
    charge = one.take(1)
    await fleet.call(charge)
    await fleet.do(charge.settle, 11)
    assert await rejection(fleet, other) == about(11 * 36)
    assert await fleet.do(one.set_rate, 1e9)
    await fleet.call(other)
    assert other.statistics().rate == 1e9
    await fleet.fail(one, Throttled(100))
    assert await rejection(fleet, other) == about(100)


@once
async def test_member_with_a_new_rate_overrides_set_rate(fleet):
    await fleet.bucket(10).set_rate(5)
    same, changed = fleet.bucket(10), fleet.bucket(20)
    await same.try_acquire()
    await changed.try_acquire()
    assert (same.statistics().rate, changed.statistics().rate) == (5, 20)


@once
async def test_sleeping_waiter_hears_of_a_pause(fleet, monkeypatch):
    monkeypatch.setattr("bide.redis._shared_bucket.RENEW_EVERY", 0.1)
    bucket = fleet.bucket(1, 0.7, max_wait=50)
    await bucket.acquire()
    async with anyio.create_task_group() as group:
        group.start_soon(rejection, fleet, bucket)
        await until(lambda: bucket.statistics().waiting)
        await fleet.bucket(1, 0.7).pause(100)


@once
async def test_concurrent_acquires_share_one_round_trip(fleet, admin):
    bucket, before = fleet.bucket(1000, burst=1000), scripts_run(admin)
    await fleet.crowd([bucket] * 100)
    assert scripts_run(admin) - before <= 2


@once
async def test_waiting_makes_no_more_round_trips(fleet, admin):
    bucket, before = fleet.bucket(10), scripts_run(admin)
    for _ in range(3):
        await bucket.acquire()
    assert scripts_run(admin) - before == 3


@once
async def test_requests_behind_a_backlog_travel_together(fleet, admin, monkeypatch):
    monkeypatch.setattr("bide.redis._shared_bucket._LONGEST_DELAY", HOUR)
    bucket = fleet.bucket(1, HOUR)
    await bucket.acquire()
    async with anyio.create_task_group() as group:
        group.start_soon(bucket.acquire)
        await until(lambda: bucket.statistics().waiting)
        before = scripts_run(admin)
        for _ in range(5):
            group.start_soon(bucket.acquire)
            await anyio.sleep(0.005)
        assert not await bucket.try_acquire()
        await until(lambda: bucket.statistics().waiting == 6)
        assert scripts_run(admin) - before == 1
        group.cancel_scope.cancel()


@once
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (0, 2, 1), (1, 0, 2)])
async def test_cancelled_waiters_leave_gaps_that_are_reused_or_closed(fleet, order, monkeypatch):
    """Waiters move up into a gap at the front, and a newcomer is offered one behind them."""
    monkeypatch.setattr("bide.redis._shared_bucket._LONGEST_DELAY", 0)
    bucket, other = fleet.bucket(1, HOUR), fleet.bucket(1, HOUR, max_wait=0)
    scopes, ended = [anyio.CancelScope() for _ in order], []

    async def wait(scope):
        with scope:
            await bucket.acquire()
        ended.append(scope)

    await bucket.acquire()
    async with anyio.create_task_group() as group:
        for count, scope in enumerate(scopes):
            group.start_soon(wait, scope)
            await until(lambda count=count: bucket.statistics().waiting > count)
        for index, expected in zip(order, (2 if order[0] == 1 else 3, 2, 1), strict=True):
            scopes[index].cancel()
            await until(lambda index=index: scopes[index] in ended)
            await until_told(fleet, other, expected * HOUR)
    assert other.statistics().tokens == pytest.approx(0, abs=0.01)


@once
async def test_stalled_loop_releases_no_burst(fleet):
    bucket = fleet.bucket(50)
    await bucket.pause(0.1)

    async def stall():
        await until(lambda: bucket.statistics().waiting)
        time.sleep(0.3)

    async with anyio.create_task_group() as group:
        group.start_soon(stall)
        times = await fleet.crowd([bucket] * 8)
    assert times[-1] - times[0] >= 5 / 50


async def test_newcomer_sees_an_open_breaker_and_leaves_it_as_it_is(fleet, admin):
    await fleet.fail(fleet.breaker(consecutive=1, open_for=HOUR))
    state = admin.hgetall(key := f"bide:1:{{breaker:{fleet.key}}}:state")
    assert await rejection(fleet, fleet.breaker(), bide.CircuitOpenError) == about(HOUR)
    assert admin.hgetall(key) == state != {}


@pytest.mark.parametrize("kind", ["redis", "redis-blocking"])
async def test_healthy_calls_only_refresh_and_a_trip_arrives_within_a_second(fleet, admin):
    breaker, other = fleet.breaker(), fleet.breaker(consecutive=1, open_for=HOUR)
    before, began = scripts_run(admin), time.monotonic()
    for _ in range(100):
        await fleet.call(breaker)
    assert scripts_run(admin) - before <= 1 + 2 * (time.monotonic() - began)
    await fleet.fail(other)
    tripped = time.monotonic()
    while (asked := time.monotonic()) and await fleet.admits(breaker):
        assert asked - tripped < 1
        await anyio.sleep(0.02)


async def test_fleet_sends_one_probe_and_its_successes_add_up(fleet):
    first, *others = [fleet.breaker(consecutive=1, open_for=0, successes=2) for _ in range(4)]
    await fleet.fail(first)
    async with fleet.holding(others[0]):
        assert [await fleet.admits(each) for each in (*others, first)] == [False] * 4
    assert others[0].state == "half_open"
    last = fleet.breaker(successes=2)
    await fleet.call(last)
    assert last.state == "closed"


@once
async def test_open_time_grows_across_members(fleet):
    one, other = (fleet.breaker(consecutive=1, open_for=[0, HOUR]) for _ in range(2))
    await fleet.fail(one)
    await fleet.fail(other)
    assert await rejection(fleet, one, bide.CircuitOpenError) == about(HOUR)


@once
async def test_second_trip_of_one_outage_does_not_extend_it(fleet):
    one, other = (fleet.breaker(consecutive=1, open_for=each) for each in (100, HOUR))

    async def fail_late():
        await fleet.fail(one)
        raise OSError

    with pytest.raises(OSError):
        await fleet.call(other, fail_late)
    assert await rejection(fleet, other, bide.CircuitOpenError) == about(100)


async def test_bulkhead_limit_holds_across_members(fleet):
    running, most = 0, 0

    async def work():
        nonlocal running, most
        running += 1
        most = max(most, running)
        await until(lambda: most >= 3)
        await anyio.sleep(0.005)
        running -= 1

    async with anyio.create_task_group() as group:
        for bulkhead in [fleet.bulkhead(3) for _ in range(3)] * 4:
            group.start_soon(fleet.call, bulkhead, work)
    assert most == 3


async def test_lease_is_renewed_while_the_call_runs(fleet, admin):
    key = f"bide:1:{{bulkhead:{fleet.key}}}:state"
    async with fleet.holding(fleet.bulkhead(1, lease=0.3)):
        [(_, first)] = admin.zrange(key, 0, -1, withscores=True)
        await until(lambda: admin.zcount(key, first + 0.3, "+inf"))
    assert not admin.exists(key)


HOLDER = """
import sys, redis, bide.redis as shared
client, key = redis.Redis.from_url(sys.argv[1]), sys.argv[2]
with shared.Bulkhead(client, key, 1, lease=0.2, store_timeout=20):
    with shared.CircuitBreaker(client, key, probe_timeout=0.2, store_timeout=20):
        print(flush=True)
        input()
"""


@once
async def test_leases_of_a_killed_process_expire(fleet, server, admin):
    breaker = fleet.breaker(consecutive=1, open_for=0, max_wait=20)
    await fleet.fail(breaker)
    command = [sys.executable, "-c", HOLDER, server.url, fleet.key]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        holder.kill()
    await fleet.call(breaker)
    await fleet.call(fleet.bulkhead(1, max_wait=20))
    assert breaker.state == "closed"


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("kind", ["redis-blocking"])
async def test_child_of_a_fork_is_a_new_member(fleet):
    bucket = fleet.bucket(1, HOUR, burst=3)
    assert bucket.try_acquire()
    if not (child := os.fork()):
        try:
            bucket.try_acquire()
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert [bucket.try_acquire(), bucket.try_acquire()] == [True, False]
