"""Processes die, keys are evicted, and the server is unwell for a while."""

import asyncio
import contextlib
import re
import subprocess
import sys
import time
from pathlib import Path

import anyio
import pytest
import redis

import bide
from bide.redis import StoreError

from .fleet import CLIENTS, CLUSTER_CLIENTS, Fleet, connect, connect_to_cluster, gather, until
from .server import redis_server
from .test_contract import HOUR, about, rejection, until_told
from .test_sharing import once
from .test_store import exercise

WORKER = """
import asyncio, sys, redis.asyncio, bide.redis
bide.redis._shared_bucket.RENEW_EVERY = 0.05

async def main():
    client = redis.asyncio.Redis.from_url(sys.argv[1])
    bucket = bide.redis.TokenBucket(client, sys.argv[2], 1, 3600, store_timeout=20)
    await bucket.acquire()
    tasks = [asyncio.create_task(bucket.acquire()) for _ in range(1200)]
    while bucket.statistics().waiting < len(tasks):
        await asyncio.sleep(0.01)
    print(flush=True)
    await asyncio.wait(tasks)

asyncio.run(main())
"""


@pytest.fixture
def short_leases(monkeypatch):
    monkeypatch.setattr("bide.redis._shared_bucket.RENEW_EVERY", 0.05)


@once
async def test_reservations_of_a_killed_process_go_to_the_living(fleet, server, short_leases):
    bucket, command = fleet.bucket(1, HOUR), [sys.executable, "-c", WORKER, server.url, fleet.key]
    async with anyio.create_task_group() as group:
        with subprocess.Popen(command, stdout=subprocess.PIPE) as worker:
            try:
                assert worker.stdout.readline()
                group.start_soon(bucket.acquire)
                await until(lambda: bucket.statistics().waiting)
            finally:
                worker.kill()
        await until(lambda: bucket.statistics().tokens > -1.1)  # its waiter is now the only one
        assert await rejection(fleet, fleet.bucket(1, HOUR, max_wait=0)) == about(2 * HOUR)
        group.cancel_scope.cancel()


@once
async def test_process_that_was_taken_for_dead_reserves_again(fleet, server, short_leases):
    bucket = fleet.bucket(1, HOUR)
    await bucket.acquire(2)
    async with anyio.create_task_group() as group, connect("redis-blocking", server) as client:
        for _ in range(3):
            group.start_soon(bucket.acquire)
        await until(lambda: bucket.statistics().waiting == 3)
        other = bide.redis.TokenBucket(client, fleet.key, 1, HOUR, max_wait=0, store_timeout=20)
        assert not other.try_acquire()
        time.sleep(0.25)  # the event loop is blocked, and renews nothing
        assert not other.try_acquire()
        assert other.statistics().tokens == pytest.approx(-1, abs=0.01)  # the debt stands
        await until(lambda: not other.try_acquire() and other.statistics().tokens < -3.9)
        assert bucket.statistics().waiting == 3
        group.cancel_scope.cancel()
    assert await rejection(fleet, fleet.bucket(1, HOUR, max_wait=0)) == about(2 * HOUR)


@once
async def test_waiters_move_up_when_a_crowd_ahead_is_cancelled(fleet, short_leases):
    leaving, staying = fleet.bucket(100), fleet.bucket(100)
    await leaving.acquire(2000)
    with anyio.fail_after(10):
        async with anyio.create_task_group() as group, anyio.create_task_group() as crowd:
            for _ in range(50):
                crowd.start_soon(leaving.acquire, 10**6)
            await until(lambda: leaving.statistics().waiting == 50)
            group.start_soon(fleet.crowd, [staying] * 5)
            await until(lambda: staying.statistics().waiting == 5)
            await leaving.set_rate(10_000)  # the crowd's places still take over an hour
            crowd.cancel_scope.cancel()


@once
async def test_dead_holders_lease_expires_although_its_expiry_was_evicted(fleet, admin):
    prefix = f"bide:1:{{bulkhead:{fleet.key}}}:"
    admin.zadd(prefix + "claims", {f"dead:{number}": number for number in range(1, 30)})
    admin.expire(prefix + "claims", 60)
    await fleet.call(fleet.bulkhead(1, lease=0.1, max_wait=2))


@once
@pytest.mark.parametrize("suffix", ["state", "claims"])
async def test_live_holder_keeps_its_slot_after_an_eviction(fleet, admin, suffix):
    key = f"bide:1:{{bulkhead:{fleet.key}}}:{suffix}"
    async with fleet.holding(fleet.bulkhead(1, lease=0.3)):
        admin.delete(key)
        await until(lambda: admin.exists(key))
        assert not await fleet.admits(fleet.bulkhead(1, max_wait=0))


@once
async def test_process_does_not_take_the_slot_that_the_store_forgot_it_holds(fleet, admin):
    bulkhead = fleet.bulkhead(1, max_wait=0)
    async with fleet.holding(bulkhead):
        admin.delete(*(f"bide:1:{{bulkhead:{fleet.key}}}:{key}" for key in ("state", "claims")))
        assert not await fleet.admits(bulkhead)
    assert await fleet.admits(bulkhead)


@once
async def test_gaps_of_an_evicted_bucket_are_not_offered(fleet, admin):
    admin.zadd(f"bide:1:{{bucket:{fleet.key}}}:claims", {"500": 600})
    assert await fleet.bucket(1, HOUR).try_acquire()


@once
@pytest.mark.parametrize("suffix", ["state", "places", "leases"])
async def test_waiters_keep_one_place_each_after_an_eviction(fleet, admin, short_leases, suffix):
    bucket, other = fleet.bucket(1, HOUR), fleet.bucket(1, HOUR, max_wait=0)
    await bucket.acquire()
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(bucket.acquire)
        await until(lambda: bucket.statistics().waiting == 3)
        key = f"bide:1:{{bucket:{fleet.key}}}:{suffix}"
        assert admin.delete(key)
        await anyio.sleep(0.12)
        waiting = 2 if suffix == "state" else 3  # a lost bucket starts full
        await until_told(fleet, other, (waiting + 1) * HOUR)
        group.cancel_scope.cancel()


@pytest.mark.parametrize("kind", ["redis", "valkey-blocking", "coredis"])
@pytest.mark.parametrize("trouble", [("REPLICAOF", "127.0.0.1"), ("CONFIG", "SET", "maxmemory")])
async def test_unwell_server_is_an_outage(kind, trouble, caplog):
    with redis_server() as server, redis.Redis.from_url(server.url) as admin:
        admin.execute_command(*trouble, server.port)  # a replica of itself, or a few kilobytes
        async with connect(kind, server) as client:
            assert not await Fleet(client).admits(Fleet(client).bucket(1, on_store_error="deny"))
    assert "unavailable" in caplog.text


@once
@pytest.mark.parametrize(
    ("reply", "passes"),
    [
        ("-READONLY You can't write against a read only replica.", True),
        ("-OOM command not allowed when used memory > 'maxmemory'.", True),
        ("WRONGTYPE Operation against a key holding the wrong kind of value", False),
    ],
)
async def test_errors_as_redis_6_words_them(fleet, monkeypatch, reply, passes):
    wrapped = f"ERR Error running script (call to f_0a): @user_script:9: @user_script: 9: {reply} "
    command = ("EVAL", "return redis.error_reply(ARGV[1])", 0, wrapped)
    send = fleet.client.execute_command
    monkeypatch.setattr(fleet.client, "execute_command", lambda *_: send(*command))
    with contextlib.nullcontext() if passes else pytest.raises(StoreError, match="WRONGTYPE"):
        assert await fleet.bucket(1).try_acquire()


@pytest.mark.parametrize("kind", CLUSTER_CLIENTS)
async def test_cluster_at_maxclients_is_an_outage(coredis_leftovers, kind, cluster, caplog):
    async with connect_to_cluster(kind, cluster) as client:
        fleet = Fleet(client)
        with contextlib.ExitStack() as stack:
            for server in cluster:
                node = stack.enter_context(redis.Redis.from_url(server.url))
                stack.callback(node.config_set, "maxclients", 1000)
                node.config_set("maxclients", 1)
                node.client_kill_filter(_type="normal", skipme=True)
            bucket = fleet.bucket(1)
            assert await fleet.do(bucket.try_acquire)
    assert "unavailable" in caplog.text


@pytest.mark.parametrize("kind", ["redis", "valkey"])
def test_connection_that_was_reset_while_idle_is_no_outage(kind, server, admin, caplog):
    async def main():
        async with connect(kind, server) as client:
            bucket = Fleet(client).bucket(1, HOUR, on_store_error="allow")
            assert await bucket.try_acquire()
            admin.client_kill_filter(_type="normal", skipme=True)
            for connection in client.connection_pool._available_connections:
                connection._writer.transport.abort()  # what the loop does on a reset
            await asyncio.sleep(0.01)
            assert not await bucket.try_acquire()

    with asyncio.Runner(loop_factory=pytest.importorskip("uvloop").new_event_loop) as runner:
        runner.run(main())
    assert not caplog.records


def add_the_manuals_user(server):
    manual = (Path(__file__).parents[2] / "docs" / "redis.md").read_text()
    _, _, name, *rules = re.search(r"^ACL SETUSER [^`]+", manual, re.MULTILINE)[0].split()
    with redis.Redis.from_url(server.url) as admin:
        admin.execute_command("ACL", "SETUSER", name, *rules)
        admin.script_flush()
    return {"username": name, "password": next(rule[1:] for rule in rules if rule[0] == ">")}


async def use_every_command(client):
    fleet = Fleet(client)
    await exercise(fleet)
    buckets = [bide.redis.TokenBucket(client, f"{fleet.key}{n}", 99) for n in range(3)]
    await gather(fleet.call, buckets * 2)


@pytest.mark.parametrize("kind", CLIENTS)
async def test_the_manuals_acl_is_enough_for_another_database(kind, server):
    async with connect(kind, server, db=3, **add_the_manuals_user(server)) as client:
        await use_every_command(client)


@pytest.mark.parametrize("kind", CLUSTER_CLIENTS)
async def test_the_manuals_acl_is_enough_for_a_cluster(coredis_leftovers, kind, cluster):
    *_, login = map(add_the_manuals_user, cluster)
    login |= {"skip_full_coverage_check": True} if "coredis" in kind else {}
    async with connect_to_cluster(kind, cluster, **login) as client:
        await use_every_command(client)
