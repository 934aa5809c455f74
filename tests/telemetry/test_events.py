import dataclasses
import logging

import anyio
import pytest

import bide
from bide import events as ev
from bide._runtime.lock import LOCK
from bide.testing import instant


def failing(*errors):
    """An async function that raises each of `errors` in turn, and then succeeds."""
    left = list(errors)

    async def fetch():
        if left:
            raise left.pop(0)
        return "ok"

    return fetch


async def test_retries_then_success(events):
    first, second = OSError(), bide.TryAgain(after=4)
    await bide.retrying(on=OSError, backoff=1, name="api").call(failing(first, second))
    delay = events[1].delay
    assert 4 <= delay <= 8
    assert events == [
        ev.RetryScheduled("api", 1, 1, "backoff", first),
        ev.RetryScheduled("api", 2, delay, "hint", second),
        ev.SucceededAfterRetries("api", 3, pytest.approx(1 + delay)),
    ]


async def test_timing_out_and_giving_up(events):
    policy = bide.retrying(on=TimeoutError, attempts=1, attempt_timeout=2, name="api")
    with pytest.raises(bide.AttemptTimeoutError) as caught:
        await policy.call(anyio.sleep, 10)
    assert events == [
        ev.TimedOut("api", 1, "attempt_timeout", 2),
        ev.GaveUp("api", 1, pytest.approx(2), "attempts", caught.value),
    ]


async def test_a_breaker_opens_rejects_and_recovers(events):
    breaker = bide.CircuitBreaker("db", consecutive=1, open_for=5)
    fetch = breaker(failing(OSError()))
    for expected in (OSError, bide.CircuitOpenError):
        with pytest.raises(expected):
            await fetch()
    await anyio.sleep(5)
    await fetch()
    assert events == [
        ev.BreakerStateChanged("db", "closed", "open", 5),
        ev.Rejected("db", "breaker", pytest.approx(5)),
        ev.BreakerStateChanged("db", "open", "half_open", None),
        ev.BreakerStateChanged("db", "half_open", "closed", None),
    ]


async def test_waiting_and_a_changed_limit(events):
    limiter = bide.TokenBucket(2, name="quota")
    await limiter.acquire()
    await limiter.acquire()
    limiter.set_rate(60, per=10)
    assert events == [
        ev.Waited("quota", "limiter", pytest.approx(0.5)),
        ev.LimitChanged("quota", "limiter", 2, 6),
    ]


async def test_a_hedge_starts_and_wins(events):
    latencies = [10, 1]
    policy = bide.retrying(on=(), hedge=bide.Hedge(1), name="api")
    await policy.call(lambda: anyio.sleep(latencies.pop(0)))
    assert events == [ev.HedgeStarted("api", 1), ev.HedgeWon("api", 1)]


async def test_decorators_are_named_after_the_function(events):
    error = OSError()
    fetch = bide.retrying(on=OSError, attempts=1)(failing(error))
    assert await bide.fallback(lambda error: "stale", on=OSError)(fetch)() == "stale"
    assert events[0].name == "failing.<locals>.fetch"
    assert events[1] == ev.FallbackUsed("failing.<locals>.fetch", error)


async def test_a_call_that_succeeds_at_once_makes_no_event(events):
    guards = {"breaker": bide.CircuitBreaker(), "limiter": bide.TokenBucket(1)}
    await bide.retrying(on=OSError, bulkhead=bide.Bulkhead(1), **guards).call(failing())
    assert events == []


def test_events_are_frozen_and_suit_match():
    event = ev.Waited("quota", "limiter", 2)
    with pytest.raises(dataclasses.FrozenInstanceError):
        event.seconds = 3
    match event:
        case ev.Waited(name, "limiter", seconds=seconds):
            assert (name, seconds) == ("quota", 2)
        case _:
            pytest.fail("no match")


async def test_a_listener_that_raises_is_logged_and_breaks_nothing(caplog):
    def broken(event):
        raise ValueError(f"cannot handle {event}")

    later = []
    undo = [bide.subscribe(broken), bide.subscribe(later.append)]
    try:
        assert await bide.retrying(on=OSError).call(failing(OSError("hunter2"))) == "ok"
    finally:
        for unsubscribe in undo:
            unsubscribe()
    assert len(later) == 2
    failures = [each.getMessage() for each in caplog.records if each.levelno == logging.ERROR]
    assert len(failures) == 2
    assert "broken' raised ValueError" in failures[0]
    assert "hunter2" not in caplog.text


def test_each_subscription_ends_once():
    seen = []
    first, second = bide.subscribe(seen.append), bide.subscribe(seen.append)
    first()
    first()
    bide.CircuitBreaker().force_open()
    second()
    bide.CircuitBreaker().force_open()
    assert len(seen) == 1


def test_a_listener_may_unsubscribe_itself():
    seen = []
    once = bide.subscribe(lambda event: once())
    always = bide.subscribe(seen.append)
    bide.CircuitBreaker().force_open()
    always()
    assert len(seen) == 1


def test_an_async_listener_is_refused():
    with pytest.raises(TypeError, match="listener must be a plain function"):
        bide.subscribe(failing())


def test_no_listener_runs_under_the_lock():
    held = {}

    def listener(event):
        held[type(event)] = held.get(type(event)) or LOCK._is_owned()

    policy = bide.retrying(
        on=OSError,
        attempts=2,
        breaker=bide.CircuitBreaker(consecutive=2),
        limiter=bide.AdaptiveTokenBucket(on=ConnectionError, start_rate=1),
        bulkhead=bide.AdaptiveBulkhead(on=OSError),
    )

    def fetch():
        raise ConnectionError

    unsubscribe = bide.subscribe(listener)
    try:
        with instant():
            limiter = bide.TokenBucket(1, per=60)
            limiter.acquire_sync()
            limiter.acquire_sync()
            with pytest.raises(ConnectionError):
                policy.call_sync(fetch)
            closed = bide.CircuitBreaker()
            closed.force_open()
            with pytest.raises(bide.CircuitOpenError), closed:
                pass
    finally:
        unsubscribe()
    kinds = ev.Waited, ev.Rejected, ev.LimitChanged, ev.BreakerStateChanged, ev.RetryScheduled
    assert held == dict.fromkeys((*kinds, ev.GaveUp), False)
