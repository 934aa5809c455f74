"""Misuse is loud, and the error names the fix."""

import asyncio
import functools

import anyio
import pytest

import bide

from .support import Service, async_loop, blocking_forms, blocking_loop

policy = bide.retrying(on=Exception, backoff=0)
DECORATORS = [
    policy,
    policy.replace(total_timeout=9),
    bide.CircuitBreaker(),
    bide.Bulkhead(1),
    bide.fallback(print, on=Exception),
]


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize("decorator", DECORATORS)
def test_what_cannot_be_decorated(decorator):
    for fn in (generator, async_generator, functools.partial(generator)):
        with pytest.raises(TypeError, match="generator is a generator function"):
            decorator(fn)
    for other in (Service, 5, property(print)):
        with pytest.raises(TypeError, match="only a function or method"):
            decorator(other)


@pytest.mark.parametrize("fn", [generator, async_generator])
async def test_a_generator_function_cannot_be_called(fn):
    with pytest.raises(TypeError, match="generator function"):
        policy.call_sync(fn)
    with pytest.raises(TypeError, match="generator function"):
        await policy.call(fn)


@pytest.mark.parametrize("decorator", DECORATORS)
def test_a_def_that_returns_an_awaitable(decorator):
    service = Service.__new__(Service)
    with pytest.raises(TypeError, match=r"policy\.call\("):
        decorator(lambda: service())()


async def test_the_wrong_call_for_the_function_is_neither_retried_nor_counted():
    breaker, service = bide.CircuitBreaker(), Service()
    guarded = policy.replace(breaker=breaker)
    with pytest.raises(TypeError, match="call_sync"):
        await guarded.call(service.blocking)
    with pytest.raises(TypeError, match=r"policy\.call\("):
        guarded.call_sync(service)
    assert (service.calls, breaker.statistics().calls) == (1, 0)


def test_a_future_is_an_awaitable_too():
    async def main():
        policy.call_sync(asyncio.Future)

    with pytest.raises(TypeError, match="returned an awaitable"):
        asyncio.run(main())


def test_an_object_that_only_pretends_to_have_every_attribute_is_a_result():
    class Proxy:
        def __getattr__(self, name):
            return None

    assert type(policy.call_sync(Proxy)) is Proxy


async def test_calling_the_function_too_early():
    with pytest.raises(TypeError, match=r"call\(fetch, url\)"):
        await policy.call(coroutine := anyio.sleep(0))
    coroutine.close()
    with pytest.raises(TypeError, match=r"call\(fetch, url\)"):
        policy.call_sync("result")


@pytest.mark.parametrize("form", [async_loop, blocking_loop])
@pytest.mark.parametrize("settings", [{"until": bool}, {"hedge": bide.Hedge()}])
async def test_until_and_hedge_need_a_function(form, settings):
    with pytest.raises(TypeError, match=r"policy\.call\(fn\)"):
        await form(policy.replace(**settings), Service())


@blocking_forms
@pytest.mark.parametrize(
    ("name", "value"),
    [("attempt_timeout", 1), ("hedge", bide.Hedge()), ("before_retry", anyio.sleep)],
)
async def test_what_blocking_code_cannot_do(form, name, value):
    service = Service()
    with pytest.raises(TypeError, match=name):
        await form(policy.replace(**{name: value}), service)
    assert service.calls == 0


@blocking_forms
async def test_a_blocking_before_retry_that_returns_an_awaitable(form):
    with pytest.raises(TypeError, match="returned an awaitable"):
        await form(policy.replace(before_retry=lambda event: anyio.sleep(0)), Service(OSError))


async def test_an_attempt_that_is_never_entered():
    with pytest.raises(RuntimeError, match=r"never entered.*async with attempt"):
        async for _ in policy:
            pass
    with pytest.raises(RuntimeError, match="never entered"):
        list(policy)


async def test_an_attempt_that_is_entered_twice_or_not_exited():
    async for attempt in policy:
        async with attempt:
            pass
        with pytest.raises(RuntimeError, match="only once"), attempt:
            pass
    attempts = iter(iter(policy))
    with pytest.raises(RuntimeError, match="not exited"):
        next(attempts).__enter__()
        next(attempts)


async def test_async_with_in_a_blocking_loop():
    with pytest.raises(TypeError, match="async for"):
        for attempt in policy:
            async with attempt:
                pass


@pytest.mark.parametrize(
    "settings",
    [
        {"limiter": bide.TokenBucket(1000)},
        {"bulkhead": bide.Bulkhead(9), "breaker": bide.CircuitBreaker()},
        {"breaker": bide.CircuitBreaker(max_wait=1)},
    ],
)
async def test_a_plain_with_is_refused_if_a_guard_might_wait_whatever_the_load(settings):
    with pytest.raises(TypeError, match="async with"):
        async for attempt in aiter(aiter(policy.replace(**settings))):
            with attempt:
                pass


async def test_a_loop_that_is_left_before_its_retry_warns():
    with pytest.warns(RuntimeWarning, match="KeyError awaited its retry") as caught:
        async for attempt in policy:
            async with attempt:
                raise KeyError
            break
        for attempt in policy:
            with attempt:
                raise KeyError
            break
    assert [warning.filename for warning in caught] == [__file__] * 2


async def test_a_policy_as_a_block_names_the_loop():
    policy = bide.retrying(on=OSError)
    with pytest.raises(TypeError, match="for attempt in policy"), policy:
        pass
    with pytest.raises(TypeError, match="for attempt in policy"):
        async with policy:
            pass


def test_a_keyed_as_a_guard_names_the_lookup():
    with pytest.raises(TypeError, match=r"keyed\[key\]"):
        bide.retrying(on=OSError, limiter=bide.Keyed(lambda key: bide.TokenBucket(1)))
