"""Hints, quotas, credit and slots belong to one target, and callers wait for the pool."""

import threading
from collections import Counter

import anyio
import pytest

import bide
from bide import Pool, retrying

from ..core.support import (
    Service,
    Slow,
    Stopwatch,
    Throttled,
    async_forms,
    every_form,
    http_error,
    later,
    near,
    outcome_of,
    together,
)
from ..threads.support import PATIENCE, in_thread, join, wait_until
from .support import Targets, steadily

makers = pytest.mark.parametrize("make", [retrying, bide.policy])


def out_of_credit():
    error = http_error(400)
    error.response._content = b"Your credit balance is too low"
    return error


def one_slot(target):
    return bide.Bulkhead(1)


@makers
@every_form
@pytest.mark.parametrize("hint", [30, 86400])
async def test_a_hint_concerns_one_target(make, form, hint):
    targets = Targets(a=Throttled(hint), b="ok")
    policy = make(on=Throttled, pool=Pool(["a", "b"]))
    assert [await form(policy, targets) for _ in range(20)] == ["ok"] * 20
    assert (targets["a"].calls, targets["a"].elapsed()) == (1, near(0))


async def test_a_hint_does_not_pause_the_limiter_that_all_targets_share():
    targets, overall = Targets(a=Throttled(30), b="ok"), bide.TokenBucket(100)
    policy = retrying(on=Throttled, limiter=overall, pool=Pool(["a"], ["b"]))
    assert await policy.call(targets) == "ok"
    assert (overall.statistics().paused_for, targets["b"].times) == (0, near([0.01]))


@makers
@every_form
async def test_when_every_target_gave_a_hint_the_shortest_is_waited_for(make, form):
    targets = Targets(a=Throttled(100), b=Service(Throttled(5), "ok"))
    assert await form(make(on=Throttled, pool=Pool(["a", "b"])), targets) == "ok"
    assert (targets["a"].calls, 5 <= targets["b"].gaps[0] <= 15) == (1, True)


@makers
@every_form
async def test_hints_that_are_all_too_long_end_the_call_and_refuse_the_next(make, form):
    targets = Targets(a=Throttled(3600), b=Throttled(1800))
    policy = make(on=Throttled, pool=Pool(["a", "b"], name="keys"))
    assert type(await outcome_of(form(policy, targets))) is Throttled
    refusal = await outcome_of(form(policy, targets))
    assert (type(refusal), refusal.name) == (bide.RateLimitedError, "keys")
    assert (refusal.retry_after, len(targets.picked)) == (pytest.approx(1800, abs=1), 2)


async def test_stray_hints_do_not_shut_a_pool():
    services = {name: Service(*(["ok"] * 19 + [Throttled(2)]) * 50) for name in "ab"}
    targets, policy = Targets(**services), bide.policy(on=Throttled, pool=Pool(["a", "b"]))
    assert await steadily(5, policy.call, targets, rate=100) == ["ok"] * 500
    assert sum(time < 5 for each in services.values() for time in each.times) > 480


@makers
@every_form
async def test_spent_credit_concerns_one_target(make, form):
    spent = out_of_credit()
    targets, pool = Targets(a=spent, b="ok"), Pool(["a"], ["b"])
    policy = make(on=ConnectionError, pool=pool)
    assert [await form(policy, targets) for _ in range(20)] == ["ok"] * 20
    assert targets["a"].calls == 1
    targets.set(b=spent)
    assert await outcome_of(form(policy, targets)) is spent
    assert targets["b"].calls == 1
    targets.set(a="topped up")
    await anyio.sleep(61)
    assert await form(policy, targets) == "topped up"


async def test_spent_credit_is_not_retried_past_the_point_of_no_return():
    with pytest.raises(OSError):
        async for attempt in retrying(on=ConnectionError, pool=Pool(["a", "b"])):
            async with attempt:
                attempt.no_retry()
                raise out_of_credit()
    assert attempt.number == 1


@async_forms
async def test_callers_get_the_sum_of_the_targets_rates(form):
    rates = {"a": 1, "b": 3, "c": 6}
    targets = Targets(**dict.fromkeys(rates, "ok"))
    pool = Pool(rates, limiter=lambda target: bide.TokenBucket(rates[target]))
    _, times = await together(*(form(retrying(on=(), pool=pool), targets) for _ in range(103)))
    assert max(times) == pytest.approx(10, abs=0.02)
    assert Counter(targets.picked) == {"a": 11, "b": 31, "c": 61}


@async_forms
async def test_a_caller_takes_whichever_slot_comes_free(form):
    targets, pool = Targets(a=Slow(100), b=Slow(1)), Pool(["a", "b"], bulkhead=one_slot)
    await together(*(form(retrying(on=(), pool=pool), targets) for _ in range(6)))
    assert (targets["a"].calls, targets["b"].times) == (1, near([0, 1, 2, 3, 4]))


async def test_a_slot_that_another_user_of_the_bulkhead_frees_is_noticed():
    shared, service = bide.Bulkhead(1), Service()
    policy = retrying(on=(), pool=Pool(["a"], bulkhead=lambda target: shared))
    await together(shared(Service(Slow(3)))(), policy.call(service))
    assert 3 <= service.times[0] <= 3.2


@pytest.mark.parametrize(("per", "served_by"), [(0.9, ("main", 0.9)), (1.1, ("spare", 0))])
@every_form
async def test_a_backup_serves_when_the_primary_cannot_within_a_second(form, per, served_by):
    pool = Pool(["main"], ["spare"], limiter=lambda target: bide.TokenBucket(1, per))
    targets, policy = Targets(main="main", spare="spare"), retrying(on=(), pool=pool)
    await form(policy, targets)
    assert await form(policy, targets) == served_by[0]
    assert targets["main"].elapsed() == near(served_by[1])


@pytest.mark.parametrize(("deadline", "waited"), [(None, 1), (0.5, 0.25)])
async def test_a_backup_serves_a_caller_that_has_waited_for_a_slot(deadline, waited):
    targets = Targets(main=Slow(60), spare="ok")
    policy = retrying(on=(), pool=Pool(["main"], ["spare"], bulkhead=one_slot))

    async def second():
        with bide.deadline(deadline):
            return await policy.call(targets)

    await together(policy.call(targets), second())
    assert targets["spare"].times == near([waited])


async def test_a_backup_takes_at_once_what_the_primary_cannot_serve_in_a_second():
    rates = {"main": 10, "spare": 1000}
    pool = Pool(["main"], ["spare"], limiter=lambda target: bide.TokenBucket(rates[target]))
    targets = Targets(main="ok", spare="ok")
    _, times = await together(*(retrying(on=(), pool=pool).call(targets) for _ in range(100)))
    assert max(times) < 1.2
    assert targets["main"].calls >= 10
    assert max(targets["spare"].times[:85]) < 0.25


async def test_overflow_to_a_backup_is_no_crowd_whose_oldest_must_wait():
    quota, waits = bide.TokenBucket(10, burst=5), []
    targets = Targets(main=lambda: "ok" if quota.try_acquire() else Throttled(), spare="ok")
    policy = bide.policy(on=(), throttled=Throttled, pool=Pool(["main"], ["spare"]))

    async def timed():
        elapsed = Stopwatch()
        await policy.call(targets)
        waits.append(elapsed())

    await steadily(7, timed, rate=15)
    await steadily(8, timed, rate=60)
    assert sorted(waits)[-5] <= 1.01


async def test_nobody_waits_for_a_primary_whose_quota_is_spent_however_long_that_lasts():
    targets = Targets(main=Service(*["main"] * 20, Throttled), spare="spare")
    policy = bide.policy(on=(), throttled=Throttled, pool=Pool(["main"], ["spare"]))
    await steadily(10, policy.call, targets, rate=5)

    async def timed():
        elapsed = Stopwatch()
        return await policy.call(targets), elapsed() < 0.01

    assert set(await steadily(300, timed, rate=1)) == {("spare", True)}
    assert targets["main"].calls < 20 + 300 / 2
    targets.set(main="main")
    assert (await steadily(70, policy.call, targets, rate=1))[-5:] == ["main"] * 5


async def test_no_call_waits_for_ever_when_every_quota_stays_spent():
    targets = Targets(a=Throttled, b=Throttled)
    policy = bide.policy(on=(), throttled=Throttled, max_retry_after=30, pool=Pool(["a", "b"]))
    outcomes, times = await together(*(policy.call(targets) for _ in range(40)))
    assert {type(each) for each in outcomes} <= {Throttled, bide.RateLimitedError}
    assert 25 < sorted(times)[5] <= max(times) < 35


async def test_calls_outlast_a_window_that_is_spent_at_every_target():
    service = Service(lambda: "ok" if service.elapsed() > 60 else Throttled())
    policy = bide.policy(on=(), throttled=Throttled, pool=Pool(["a", "b", "c"]))
    outcomes, times = await together(*(policy.call(service) for _ in range(20)))
    assert (outcomes, max(times) < 75) == (["ok"] * 20, True)


async def test_a_hint_that_is_too_long_to_believe_is_tested_after_max_retry_after():
    targets = Targets(main=Service(Throttled(10**9), "main"), spare="spare")
    policy = retrying(on=Throttled, max_retry_after=60, pool=Pool(["main"], ["spare"]))
    assert await steadily(100, policy.call, targets, rate=0.04) == ["spare"] * 3 + ["main"]


@makers
async def test_headers_keep_each_target_within_its_own_quota_under_policy_only(make):
    left, picked = {"a": 3, "b": 100}, []

    @make(on=OSError, pool=Pool(["a", "b"]))
    async def call():
        attempt = bide.current_attempt()
        picked.append(attempt.target)
        left[attempt.target] -= 1
        attempt.observe({"RateLimit": f'"default";r={max(0, left[attempt.target])};t=60'})

    await steadily(2, call)
    assert picked.count("a") == (3 if make is bide.policy else 20)


async def test_a_pool_added_later_is_not_slowed_by_the_policys_own_limiter():
    policy = bide.policy(on=(), throttled=Throttled).replace(pool=Pool(["a", "b"]))
    assert await steadily(2, policy.call, Targets(a=Throttled, b="ok")) == ["ok"] * 40
    assert policy.limiter.rate == float("inf")


async def test_waiters_are_served_by_priority_and_leave_at_their_deadline():
    policy, service = retrying(on=(), pool=Pool(["a"], bulkhead=one_slot)), Service(Slow(1))

    async def call(level, deadline=None):
        with bide.priority(level), bide.deadline(deadline):
            return await policy.call(service)

    calls = call("normal"), call("background"), call("normal", 0.5), call("critical")
    outcomes, times = await together(*calls)
    assert (type(outcomes[2]), times) == (bide.TotalTimeoutError, near([1, 3, 0.5, 2]))


async def test_a_waiter_gets_a_target_that_an_update_adds():
    targets, pool = Targets(a=Slow(60), b="b"), Pool(["a"], bulkhead=one_slot)
    policy = retrying(on=(), pool=pool)
    await together(policy.call(targets), policy.call(targets), later(5, pool.update, ["a", "b"]))
    assert targets["b"].times == near([5])


async def test_a_slot_is_not_held_for_a_target_whose_limiter_refuses():
    slots = bide.Bulkhead(1)
    pool = Pool(["a"], limiter=lambda _: bide.TokenBucket(1, 10), bulkhead=lambda _: slots)
    policy = retrying(on=(), pool=pool)
    await policy.call(Service())
    outcomes, _ = await together(policy.call(Service()), later(5, slots.statistics))
    assert outcomes[1].in_use == 0


def test_threads_and_loops_share_a_pool():
    pool, release, held = Pool(["a", "b"], bulkhead=one_slot), threading.Event(), []
    policy = retrying(on=(), pool=pool)

    def hold():
        held.append(bide.current_attempt().target)
        return release.wait(PATIENCE)

    async def target():
        return bide.current_attempt().target

    holders = [in_thread(policy.call_sync, hold) for _ in range(2)]
    wait_until(lambda: len(held) == 2)
    waiters = [
        in_thread(lambda backend=backend: anyio.run(policy.call, target, backend=backend))
        for backend in ("asyncio", "trio")
    ]
    wait_until(lambda: "2 waiting" in repr(pool))
    release.set()
    assert (sorted(held), join(*holders)) == (["a", "b"], [True, True])
    assert set(join(*waiters)) <= {"a", "b"}
