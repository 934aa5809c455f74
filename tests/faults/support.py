"""Ways to put a guard or a policy around any function, through the public API alone."""

import pytest

import bide

from ..threads.support import PATIENCE, in_thread


def policy_of(guard, **settings):
    if isinstance(guard, bide.CircuitBreaker):
        kind = "breaker"
    else:
        kind = "bulkhead" if isinstance(guard, bide.Bulkhead | bide.AdaptiveBulkhead) else "limiter"
    return bide.retrying(**{"on": (), kind: guard} | settings)


async def in_block(guard, fn):
    async with guard:
        return await fn()


async def in_decorator(guard, fn):
    @guard
    async def guarded():
        return await fn()

    return await guarded()


async def in_call(guard, fn):
    return await policy_of(guard).call(fn)


async def in_policy_decorator(guard, fn):
    return await in_decorator(policy_of(guard), fn)


async def in_loop(guard, fn):
    async for attempt in policy_of(guard):
        async with attempt:
            result = await fn()
    return result


def in_blocking_block(guard, fn):
    with guard:
        return fn()


def in_blocking_decorator(guard, fn):
    return guard(lambda: fn())()


def in_blocking_call(guard, fn):
    return policy_of(guard).call_sync(fn)


def in_blocking_loop(guard, fn):
    for attempt in policy_of(guard):
        with attempt:
            result = fn()
    return result


ASYNC = (in_block, in_decorator, in_call, in_policy_decorator, in_loop)
BLOCKING = (in_blocking_block, in_blocking_decorator, in_blocking_call, in_blocking_loop)
async_shells = pytest.mark.parametrize("shell", ASYNC)
blocking_shells = pytest.mark.parametrize("shell", BLOCKING)

bulkheads = pytest.mark.parametrize(
    "make",
    [bide.Bulkhead, lambda limit: bide.AdaptiveBulkhead(min_limit=limit, max_limit=limit)],
    ids=["fixed", "adaptive"],
)


def without_hanging(function, *args):
    """Call `function` on a thread that the test can leave behind."""
    return in_thread(function, *args).result(PATIENCE)
