import pytest

import bide
from bide import BudgetStatistics, RetryBudget, retrying

from .support import (
    Service,
    Throttled,
    async_forms,
    every_form,
    for_at_most,
    later,
    note_on,
    outcome_of,
    pass_time,
    together,
)


def spending(budget, **settings):
    return retrying(on=OSError, budget=budget, **{"backoff": 0, "attempts": None} | settings)


@every_form
async def test_retries_are_capped_at_a_share_of_the_calls_of_all_its_policies(form):
    budget, service = RetryBudget(0.1, min_per_second=0.3, window=10), Service(OSError)
    for _ in range(19):
        await form(spending(budget), Service())
    assert budget.statistics() == BudgetStatistics(calls=19, retries=0, available=4)
    error = await outcome_of(form(spending(budget), service))
    assert "6 attempts in 0 s: the retry budget is spent" in note_on(error)
    assert budget.statistics() == BudgetStatistics(calls=20, retries=5, available=0)
    pass_time(10.1)
    assert budget.statistics() == BudgetStatistics(calls=0, retries=0, available=3)


async def test_by_default_a_quiet_client_can_retry():
    assert await spending(RetryBudget()).call(Service(*[OSError] * 4, "ok")) == "ok"


@every_form
@pytest.mark.parametrize(("on", "calls"), [(Throttled, 3), (KeyError, 1)])
@pytest.mark.parametrize("others", [0, 1])
async def test_a_throttled_retry_that_the_limiter_paces_is_free(form, on, calls, others):
    limiters = [bide.TokenBucket(1, on=on), *[bide.TokenBucket(1)] * others]
    service = Service(Throttled)
    empty = RetryBudget(0, min_per_second=0)
    await outcome_of(form(spending(empty, limiter=limiters, attempts=3), service))
    assert service.calls == calls


@async_forms
@pytest.mark.parametrize("limit", [1, 3, 9], ids=["in backoff", "in a queue", "refused"])
async def test_a_retry_that_is_never_made_costs_nothing(form, limit):
    budget = RetryBudget(0, min_per_second=0.1, window=20)
    bucket, breaker = bide.TokenBucket(1), bide.CircuitBreaker()
    call = form(spending(budget, backoff=2, limiter=bucket, breaker=breaker), Service(OSError))
    await together(
        for_at_most(limit, call), later(1, bucket.pause, 4), later(4, breaker.force_open)
    )
    assert budget.statistics() == BudgetStatistics(calls=1, retries=0, available=2)


async def test_a_late_refund_does_not_pay_for_an_extra_retry():
    budget, service = RetryBudget(0, min_per_second=0.2, window=10), Service(OSError)
    await for_at_most(5, spending(budget, backoff=60).call(Service(OSError)))
    pass_time(6)
    await outcome_of(spending(budget).call(service))
    assert service.calls == 3


async def test_the_defaults_of_a_fixed_allowance():
    budget = RetryBudget(window=10)
    for _ in range(100):
        await spending(budget).call(Service())
    pass_time(9.5)
    assert budget.statistics() == BudgetStatistics(calls=100, retries=0, available=130)
    pass_time(0.6)
    assert budget.statistics() == BudgetStatistics(calls=0, retries=0, available=100)
