"""A schedule's floor."""

import itertools
import pickle
from datetime import timedelta

import pytest

import bide
from bide import Constant, Decorrelated, Exponential, Fibonacci, Linear
from bide._timing.backoff import Ladder, delay_range

GROWING = [Exponential, Linear, Fibonacci]


@pytest.mark.parametrize(
    ("schedule", "ranges"),
    [
        (Exponential(1, 10, min_delay=3, jitter="none"), [(3, 3), (3, 3), (4, 4), (8, 8)]),
        (Exponential(1, 10, min_delay=3), [(3, 6), (3, 6), (3, 6), (3, 8), (3, 10)]),
        (Exponential(2, 10, min_delay=2, jitter="equal"), [(2, 3), (2, 4), (4, 8), (5, 10)]),
        (Exponential(1, 5, min_delay=4), [(4, 5), (4, 5)]),
        (Linear(0, 9, min_delay=2, step=3), [(2, 4), (2, 4), (2, 6), (2, 9)]),
        (Fibonacci(1, min_delay=1), [(1, 2), (1, 2), (1, 2), (1, 3), (1, 5)]),
        (Constant(5, min_delay=3, jitter="full"), [(3, 5), (3, 5)]),
        (Constant(5, min_delay=3), [(5, 5)]),
        (Decorrelated(0, 10, min_delay=2), [(2, 6), (2, 10)]),
        (Decorrelated(3, 10, min_delay=2), [(3, 9), (3, 10)]),
    ],
    ids=repr,
)
def test_delays_fill_their_range_and_do_not_pile_up_on_the_floor(schedule, ranges):
    runs = [itertools.islice(schedule, len(ranges)) for _ in range(300)]
    for n, delays in enumerate(zip(*runs, strict=True)):
        least, most = ranges[n]
        assert delay_range(schedule, n) == (least, most)
        edge = (most - least) / 10
        assert least <= min(delays) <= least + edge
        assert most - edge <= max(delays) <= most
        assert len(set(delays)) == (1 if least == most else len(runs))


@pytest.mark.parametrize("kind", [*GROWING, Decorrelated])
def test_the_floor_holds_where_the_formula_overflows(kind):
    assert delay_range(kind(1, 5, min_delay=2), 10**400) == (2, 5)
    assert delay_range(kind(0, 5, min_delay=2), 10**400) == (2, 5 if kind is Decorrelated else 4)


@pytest.mark.parametrize("kind", [*GROWING, Constant, Decorrelated])
def test_the_floor_is_part_of_the_value(kind):
    schedule = kind(2, min_delay=timedelta(seconds=1))
    assert schedule == eval(repr(schedule)) == pickle.loads(pickle.dumps(schedule))
    assert schedule != kind(2) == kind(2, min_delay=0)
    assert (schedule.min_delay, kind(2).min_delay) == (1, 0)


@pytest.mark.parametrize("kind", [*GROWING, Constant, Decorrelated])
@pytest.mark.parametrize(("floor", "error"), [(11, ValueError), (-1, ValueError), ("1", TypeError)])
def test_a_bad_floor_is_named(kind, floor, error):
    with pytest.raises(error, match="min_delay"):
        kind(2, min_delay=floor)


def test_guards_and_explanations_know_the_floor():
    schedule = Exponential(min_delay=4)
    assert 4 <= Ladder("open_for", schedule).climb() <= 8
    assert "4 to 8 s" in bide.retrying(on=OSError, backoff=schedule).explain()
