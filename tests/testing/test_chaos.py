import contextlib
from datetime import timedelta

import anyio
import pytest

import bide
from bide.testing import Chaos, ChaosStatistics, instant


class StatusError(ConnectionError):
    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status = status


def survivors(chaos, calls=1000):
    ran = []
    for number in range(calls):
        with contextlib.suppress(ConnectionError), chaos:
            ran.append(number)
    return ran


def test_errors_come_at_the_rate_and_instead_of_the_call():
    chaos = Chaos(error_rate=0.3)
    ran = survivors(chaos)
    assert 650 < len(ran) < 750
    assert chaos.statistics() == ChaosStatistics(1000, 1000 - len(ran), 0)


def test_a_seed_picks_the_same_calls():
    one, same, other = (survivors(Chaos(error_rate=0.5, seed=seed), 50) for seed in (1, 1, 2))
    assert one == same != other


def test_by_default_it_does_nothing():
    assert survivors(Chaos(), 50) == list(range(50))


async def test_latency_comes_at_the_rate():
    chaos, began = Chaos(latency=timedelta(minutes=1), latency_rate=0.25), anyio.current_time()
    for _ in range(200):
        async with chaos:
            pass
    delays = chaos.statistics().delays
    assert 30 < delays < 70
    assert anyio.current_time() - began == pytest.approx(60 * delays)


def test_instant_skips_its_latency():
    with instant() as clock, Chaos(latency=3600):
        assert clock.skipped == pytest.approx(3600, abs=60)


async def test_a_policy_and_its_breaker_see_the_injected_faults():
    breaker = bide.CircuitBreaker(consecutive=3, open_for=3600)
    policy = bide.retrying(on=TimeoutError, attempt_timeout=1, breaker=breaker)
    with pytest.raises(bide.AttemptTimeoutError):
        await policy.call(Chaos(latency=5)(anyio.lowlevel.checkpoint))
    assert breaker.state == "open"


@pytest.mark.parametrize(
    "error", [StatusError(status=503), FileNotFoundError(2, "gone", "a.txt"), bide.TryAgain(1)]
)
def test_an_instance_is_raised_as_a_faithful_copy(error):
    with pytest.raises(type(error)) as caught, Chaos(error_rate=1, error=error):
        pass
    assert caught.value is not error
    assert (str(caught.value), vars(caught.value)) == (str(error), vars(error))
    assert error.__traceback__ is None


def test_a_function_makes_each_error():
    statuses = [500, 503]
    chaos = Chaos(error_rate=1, error=lambda: StatusError(status=statuses.pop(0)))
    for expected in ("500", "503"):
        with pytest.raises(StatusError, match=expected), chaos:
            pass


@pytest.mark.parametrize(
    "bad",
    [
        {"error_rate": 30},
        {"latency_rate": -1},
        {"latency": "1s"},
        {"error": "boom"},
        {"error": int},
        {"error": StatusError},
    ],
    ids=str,
)
def test_bad_arguments_are_named(bad):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(bad))} must"):
        Chaos(**bad)


def test_it_is_refused_in_guards_and_works_where_the_message_says():
    chaos = Chaos(error_rate=0.9)
    with pytest.raises(TypeError, match="put the Chaos inside the policy"):
        bide.retrying(on=ConnectionError, guards=[chaos])
    for attempt in bide.retrying(on=ConnectionError, attempts=None, backoff=0):
        with attempt, chaos:
            pass
    assert attempt.number == chaos.statistics().calls > 1
