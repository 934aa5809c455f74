"""The sweep's scenarios for a breaker on default settings."""

from functools import partial

import anyio

import bide

from .scenarios import assert_idle, called, in_loop, scenario, trip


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
