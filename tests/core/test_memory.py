"""No state grows with the number of calls, attempts or keys, and errors are let go."""

import gc
import types
import weakref

import anyio
import pytest

import bide

from .support import Service, Slow, every_form, function_forms, guard_forms, hedged_forms


def size_of(root):
    """The references that can be followed from `root` through data, as opposed to code."""
    seen, found, size = {id(root)}, [root], 0
    for holder in found:
        for other in gc.get_referents(holder):
            size += 1
            code = isinstance(other, type | types.ModuleType) or callable(other)
            if id(other) not in seen and (
                type(other).__module__.startswith("bide._guards") or not code
            ):
                seen.add(id(other))
                found.append(other)
    return size


@pytest.mark.parametrize("window", [None, 5])
async def test_guards_do_not_grow_with_calls(window):
    charge = bide.SlidingWindow(10, 1).take(1)
    policy = bide.retrying(
        on=OSError,
        backoff=0,
        breaker=bide.CircuitBreaker(window=window, window_calls=20, failure_rate=0.9),
        limiter=[bide.TokenBucket(10), charge],
        bulkhead=bide.Bulkhead(1),
        budget=bide.RetryBudget(1),
    )
    sizes = []
    for _ in range(3):
        for _ in range(50):
            await policy.call(Service(OSError, "ok"))
        sizes.append(size_of(policy._inner))
    assert sizes[0] == sizes[1] == sizes[2] > 100


async def test_a_window_keeps_nothing_of_calls_that_cost_nothing():
    window, sizes = bide.SlidingWindow(10, 60), set()
    for _ in range(20):
        await window.acquire(0)
        with window.take(5) as charge:
            charge.settle(0)
        sizes.add(size_of(window))
    assert len(sizes) == 1


def test_a_hedge_keeps_a_bounded_sample():
    hedge, sizes = bide.Hedge(), set()
    for _ in range(2):
        for _ in range(1000):
            hedge._inner.record(1.0)
        sizes.add(size_of(hedge))
    assert len(sizes) == 1


def test_keyed_does_not_grow_with_keys():
    keyed, sizes = bide.Keyed(lambda key: bide.Bulkhead(1), max_keys=10), set()
    for key in range(1, 1000):
        keyed[key]
        if key % 200 == 0:
            sizes.add(size_of(keyed))
    assert len(sizes) == 1


class Failure(OSError):
    """Unlike its base, it can be referred to weakly."""


@pytest.fixture
def alive():
    """A set that holds errors weakly, with no collector to hide a cycle."""
    gc.disable()
    yield weakref.WeakSet()
    gc.enable()


def failing(alive, counts):
    def fail():
        counts.append(len(alive))
        alive.add(error := Failure())
        try:
            raise error
        finally:
            del error

    return Service(*[fail] * 20, "ok")


@every_form
async def test_only_the_latest_error_is_kept_while_retrying(form, alive):
    counts = []
    await form(bide.retrying(on=OSError, attempts=None), failing(alive, counts))
    assert max(counts) == 1


@function_forms
async def test_a_finished_call_keeps_no_error(form, alive):
    breaker = bide.CircuitBreaker(consecutive=None, failure_rate=None)
    await form(bide.retrying(on=OSError, attempts=None, breaker=breaker), failing(alive, []))
    assert not alive


async def let_go_of(kind, call, alive):
    """Whether the error of `call` is freed, and the caller's frames with it, once it is handled."""
    try:
        await call
    except kind as error:
        alive.add(error)
    else:
        pytest.fail("the call succeeded")
    await anyio.lowlevel.checkpoint()  # a loop holds what it last threw into a task
    return not alive


def open_breaker():
    breaker = bide.CircuitBreaker()
    breaker.force_open()
    return breaker


def empty_bucket():
    bucket = bide.TokenBucket(1, per=100, max_wait=0)
    bucket.try_acquire()
    return bucket


@guard_forms
@pytest.mark.parametrize("guard", [open_breaker, empty_bucket])
async def test_a_rejection_needs_no_collector(form, guard, alive):
    assert await let_go_of(bide.RejectedError, form(guard(), Service()), alive)


@function_forms
@pytest.mark.parametrize("error, raised", [(Failure, Failure), (bide.TryAgain, bide.GaveUpError)])
async def test_giving_up_needs_no_collector(form, error, raised, alive):
    def fail():
        raise error

    assert await let_go_of(raised, form(bide.retrying(on=OSError), Service(fail)), alive)


@hedged_forms
@pytest.mark.parametrize("limit", ["attempt_timeout", "total_timeout"])
async def test_a_timeout_needs_no_collector(form, limit, alive):
    policy = bide.retrying(on=OSError, **{limit: 1})
    assert await let_go_of(TimeoutError, form(policy, Service(Slow(5))), alive)


@function_forms
async def test_a_timeout_in_a_queue_needs_no_collector(form, alive):
    bulkhead = bide.Bulkhead(1)
    await anyio.to_thread.run_sync(bulkhead.__enter__)
    policy = bide.retrying(on=OSError, total_timeout=0.01, bulkhead=bulkhead)
    assert await let_go_of(bide.TotalTimeoutError, form(policy, Service()), alive)
