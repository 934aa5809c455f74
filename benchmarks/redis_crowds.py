"""bide's Redis guards with many guards, many callers, and a killed process.

Each case runs in a process of its own, on default settings.
"""

import argparse
import asyncio
import concurrent.futures
import logging
import multiprocessing
import resource
import threading
import time
import uuid

import redis
import redis.asyncio

import bide.redis
from tests.redis.server import redis_server

from .table import print_table

HOUR = 3600
CALLER_THREADS = 64
_context = multiprocessing.get_context("fork")


def isolated(case, *args):
    with concurrent.futures.ProcessPoolExecutor(1, _context) as pool:
        return pool.submit(run_case, case, *args).result()


def run_case(case, *args):
    return asyncio.run(case(*args))


class Meter:
    """What this process and the server have used since it was made."""

    def __init__(self, url):
        self._admin = redis.Redis.from_url(url)
        self._admin.flushall()
        self._admin.config_resetstat()
        self._admin.config_set("slowlog-log-slower-than", 500)
        self._admin.slowlog_reset()
        self._cpu, self._memory = time.process_time(), self._peak_memory()
        self.outages = 0
        handler = logging.Handler(logging.WARNING)
        handler.emit = lambda record: setattr(self, "outages", self.outages + 1)
        logging.getLogger("bide").addHandler(handler)

    def _peak_memory(self):
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def each(self, count):
        """Microseconds of CPU, and kilobytes, for each of `count`."""
        cpu, memory = time.process_time() - self._cpu, self._peak_memory() - self._memory
        return f"{cpu / count * 1e6:.0f}", f"{memory / count:.1f}"

    def connections(self):
        return self._admin.info("stats")["total_connections_received"]

    def server_cpu(self):
        used = self._admin.info("cpu")
        return used["used_cpu_sys"] + used["used_cpu_user"]

    def longest_script(self):
        return max((entry["duration"] for entry in self._admin.slowlog_get(128)), default=500) / 1e3


async def tenants(url, count, blocking):
    """Each tenant has a bucket of one call an hour, and all of them try two calls at once."""
    client = (redis.Redis if blocking else redis.asyncio.Redis).from_url(url)
    meter, threads = Meter(url), set()
    buckets = [bide.redis.TokenBucket(client, f"tenant-{n}", 1, HOUR) for n in range(count)]
    if blocking:

        def call(bucket):
            threads.add(sum(thread.name == "bide" for thread in threading.enumerate()))
            return bucket.try_acquire()

        with concurrent.futures.ThreadPoolExecutor(CALLER_THREADS) as pool:
            admitted = sum(pool.map(call, buckets * 2))
    else:

        async def call(bucket):
            return await bucket.try_acquire()

        admitted = sum(await asyncio.gather(*map(call, buckets * 2)))
        await client.aclose()
    used = meter.connections(), max(threads, default=0), admitted - count, meter.outages
    return [f"{count:,}", "blocking" if blocking else "async", *used, *meter.each(count)]


async def callers(url, count, kind, idle_for):
    """They all queue at one guard, wait idly, and are cancelled."""
    async with redis.asyncio.Redis.from_url(url) as client:
        meter = Meter(url)
        guard = getattr(bide.redis, kind)(client, "crowd", *((1, HOUR) if "Token" in kind else [1]))
        call = guard(asyncio.Event().wait)
        tasks = [asyncio.create_task(call()) for _ in range(count + 1)]
        while guard.statistics().waiting < count:
            await asyncio.sleep(0.01)
        before = meter.server_cpu()
        await asyncio.sleep(idle_for)
        idle = (meter.server_cpu() - before) / idle_for
        for task in reversed(tasks):
            task.cancel()
        await asyncio.wait(tasks)
    server = f"{meter.longest_script():.1f}", f"{idle:.1%}", meter.outages
    return [kind, f"{count:,}", *meter.each(count), *server]


def queue_for_an_hour(url, key, ready):
    async def main():
        bucket = bide.redis.TokenBucket(redis.asyncio.Redis.from_url(url), key, 60, 60)
        tasks = [asyncio.create_task(bucket.acquire()) for _ in range(3600)]
        while bucket.statistics().waiting < 3590:
            await asyncio.sleep(0.01)
        ready.set()
        await asyncio.wait(tasks)

    asyncio.run(main())


def shut_out_for(url):
    """Seconds from the death of a worker until a caller who queued behind it is admitted."""
    key, ready = uuid.uuid4().hex, _context.Event()
    worker = _context.Process(target=queue_for_an_hour, args=(url, key, ready))
    worker.start()
    ready.wait(60)
    worker.kill()
    worker.join()
    with redis.Redis.from_url(url) as client:
        began = time.monotonic()
        bide.redis.TokenBucket(client, key, 60, 60).acquire_sync()
        return time.monotonic() - began


def guards_table(url, sizes):
    rows = [isolated(tenants, url, size, False) for size in sizes]
    rows.append(isolated(tenants, url, sizes[len(sizes) // 2], True))
    header = ["Buckets", "Client", "Connections", "Threads", "Calls over quota", "False outages"]
    print_table("Many guards on one client", [*header, "CPU each, µs", "Memory each, kB"], rows)


def callers_table(url, sizes):
    kinds, idle_for = ("TokenBucket", "Bulkhead"), 0.5 if len(sizes) > 1 else 0.05
    rows = [isolated(callers, url, size, kind, idle_for) for kind in kinds for size in sizes]
    header = ["Guard", "Callers", "CPU each, µs", "Memory each, kB", "Longest script, ms"]
    header += ["Redis CPU while idle", "False outages"]
    print_table("Many callers at one guard", header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    parser.add_argument("--only", choices=["guards", "callers", "killed"], help="run one part")
    options = parser.parse_args()
    sizes = [100] if options.quick else [1_000, 10_000, 100_000]
    with redis_server() as server:
        if options.only in (None, "guards"):
            guards_table(server.url, sizes)
        if options.only in (None, "callers"):
            callers_table(server.url, sizes)
        if options.only in (None, "killed") and not options.quick:
            title = "A worker with 3,600 callers queued at 60 a minute is killed"
            header = ["Seconds until the next call in the fleet"]
            print_table(title, header, [[f"{shut_out_for(server.url):.1f}"]])


if __name__ == "__main__":
    main()
