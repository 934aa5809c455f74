"""What `map`, `stream` and `cached` cost for each item, and the memory of a long `map`.

python -m benchmarks.patterns [map | stream | decorators | memory] [--quick]
"""

import argparse
import asyncio
import functools
import gc
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from multiprocessing import get_context

import aiometer
import anyio
import trio

import bide

from .table import print_table


async def with_map(fn, count, concurrency, **options):
    async with bide.map(fn, range(count), concurrency=concurrency, **options) as results:
        async for result in results:
            _ = result.value


async def with_aiometer(fn, count, concurrency):
    async with aiometer.amap(fn, range(count), max_at_once=concurrency) as results:
        async for _ in results:
            pass


async def with_gather(fn, count, concurrency):
    semaphore = asyncio.Semaphore(concurrency)

    async def limited(item):
        async with semaphore:
            return await fn(item)

    await asyncio.gather(*map(limited, range(count)), return_exceptions=True)


def with_blocking_map(fn, count, concurrency, **options):
    with bide.map(fn, range(count), concurrency=concurrency, **options) as results:
        for result in results:
            _ = result.value


def with_executor(fn, count, concurrency):
    with ThreadPoolExecutor(concurrency) as executor:
        for _ in executor.map(fn, range(count)):
            pass


async def yield_to_asyncio(item):
    await asyncio.sleep(0)


async def yield_to_trio(item):
    await trio.lowlevel.checkpoint()


def on(backend, main, *args, **options):
    return lambda *more: anyio.run(
        functools.partial(main, *args, *more, **options), backend=backend
    )


def micros(run, count, *args, repeats=3):
    """The best time for each of `count` items."""
    times = []
    for _ in range(repeats):
        gc.collect()
        began = time.perf_counter()
        run(count, *args)
        times.append(time.perf_counter() - began)
    return f"{min(times) / count * 1e6:.2f}"


def time_map(count):
    rows = {
        "asyncio: bide.map": on("asyncio", with_map, yield_to_asyncio),
        "asyncio: bide.map, ordered": on("asyncio", with_map, yield_to_asyncio, ordered=True),
        "asyncio: semaphore and gather": on("asyncio", with_gather, yield_to_asyncio),
        "asyncio: aiometer": on("asyncio", with_aiometer, yield_to_asyncio),
        "trio: bide.map": on("trio", with_map, yield_to_trio),
        "trio: aiometer": on("trio", with_aiometer, yield_to_trio),
        "threads: bide.map": functools.partial(with_blocking_map, abs),
        "threads: bide.map, ordered": functools.partial(with_blocking_map, abs, ordered=True),
        "threads: ThreadPoolExecutor.map": functools.partial(with_executor, abs),
    }
    sizes = [(100, 16), (count, 1), (count, 16), (count, 256)]
    print_table(
        "map: µs for each item",
        ["", *(f"{items:,} items, {concurrency} at once" for items, concurrency in sizes)],
        [[name, *(micros(run, *size) for size in sizes)] for name, run in rows.items()],
    )


async def first_is_slow(item):
    await asyncio.sleep(0 if item else 0.5)


def blocking_first_is_slow(item):
    if not item:
        time.sleep(0.5)


LONG_RUNS = {
    "bide.map": on("asyncio", with_map, yield_to_asyncio),
    "bide.map, ordered behind a slow item": on("asyncio", with_map, first_is_slow, ordered=True),
    "bide.map on threads, ordered behind a slow item": functools.partial(
        with_blocking_map, blocking_first_is_slow, ordered=True
    ),
}


def peak_megabytes(name, count):
    LONG_RUNS[name](count, 16)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return f"{peak / (2**20 if sys.platform == 'darwin' else 2**10):.1f}"


def measure_memory(counts):
    with ProcessPoolExecutor(1, get_context("forkserver"), max_tasks_per_child=1) as processes:
        rows = [
            [name, *processes.map(peak_megabytes, [name] * len(counts), counts)]
            for name in LONG_RUNS
        ]
    print_table("map: the process's peak MB", ["", *(f"{each:,} items" for each in counts)], rows)


async def numbers(count):
    for number in range(count):
        yield number


async def read_streams(policy, length, count):
    for _ in range(count // length):
        async with policy.stream(lambda: numbers(length)) as items:
            async for _ in items:
                pass


def read_blocking_streams(policy, length, count):
    for _ in range(count // length):
        with policy.stream(lambda: range(length)) as items:
            for _ in items:
                pass


def time_stream(count):
    policy = bide.policy(on=OSError)
    timed = policy.replace(attempt_timeout=60)
    rows = {
        "asyncio": lambda length: on("asyncio", read_streams, policy, length),
        "asyncio, attempt_timeout": lambda length: on("asyncio", read_streams, timed, length),
        "trio": lambda length: on("trio", read_streams, policy, length),
        "trio, attempt_timeout": lambda length: on("trio", read_streams, timed, length),
        "blocking": lambda length: functools.partial(read_blocking_streams, policy, length),
    }
    sizes = [(1, count // 10), (count, count)]
    print_table(
        "stream under bide.policy(): µs for each item",
        ["", *(f"streams of {length:,}" for length, _ in sizes)],
        [
            [name, *(micros(run(each), total) for each, total in sizes)]
            for name, run in rows.items()
        ],
    )


def calls_of(decorator, argument, *, is_async):
    async def echo(value):
        return value

    async def call_async(count):
        read = decorator(echo)
        for number in range(count):
            await read(argument(number))

    def call(count):
        read = decorator(lambda value: value)
        for number in range(count):
            read(argument(number))

    return on("asyncio", call_async) if is_async else call


def time_decorators(count):
    cached = functools.partial(bide.cached, on=OSError, stale_for=60)
    large = tuple(range(1000))
    rows = {
        "no decorator": (lambda fn: fn, bool),
        "fallback": (bide.fallback(print, on=OSError), bool),
        "cached, a fresh result": (cached(fresh_for=60), bool),
        "cached, a fresh result for a tuple of 1,000": (cached(fresh_for=60), lambda _: large),
        "cached, a new call": (cached(), bool),
        "cached, a new key in a full store": (cached(max_keys=count // 10), int),
    }
    print_table(
        "fallback and cached: µs for each call",
        ["", "asyncio", "blocking"],
        [
            [name, *(micros(calls_of(*row, is_async=each), count) for each in (True, False))]
            for name, row in rows.items()
        ],
    )


def main():
    parts = {"map": time_map, "stream": time_stream, "decorators": time_decorators}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=[*parts, "memory"], help="run only this part")
    parser.add_argument("--quick", action="store_true", help="a short run, to see that it works")
    options = parser.parse_args()
    for name, measure in parts.items():
        if options.part in (None, name):
            measure(300 if options.quick else 5000)
    if options.part in (None, "memory"):
        measure_memory([10_000] if options.quick else [10_000, 1_000_000])


if __name__ == "__main__":
    main()
