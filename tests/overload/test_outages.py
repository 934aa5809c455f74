"""What callers see of an outage on default settings: who waits, and what is lost."""

import asyncio
import contextlib
import math

import anyio
import pytest

import bide
from bide import CircuitBreaker, CircuitOpenError, RetryBudget, retrying
from bide._guards import gate
from bide._runtime.context import Request, changes
from bide.events import BreakerStateChanged, GaveUp, LimitChanged
from bide.testing import run

from ..core.support import (
    Service,
    Slow,
    Stopwatch,
    Throttled,
    async_forms,
    blocking_forms,
    every_form,
    guard_forms,
    http_error,
    later,
    near,
    note_on,
    outcome_of,
    pass_time,
    together,
)


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level("CRITICAL", "bide")


def opened(**settings):
    breaker = CircuitBreaker("db", **settings)
    for _ in range(10):
        with contextlib.suppress(OSError), breaker:
            raise OSError
    return breaker


def down_policy(**settings):
    """A policy whose breaker has just opened, and will admit no probe."""
    return bide.policy(on=OSError, breaker=opened(open_for=10_000), **settings)


async def seconds_to_rejection(call):
    elapsed = Stopwatch()
    with pytest.raises(CircuitOpenError):
        await call
    return elapsed()


class Server:
    """Takes 0.1 s for a call, and raises what `fault(seconds since its start, job)` returns."""

    def __init__(self, fault):
        self.fault, self.elapsed = fault, Stopwatch()
        self.calls = self.running = 0
        self.concurrency = []

    async def __call__(self, job=None):
        error = self.fault(self.elapsed(), job)
        self.calls += 1
        self.running += 1
        self.concurrency.append((self.elapsed(), self.running))
        try:
            await anyio.sleep(1e6 if error is TimeoutError else 0.1)
        finally:
            self.running -= 1
        if error:
            raise error


async def lost_by_workers(call, jobs, workers):
    queue, lost = iter(range(jobs)), []

    async def work():
        lost.extend([job for job in queue if await outcome_of(call(job))])

    await together(*(work() for _ in range(workers)))
    return sorted(lost)


async def lost_by_map(call, jobs, workers):
    async with bide.map(call, range(jobs), concurrency=workers) as results:
        return sorted([result.item async for result in results if result.error])


# Who waits.


@async_forms
async def test_a_task_waits_until_the_outage_is_a_minute_old_and_then_a_second(form):
    policy = down_policy()
    pass_time(15)
    waits = [await seconds_to_rejection(form(policy, Service())) for _ in range(3)]
    assert waits == near([45, 1, 1])


@blocking_forms
async def test_a_thread_waits_until_the_outage_is_ten_seconds_old_and_then_a_second(form):
    policy = down_policy()
    waits = [await seconds_to_rejection(form(policy, Service())) for _ in range(3)]
    assert waits == near([10, 1, 1])


@guard_forms
async def test_nobody_waits_at_a_lone_breaker_or_in_a_policy_with_no_retries(form):
    assert await seconds_to_rejection(form(opened(), Service())) == 0


@every_form
async def test_nobody_waits_with_a_max_wait_of_zero_or_one_attempt(form):
    impatient = retrying(on=OSError, breaker=opened(max_wait=0))
    assert await seconds_to_rejection(form(impatient, Service())) == 0
    assert await seconds_to_rejection(form(down_policy(attempts=1), Service())) == 0


async def test_force_open_sends_away_those_who_wait():
    policy = down_policy()
    calls = (seconds_to_rejection(policy.call(Service())), later(3, policy.breaker.force_open))
    assert (await together(*calls))[0][0] == near(3)
    assert await seconds_to_rejection(policy.call(Service())) == 0


async def test_a_fallback_answers_at_once():
    service = Service()
    call = bide.fallback(lambda *_: "stale", on=(OSError, bide.RejectedError))(
        down_policy()(service)
    )
    assert (await call(), service.elapsed()) == ("stale", 0)


async def test_a_request_under_the_middleware_waits_a_second():
    token = changes.set(Request())
    assert await seconds_to_rejection(down_policy().call(Service())) == near(1)
    changes.reset(token)


async def test_no_wait_passes_a_deadline():
    service = Service()
    with bide.deadline(3), pytest.raises(bide.TotalTimeoutError):
        await down_policy().call(service)
    assert service.elapsed() == near(3)


async def test_a_blocking_call_is_refused_rather_than_hold_up_its_own_loops_probe():
    policy = bide.policy(on=OSError, breaker=opened())
    blocking = later(0.5, policy.call_sync, Service().blocking)
    outcomes, times = await together(policy.call(Service(Slow(1))), blocking)
    assert (outcomes[0], type(outcomes[1]), times[1]) == ("ok", CircuitOpenError, near(0.5))


def test_the_callers_of_a_service_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(gate, "MOST_WAITERS", 50)

    async def main():
        policy, tasks, waiting = down_policy(), [], []
        for arrivals in [1] * 20 * 10 + [100] * 3:
            for _ in range(arrivals):
                tasks.append(asyncio.create_task(seconds_to_rejection(policy.call(Service()))))
            await asyncio.sleep(1 / 20)
            waiting.append(policy.breaker.statistics().waiting)
        return waiting, await asyncio.gather(*tasks)

    waiting, waits = run(main, backend="asyncio")
    assert (max(waits), max(waits[20 * 7 :])) == near((8, 1))
    assert (waiting[20 * 9] <= 20, waiting[-1]) == (True, 50)


# What is lost.


@pytest.mark.parametrize("error", [OSError, TimeoutError])
async def test_a_batch_loses_nothing_and_comes_back_gradually(error, events):
    server = Server(lambda now, job: 1 < now < 9 and error)
    call = bide.policy(on=OSError, attempt_timeout=1, name="db")(server)
    assert await lost_by_workers(call, jobs=300, workers=16) == []
    assert server.calls < 300 + 40
    after = [running for now, running in server.concurrency if now > 9]
    assert (max(after[:3]) <= 2, max(after)) == (True, 16)
    opening = next(each for each in events if isinstance(each, BreakerStateChanged))
    assert opening.reason == ("failures" if error is OSError else "timeouts")
    assert LimitChanged("db", "breaker", math.inf, 1) in events


async def test_a_small_batch_makes_its_attempts_last():
    server = Server(lambda now, job: 1 < now < 31 and OSError)
    assert await lost_by_workers(bide.policy(on=OSError)(server), jobs=100, workers=8) == []


async def test_slow_calls_that_end_one_by_one_are_not_taken_for_a_crowd():
    elapsed = Stopwatch()

    @bide.policy(on=OSError)
    async def ask(job):
        if 1 < elapsed() < 25:
            await anyio.sleep(0.1)
            raise OSError
        await anyio.sleep(1.5 + max(0, job - 20) / 2 if job < 50 else 1)

    assert await lost_by_workers(ask, jobs=100, workers=50) == []


@pytest.mark.parametrize("error", [OSError, TimeoutError])
async def test_a_map_outlasts_an_outage_of_minutes(error):
    server = Server(lambda now, job: 0.5 < now < 150 and error)
    call = bide.policy(on=OSError, attempt_timeout=1)(server)
    assert await lost_by_map(call, jobs=40, workers=4) == []


@pytest.mark.parametrize("error", [OSError, TimeoutError])
async def test_a_map_does_not_wait_for_the_bad_items_that_are_left_at_its_end(error):
    server = Server(lambda now, job: job % 4 == 2 and error)
    call = bide.policy(on=OSError, attempt_timeout=1)(server)
    assert await lost_by_map(call, jobs=64, workers=32) == list(range(2, 64, 4))
    assert server.calls == 48 + 16 * 5


@pytest.mark.parametrize("error", [OSError, TimeoutError, Throttled])
@pytest.mark.parametrize(("bad", "workers"), [(20, 1), (10, 10), (25, 10)])
async def test_a_run_of_items_that_looks_like_an_outage_takes_no_others_with_it(
    error, bad, workers
):
    server = Server(lambda now, job: 20 <= job < 20 + bad and error)
    call = bide.policy(on=OSError, throttled=Throttled, attempt_timeout=1)(server)
    assert await lost_by_workers(call, jobs=80, workers=workers) == list(range(20, 20 + bad))


@pytest.mark.parametrize("lost_by", [lost_by_workers, lost_by_map])
async def test_a_long_run_of_items_that_get_a_500_takes_no_others_with_it(lost_by):
    server = Server(lambda now, job: 20 <= job < 110 and http_error(500))
    call = bide.policy(on=OSError)(server)
    assert await lost_by(call, jobs=150, workers=10) == list(range(20, 110))


async def test_a_call_that_cannot_wait_is_not_held_to_the_ramp():
    breaker = opened()
    pass_time(1)
    await breaker(Service())()
    outcomes, times = await together(*(breaker(Service(Slow(1)))() for _ in range(20)))
    assert (outcomes, times) == (["ok"] * 20, near([1] * 20))


async def test_a_policy_that_is_met_twice_on_a_path_is_not_held_to_the_ramp_twice():
    policy, service = bide.policy(on=OSError, breaker=opened()), Service()
    pass_time(1)
    for _ in range(2):
        await policy.call(policy.call, service)
    assert service.times == near([1, 1])


# The healthy path.


@guard_forms
async def test_every_call_of_a_fast_stream_is_counted_and_an_outage_ends_it(form):
    breaker = CircuitBreaker(window_calls=10_000, failure_rate=None)
    for _ in range(300):
        await form(breaker, Service())
    assert breaker.statistics().calls == 300
    for _ in range(10):
        assert type(await outcome_of(form(breaker, Service(OSError)))) is OSError
    assert (breaker.state, breaker.statistics().consecutive_failures) == ("open", 10)


async def test_silence_ends_a_fast_stream_and_a_late_answer_closes_it_again(events):
    breaker = CircuitBreaker()
    for _ in range(300):
        await breaker(Service())()
    slow = [breaker(Service(Slow(3)))() for _ in range(10)]
    outcomes, _ = await together(*slow, later(2, breaker(Service())))
    assert (type(outcomes[-1]), events[0].reason) == (CircuitOpenError, "silence")
    assert breaker.state == "closed"


# The budget.


async def spent(budget):
    """Leave `budget` short, with no call under way that would keep its retries."""
    policy = retrying(on=OSError, budget=budget, backoff=0.01)
    for _ in range(20):
        pass_time(1)  # or it would be taken for a batch
        error = await outcome_of(policy.call(Service(OSError)))
    assert "budget" in note_on(error)
    return policy


async def test_successes_earn_the_budget(events):
    budget = RetryBudget()
    policy, service = await spent(budget), Service(OSError, "ok")
    assert type(await outcome_of(policy.call(service))) is OSError
    assert (events[-1].__class__, events[-1].reason) == (GaveUp, "budget")
    for _ in range(2):
        await policy.call(Service())
    assert budget.statistics().available == 1
    for _ in range(10):
        assert await policy.call(Service(OSError, "ok")) == "ok"
    assert budget.statistics().available == 12


async def test_retries_are_free_under_a_map_and_after_throttling():
    budget = RetryBudget()
    policy = await spent(budget)

    async def work(job):
        await policy.call(Service(OSError, "ok"))

    assert await lost_by_map(work, jobs=1, workers=1) == []
    await spent(budget)
    paced = bide.policy(on=OSError, throttled=Throttled, budget=budget)
    assert await paced.call(Service(Throttled, Throttled, "ok")) == "ok"


async def test_a_burst_that_fails_together_keeps_its_retries():
    policy = retrying(on=OSError, budget=RetryBudget())
    calls = (policy.call(Service(Slow(1, OSError), OSError, "ok")) for _ in range(100))
    assert (await together(*calls))[0] == ["ok"] * 100


async def test_a_lone_call_with_no_limit_on_attempts_outlasts_a_long_outage():
    server = Server(lambda now, job: now < 600 and OSError)
    assert await outcome_of(bide.policy(on=OSError, attempts=None).call(server)) is None
