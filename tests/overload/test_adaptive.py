"""The adaptive limiter, against servers that give no quota headers."""

import itertools
import math
import random
import statistics

import anyio
import pytest

import bide
from bide.events import LimitChanged, LimiterPaused, LimiterResumed

from ..core.support import (
    Service,
    Stopwatch,
    Throttled,
    async_forms,
    every_form,
    later,
    outcome_of,
    together,
)
from .support import at_once, call


async def in_turn(count, *args, **kwargs):
    for _ in range(count):
        await call(*args, **kwargs)


def default_policy(**overrides):
    return bide.policy(on=ConnectionError, throttled=Throttled, **overrides)


class Server:
    """Refuses a call for which `wait(seconds since the start)` is not 0."""

    def __init__(self, wait, *, hints=False):
        self.wait, self.hints, self.elapsed, self.refused = wait, hints, Stopwatch(), 0

    def blocking(self, job=None):
        if wait := self.wait(self.elapsed()):
            self.refused += 1
            raise Throttled(math.ceil(wait) if self.hints else None)
        return "ok"

    async def __call__(self, job=None):
        await anyio.sleep(0.01)
        self.blocking()
        await anyio.sleep(0.05)
        return "ok"


def window(limit, per):
    used = {}

    def wait(time):
        used[time // per] = count = used.get(time // per, 0) + 1
        return per - time % per if count > limit else 0

    return wait


def bucket(rate, burst=5):
    whole_at = 0

    def wait(time):
        nonlocal whole_at
        if (early := whole_at - time - (burst - 1) / rate) > 0:
            return early
        whole_at = max(whole_at, time) + 1 / rate
        return 0

    return wait


def shut_until(end):
    return lambda time: max(0, end - time)


async def batch(policy, server, jobs, workers=10):
    """Return the jobs that were lost, and the seconds that it took."""
    todo, lost, elapsed = iter(range(jobs)), [], Stopwatch()

    async def work():
        lost.extend([job for job in todo if await outcome_of(policy.call(server)) != "ok"])

    await together(*(work() for _ in range(workers)))
    return lost, elapsed()


# Finding a rate.


async def test_it_is_unlimited_until_it_is_throttled():
    limiter, elapsed = bide.AdaptiveTokenBucket(on=Throttled), Stopwatch()
    await at_once(200, limiter, ValueError)
    assert elapsed() == pytest.approx(0.01)
    assert (limiter.rate, limiter.statistics().tokens) == (math.inf, math.inf)
    assert "unlimited" in repr(limiter)


@pytest.mark.parametrize("hints", [False, True])
async def test_it_finds_a_rate_and_reports_it(hints, events):
    policy, server = default_policy(name="api"), Server(bucket(20), hints=hints)
    lost, took = await batch(policy, server, 400)
    assert (lost, took) == ([], pytest.approx(20, rel=0.2))
    assert server.refused < 120
    changes = [event for event in events if isinstance(event, LimitChanged)]
    changes = [change for change in changes if change.guard == "limiter"]
    assert (changes[0].name, changes[0].old) == ("api", math.inf)
    assert statistics.median(change.new for change in changes) == pytest.approx(20, rel=0.4)
    assert all(earlier.new == later.old for earlier, later in itertools.pairwise(changes))


async def test_it_learns_in_the_units_that_calls_settle_at():
    limiter, server = bide.AdaptiveTokenBucket(on=Throttled), Server(bucket(20))

    async def weighted():
        async with limiter.take(4000) as charge:
            await server()
            charge.settle(500)
        return "ok"

    lost, took = await batch(bide.retrying(on=Throttled, attempts=20), weighted, 300)
    assert (lost, took) == ([], pytest.approx(15, rel=0.25))
    assert 20 * 500 / 2 < limiter.rate < 20 * 500 * 2.5


async def test_calls_that_were_in_flight_together_are_one_episode():
    few, many = (bide.AdaptiveTokenBucket(on=Throttled, start_rate=50, burst=40) for _ in "ab")
    for limiter, refusals in ((few, 10), (many, 40)):
        await at_once(refusals, limiter, Throttled)
        await call(limiter)
    assert many.rate >= few.rate > 5


async def test_it_grows_only_under_demand_and_within_its_bounds():
    limiter = bide.AdaptiveTokenBucket(on=Throttled, start_rate=10, min_rate=2, max_rate=80)
    await in_turn(50, limiter, seconds=0.2)
    assert limiter.rate == 10
    await at_once(100, limiter)
    assert limiter.rate == 80
    await in_turn(30, limiter, Throttled)
    assert limiter.rate == 2


async def test_it_does_not_grow_while_calls_fail():
    limiter = bide.AdaptiveTokenBucket(on=Throttled, start_rate=10)
    await at_once(50, limiter, ValueError)
    assert limiter.rate == 10


async def test_it_grows_for_demand_that_it_refused_without_a_queue():
    limiter = bide.AdaptiveTokenBucket(on=Throttled, start_rate=10, max_rate=20)
    await call(limiter, seconds=0)
    assert not limiter.try_acquire()
    await anyio.sleep(1)
    await call(limiter, seconds=0)
    assert limiter.rate == pytest.approx(13.2, abs=0.1)


async def test_growth_is_reported_in_steps(events):
    limiter = bide.AdaptiveTokenBucket(on=Throttled, start_rate=100, max_rate=200)
    await at_once(60, limiter, seconds=0)
    assert limiter.rate == 200
    steps = [event for event in events if isinstance(event, LimitChanged)]
    assert (steps[0].old, len(steps)) == (100, 6)
    assert all(1.1 <= step.new / step.old < 1.15 for step in steps)


async def test_it_recovers_quickly_after_everything_was_throttled():
    limiter = bide.AdaptiveTokenBucket(on=Throttled, start_rate=100, max_rate=100)
    await in_turn(25, limiter, Throttled)
    assert limiter.rate < 1
    elapsed = Stopwatch()
    await at_once(100, limiter)
    assert limiter.rate == 100
    assert elapsed() < 10


async def test_what_it_learned_fades_in_a_rest():
    policy = default_policy()
    await batch(policy, Server(bucket(20)), 100)
    assert policy.limiter.rate < 100
    await anyio.sleep(120)
    assert policy.limiter.rate == math.inf


async def test_it_can_be_paused_and_given_a_rate():
    limiter, elapsed = bide.AdaptiveTokenBucket(on=Throttled), Stopwatch()
    limiter.pause(3)
    assert not limiter.try_acquire()
    for _ in range(10):
        await limiter.acquire()
    assert elapsed() == pytest.approx(3)
    limiter.set_rate(120, per=60)
    assert limiter.rate == 2
    for _ in range(5):
        await limiter.acquire()
    assert elapsed() == pytest.approx(5.5, abs=0.5)


async def test_a_penalty_that_was_given_pauses_it():
    limiter = bide.AdaptiveTokenBucket(on=Throttled, penalty=3)
    await call(limiter, Throttled)
    assert limiter.statistics().paused_for == pytest.approx(3)


# Throttling that slowing down does not cure.


@pytest.mark.parametrize("hint", [None, 5])
async def test_a_lone_refusal_holds_up_nobody_else(hint):
    limiter = bide.AdaptiveTokenBucket(on=Throttled)
    await in_turn(150, limiter)
    await call(limiter, Throttled(hint))
    assert (limiter.rate, limiter.statistics().paused_for) == (math.inf, 0)


async def test_refusals_at_any_rate_do_not_slow_a_batch_much():
    rng = random.Random(1)
    lost, took = await batch(default_policy(), Server(lambda _: rng.random() < 0.1), 1500)
    assert lost == []
    assert took < 1.7 * 1500 * 0.06 / 10


async def test_a_tenant_that_is_shut_out_holds_up_no_other():
    policy, elapsed = default_policy(), Stopwatch()

    async def request(tenant):
        await anyio.sleep(0.02)
        if tenant == 0 and elapsed() > 3:
            raise Throttled(30)

    rng, arrivals = random.Random(1), [number / 30 for number in range(600)]
    tenants = [rng.randrange(8) for _ in arrivals]
    calls = (later(at, policy.call, request, n) for at, n in zip(arrivals, tenants, strict=True))
    outcomes, times = await together(*calls)
    others = [row for row in zip(tenants, outcomes, arrivals, times, strict=True) if row[0]]
    assert all(outcome is None and end - at < 5 for _, outcome, at, end in others)


async def test_a_new_call_passes_a_hold_that_one_call_has_caused():
    policy = default_policy()
    outcomes, times = await together(
        policy.call(Service(Throttled)), later(50, policy.call, Service())
    )
    assert (outcomes[1], times[1]) == ("ok", pytest.approx(50, abs=0.1))


# A spent window.


@pytest.mark.parametrize("hints", [False, True])
async def test_it_learns_a_windows_cycle(hints, events):
    server = Server(window(60, 60), hints=hints)
    lost, took = await batch(default_policy(), server, 300)
    assert (lost, took) == ([], pytest.approx(245, abs=10))
    assert server.refused < (30 if hints else 70)
    pauses = [event for event in events if isinstance(event, LimiterPaused | LimiterResumed)]
    assert list(map(type, pauses)) == [LimiterPaused, LimiterResumed] * 4
    assert pauses[0].reason == "spent"
    assert pauses[1].paused_for == pytest.approx(62, abs=8)


async def test_a_quota_that_has_gone_holds_nobody_on_its_old_cycle():
    policy, server = default_policy(), Server(window(60, 60))
    await batch(policy, server, 130)
    server.wait = lambda time: 0
    assert (await batch(policy, server, 300))[1] < 6


@every_form
async def test_one_call_outlasts_a_minutes_window_that_gives_no_hint(form):
    server = Server(shut_until(60))
    assert await form(default_policy(), server) == "ok"
    assert server.elapsed() < 70
    assert server.refused < 35


@every_form
async def test_attempts_that_were_given_are_a_hard_cap(form):
    service = Service(Throttled)
    assert type(await outcome_of(form(default_policy(attempts=7), service))) is Throttled
    assert service.calls == 7


@pytest.mark.parametrize("workers", [1, 10, 200])
@pytest.mark.parametrize("hint", [None, 1, 60, 3600])
async def test_calls_to_a_quota_that_never_returns_end_within_five_minutes(workers, hint):
    server = Server(lambda time: hint or 1, hints=bool(hint))
    lost, took = await batch(default_policy(), server, 200, workers)
    assert len(lost) == 200
    assert took < 300


async def test_a_loop_does_not_burn_its_jobs_once_calls_stop_waiting():
    lost, _ = await batch(default_policy(), Server(shut_until(130)), 200, workers=1)
    assert 0 < len(lost) < 30


@async_forms
async def test_max_retry_after_bounds_the_wait_of_those_who_were_queued_before(form):
    limiter = bide.AdaptiveTokenBucket(on=Throttled, max_rate=1)
    patient, hasty = (default_policy(limiter=limiter, max_retry_after=most) for most in (100, 20))
    service = Service(Throttled)
    _, times = await together(*(form(patient, service) for _ in range(40)), form(hasty, service))
    assert times[-1] == pytest.approx(20, abs=1)
    assert max(times) < 102


@pytest.mark.parametrize("hints", [False, True])
async def test_a_map_waits_out_an_hourly_quota(hints):
    server = Server(window(50, 3600), hints=hints)
    async with bide.map(default_policy()(server.__call__), range(100)) as results:
        assert [result.value async for result in results] == ["ok"] * 100
    assert server.elapsed() < 3700
    assert server.refused < (30 if hints else 130)


async def test_a_fallback_does_not_wait_for_a_spent_quota():
    policy, server = default_policy(), Server(shut_until(100))
    fallback = bide.fallback(lambda error: "stale", on=(Throttled, bide.RejectedError))
    stand_in = fallback(policy(server.__call__))
    outcomes, times = await together(policy.call(server), later(10, stand_in))
    assert (outcomes, times[1]) == (["ok", "stale"], pytest.approx(10))


async def test_a_growing_crowd_is_served_newest_first_and_in_full():
    policy, server = default_policy(), Server(bucket(5))
    arrivals = [number / 10 for number in range(200)]
    outcomes, times = await together(*(later(at, policy.call, server) for at in arrivals))
    assert outcomes == ["ok"] * 200
    late = [end - at for at, end in zip(arrivals, times, strict=True) if at > 10 and end < 20]
    assert len(late) > 35
    assert max(late) < 2


# Settings.


async def test_keyed_keeps_a_limiter_that_has_learned_something():
    limiters = bide.Keyed(lambda _: bide.AdaptiveTokenBucket(on=Throttled), max_keys=2)
    await in_turn(4, limiters["learned"], Throttled)
    for key in range(5):
        await call(limiters[key])
    assert "learned" in limiters


@pytest.mark.parametrize(
    ("arguments", "culprit"),
    [
        ({"on": None}, "on"),
        ({"on": OSError, "min_rate": 0}, "min_rate"),
        ({"on": OSError, "start_rate": 0}, "start_rate"),
        ({"on": OSError, "min_rate": 5, "max_rate": 2}, "max_rate"),
        ({"on": OSError, "start_rate": 9, "max_rate": 2}, "start_rate"),
    ],
)
def test_bad_arguments_are_named(arguments, culprit):
    with pytest.raises((TypeError, ValueError), match=f"^{culprit} must"):
        bide.AdaptiveTokenBucket(**arguments)
