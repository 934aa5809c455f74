"""A copy has the original's settings, and nothing that happens to one reaches the other."""

import copy
import pickle

import cloudpickle
import pytest

import bide
from bide import retrying

from ..core.support import Throttled, pass_time
from .support import bulkheads


def pickled(value):
    return pickle.loads(pickle.dumps(value))


def cloudpickled(value):
    return pickle.loads(cloudpickle.dumps(value))


copiers = pytest.mark.parametrize("copied", [copy.copy, copy.deepcopy, pickled, cloudpickled])


def fail(guard, error=OSError):
    with pytest.raises(error), guard:
        raise error


@copiers
async def test_a_copy_of_a_breaker_is_independent(copied):
    breaker = bide.CircuitBreaker(consecutive=2, open_for=10)
    twin = copied(breaker)
    fail(breaker)
    fail(twin)
    assert (breaker.state, twin.state) == ("closed", "closed")
    fail(twin)
    assert (breaker.state, twin.state) == ("closed", "open")


@copiers
async def test_copying_a_breaker_leaves_its_probe_alone(copied):
    breaker = bide.CircuitBreaker(consecutive=1, open_for=10)
    fail(breaker)
    pass_time(10)
    with breaker:
        copied(breaker)
        assert breaker.statistics().probes == 1
    assert breaker.state == "closed"


@copiers
@pytest.mark.parametrize("kind", [bide.TokenBucket, bide.SlidingWindow])
async def test_a_copy_of_a_limiter_is_independent(copied, kind):
    limiter = kind(1, 60)
    assert limiter.try_acquire()
    twin = copied(limiter)
    assert (limiter.try_acquire(), twin.try_acquire(), twin.try_acquire()) == (False, True, False)


@copiers
@bulkheads
async def test_a_copy_of_a_bulkhead_is_independent(copied, make):
    bulkhead = make(4)
    async with bulkhead:
        twin = copied(bulkhead)
        async with twin, twin:
            assert (bulkhead.statistics().in_use, twin.statistics().in_use) == (1, 2)
    assert (bulkhead.statistics().in_use, twin.statistics().in_use) == (0, 0)


@copiers
async def test_overload_at_a_copy_leaves_an_adaptive_bulkheads_limit_alone(copied):
    bulkhead = bide.AdaptiveBulkhead(start=20, on=OSError)
    twin = copied(bulkhead)
    for _ in range(50):
        fail(twin)
        pass_time(1)
    with bulkhead:
        pass
    fail(bulkhead)
    assert bulkhead.limit >= 15


@copiers
async def test_a_copy_of_a_budget_is_independent(copied):
    budget = bide.RetryBudget()
    retrying(on=(), budget=budget).call_sync(str)
    retrying(on=(), budget=copied(budget)).call_sync(str)
    assert budget.statistics().calls == 1


@copiers
async def test_a_copy_of_a_keyed_is_independent(copied):
    keyed = bide.Keyed(bide.CircuitBreaker)
    original = keyed["a"]
    copied(keyed)["a"].force_open()
    assert (keyed["a"] is original, original.state) == (True, "closed")


def decorators(guard, kind):
    return [guard, retrying(on=(), **{kind: guard})]


@pytest.mark.parametrize("in_a_policy", [False, True])
@pytest.mark.parametrize("is_async", [False, True])
class TestAFunctionThatWasSentToAnotherProcess:
    @pytest.fixture
    def send(self, in_a_policy, is_async):
        def send(guard, kind):
            def blocking(error=None):
                if error:
                    raise error

            async def awaited(error=None):
                blocking(error)

            fn = decorators(guard, kind)[in_a_policy](awaited if is_async else blocking)
            guard, fn = cloudpickled((guard, fn))

            async def call(error=None):
                return await fn(error) if is_async else fn(error)

            return guard, call

        return send

    async def test_its_adaptive_limiter_still_grows(self, send):
        limiter, call = send(bide.AdaptiveTokenBucket(on=Throttled, start_rate=1), "limiter")
        for _ in range(30):
            await call()
        assert limiter.rate > 4

    async def test_its_breaker_still_opens_and_closes(self, send):
        breaker, call = send(bide.CircuitBreaker(consecutive=1, open_for=10), "breaker")
        with pytest.raises(OSError):
            await call(OSError)
        assert breaker.state == "open"
        pass_time(10)
        await call()
        assert breaker.state == "closed"

    async def test_its_events_are_still_heard(self, send, events):
        _, call = send(bide.TokenBucket(1, 60, max_wait=0), "limiter")
        await call()
        with pytest.raises(bide.RateLimitedError):
            await call()
        assert [type(event) for event in events] == [bide.events.Rejected]
