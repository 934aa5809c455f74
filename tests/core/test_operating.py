"""Finding the guards of a running program, and changing them."""

import gc

import pytest

import bide
from bide import retrying

from .support import Service, Slow, async_guard_forms, later, near, together


def test_live_guards_lists_the_guards_that_exist():
    def names():
        return sorted(guard.name for guard in bide.live_guards() if "live " in (guard.name or ""))

    guards = [bide.CircuitBreaker("live a"), bide.TokenBucket(1, name="live b")]
    policy = retrying(on=(), bulkhead=bide.Bulkhead(1, name="live c"))
    assert names() == ["live a", "live b", "live c"]
    del guards, policy
    gc.collect()
    assert names() == []


def test_a_policys_guards_are_readable():
    guards = {
        "breaker": bide.CircuitBreaker(),
        "limiter": bide.TokenBucket(1),
        "bulkhead": bide.Bulkhead(1),
        "budget": bide.RetryBudget(),
    }
    policy, plain = retrying(on=(), **guards).replace(attempts=2), retrying(on=())
    for name, guard in guards.items():
        assert getattr(policy, name) is guard
        assert getattr(plain, name) is None


def test_several_limiters_are_readable():
    limiters = [bide.TokenBucket(1), bide.SlidingWindow(1, 1)]
    assert list(retrying(on=(), limiter=limiters).limiter) == limiters


@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (lambda: retrying(on=()), "attempts"),
        (lambda: retrying(on=()), "breaker"),
        (bide.CircuitBreaker, "consecutive"),
        (bide.CircuitBreaker, "max_wait"),
        (lambda: bide.TokenBucket(1), "rate"),
        (lambda: bide.TokenBucket(1), "burst"),
        (lambda: bide.SlidingWindow(1, 1), "limit"),
        (lambda: bide.AdaptiveTokenBucket(on=OSError), "max_rate"),
        (lambda: bide.Bulkhead(1), "limit"),
        (lambda: bide.Bulkhead(1), "max_waiters"),
        (bide.AdaptiveBulkhead, "max_limit"),
        (bide.RetryBudget, "ratio"),
        (bide.Hedge, "after"),
        (bide.Exponential, "factor"),
        (lambda: bide.Keyed(bide.CircuitBreaker), "max_keys"),
    ],
)
def test_assigning_to_a_setting_is_an_error(make, setting):
    with pytest.raises(AttributeError, match=setting):
        setattr(make(), setting, 5)


def test_a_subclass_may_keep_attributes_of_its_own():
    class Labelled(bide.Bulkhead):
        def __init__(self):
            super().__init__(1)
            self.label = "a"

    bulkhead = Labelled()
    bulkhead.label = "b"
    assert bulkhead.label == "b"


@async_guard_forms
async def test_raising_a_bulkheads_limit_admits_waiters_at_once(form, events):
    bulkhead, service = bide.Bulkhead(1, name="db"), Service(Slow(10))
    await together(*(form(bulkhead, service) for _ in range(4)), later(1, bulkhead.set_limit, 3))
    assert (service.times, bulkhead.limit) == (near([0, 1, 1, 10]), 3)
    assert bide.events.LimitChanged("db", "bulkhead", 1, 3) in events


@async_guard_forms
async def test_lowering_a_bulkheads_limit_lets_holders_finish(form):
    bulkhead, service = bide.Bulkhead(3), Service(Slow(2), Slow(3), Slow(4), Slow(1))
    calls = [form(bulkhead, service) for _ in range(5)]
    outcomes, _ = await together(*calls, later(1, bulkhead.set_limit, 1))
    assert (outcomes[:5], service.times) == (["ok"] * 5, near([0, 0, 0, 4, 5]))


@pytest.mark.parametrize("limit", [0, -1, 1.5, "2", None])
def test_a_bad_limit_names_itself_and_changes_nothing(limit):
    bulkhead = bide.Bulkhead(1)
    with pytest.raises((TypeError, ValueError), match="limit"):
        bulkhead.set_limit(limit)
    assert bulkhead.limit == 1
