"""Long queues, high rates, wide windows, many keys, and the time to import."""

import argparse
import asyncio
import contextlib
import gc
import logging
import random
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc

import aiolimiter
import anyio

import bide
from bide import testing

from .table import print_table


class Shut:
    """A guard that admits nobody until it is opened."""

    def __init__(self, kind):
        self.kind = kind
        self.guard = bide.Bulkhead(1) if kind == "bulkhead" else bide.TokenBucket(1, per=3600)
        self.guard.__enter__()

    def open(self):
        self.guard.__exit__(None, None, None)
        if self.kind == "bucket":
            self.guard.set_rate(1e9)


async def queue_up(kind, waiters, *, cancel):
    """Queue the waiters, then serve them or cancel them in random order. Return bytes held."""
    shut, event = Shut(kind), anyio.Event()
    scopes = [anyio.CancelScope() for _ in range(waiters)]

    async def wait(scope):
        with scope:
            if kind == "event":
                await event.wait()
            else:
                async with shut.guard:
                    pass

    async with anyio.create_task_group() as group:
        for scope in scopes:
            group.start_soon(wait, scope)
        await anyio.wait_all_tasks_blocked()
        held = tracemalloc.get_traced_memory()[0]
        if cancel:
            for scope in random.Random(0).sample(scopes, waiters):
                scope.cancel()
        else:
            shut.open()
            event.set()
    return held


@contextlib.contextmanager
def without_collector():
    """Its passes grow with the heap, whatever fills it."""
    gc.collect()
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def cpu_per_waiter(backend, kind, waiters, cancel):
    def once():
        with without_collector():
            began = time.process_time()
            anyio.run(lambda: queue_up(kind, waiters, cancel=cancel), backend=backend)
            return time.process_time() - began

    return min(once() for _ in range(5 if waiters < 50_000 else 1)) / waiters * 1e6


def memory_per_waiter(backend, kind, waiters):
    gc.collect()
    tracemalloc.start()
    held = anyio.run(lambda: queue_up(kind, waiters, cancel=True), backend=backend)
    tracemalloc.stop()
    return held / waiters


def queues(sizes):
    rows = []
    for backend in ("asyncio", "trio"):
        task_alone = memory_per_waiter(backend, "event", sizes[1])
        for kind in ("event", "bucket", "bulkhead"):
            memory = memory_per_waiter(backend, kind, sizes[1]) - task_alone
            for cancel in (False, True):
                costs = [cpu_per_waiter(backend, kind, size, cancel) for size in sizes]
                name = "(an `anyio.Event`)" if kind == "event" else kind
                title = f"{name}, {'cancelled' if cancel else 'served'}, {backend}"
                growth = f"{max(costs) / costs[0]:.2f}x"
                extra = "" if kind == "event" else f"{memory:,.0f}"
                rows.append([title, *(f"{cost:.0f}" for cost in costs), growth, extra])
    header = ["", *(f"{size:,}" for size in sizes), "Growth", "Bytes above an event's waiter"]
    print_table("Microseconds of CPU per queued task, the task's own included", header, rows)


# Crowds, on virtual time. Each function is given their size, and returns what each caller does.


async def nothing():
    pass


class Throttled(Exception):
    retry_after = 0.5


def window_with_max_wait(size):
    window = bide.SlidingWindow(size // 4, 1, max_wait=60)
    return lambda number: window.acquire()


def tenants(shared, work=nothing, **settings):
    """Each caller has a limiter of its own, and they all share another."""

    def call(number):
        own = bide.TokenBucket(1, on=())
        return bide.retrying(on=(), limiter=[own, shared], **settings).call(work)

    return call


def tenants_with_time_limit(size):
    return tenants(bide.TokenBucket(1000), total_timeout=size)


def tenants_with_pauses(size):
    served = 0

    async def work():
        nonlocal served
        served += 1
        if served % 20 == 0:
            raise Throttled

    return tenants(bide.TokenBucket(1000), work)


def spent_windows(size):
    used, clock = {}, asyncio.get_running_loop().time

    @bide.retrying(on=Throttled, limiter=bide.AdaptiveTokenBucket(on=Throttled, start_rate=100))
    async def call(number):
        window = clock() // 10
        used[window] = used.get(window, 0) + 1
        if used[window] > 200:
            raise Throttled

    return call


def breaker_in_exit_stacks(size):
    breaker = bide.CircuitBreaker()

    async def call(number):
        async with contextlib.AsyncExitStack() as stack:
            await stack.enter_async_context(breaker)
            await asyncio.sleep(1 + number * 7919 % size / size)

    return call


CROWDS = {
    "`SlidingWindow` with `max_wait`": window_with_max_wait,
    "tenants at a shared limiter, with a time limit": tenants_with_time_limit,
    "tenants at a shared limiter that pauses": tenants_with_pauses,
    "an adaptive limiter at a window that is often spent": spent_windows,
    "a breaker in `AsyncExitStack`s": breaker_in_exit_stacks,
}


async def run_crowd(crowd, size):
    """Return the CPU microseconds and the allocated objects for each caller."""
    call = crowd(size)

    async def caller(number):
        with contextlib.suppress(Throttled):
            await call(number)

    began, objects = time.process_time(), sys.getallocatedblocks()
    async with asyncio.TaskGroup() as group:
        for number in range(size):
            group.create_task(caller(number))
        await asyncio.sleep(1e-4)  # all have arrived
        objects = sys.getallocatedblocks() - objects
    return (time.process_time() - began) / size * 1e6, objects / size


def crowds(sizes):
    rows = []
    for title, crowd in CROWDS.items():
        figures = []
        for size in sizes:
            with without_collector():
                runs = [testing.run(run_crowd, crowd, size) for _ in range(3 if size < 5000 else 1)]
            figures.append(min(runs))
        cpu, objects = zip(*figures, strict=True)
        growth = [f"{max(each) / each[0]:.2f}x" for each in (cpu, objects)]
        rows.append([title, *(f"{cost:.0f}" for cost in cpu), *growth])
    header = ["", *(f"{size:,}" for size in sizes), "Growth in CPU", "Growth in objects held"]
    print_table("Microseconds of CPU per caller in a crowd, the task's own included", header, rows)


async def delivered(limiter, rate, seconds):
    times = []

    async def work():
        while True:
            async with limiter:
                times.append(time.monotonic())

    with anyio.move_on_after(seconds):
        async with anyio.create_task_group() as group:
            for _ in range(100):
                group.start_soon(work)
    return f"{(len(times) - 1) / (times[-1] - times[0]) / rate:.1%}"


def pacing(seconds):
    rows = []
    for rate in (10, 1000, 10_000):
        row = [f"{rate:,}"]
        for backend in ("asyncio", "trio"):
            row.append(anyio.run(delivered, bide.TokenBucket(rate), rate, seconds, backend=backend))
        row.append(asyncio.run(delivered(aiolimiter.AsyncLimiter(1, 1 / rate), rate, seconds)))
        rows.append(row)
    header = ["Rate per second", "bide, asyncio", "bide, trio", "aiolimiter"]
    print_table("Share of its rate that a paced limiter delivers under a backlog", header, rows)


def breaker_cost(calls, **window):
    """Microseconds per call, with a tenth of them failing."""

    @bide.CircuitBreaker(**window)
    def call(number):
        if number % 10 == 0:
            raise OSError

    def run():
        for number in range(calls):
            try:  # noqa: SIM105
                call(number)
            except OSError:
                pass

    return f"{min(timeit.repeat(run, number=1, repeat=3)) / calls * 1e6:.2f} µs"


def keyed_memory(keys):
    keyed, held = bide.Keyed(lambda _: bide.CircuitBreaker(), max_keys=keys // 100), []
    tracemalloc.start()
    for key in range(1, keys + 1):
        keyed[key]
        if key in (keys // 10, keys):
            held.append(f"{tracemalloc.get_traced_memory()[0] / 1e6:.1f} MB")
    tracemalloc.stop()
    return f"{len(keyed):,} kept; {held[0]} after a tenth, {held[1]} at the end"


def import_time(repeats):
    code = (
        "import anyio, asyncio, time; began = time.perf_counter(); import bide;"
        "print(time.perf_counter() - began)"
    )
    with tempfile.TemporaryDirectory() as cache:  # as installed: the first run leaves bytecode
        command = [sys.executable, "-E", "-X", f"pycache_prefix={cache}", "-c", code]
        runs = [subprocess.check_output(command) for _ in range(repeats)]
    return f"{min(map(float, runs)) * 1000:.1f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    parser.add_argument("--crowds", action="store_true", help="measure the crowds instead")
    options = parser.parse_args()
    quick = options.quick
    logging.disable()
    sizes = (10, 100) if quick else (1000, 100_000)
    if options.crowds or quick:
        crowds(sizes)
    if options.crowds:
        return
    queues(sizes)
    pacing(0.3 if quick else 3)
    calls, keys = (1000, 1000) if quick else (200_000, 1_000_000)
    rows = [
        *(
            [f"breaker, 10% failing, `{name}={size}`", breaker_cost(calls, **{name: size})]
            for name in ("window_calls", "window")
            for size in (100, 100_000)
        ),
        [f"`Keyed`, {keys:,} distinct keys", keyed_memory(keys)],
        ["`import bide`, after anyio and asyncio", import_time(2 if quick else 10)],
    ]
    print_table("Other sizes", ["", "Measured"], rows)


if __name__ == "__main__":
    main()
