from functools import partial

import anyio
import pytest

import bide

from .catalogue import SCENARIOS
from .harness import MODES, sweep
from .loops import BACKENDS
from .scenarios import assert_idle, called, meter, paid


@pytest.mark.parametrize(("backend", "way"), MODES)
@pytest.mark.parametrize("name", SCENARIOS)
def test_cancelled_at_every_point(name, backend, way):
    sweep(SCENARIOS[name], backend, way)


@pytest.mark.parametrize(("backend", "way"), MODES)
def test_on_real_timers(backend, way):
    async def scenario(trial):
        guards = bulkhead, bucket, tokens = bide.Bulkhead(1), bide.TokenBucket(1000), meter()
        policy = bide.retrying(
            on=trial.on, attempt_timeout=30, bulkhead=bulkhead, limiter=[bucket, tokens]
        )
        use = partial(called, policy, partial(trial.call, 0.001, disguise=True))
        await trial.run(use, use, use)
        assert paid(tokens) == trial.calls
        assert_idle(*guards)

    sweep(scenario, backend, way, virtual=False)


# The harness must be able to fail.


async def retries_it(trial):
    try:
        await trial.call(1)
    except BaseException:
        await trial.call(1)


async def holds_it_up(trial):
    with anyio.CancelScope(shield=True):
        await trial.call(1)


async def shows_it(trial):
    try:
        await trial.call(1)
    except BaseException as error:
        trial.on(error)
        raise


async def loses_the_error(trial):
    try:
        await trial.call(1, disguise=True)
    except ConnectionError:
        pass
    else:
        return
    await anyio.sleep(0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("victim", "complaint"),
    [
        (retries_it, "a call began after"),
        (holds_it_up, "held up"),
        (shows_it, "a predicate saw"),
        (loses_the_error, "error was lost"),
    ],
)
def test_the_harness_catches(victim, complaint, backend):
    with pytest.raises(AssertionError, match=complaint):
        sweep(lambda trial: trial.run(partial(victim, trial)), backend, "scope")


@pytest.mark.parametrize("way", ["task", "timeout"])
def test_the_harness_catches_a_swallowed_cancellation(way):
    with pytest.raises(AssertionError, match="the cancellation became None"):
        sweep(lambda trial: trial.run(partial(loses_the_error, trial)), "asyncio", way)
