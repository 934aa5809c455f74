"""Schedules stay within their bounds for any valid arguments."""

import sys
from fractions import Fraction
from itertools import islice, pairwise
from random import Random

from hypothesis import given
from hypothesis import strategies as st

import bide

from .support import seeded

seconds = st.floats(0, 1e308)
ranges = st.tuples(seconds, seconds).map(sorted)
jitters = st.sampled_from(["full", "equal", "none"]) | st.floats(0, 1)
rngs = st.integers(0, 1000).map(Random)
STEPS = 1100  # 2.0 ** 1024 overflows


def assert_follows(schedule, ideals, cap, jitter):
    """`ideals` are exact, so that the test itself cannot overflow."""
    spread = {"full": 1, "equal": 0.5, "none": 0}.get(jitter, jitter)
    value = None
    for delay in islice(schedule, STEPS):
        if value != cap:
            value = float(min(next(ideals, value), cap))
        slack = value * 1e-9 + 1e-300
        assert 0 <= delay <= cap
        assert (1 - spread) * value - slack <= delay <= value + slack


@seeded
@given(ranges, st.sampled_from([1, 1.5, 2, 10, 1e300]), jitters, rngs)
def test_exponential(limits, factor, jitter, rng):
    base, cap = limits

    def ideals():
        power = Fraction(1)
        while power <= sys.float_info.max:
            yield Fraction(base) * power
            power *= Fraction(factor)
        yield cap if base else 0  # a power beyond any float goes straight to the cap

    schedule = bide.Exponential(base, cap, factor=factor, jitter=jitter, rng=rng)
    assert_follows(schedule, ideals(), cap, jitter)


@seeded
@given(ranges, seconds, jitters, rngs)
def test_linear(limits, step, jitter, rng):
    base, cap = limits
    ideals = (base + step * n for n in range(STEPS))
    assert_follows(bide.Linear(base, cap, step=step, jitter=jitter, rng=rng), ideals, cap, jitter)


@seeded
@given(ranges, jitters, rngs)
def test_fibonacci(limits, jitter, rng):
    base, cap = limits

    def ideals():
        current = following = base
        while True:
            yield current
            current, following = following, current + following

    assert_follows(bide.Fibonacci(base, cap, jitter=jitter, rng=rng), ideals(), cap, jitter)


@seeded
@given(seconds, jitters, rngs)
def test_constant(delay, jitter, rng):
    assert_follows(bide.Constant(delay, jitter=jitter, rng=rng), iter([delay]), delay, jitter)


@seeded
@given(ranges, rngs)
def test_decorrelated(limits, rng):
    base, cap = limits
    for previous, delay in pairwise([base, *islice(bide.Decorrelated(base, cap, rng=rng), STEPS)]):
        assert base <= delay <= min(cap, 3 * previous)
