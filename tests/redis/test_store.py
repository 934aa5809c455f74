"""Clients, arguments, and what is stored."""

import functools

import anyio
import pytest
import redis

import bide
import bide.redis
from bide._facade import inner_of
from bide.redis._port import Port

from .fleet import CLIENTS, CLUSTER_CLIENTS, Fleet, channel_of, connect, connect_to_cluster, until
from .test_contract import HOUR, about, rejection
from .test_sharing import once

AWKWARD_KEYS = ["}", "{a}{b}", "']) redis.call('FLUSHALL') --", "größe \n%s"]


async def exercise(fleet):
    bucket, bulkhead = fleet.bucket(1, HOUR, max_wait=0), fleet.bulkhead(1, max_wait=0)
    breaker = fleet.breaker(consecutive=1, open_for=HOUR)
    await fleet.fail(bide.retrying(on=(), limiter=bucket, bulkhead=bulkhead, breaker=breaker))
    assert await rejection(fleet, fleet.bucket(1, HOUR, max_wait=0)) == about(HOUR)
    assert await rejection(fleet, fleet.breaker(), bide.CircuitOpenError) == about(HOUR)
    async with fleet.holding(fleet.bulkhead(1)):
        assert not await fleet.admits(bulkhead)


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("kind", CLIENTS)
async def test_every_client(kind, server, decode):
    async with connect(kind, server, decode_responses=decode) as client:
        await exercise(Fleet(client))


@pytest.mark.parametrize("kind", CLUSTER_CLIENTS)
async def test_cluster(coredis_leftovers, kind, cluster):
    async with connect_to_cluster(kind, cluster) as client:
        fleet = Fleet(client)
        for key in AWKWARD_KEYS:
            fleet.key = f"{key}{kind}"
            await exercise(fleet)
    for server in cluster:
        with redis.Redis.from_url(server.url) as node:
            assert node.dbsize()


@once
async def test_constructing_writes_nothing_and_every_key_expires(fleet, admin):
    keys = functools.partial(admin.keys, f"*{fleet.key}*")
    bucket, bulkhead = fleet.bucket(1, HOUR), fleet.bulkhead(1)
    breaker = fleet.breaker(consecutive=1, open_for=0)
    assert not keys()
    await fleet.fail(breaker)
    await bucket.acquire()
    async with bulkhead, breaker, anyio.create_task_group() as group:
        with anyio.CancelScope() as first:
            group.start_soon(cancel_behind, bucket, first)
            await bucket.acquire()
        assert len(keys()) == 14
        assert all(admin.pttl(key) > 0 for key in keys())
        group.cancel_scope.cancel()


async def cancel_behind(bucket, scope):
    """Queue behind the first waiter and cancel it, which leaves a gap."""
    await until(lambda: bucket.statistics().waiting)
    async with anyio.create_task_group() as group:
        group.start_soon(bucket.acquire)
        await until(lambda: bucket.statistics().waiting == 2)
        scope.cancel()


@once
async def test_batches_are_safe_to_repeat_even_late(fleet, monkeypatch):
    sent, run = [], Port.run

    async def run_all_again(*args):
        sent.append(args)
        for earlier in [args, *sent[-4:]]:
            reply = await run(*earlier)
        return reply

    monkeypatch.setattr(Port, "run", run_all_again)
    bucket = fleet.bucket(1, HOUR, burst=10, max_wait=0)
    charge = bucket.take(8)
    await fleet.call(charge)
    await charge.settle(7)
    assert [await bucket.try_acquire() for _ in range(4)] == [True, True, True, False]
    fleet.key += "2"
    await exercise(fleet)


@once
async def test_format_1_is_understood(fleet, admin):
    """Older processes of a fleet write this. If it fails, the format needs a new version."""
    fleet.key, now = "pinned", admin.time()[0]
    admin.hset(
        "bide:1:{bucket:pinned}:state",
        mapping={
            "born": now - 50,
            "at": now,
            "shifts": 2,
            "paused_until": 0,
            "refusing_until": 0,
            "earned": 100,
            "spent": 110,
            "last_mark": 110,
            "quota": 1,
            "per": 100,
            "declared": 2,
        },
    )
    admin.zadd("bide:1:{bucket:pinned}:claims", {"103": 104})
    admin.zadd("bide:1:{bucket:pinned}:fleet", {"0123456789abcdef": now + 30, "gone": now - 1})
    bucket = fleet.bucket(2, burst=2, max_wait=0)
    assert await rejection(fleet, bucket) == about(400)
    assert await rejection(fleet, bucket.take(2)) == about(1200)
    assert channel_of(bucket).fleet == 2

    breaker = {"period": 7, "reopens_at": now + 500, "closed_at": 0, "rung": 1, "open_for": 600}
    admin.hset("bide:1:{breaker:pinned}:state", mapping=breaker | {"successes": 0})
    assert await rejection(fleet, fleet.breaker(), bide.CircuitOpenError) == about(500)
    admin.hset("bide:1:{breaker:pinned}:state", "reopens_at", now - 1)
    admin.zadd("bide:1:{breaker:pinned}:claims", {"0123456789abcdef:1": now + 30})
    assert await rejection(fleet, fleet.breaker(), bide.CircuitOpenError) == 600
    admin.hset("bide:1:{breaker:pinned}:state", "reopens_at", -1)
    assert await rejection(fleet, fleet.breaker(), bide.CircuitOpenError) is None

    admin.zadd("bide:1:{bulkhead:pinned}:claims", {"0123456789abcdef:1": 1, "dead:1": 2})
    admin.zadd("bide:1:{bulkhead:pinned}:state", {"0123456789abcdef:1": now + 30, "dead:1": 1})
    async with fleet.bulkhead(2, max_wait=0) as bulkhead:
        assert not await fleet.admits(bulkhead)


@once
async def test_hedged_policy_from_keyed_releases_both_copies(fleet):
    bulkhead, bucket, copies = fleet.bulkhead(2), fleet.bucket(1, HOUR, burst=5), []
    hedge = bide.Hedge(0.01, max_load=1)
    policies = bide.Keyed(
        lambda _: bide.retrying(on=(), bulkhead=bulkhead, limiter=bucket, hedge=hedge)
    )

    async def first_hangs():
        copies.append(None)
        if len(copies) == 1:
            await anyio.sleep(20)

    await policies["host"].call(first_hangs)
    assert len(copies) == 2
    assert bulkhead.statistics().in_use == 0
    assert bucket.statistics().tokens == pytest.approx(3, abs=0.1)


async def test_wrong_form_is_a_type_error(fleet):
    bucket = fleet.bucket(1)
    guards = [bucket, bucket.take(2), fleet.breaker(), fleet.bulkhead(1)]
    policies = [bide.retrying(on=Exception, **{inner_of(guard).kind: guard}) for guard in guards]
    fleet.blocks = not fleet.blocks
    for guard in guards + policies:
        with pytest.raises(TypeError, match="an async client: use" if fleet.blocks else "blocking"):
            await fleet.call(guard)
    with pytest.raises(TypeError, match="client"):
        bucket.acquire_sync() if fleet.blocks else await bucket.acquire()


@pytest.mark.parametrize("kind", ["redis-blocking"])
async def test_blocking_bulkhead_does_not_wait_for_its_own_loop(fleet):
    with fleet.bulkhead(1) as bulkhead, pytest.raises(RuntimeError, match="async with"), bulkhead:
        pass
    assert bulkhead.statistics() == bide.BulkheadStatistics(1, 0, 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"client": "redis://:secret@host"}, "client must be .* not a str$"),
        ({"key": 7}, "key must be a string"),
        ({"key": ""}, "key must not be empty"),
        ({"on_store_error": "ignore"}, "on_store_error must be"),
        ({"store_timeout": 0}, "store_timeout must be"),
        ({"lease": -1}, "lease must be"),
        ({"limit": 0}, "limit must be"),
    ],
)
def test_bad_arguments(admin, changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bide.redis.Bulkhead(**{"client": admin, "key": "k", "limit": 1} | changes)
