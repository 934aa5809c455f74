"""Many guards on one client, and many callers at one guard."""

import asyncio
import threading
import uuid

import anyio
import pytest
import redis

import bide.redis

from .fleet import CLIENTS, CLUSTER_CLIENTS, PATIENT, connect_to_cluster, gather, until
from .test_contract import HOUR
from .test_sharing import once


def tenants(client, count, **options):
    prefix, options = uuid.uuid4().hex, {"store_timeout": PATIENT} | options
    keys = [f"{prefix}-{tenant}" for tenant in range(count)]
    return lambda: [bide.redis.TokenBucket(client, key, 1, HOUR, **options) for key in keys]


async def try_all(buckets, blocks):
    if not blocks:
        return await gather(lambda bucket: bucket.try_acquire(), buckets)
    return await gather(lambda bucket: anyio.to_thread.run_sync(bucket.try_acquire), buckets)


def connections_made(server):
    with redis.Redis.from_url(server.url) as admin:
        return admin.info("stats")["total_connections_received"]


def threads():
    return sum(thread.name == "bide" for thread in threading.enumerate())


@pytest.mark.parametrize("kind", CLIENTS)
async def test_tenants_share_one_connection_and_none_passes_its_quota(fleet, server, admin, caplog):
    admin.script_flush()
    make = tenants(fleet.client, 150)
    connections, threads_before = connections_made(server), threads()
    assert all(await try_all(make(), fleet.blocks))
    assert not any(await try_all(make(), fleet.blocks))
    assert connections_made(server) - connections <= 3  # one of them is for counting
    assert threads() - threads_before <= 2
    assert not caplog.records


@pytest.mark.parametrize("kind", CLUSTER_CLIENTS)
async def test_tenants_share_a_connection_to_each_node(coredis_leftovers, kind, cluster, caplog):
    for server in cluster:
        with redis.Redis.from_url(server.url) as node:
            node.script_flush()
    async with connect_to_cluster(kind, cluster) as client:
        make, before = tenants(client, 90), sum(map(connections_made, cluster))
        assert all(await try_all(make(), "blocking" in kind))
        assert not any(await try_all(make(), "blocking" in kind))
        assert sum(map(connections_made, cluster)) - before <= 4 * len(cluster)
    assert not caplog.records


@once
async def test_frozen_node_is_no_outage_for_the_keys_of_the_others(kind, cluster):
    async with connect_to_cluster(kind, cluster) as client:
        buckets = tenants(client, 30, on_store_error="allow", store_timeout=0.3)()
        await try_all(buckets, blocks=False)
        nodes = [client.get_node_from_key(f"{{bucket:{each.name}}}") for each in buckets]
        cluster[1].freeze()
        try:
            admitted = await try_all(buckets, blocks=False)
        finally:
            cluster[1].thaw()
        assert admitted == [node.port == cluster[1].port for node in nodes]


@once
async def test_clients_of_one_pool_share_a_connection(fleet, server):
    clients = [CLIENTS["redis"](connection_pool=fleet.client.connection_pool) for _ in range(20)]
    before = connections_made(server)
    assert all(await try_all([tenants(client, 1)()[0] for client in clients], blocks=False))
    assert connections_made(server) - before <= 2


@once
async def test_one_guards_mistake_is_not_its_neighbours(fleet, admin):
    first, broken, last = tenants(fleet.client, 3)()
    admin.set(f"bide:1:{{bucket:{broken.name}}}:state", "another program's", ex=60)
    tries = [each.try_acquire() for each in (first, broken, last)]
    results = await asyncio.gather(*tries, return_exceptions=True)
    assert results[::2] == [True, True]
    assert isinstance(results[1], bide.redis.StoreError)


@once
async def test_busy_line_is_no_outage(fleet, caplog, monkeypatch):
    """All the round trips together take longer than `store_timeout`, but none of them does."""
    send = fleet.client.execute_command

    async def slowly(*args, **options):
        await anyio.sleep(0.02)
        return await send(*args, **options)

    monkeypatch.setattr(fleet.client, "execute_command", slowly)
    monkeypatch.setattr("bide.redis._link.OPERATIONS_PER_TRIP", 1)
    bucket = fleet.bucket(1, HOUR, burst=3, store_timeout=0.3, on_store_error="allow")
    assert await try_all([bucket] * 20, blocks=False) == [True] * 3 + [False] * 17
    assert not caplog.records


@once
@pytest.mark.parametrize("guard", ["bucket", "bulkhead"])
async def test_a_crowd_costs_no_script_more_than_a_bounded_batch(fleet, monkeypatch, guard):
    sizes, send = [], fleet.client.execute_command

    async def measure(*args, **options):
        sizes.append(len(args[-1]))
        return await send(*args, **options)

    monkeypatch.setattr(fleet.client, "execute_command", measure)
    crowded = fleet.bucket(1, HOUR) if guard == "bucket" else fleet.bulkhead(1, lease=0.1)
    async with fleet.holding(crowded), anyio.create_task_group() as group:
        for _ in range(2000):
            group.start_soon(fleet.call, crowded)
        await until(lambda: crowded.statistics().waiting == 2000)
        if guard == "bulkhead":
            idle = len(sizes)
            await until(lambda: len(sizes) > idle + 5)
            assert max(sizes[idle:]) < 1000
        group.cancel_scope.cancel()
    assert max(sizes) < 15_000


@once
async def test_long_queues_at_a_bulkhead_keep_the_fleets_order(fleet):
    members, served = [fleet.bulkhead(1), fleet.bulkhead(1)], []

    async def serve(index):
        served.append(index)

    async with anyio.create_task_group() as group, fleet.holding(members[0]):
        for turn, member in enumerate(members):
            for index in range(40):
                group.start_soon(fleet.call, member, serve, 40 * turn + index)
            await until(lambda member=member: member.statistics().waiting == 40)
            await anyio.sleep(0.05)
    assert served == list(range(80))
