import itertools
import pickle
import random
from datetime import timedelta

import pytest

from bide import Constant, Decorrelated, Exponential, Fibonacci, Linear
from bide._timing.backoff import Ladder, delay_range

GROWING = [Exponential, Linear, Fibonacci]
ALL = [*GROWING, Constant, Decorrelated]


def first(count, schedule):
    return list(itertools.islice(schedule, count))


def draws(schedule, n):
    return [first(n + 1, schedule)[n] for _ in range(300)]


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (Exponential(jitter="none"), [0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4, 10, 10]),
        (Exponential(2, 60, factor=3, jitter="none"), [2, 6, 18, 54, 60]),
        (Exponential(2, 2, factor=1, jitter=0), [2, 2, 2]),
        (Linear(jitter="none"), [0.1, 0.2, 0.3]),
        (Linear(4, jitter="none"), [4, 8, 10]),
        (Linear(1, 8, step=3, jitter="none"), [1, 4, 7, 8, 8]),
        (Linear(1, step=0, jitter="none"), [1, 1]),
        (Fibonacci(jitter="none"), [0.1, 0.1, 0.2, 0.3, 0.5, 0.8, 1.3, 2.1, 3.4, 5.5, 8.9, 10]),
        (Constant(timedelta(milliseconds=1500)), [1.5, 1.5]),
        (Linear(timedelta(0), timedelta(0, 3), step=timedelta(0, 2), jitter=0), [0, 2, 3]),
    ],
    ids=repr,
)
def test_delays_before_jitter(schedule, expected):
    assert first(len(expected), schedule) == pytest.approx(expected)
    assert first(len(expected), schedule) == pytest.approx(expected), "and again from the start"


@pytest.mark.parametrize("kind", GROWING)
@pytest.mark.parametrize(("jitter", "least"), [("full", 0), ("equal", 2.5), (0.2, 4), (1, 0)])
def test_jitter_stays_spread_at_the_cap(kind, jitter, least):
    delays = sorted(first(1020, kind(1, 5, jitter=jitter))[20:])
    span = 5 - least
    assert least <= delays[0] < least + span / 50
    assert 5 - span / 50 < delays[-1] <= 5
    assert delays[500] == pytest.approx(least + span / 2, abs=span / 15)


@pytest.mark.parametrize("kind", GROWING)
def test_jitter_is_full_by_default(kind):
    assert kind() == kind(0.1, 10, jitter="full")


def test_decorrelated_is_bounded_by_three_times_the_previous_delay():
    delays = first(1000, Decorrelated(1, 20))
    ratios = [b / a for a, b in itertools.pairwise(delays)]
    assert 2.9 < max(ratios) <= 3
    assert 1 <= min(delays) < 1.1
    assert 19 < max(delays) < 20, "spread below the cap, not piled up on it"
    assert 2.9 < max(draws(Decorrelated(1, 20), 0)) <= 3
    assert Decorrelated() == Decorrelated(0.1, 10)


@pytest.mark.parametrize("kind", [*GROWING, Decorrelated])
def test_no_attempt_number_overflows(kind):
    assert all(0 <= delay <= 5 for delay in first(1600, kind(1, 5)))
    assert delay_range(kind(1, 5), 10**400)[1] == 5
    assert delay_range(kind(0, 5), 10**400) == (0, 0)


@pytest.mark.parametrize("kind", ALL)
def test_rng_makes_the_delays_repeatable(kind):
    jitter = {"jitter": "full"} if kind is Constant else {}
    one, same, other = (first(5, kind(1, rng=random.Random(n), **jitter)) for n in (1, 1, 2))
    assert one == same != other


def test_seeding_the_random_module_does_not_put_workers_in_step():
    state, runs = random.getstate(), []
    for _ in range(2):
        random.seed(1)
        runs.append(first(3, Exponential()))
    random.setstate(state)
    assert runs[0] != runs[1]


@pytest.mark.parametrize("kind", ALL)
def test_schedules_are_values(kind):
    schedule = kind(1)
    assert schedule == kind(timedelta(seconds=1), rng=random.Random()) != kind(2)
    assert {schedule, kind(1.0), pickle.loads(pickle.dumps(schedule))} == {schedule}
    assert eval(repr(schedule)) == schedule
    assert [other for other in ALL if other(1) == schedule] == [kind]
    assert schedule != 1
    with pytest.raises(AttributeError, match="immutable"):
        schedule.max_delay = 3
    with pytest.raises(AttributeError, match="immutable"):
        del schedule.rng


@pytest.mark.parametrize(
    ("backoff", "expected"),
    [
        ([1, timedelta(seconds=2)], [1, 2, 2, 2]),
        (range(1, 4), [1, 2, 3, 3]),
        (5, [5, 5]),
        (Linear(1, jitter="none"), [1, 2, 3, 4]),
    ],
)
def test_a_guard_repeats_the_last_value_of_its_schedule(backoff, expected):
    ladder = Ladder("open_for", backoff)
    assert [ladder.climb() for _ in expected] == expected


def test_a_guard_follows_and_restarts_a_decorrelated_schedule():
    ladder = Ladder("open_for", Decorrelated(1, 100))
    for _ in range(10):
        assert ladder.climb() <= 3
        assert max(ladder.climb() for _ in range(50)) > 3
        ladder.rung = 0
