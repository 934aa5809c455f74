import copy
import gc
import logging
import pickle
import weakref

import pytest

import bide
from bide import Pool, retrying

from ..core.support import Service, Throttled, outcome_of
from .support import steadily

SECRET = "sk-secret"


@pytest.mark.parametrize(
    ("tiers", "kind", "text"),
    [
        (([],), ValueError, "at least one target"),
        (([], ()), ValueError, "at least one target"),
        ((SECRET, SECRET + "2"), TypeError, "tier 0 must be a list"),
        (([SECRET], 7), TypeError, "tier 1 must be a list"),
        (([{"key": SECRET}],), TypeError, "hashable"),
    ],
)
def test_bad_tiers_are_refused_without_showing_a_target(tiers, kind, text):
    pool = Pool(["a"])
    for build in (Pool, pool.update):
        with pytest.raises(kind, match=text) as caught:
            build(*tiers)
        assert SECRET not in str(caught.value)
    assert pool.tiers == (("a",),)


@pytest.mark.parametrize("name", ["limiter", "bulkhead"])
def test_a_guard_is_no_factory(name):
    with pytest.raises(TypeError, match=f"{name} must be a function"):
        Pool(["a"], **{name: bide.Bulkhead(1)})
    with pytest.raises(TypeError, match=f"{name} must return"):
        Pool(["a"], **{name: lambda target: 5})


def test_a_policys_pool_must_be_a_pool():
    with pytest.raises(TypeError, match="pool") as caught:
        retrying(on=(), pool=[SECRET])
    assert SECRET not in str(caught.value)


def test_an_attempt_without_a_pool_has_no_target():
    with pytest.raises(AttributeError, match="has a `pool`"):
        retrying(on=()).call_sync(lambda: bide.current_attempt().target)


def test_a_duplicate_counts_once_in_its_first_place():
    assert Pool(["a", "b", "a"], iter("bc")).tiers == (("a", "b"), ("c",))


def test_an_empty_tier_is_passed_over():
    policy = retrying(on=(), pool=Pool([], [None]))
    assert policy.call_sync(lambda: bide.current_attempt().target) is None


async def test_a_target_is_never_shown(caplog, events):
    caplog.set_level(logging.DEBUG)
    pool = Pool([SECRET], [SECRET + "2"], name="keys")
    policy = bide.policy(on=OSError, throttled=Throttled, pool=pool)
    await steadily(1, policy.call, Service(Throttled, Throttled, OSError))
    attempt = retrying(on=(), pool=pool).call_sync(lambda: repr(bide.current_attempt()))
    error = await outcome_of(policy.call(Service(OSError)))
    shown = [pool, pool.statistics(), policy, policy.explain(), attempt, error.args, events]
    text = repr([*shown, bide.live_guards()]) + caplog.text
    assert "keys[0][0]" in caplog.text
    assert SECRET not in text


def test_update_makes_guards_only_for_new_targets_and_lets_go_of_the_old():
    made = weakref.WeakValueDictionary()

    def limiter(target):
        assert target not in made
        made[target] = bucket = bide.TokenBucket(1000)
        return bucket

    pool = Pool(["a", "b"], limiter=limiter)
    for _ in range(2):
        retrying(on=(), pool=pool).call_sync(str)
    pool.update(["b", "c"])
    gc.collect()
    assert sorted(made) == ["b", "c"]


@pytest.mark.parametrize("copied", [copy.copy, lambda pool: pickle.loads(pickle.dumps(pool))])
def test_a_copy_has_the_targets_and_none_of_the_calls(copied):
    pool = Pool(["a"], ["b"])
    twin = retrying(on=(), pool=pool).call_sync(copied, pool)
    assert retrying(on=(), pool=twin).call_sync(lambda: bide.current_attempt().target) == "a"
    for each in (pool, twin):
        assert [(one.calls, one.in_flight) for one in each.statistics()] == [(1, 0), (0, 0)]


def test_a_pool_is_no_block_and_no_decorator():
    with pytest.raises(TypeError, match="pass it to a policy"), Pool(["a"]):
        pass
    with pytest.raises(TypeError, match="pass it to a policy"):
        Pool(["a"])(str)


async def test_a_new_name_is_that_of_its_rejections_and_limiters():
    pool = Pool(["a"], name="old")
    pool.name = "new"
    policy = retrying(on=Throttled, pool=pool)
    await outcome_of(policy.call(Service(Throttled(3600))))
    assert (await outcome_of(policy.call(Service()))).name == "new"
    assert "new[0][0]" in [guard.name for guard in bide.live_guards()]
