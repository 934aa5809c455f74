"""The decision itself, with no clock."""

import random
from collections import deque
from datetime import timedelta
from math import inf, nan

import pytest

from bide import Constant
from bide._timing.scheduler import MOST_HINT_JITTER, Scheduler


def decide(backoff=(1,), attempts=inf, deadline=inf, max_hint=inf, now=100, tries=1, **given):
    return Scheduler(backoff, attempts, deadline, max_hint).decide(now, tries, **given)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (1, "backoff")),
        ({"backoff": [timedelta(seconds=2)]}, (2, "backoff")),
        ({"backoff": [0.0]}, (0, "backoff")),
        ({"backoff": []}, "backoff"),
        ({"attempts": 3, "tries": 2}, (1, "backoff")),
        ({"attempts": 3, "tries": 3}, "attempts"),
        ({"attempts": 3, "tries": 4}, "attempts"),
        ({"deadline": 101.5}, (1, "backoff")),
        ({"deadline": 101}, "total_timeout"),
        ({"deadline": 99}, "total_timeout"),
        ({"hint": 0.5}, (1, "backoff")),
        ({"hint": 1}, (1, "backoff")),
        ({"hint": 3}, (3, "hint")),
        ({"hint": 3, "max_hint": 3}, (3, "hint")),
        ({"hint": 3.1, "max_hint": 3}, "max_retry_after"),
        ({"hint": 3, "deadline": 102}, "total_timeout"),
        ({"known_waits": [("limiter", 1, 0)]}, (1, "backoff")),
        ({"known_waits": [("limiter", 1 + 1e-12, 0)]}, (1 + 1e-12, "limiter")),
        ({"known_waits": [("limiter", 1.1, 0)]}, "limiter"),
        ({"known_waits": [("breaker", 4, 3)]}, (4, "breaker")),
        ({"known_waits": [("breaker", 4, 2.9)]}, "breaker"),
        ({"known_waits": [("breaker", inf, inf)]}, "breaker"),
        ({"known_waits": [("breaker", 4, 0)], "hint": 5}, (5, "hint")),
        ({"known_waits": [("limiter", 5, inf), ("breaker", 4, inf)]}, (5, "limiter")),
        ({"known_waits": [("limiter", 5, inf)], "deadline": 104}, "total_timeout"),
    ],
    ids=str,
)
def test_decision(given, expected):
    assert decide(**given, spread_hint=False) == expected


@pytest.mark.parametrize(
    ("hint", "time_left", "room"), [(2, inf, 2), (60, inf, MOST_HINT_JITTER), (4, 5, 0.5)]
)
def test_a_hint_is_spread_upwards(hint, time_left, room):
    waits = [decide([0], deadline=100 + time_left, hint=hint)[0] for _ in range(300)]
    assert hint <= min(waits) < hint + room / 20
    assert hint + room * 0.95 < max(waits) <= hint + room


def test_a_hint_that_cannot_fit_is_not_shortened():
    assert {decide([0], deadline=101, hint=1.01) for _ in range(100)} == {"total_timeout"}


def test_a_hint_is_spread_by_the_schedules_own_rng():
    assert len({decide(Constant(0, rng=random.Random(1)), hint=1) for _ in range(5)}) == 1


@pytest.mark.parametrize("delay", [-0.5, nan, inf, "1", None])
def test_a_bad_delay_of_a_lazy_schedule_is_named(delay):
    with pytest.raises((TypeError, ValueError), match=f"each delay of backoff.*{delay}"):
        decide(deque([delay]))
