"""What a call costs through each interface, above the bare call, beside the peers.

A contender is a function that makes `n` calls. The contenders of a row take turns, and each is
judged by its best round, less the best round of the bare call.
"""

import argparse
import functools
import inspect
import platform
import time
from typing import NamedTuple

import aiolimiter
import aioretry
import anyio
import backoff
import circuitbreaker
import interlock
import pybreaker
import pyrate_limiter
import pyresilience
import stamina
import tenacity

import bide
from bide._runtime import run_blocking

from .table import print_table

PLENTY = 10**9  # a limit that is never reached


class Row(NamedTuple):
    title: str
    bide: object
    peers: dict = {}  # noqa: RUF012
    target: dict = {}  # noqa: RUF012  # how many times cheaper than each peer bide should be


async def ok():
    pass


def ok_sync():
    pass


def flaky_sync():
    """Fails every other time, so that each call takes one retry."""
    flaky_sync.fail = not flaky_sync.fail
    if flaky_sync.fail:
        raise OSError


flaky_sync.fail = False


async def flaky():
    flaky_sync()


def calls(fn, *args):
    async def run(n):
        for _ in range(n):
            await fn(*args)

    def run_sync(n):
        for _ in range(n):
            fn(*args)

    return run if inspect.iscoroutinefunction(fn) else run_sync


def refusals(fn):
    async def run(n):
        for _ in range(n):
            try:  # noqa: SIM105
                await fn()
            except Exception:
                pass

    def run_sync(n):
        for _ in range(n):
            try:  # noqa: SIM105
                fn()
            except Exception:
                pass

    return run if inspect.iscoroutinefunction(fn) else run_sync


def blocks(guard, fn):
    async def run(n):
        for _ in range(n):
            async with guard:
                await fn()

    def run_sync(n):
        for _ in range(n):
            with guard:
                fn()

    return run if inspect.iscoroutinefunction(fn) else run_sync


def loops(make, fn, *, plain_with=True):
    async def run(n):
        for _ in range(n):
            async for attempt in make():
                async with attempt:
                    await fn()

    async def run_plain(n):
        for _ in range(n):
            async for attempt in make():
                with attempt:
                    await fn()

    def run_sync(n):
        for _ in range(n):
            for attempt in make():
                with attempt:
                    fn()

    if inspect.iscoroutinefunction(fn):
        return run_plain if plain_with else run
    return run_sync


def retry_rows(fn, suffix, targets, **settings):
    """The three forms. Nobody waits between attempts."""
    is_async = inspect.iscoroutinefunction(fn)
    no_wait = {"wait_initial": 0, "wait_max": 0, "wait_jitter": 0}
    on_oserror = {"retry": tenacity.retry_if_exception_type(OSError)}
    on_oserror["stop"] = tenacity.stop_after_attempt(5)
    retrying = tenacity.AsyncRetrying if is_async else tenacity.Retrying
    policy = bide.retrying(on=OSError, **settings)
    inline = {
        "tenacity": loops(lambda: retrying(**on_oserror), fn),
        "stamina": loops(lambda: stamina.retry_context(on=OSError, **no_wait), fn),
    }
    decorators = {
        "tenacity": tenacity.retry(**on_oserror),
        "stamina": stamina.retry(on=OSError, **no_wait),
        "python-backoff": backoff.on_exception(backoff.constant, OSError, interval=0, jitter=None),
        "pyresilience": pyresilience.resilient(
            retry=pyresilience.RetryConfig(5, delay=0, jitter=False, retry_on=(OSError,))
        ),
    }
    if is_async:
        decorators["aioretry"] = aioretry.retry(lambda info: (info.fails >= 5, 0))
    peers = {name: calls(decorate(fn)) for name, decorate in decorators.items()}
    make = functools.partial(bide.retrying, on=OSError, **settings)
    if not settings:
        make = lambda: bide.retrying(on=OSError)  # noqa: E731
    call = policy.call if is_async else policy.call_sync
    yield Row(f"loop, built inline{suffix}", loops(make, fn, plain_with=False), inline, targets[0])
    yield Row(f"decorator{suffix}", calls(policy(fn)), peers, targets[1])
    yield Row(f"call{suffix}", calls(call, fn), {"tenacity": calls_of(retrying(**on_oserror), fn)})


def calls_of(caller, fn):
    return calls(caller.__call__, fn)


def guard_rows(fn):
    is_async = inspect.iscoroutinefunction(fn)
    block = "async with" if is_async else "with"

    def bucket():
        return bide.TokenBucket(PLENTY, burst=PLENTY)

    peers = {"interlock-cb": blocks(interlock.CircuitBreaker(name="a"), fn)}
    yield Row(f"`{block} breaker`", blocks(bide.CircuitBreaker(), fn), peers, {"interlock-cb": 4})
    peers = {"circuitbreaker": calls(circuitbreaker.CircuitBreaker()(fn))}
    if not is_async:
        peers["pybreaker"] = calls(pybreaker.CircuitBreaker()(fn))
    target = {"circuitbreaker": 2} if is_async else {"pybreaker": 2}
    yield Row("`@breaker`", calls(bide.CircuitBreaker()(fn)), peers, target)

    pyrate = pyrate_limiter.limiter_factory.create_token_bucket_limiter(PLENTY, burst=PLENTY)
    peers = {"pyrate-limiter": calls(pyrate.try_acquire_async if is_async else pyrate.try_acquire)}
    if is_async:
        peers["aiolimiter"] = blocks(aiolimiter.AsyncLimiter(PLENTY, 1), fn)
    target = {"pyrate-limiter": 3.8, "aiolimiter": 0.5} if is_async else {}
    yield Row(f"`{block} bucket`", blocks(bucket(), fn), peers, target)
    yield Row("`@bucket`", calls(bucket()(fn)))
    yield Row("`acquire`", calls(bucket().acquire if is_async else bucket().acquire_sync))
    yield Row(f"`{block} window`", blocks(bide.SlidingWindow(PLENTY, 0.01), fn))
    yield Row(f"`{block}` adaptive bucket", blocks(bide.AdaptiveTokenBucket(on=OSError), fn))
    config = pyresilience.BulkheadConfig(10)
    peers = {"pyresilience": calls(pyresilience.resilient(bulkhead=config)(fn))}
    yield Row("`@bulkhead`", calls(bide.Bulkhead(10)(fn)), peers)
    yield Row(f"`{block}` adaptive bulkhead", blocks(bide.AdaptiveBulkhead(), fn))
    yield Row("`@fallback`", calls(bide.fallback(print, on=OSError)(fn)))

    policy = bide.retrying(on=OSError, breaker=bide.CircuitBreaker(), limiter=bucket())
    stack = pyresilience.resilient(
        retry=pyresilience.RetryConfig(5, retry_on=(OSError,)),
        circuit_breaker=pyresilience.CircuitBreakerConfig(),
        rate_limiter=pyresilience.RateLimiterConfig(PLENTY, 1),
    )
    peers, target = {"pyresilience": calls(stack(fn))}, {"pyresilience": 1.3} if is_async else {}
    yield Row("retry + breaker + bucket", calls(policy(fn)), peers, target)
    yield Row("the same, two buckets", calls(policy.replace(limiter=[bucket(), bucket()])(fn)))
    yield Row("retry + budget", calls(bide.retrying(on=OSError, budget=bide.RetryBudget())(fn)))
    default = bide.policy(on=OSError)
    yield Row("`bide.policy()`", calls(default(fn)), {"pyresilience": calls(stack(fn))})
    yield Row("the same, in a loop", loops(lambda: default, fn, plain_with=False))
    yield Row("the same, under a deadline", calls(under_a_deadline(default(fn))))
    yield Row("the same, with a pool", calls(bide.policy(on=OSError, pool=bide.Pool(range(5)))(fn)))


def under_a_deadline(fn):
    async def run():
        with bide.deadline(10):
            await fn()

    def run_sync():
        with bide.deadline(10):
            fn()

    return run if inspect.iscoroutinefunction(fn) else run_sync


def rejection_rows(fn):
    breaker, peer = bide.CircuitBreaker(), interlock.CircuitBreaker(name="b")
    breaker.force_open()
    peer.force_open()
    peers = {"interlock-cb": refusals(peer(fn))}
    if not inspect.iscoroutinefunction(fn):
        opened = pybreaker.CircuitBreaker(reset_timeout=3600)
        opened.open()
        peers["pybreaker"] = refusals(opened(fn))
    yield Row("rejected by `@breaker`", refusals(breaker(fn)), peers)
    yield Row("rejected in a policy", refusals(bide.retrying(on=(), breaker=breaker)(fn)))
    empty = pyresilience.resilient(rate_limiter=pyresilience.RateLimiterConfig(1, 3600))
    bucket = bide.TokenBucket(1, per=3600, max_wait=0)
    yield Row("rejected by `@bucket`", refusals(bucket(fn)), {"pyresilience": refusals(empty(fn))})


async def fail_after():
    with anyio.fail_after(10):
        await ok()


def all_rows(is_async):
    success, failure = (ok, flaky) if is_async else (ok_sync, flaky_sync)
    twice = dict.fromkeys(["tenacity", "stamina", "python-backoff"], 2)
    targets = (twice, twice)
    if is_async:
        inline = {"tenacity": 15, "stamina": 15}
        targets = (inline, {"stamina": 40, "pyresilience": 4, "aioretry": 1.2})
    yield from retry_rows(success, "", targets)
    yield from guard_rows(success)
    if is_async:
        timed = bide.retrying(on=OSError, attempt_timeout=10)(ok)
        peers = {"`anyio.fail_after`": calls(fail_after)}
        yield Row("retry + `attempt_timeout`", calls(timed), peers, {"`anyio.fail_after`": 1})
        yield Row("retry + hedge", calls(bide.retrying(on=OSError, hedge=bide.Hedge(1))(ok)))
    yield from retry_rows(failure, ", one retry", (twice, twice), backoff=bide.Constant(0))
    yield from rejection_rows(success)
    if is_async:
        yield Row("(a checkpoint)", calls(anyio.lowlevel.checkpoint))
        yield Row("(a test for cancellation)", calls(anyio.lowlevel.checkpoint_if_cancelled))


async def seconds_per_call(contender, n):
    began = time.perf_counter()
    if inspect.isawaitable(running := contender(n)):
        await running
    return (time.perf_counter() - began) / n


async def measure(contenders, bare, arguments):
    """Microseconds above the bare call, for each contender."""
    everyone = [bare, *contenders]
    sizes = [max(20, int(arguments.round / await seconds_per_call(each, 20))) for each in everyone]
    best = [float("inf")] * len(everyone)
    for _ in range(arguments.rounds):
        for index, contender in enumerate(everyone):
            best[index] = min(best[index], await seconds_per_call(contender, sizes[index]))
            if inspect.iscoroutinefunction(bare):
                await anyio.lowlevel.checkpoint()  # lets asyncio drop its cancelled timers
    return [(seconds - best[0]) * 1e6 for seconds in best[1:]]


def compare(row, own, costs):
    for name, cost in zip(row.peers, costs, strict=True):
        verdict = ""
        if target := row.target.get(name):
            verdict = f", target {target:g}" + ("" if cost / own >= target else " **missed**")
        yield f"{name} {cost:.2f} ({cost / own:.1f}x{verdict})"


async def run_table(arguments, *, is_async, with_peers=True):
    lines = []
    for row in all_rows(is_async):
        if arguments.only in row.title:
            row = row if with_peers else row._replace(peers={})
            bare = calls(ok if is_async else ok_sync)
            own, *costs = await measure([row.bide, *row.peers.values()], bare, arguments)
            lines.append([row.title, f"{own:.2f}", "; ".join(compare(row, own, costs))])
    return lines


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--round", type=float, default=0.004, help="seconds in a round")
    parser.add_argument("--only", default="", help="only the rows whose title holds this")
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    arguments = parser.parse_args()
    if arguments.quick:
        arguments.rounds, arguments.round = 1, 0.0005
    stamina.instrumentation.set_on_retry_hooks([])  # bide logs nothing here either

    table = functools.partial(run_table, arguments, is_async=True)
    on_asyncio = anyio.run(table)
    on_trio = anyio.run(functools.partial(table, with_peers=False), backend="trio")
    version = f"Python {platform.python_version()}"
    print_table(
        f"Async: microseconds above the bare call, {version}",
        ["Interface", "bide, asyncio", "bide, trio", "Peers on asyncio (times bide's cost)"],
        [[a[0], a[1], t[1], a[2]] for a, t in zip(on_asyncio, on_trio, strict=True)],
    )
    print_table(
        f"Blocking: microseconds above the bare call, {version}",
        ["Interface", "bide", "Peers (times bide's cost)"],
        run_blocking(run_table(arguments, is_async=False)),
    )


if __name__ == "__main__":
    main()
