import contextlib
import weakref

import pytest

import bide
from bide import Keyed
from bide._patterns.keyed import _CANDIDATES

from .support import Service, Slow, later, pass_time, together


def test_one_guard_for_each_key():
    keyed = Keyed(bide.CircuitBreaker)
    assert keyed["a"] is keyed["a"] is not keyed["b"]
    assert ("a" in keyed, "c" in keyed, len(keyed), list(keyed)) == (True, False, 2, ["a", "b"])
    assert [(key, guard.name) for key, guard in keyed.items()] == [("a", "a"), ("b", "b")]


@pytest.mark.parametrize(
    "make", [bide.RetryBudget, bide.Hedge, bide.CircuitBreaker, lambda: bide.retrying(on=())]
)
def test_the_least_recently_used_goes_and_is_freed(make):
    keyed = Keyed(lambda key: make(), max_keys=2)
    made = [weakref.ref(keyed[key]) for key in "abac"]
    assert list(keyed) == ["a", "c"]
    assert [each() is None for each in made] == [False, True, False, False]


def fail_once(breaker):
    with contextlib.suppress(OSError), breaker:
        raise OSError


@pytest.mark.parametrize(
    ("make", "trouble"),
    [
        (bide.CircuitBreaker, bide.CircuitBreaker.force_open),
        (lambda: bide.CircuitBreaker(window=5), fail_once),
        (lambda: bide.TokenBucket(1, burst=2), bide.TokenBucket.try_acquire),
        (lambda: bide.TokenBucket(1), lambda bucket: bucket.pause(5)),
        (lambda: bide.SlidingWindow(2, 5), bide.SlidingWindow.try_acquire),
        (
            lambda: bide.retrying(on=(), limiter=bide.TokenBucket(1).take(2)),
            lambda p: p(lambda: 0)(),
        ),
    ],
)
async def test_one_that_remembers_something_outlasts_those_at_rest(make, trouble):
    keyed = Keyed(lambda key: make(), max_keys=3)
    trouble(keyed["troubled"])
    for key in range(50):
        keyed[key]
    assert ("troubled" in keyed, len(keyed)) == (True, 3)
    pass_time(10)
    for key in range(5):
        keyed[key]
    assert ("troubled" in keyed) == (make is bide.CircuitBreaker)


async def test_one_with_a_probe_out_outlasts_one_that_only_remembers():
    keyed = Keyed(lambda key: bide.CircuitBreaker(consecutive=1, open_for=1), max_keys=2)
    fail_once(keyed["probing"])
    pass_time(1)
    keyed["open"].force_open()
    call = keyed["probing"](Service(Slow(2)))
    await together(call(), later(1, lambda: [keyed["open"], keyed["new"]]))
    assert list(keyed) == ["probing", "new"]


@pytest.mark.parametrize("derived", [False, True])
async def test_one_in_use_stays_the_one_for_its_key_however_full_it_gets(derived):
    keyed = Keyed(lambda key: bide.retrying(on=(), bulkhead=bide.Bulkhead(1)), max_keys=2)

    async def call(key):
        policy = keyed[key].replace(attempts=2).replace(name=key) if derived else keyed[key]
        await policy.call(Service(Slow(1)))

    _, times = await together(*map(call, "abcde" * 2))
    assert times == pytest.approx([1] * 5 + [2] * 5)
    assert len(keyed) == 2


def test_of_two_that_are_made_for_one_key_at_once_the_first_is_kept():
    made = []

    def factory(key):
        made.append(guard := bide.Bulkhead(1))
        if len(made) == 1:
            keyed[key]
        return guard

    keyed = Keyed(factory)
    assert keyed["a"] is made[1]


async def test_one_with_a_waiter_outlasts_one_that_only_remembers():
    keyed = Keyed(lambda key: bide.TokenBucket(1, per=10), max_keys=2)
    for key in ("queued", "spent"):
        keyed[key].try_acquire()
    await together(keyed["queued"].acquire(), later(1, lambda: [keyed["spent"], keyed["new"]]))
    assert list(keyed) == ["queued", "new"]


def test_many_that_remember_do_not_hide_those_at_rest():
    keyed = Keyed(lambda key: bide.CircuitBreaker(), max_keys=2 * _CANDIDATES + 5)
    for key in range(2 * _CANDIDATES):
        keyed[key].force_open()
    for key in "abcdefghij":
        keyed[key]
    assert [key for key in range(2 * _CANDIDATES) if key not in keyed] == [0, _CANDIDATES]


@pytest.mark.parametrize(
    "derive",
    [
        lambda policy: policy.replace(attempts=2),
        lambda policy: policy.replace(limiter=policy.limiter[0].take(1), breaker=None),
        lambda policy: policy.bulkhead,
    ],
)
async def test_the_guards_of_a_policy_are_kept_while_anything_uses_them(derive):
    base, overall = bide.policy(on=OSError), bide.TokenBucket(1, burst=99)

    def factory(key):
        return base.replace(bulkhead=bide.Bulkhead(1), limiter=[bide.TokenBucket(1000), overall])

    keyed = Keyed(factory, max_keys=2)

    async def call(key):
        await derive(keyed[key])(Service(Slow(1)))()

    _, times = await together(*map(call, "abcde" * 3))
    assert times == pytest.approx([1] * 5 + [2] * 5 + [3] * 5)
    assert all(policy.limiter[1] is overall for _, policy in keyed.items())


def test_one_of_several_limiters_is_kept():
    def factory(key):
        return bide.retrying(on=(), limiter=[bide.TokenBucket(1) for _ in range(3)])

    keyed = Keyed(factory, max_keys=1)
    first, _, third = keyed["a"].limiter
    keyed["b"]
    assert keyed["a"].limiter[::2] == (first, third)


@pytest.mark.parametrize("kind", ["guard", "policy", "part of a policy"])
def test_memory_is_flat_when_keys_share_something(kind):
    guard = bide.Bulkhead(1)
    policy = bide.retrying(on=(), bulkhead=guard)
    shared = {"guard": guard, "policy": policy}
    keyed = Keyed(lambda key: shared.get(kind) or policy.replace(attempts=2), max_keys=5)

    class Key:
        pass

    alive = weakref.WeakSet()
    for _ in range(200):
        alive.add(key := Key())
        keyed[key]
    assert len(alive) <= 7
