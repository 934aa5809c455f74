"""One way to drive local guards, and Redis guards on every client, async or blocking."""

import contextlib
import functools
import inspect
import time
import uuid

import anyio
import coredis
import redis
import redis.asyncio
import valkey
import valkey.asyncio

import bide
import bide.redis
from bide._facade import inner_of

CLIENTS = {
    "redis": redis.asyncio.Redis,
    "redis-blocking": redis.Redis,
    "valkey": valkey.asyncio.Valkey,
    "valkey-blocking": valkey.Valkey,
    "coredis": coredis.Redis,
    "coredis-trio": coredis.Redis,
}
CLUSTER_CLIENTS = {
    "redis": redis.asyncio.RedisCluster,
    "redis-blocking": redis.RedisCluster,
    "valkey": valkey.asyncio.ValkeyCluster,
    "valkey-blocking": valkey.ValkeyCluster,
    "coredis-trio": coredis.RedisCluster,
}
# One of each runtime.
RUNTIMES = ["redis", "redis-blocking", "coredis-trio"]
# So that a busy machine is not taken for an outage.
PATIENT = 20


@contextlib.asynccontextmanager
async def opened(client):
    if inspect.iscoroutinefunction(client.execute_command):
        async with client:
            yield client
    else:
        with client:
            yield client


def connect(kind, server, **options):
    return opened(CLIENTS[kind].from_url(server.url, **options))


def connect_to_cluster(kind, servers, **options):
    return opened(CLUSTER_CLIENTS[kind](host="127.0.0.1", port=servers[0].port, **options))


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.003)


class Fleet:
    """Makes guards on one key. Each is a member of the fleet, as another process's would be."""

    def __init__(self, client):
        self.client = client
        self.key = uuid.uuid4().hex
        self.blocks = client is not None and not inspect.iscoroutinefunction(client.execute_command)

    def _make(self, kind, *args, **options):
        if self.client is None:
            return getattr(bide, kind)(*args, name=self.key, **options)
        options.setdefault("store_timeout", PATIENT)
        return getattr(bide.redis, kind)(self.client, self.key, *args, **options)

    bucket = functools.partialmethod(_make, "TokenBucket")
    breaker = functools.partialmethod(_make, "CircuitBreaker")
    bulkhead = functools.partialmethod(_make, "Bulkhead")

    async def do(self, method, *args):
        """Call a method that is awaited only with an async client."""
        if self.blocks:
            return await anyio.to_thread.run_sync(method, *args)
        result = method(*args)
        return result if self.client is None else await result

    async def call(self, guard, body=anyio.lowlevel.checkpoint, *args):
        """Run `await body(*args)` under a guard or a policy, and return when it began."""

        async def timed():
            began = time.monotonic()
            await body(*args)
            return began

        if self.blocks:
            return await anyio.to_thread.run_sync(guard(lambda: anyio.from_thread.run(timed)))
        return await guard(timed)()

    async def fail(self, guard, error=None):
        error = error or OSError()

        async def body():
            raise error

        try:
            await self.call(guard, body)
        except Exception as raised:
            if raised is not error:
                raise
        else:
            raise AssertionError("the error was swallowed")

    async def admits(self, guard):
        try:
            await self.call(guard)
        except bide.RejectedError:
            return False
        return True

    async def until_admits(self, guard, admits=True):
        with anyio.fail_after(20):
            while await self.admits(guard) != admits:
                await anyio.sleep(0.01)

    @contextlib.asynccontextmanager
    async def holding(self, guard):
        """Keep a call running for the length of the block."""
        entered, done = anyio.Event(), anyio.Event()

        async def body():
            entered.set()
            await done.wait()

        async with anyio.create_task_group() as group:
            group.start_soon(self.call, guard, body)
            await entered.wait()
            try:
                yield
            finally:
                done.set()

    async def crowd(self, guards):
        """Call each at once, and return the times of admission, in order."""
        times = []

        async def call(guard):
            times.append(await self.call(guard))

        async with anyio.create_task_group() as group:
            for guard in guards:
                group.start_soon(call, guard)
        return sorted(times)


async def gather(function, items):
    """Await `function(item)` for all the items at once, and return the results in order."""
    results = [None] * len(items)

    async def run(index):
        results[index] = await function(items[index])

    async with anyio.create_task_group() as group:
        for index in range(len(items)):
            group.start_soon(run, index)
    return results


def channel_of(guard):
    return inner_of(guard).channel


def scripts_run(admin):
    stats = admin.info("commandstats")
    counts = [stats.get(f"cmdstat_{name}", {}) for name in ("eval", "evalsha")]
    return sum(each.get("calls", 0) - each.get("failed_calls", 0) for each in counts)
