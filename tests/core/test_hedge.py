import asyncio

import anyio
import pytest

import bide
from bide import Hedge, retrying
from bide.testing._virtual import VirtualLoop

from .support import Service, Slow, hedged_forms, near, outcome_of, together


def hedged(after=1, *, extra=1, **settings):
    return retrying(on=OSError, backoff=10, hedge=Hedge(after, extra=extra), **settings)


@hedged_forms
@pytest.mark.parametrize(
    ("copies", "starts", "winner", "ends"),
    [
        ([Slow(0.5, "a")], [0], "a", 0.5),
        ([Slow(9, "a"), Slow(0.5, "b")], [0, 1], "b", 1.5),
        ([Slow(1.5, "a"), Slow(9, "b")], [0, 1], "a", 1.5),
        ([Slow(9, "a"), Slow(9, "b"), Slow(3, "c")], [0, 1, 2], "c", 5),
        ([Slow(1.5, OSError), Slow(2, "b")], [0, 1], "b", 3),
        ([Slow(5, "a"), ValueError], [0, 1, 2], "a", 5),
        ([Slow(0.5, OSError), "retried"], [0, 10.5], "retried", 10.5),
        ([Slow(1.2, OSError), Slow(0.5, OSError), "retried"], [0, 1, 11.5], "retried", 11.5),
    ],
)
async def test_the_first_success_wins(form, copies, starts, winner, ends):
    service, tasks = Service(*copies), len(anyio.get_running_tasks())
    assert await form(hedged(extra=2), service) == winner
    assert (service.times, service.elapsed()) == (near(starts), near(ends))
    assert (service.running, len(anyio.get_running_tasks())) == (0, tasks)


@hedged_forms
async def test_if_all_fail_the_first_copys_error_is_raised_bare(form):
    service = Service(Slow(2, first := ValueError()), Slow(5, KeyError))
    assert await outcome_of(form(hedged(), service)) is first


@hedged_forms
async def test_one_timeout_covers_all_copies(form):
    service = Service(Slow(99))
    with pytest.raises(bide.AttemptTimeoutError):
        await form(hedged(attempt_timeout=3, attempts=1), service)
    assert (service.calls, service.running, service.elapsed()) == (2, 0, near(3))


@hedged_forms
@pytest.mark.parametrize("copies", [(Slow(2), Slow(9, OSError)), (Slow(9, OSError), Slow(1))])
async def test_a_copy_pays_its_way_and_a_loser_is_neutral(form, copies):
    breaker, bulkhead, budget = bide.CircuitBreaker(), bide.Bulkhead(2), bide.RetryBudget()
    window = bide.SlidingWindow(100, 60)
    charge = window.take(10)
    policy = hedged(breaker=breaker, bulkhead=bulkhead, limiter=charge, budget=budget)
    await form(policy, Service(*copies))
    charge.settle(1)
    assert (breaker.statistics().calls, breaker.statistics().failures) == (1, 0)
    assert (window.statistics().tokens, bulkhead.statistics().in_use) == (89, 0)
    assert budget.statistics().retries == 1


@pytest.mark.parametrize(("first_takes", "left"), [(2, 100), (9, 90)])
async def test_the_winner_is_the_one_that_is_settled(first_takes, left):
    window = bide.SlidingWindow(100, 60)
    charge, service = window.take(10), Service(Slow(first_takes), Slow(2))
    await hedged(limiter=charge).call(service)
    charge.settle(0)
    await anyio.sleep(60.5 - service.elapsed())  # the first copy's admission has just expired
    assert window.statistics().tokens == 190 - left


@pytest.mark.parametrize(
    "settings",
    [
        lambda: {"bulkhead": bide.Bulkhead(1)},
        lambda: {"limiter": bide.TokenBucket(1, 2)},
        lambda: {"budget": bide.RetryBudget(0, min_per_second=0)},
    ],
)
async def test_a_hedge_never_queues_and_one_that_is_refused_costs_nothing(settings):
    policy, service = hedged(), Service(Slow(5))
    for _ in range(20):
        assert await policy.replace(**settings()).call(service) == "ok"
    assert service.calls == 20
    await together(*(policy.call(service) for _ in range(5)))
    assert service.calls == 30


async def test_max_load_caps_the_extra_copies_also_after_a_quiet_spell():
    policy, service = retrying(on=(), hedge=Hedge(1, max_load=0.25)), Service(Slow(2))
    for _ in range(200):
        await policy.call(Service())
    for _ in range(100):
        await policy.call(service)
    assert 125 <= service.calls <= 135


async def test_it_learns_the_quantile():
    policy = retrying(on=(), hedge=Hedge(quantile=0.75, max_load=1))
    unhedged = Service(*(Slow(seconds) for seconds in range(20, 0, -1)))
    for _ in range(20):
        await policy.call(unhedged)
    assert unhedged.calls == 20
    await policy.call(service := Service(Slow(99), "ok"))
    assert service.times == near([0, 15])
    for _ in range(79):
        await policy.call(Service(Slow(0.5)))
    await policy.call(service := Service(Slow(99), "ok"))
    assert service.times == near([0, 0.5])


async def test_nothing_is_hedged_until_twenty_calls_have_been_seen():
    policy = retrying(on=(), hedge=Hedge(max_load=1))
    service = Service(*(Slow(seconds) for seconds in range(1, 23)))
    for _ in range(20):
        await policy.call(service)
    assert service.calls == 20
    await policy.call(service)
    assert service.calls == 22


@pytest.mark.parametrize("extra", [3, 12])
async def test_every_extra_copy_is_started_and_numbered_in_turn(extra, events):
    service = Service(Slow(99))
    await hedged(extra=extra, name="api").call(service)
    assert service.times == near(list(range(extra + 1)))
    assert events == [bide.events.HedgeStarted("api", copy + 1) for copy in range(extra)]


async def test_a_hedge_that_is_refused_earns_nothing():
    policy = retrying(on=(), hedge=Hedge(1, max_load=0.01))
    for _ in range(20):
        await policy.replace(bulkhead=bide.Bulkhead(1)).call(Service(Slow(2)))
    service = Service(Slow(2))
    for _ in range(10):
        await policy.call(service)
    assert service.calls == 15


async def test_by_default_a_tenth_of_the_calls_are_hedged_once_the_savings_are_spent():
    policy, service = retrying(on=(), hedge=Hedge(1)), Service(Slow(2))
    for _ in range(105):
        await policy.call(service)
    assert service.calls == 105 + 10 + 5


@hedged_forms
async def test_a_cancelled_scope_does_not_swallow_the_error_that_ended_the_race(form):
    with anyio.CancelScope() as scope:
        service = Service(Slow(0.5, lambda: scope.cancel() or ValueError()))
        with pytest.raises(ValueError):
            await form(hedged(), service)
    assert (service.calls, scope.cancelled_caught) == (1, False)


def test_a_copy_starts_under_asyncio_without_anyio():
    policy = retrying(on=(), hedge=bide.Hedge(1))

    async def main():
        return await policy.call(Service(Slow(9, "first"), "copy"))

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        assert runner.run(main()) == "copy"
