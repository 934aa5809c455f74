"""The sweep's scenarios for a breaker and a budget on default settings."""

from functools import partial

import anyio

import bide

from .scenarios import assert_idle, called, in_loop, scenario, script, trip


@scenario(loop=(in_loop,), call=(called,))
async def outage_and_ramp(form, trial):
    """The victim waits out an outage and probes. The others then come back one at a time."""
    breaker = bide.CircuitBreaker(on=trial.on, open_for=1)
    for _ in range(10):
        await trip(breaker)
    policy = bide.retrying(on=trial.on, breaker=breaker)
    use = partial(form, policy, partial(trial.call, 1, disguise=True))

    async def follow():
        await anyio.sleep(0.5)
        await use()

    await trial.run(use, follow, follow, follow)
    assert breaker.state == "closed"
    assert breaker._inner.circuit.outstanding == 0
    assert_idle(breaker)


@scenario()
async def waiting_for_the_budget(trial):
    """The victim's retry waits for a success to pay for it."""
    budget = bide.RetryBudget()
    spender = bide.retrying(on=KeyError, budget=budget, backoff=0, attempts=2)

    async def fail():
        raise KeyError

    for _ in range(11):
        try:
            await spender.call(fail)
        except KeyError:
            continue
    await anyio.sleep(1)
    policy = bide.retrying(on=trial.on, budget=budget, backoff=1)
    before = budget.statistics().retries

    async def earn():
        await anyio.sleep(2.5)
        for _ in range(2):
            await spender.call(anyio.sleep, 0)

    await trial.run(partial(called, policy, script(trial, 1, 1)), earn)
    assert budget.statistics().retries - before == max(0, trial.calls - 1)
