"""Redis stops, freezes, restarts, is flushed, or refuses."""

import logging
import time

import anyio
import pytest

import bide
from bide._facade import inner_of
from bide.redis import StoreError
from bide.redis._port import Port

from .fleet import CLIENTS, Fleet, channel_of, connect, opened, until
from .server import redis_server
from .test_contract import HOUR, about, rejection
from .test_sharing import once


@pytest.fixture
def server():
    with redis_server() as running:
        yield running


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("bide.redis._health.RETRY_INTERVAL", 0.02)


@pytest.fixture
def batches(monkeypatch):
    sent, run = [], Port.run
    monkeypatch.setattr(Port, "run", lambda *args: sent.extend(args[1]) or run(*args))
    return sent


async def until_idle(guard):
    """Let round trips that were given up on end, so that the client can be closed."""
    await until(lambda: not channel_of(guard).link.health.overdue)


@pytest.mark.parametrize("kind", CLIENTS)
async def test_killed_store_leaves_each_its_share_and_recovery_is_automatic(
    coredis_leftovers, fleet, server, caplog, quick_retries
):
    caplog.set_level(logging.INFO, "bide")
    buckets = [fleet.bucket(1, HOUR, burst=12, store_timeout=1) for _ in range(4)]
    for bucket in (*buckets, buckets[0]):
        await fleet.do(bucket.try_acquire, 0)
    server.kill()
    assert [await fleet.do(bucket.try_acquire) for _ in range(5)] == [True] * 3 + [False] * 2
    server.start()
    with anyio.fail_after(20):
        while not await fleet.do(bucket.try_acquire):
            await anyio.sleep(0.01)
    assert [record.levelname for record in caplog.records] == ["WARNING", "INFO"]
    await until_idle(bucket)


@pytest.mark.parametrize("kind", ["redis"])
async def test_it_takes_two_lost_refreshes_to_make_an_outage(fleet, server, caplog, monkeypatch):
    """One is what closing the client causes, at the end of a job."""
    monkeypatch.setattr("bide.redis._shared_breaker._STALE_AFTER", HOUR)
    breaker = fleet.breaker()
    await fleet.call(breaker)
    monkeypatch.setattr("bide.redis._shared_breaker._REFRESH_AFTER", 0)
    server.kill()
    for logged in ([], ["WARNING"]):
        await fleet.call(breaker)
        await until(lambda: inner_of(breaker)._refresh.done)
        assert [record.levelname for record in caplog.records] == logged


@pytest.mark.parametrize(("kind", "anyio_backend"), [("redis", "trio")])
async def test_an_asyncio_client_on_trio_names_the_way_out(kind, anyio_backend, server):
    bucket = bide.redis.TokenBucket(CLIENTS[kind].from_url(server.url), "k", 1, store_timeout=20)
    with pytest.raises(StoreError, match="on trio only coredis"):
        await bucket.acquire()


async def test_frozen_store_is_tried_once_for_all_guards_and_calls(
    fleet, server, batches, monkeypatch
):
    monkeypatch.setattr("bide.redis._health.RETRY_INTERVAL", HOUR)
    breaker = fleet.breaker(store_timeout=0.05)
    policy = bide.retrying(
        on=(), breaker=breaker, limiter=fleet.bucket(1000), bulkhead=fleet.bulkhead(1)
    )
    server.freeze()
    for _ in range(10):
        await fleet.call(policy)
    assert sum(call.script.kind != "bulkhead" for call in batches) == 1
    assert len(batches) < 5  # leases are renewed in the background
    server.thaw()
    await until_idle(breaker)


@once
async def test_exit_from_several_guards_waits_for_one_timeout(fleet, server):
    bulkhead, breaker = fleet.bulkhead(1, store_timeout=HOUR), fleet.breaker(consecutive=1)

    async def freeze():
        server.freeze()
        channel_of(breaker).address.timeout = 0.05
        raise OSError

    began = time.monotonic()
    with pytest.raises(OSError):
        await bide.retrying(on=(), bulkhead=bulkhead, breaker=breaker).call(freeze)
    assert time.monotonic() - began < 4  # before the client's own timeout
    server.thaw()
    await until_idle(breaker)


@once
async def test_callers_that_are_all_cancelled_early_still_find_the_outage(fleet, server):
    bucket = fleet.bucket(1000, store_timeout=0.1)
    server.freeze()
    for _ in range(20):
        with anyio.move_on_after(0.03) as scope:
            await bucket.acquire()
        if not scope.cancelled_caught:
            break
    server.thaw()
    assert not scope.cancelled_caught
    await until_idle(bucket)


@once
async def test_stall_of_this_process_is_not_an_outage(fleet, caplog):
    bucket = fleet.bucket(1000, store_timeout=0.4)
    async with anyio.create_task_group() as group:
        group.start_soon(bucket.acquire)
        await anyio.lowlevel.checkpoint()
        time.sleep(0.45)
    assert not caplog.records


@once
@pytest.mark.parametrize(("mode", "admits"), [("allow", True), ("deny", False)])
async def test_allow_and_deny(fleet, server, mode, admits):
    server.kill()
    options = {"on_store_error": mode, "max_wait": 0}
    breaker, bulkhead = fleet.breaker(consecutive=1, **options), fleet.bulkhead(1, **options)
    for guard in (fleet.bucket(1, HOUR, **options), breaker, bulkhead) * 2:
        assert await fleet.admits(guard) == admits
    if admits:
        await fleet.fail(breaker)
        async with fleet.holding(bulkhead), fleet.holding(bulkhead), fleet.holding(breaker):
            assert bulkhead.statistics().in_use == 2


@once
async def test_share_waits_for_the_reservations_that_the_fleet_holds(fleet, server):
    bucket = fleet.bucket(1, HOUR, max_wait=0)
    await fleet.bucket(1, HOUR).acquire(5)
    await bucket.try_acquire()
    server.kill()
    # Four hours of the fleet's debt, and then one token at half the rate.
    assert await rejection(fleet, bucket) == about(6 * HOUR)


@pytest.mark.parametrize("kind", ["redis", "redis-blocking"])
async def test_store_error_on_exit_keeps_the_callers_outcome(fleet, server, admin):
    async def revoke():
        admin.execute_command("ACL", "SETUSER", "default", "-evalsha")
        raise KeyError

    async def kill():
        server.kill()

    with pytest.raises(KeyError):
        await fleet.call(fleet.bulkhead(2), revoke)
    admin.execute_command("ACL", "SETUSER", "default", "+evalsha")
    assert await fleet.call(fleet.bulkhead(2), kill)


@once
async def test_trip_during_an_outage_is_published_after_it(fleet, server, admin, quick_retries):
    breaker = fleet.breaker(consecutive=1, open_for=HOUR)
    server.kill()
    await fleet.fail(breaker)
    assert not await fleet.admits(breaker)
    server.start()
    await anyio.sleep(0.03)
    assert not await fleet.admits(breaker)
    await until(lambda: admin.exists(f"bide:1:{{breaker:{fleet.key}}}:state"))
    assert await rejection(fleet, fleet.breaker(), bide.CircuitOpenError) == about(HOUR)


@once
async def test_flush_loses_no_holder_waiter_or_forced_breaker(fleet, admin):
    breaker, bucket = fleet.breaker(), fleet.bucket(1, HOUR)
    await breaker.force_open()
    await bucket.acquire()
    async with anyio.create_task_group() as group, fleet.holding(fleet.bulkhead(1, lease=1)):
        group.start_soon(bucket.acquire)
        await until(lambda: bucket.statistics().waiting)
        admin.flushall()
        admin.script_flush()
        await bucket.try_acquire(0)
        await until(lambda: admin.exists(f"bide:1:{{bulkhead:{fleet.key}}}:claims"))
        assert not await fleet.admits(fleet.bulkhead(1, max_wait=0))
        while not admin.exists(f"bide:1:{{breaker:{fleet.key}}}:state"):
            assert not await fleet.admits(breaker)
            await anyio.sleep(0.02)
    assert await rejection(fleet, fleet.breaker(), bide.CircuitOpenError) is None


@once
async def test_bulkhead_waiters_go_on_at_the_share(fleet, server):
    one, other = fleet.bulkhead(2), fleet.bulkhead(2)
    entered, done = [], anyio.Event()

    async def work():
        entered.append(None)
        await done.wait()

    async with fleet.holding(other), fleet.holding(other), anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(fleet.call, one, work)
        await until(lambda: one.statistics().waiting == 3)
        server.kill()
        await until(lambda: entered)
        assert one.statistics() == bide.BulkheadStatistics(2, 1, 2)
        done.set()
    assert len(entered) == 3


@once
async def test_releases_that_were_lost_are_made_good(fleet, admin, quick_retries):
    bulkhead, breaker = fleet.bulkhead(1, max_wait=0), fleet.breaker(consecutive=1, open_for=0)
    await fleet.fail(breaker)
    async with bulkhead, breaker:
        admin.config_set("min-replicas-to-write", 1)
    admin.config_set("min-replicas-to-write", 0)
    assert admin.zcard(f"bide:1:{{bulkhead:{fleet.key}}}:claims") == 1
    await anyio.sleep(0.03)
    await fleet.call(bulkhead)
    with anyio.fail_after(20):  # sooner than the probe's lease would expire
        while admin.hget(f"bide:1:{{breaker:{fleet.key}}}:state", "reopens_at") != "0":
            await fleet.admits(breaker)
            await anyio.sleep(0.02)
    assert not admin.keys("*:claims")


@once
async def test_cancelled_call_that_ends_an_outage_leaves_no_lease(fleet, admin, quick_retries):
    bulkhead = fleet.bulkhead(1)
    channel_of(bulkhead).link.health.failed(None, "ConnectionError")
    await anyio.sleep(0.03)
    with anyio.move_on_after(1e-6):
        async with bulkhead:
            await anyio.sleep_forever()
    await until(lambda: channel_of(bulkhead).link.worker is None)
    assert not admin.keys("*:claims")


@pytest.mark.parametrize("kind", CLIENTS)
async def test_refusals_are_errors_and_not_outages(coredis_leftovers, kind, server, admin, caplog):
    admin.execute_command("ACL", "SETUSER", "reader", "on", ">secret", "~*", "+@all", "-@scripting")
    for password, cause in [("secret", "(?i)permission"), ("wrong", "password")]:
        async with connect(kind, server, username="reader", password=password) as client:
            fleet = Fleet(client)
            for guard in (fleet.bucket(1), fleet.breaker(), fleet.bulkhead(1)):
                with pytest.raises(StoreError, match=cause):
                    await fleet.call(guard)
    assert "unavailable" not in caplog.text


@once
async def test_wrong_password_is_reported_although_the_client_retries_it(kind, server, admin):
    from redis.asyncio.retry import Retry
    from redis.backoff import ConstantBackoff

    admin.config_set("requirepass", "secret")
    retry = Retry(ConstantBackoff(0.1), 2)
    client = CLIENTS[kind](host="127.0.0.1", port=server.port, password="wrong", retry=retry)
    async with opened(client):
        bucket = Fleet(client).bucket(1000, store_timeout=0.05)
        await bucket.acquire()
        await until_idle(bucket)
        for _ in range(2):
            with pytest.raises(StoreError, match="password"):
                await bucket.acquire()
        await until_idle(bucket)


async def test_deadline_bounds_a_round_trip_and_a_release(fleet, server):
    """`store_timeout` is 20 s."""
    guards = [fleet.bucket(1), fleet.breaker(), fleet.bulkhead(2)]

    async def freeze():
        server.freeze()

    began = time.monotonic()
    await fleet.call(bide.retrying(on=(), bulkhead=guards[2], total_timeout=0.3), freeze)
    for guard in guards:
        with pytest.raises(bide.TotalTimeoutError), bide.deadline(0.02):
            await fleet.call(guard)
    assert time.monotonic() - began < 4
    server.thaw()
    await until(lambda: guards[2].statistics().in_use == 0)


@once
async def test_distant_server_is_no_outage_by_default(fleet, server, monkeypatch, caplog):
    async def slowly(*args, **options):
        await anyio.sleep(0.22)
        return await send(*args, **options)

    await fleet.bucket(1, HOUR).acquire()
    async with connect("redis", server) as client:
        send = client.execute_command
        monkeypatch.setattr(client, "execute_command", slowly)
        bucket = bide.redis.TokenBucket(client, fleet.key, 1, HOUR)
        assert [await bucket.try_acquire() for _ in range(2)] == [False, False]
        await until_idle(bucket)  # or a round trip in the background would connect again
    assert not caplog.records


@once
async def test_server_that_is_too_distant_at_first_is_found(fleet, monkeypatch, quick_retries):
    monkeypatch.setattr("bide.redis._health._SHORTEST_TIMEOUT", 0.01)
    send, bucket = fleet.client.execute_command, bide.redis.TokenBucket(fleet.client, "k", 1000)
    health = channel_of(bucket).link.health
    health.timeout = 0.01

    async def slowly(*args, **options):
        await anyio.sleep(0.1)
        return await send(*args, **options)

    monkeypatch.setattr(fleet.client, "execute_command", slowly)
    await bucket.acquire()
    assert health.is_down
    await until_idle(bucket)
    await anyio.sleep(0.03)
    await bucket.acquire()
    assert not health.is_down


@pytest.mark.parametrize("kind", ["valkey", "coredis-trio"])
async def test_abandoned_round_trip_is_cancelled(coredis_leftovers, fleet, server, monkeypatch):
    monkeypatch.setattr("bide.redis._worker._CANCEL_AFTER", 0.02)
    bucket = fleet.bucket(1, HOUR, burst=2)
    await bucket.acquire()
    channel_of(bucket).address.timeout = 0.02
    server.freeze()
    await bucket.acquire()
    assert channel_of(bucket).is_down
    await until_idle(bucket)
    server.thaw()


@once
async def test_allow_lets_the_breakers_waiters_go(fleet, server, monkeypatch):
    monkeypatch.setattr("bide.redis._shared_breaker._REFRESH_AFTER", 0.02)
    breaker = fleet.breaker(max_wait=None, on_store_error="allow")
    await breaker.force_open()
    async with anyio.create_task_group() as group:
        group.start_soon(fleet.call, breaker)
        await until(lambda: breaker.statistics().waiting)
        server.kill()
