"""The laws of a circuit on default settings, with no clock."""

import random
from math import inf

import pytest

from bide._guards.circuit import DEFAULT_OPEN_FOR, Circuit, Rules
from bide._guards.outage import Result
from bide._timing.backoff import Ladder
from bide.events import LimitChanged

SUCCESS, FAILURE, TIMEOUT = Result.SUCCESS, Result.FAILURE, Result.TIMEOUT


class Driver:
    """A circuit that has seen `calls` successes of `latency` seconds, one after another."""

    def __init__(self, calls=50, latency=0.02, **rules):
        self.circuit = Circuit(Rules(**rules), Ladder("open_for", DEFAULT_OPEN_FOR))
        self.now, self.latency = 0.0, latency
        for _ in range(calls):
            self.call(SUCCESS)

    @property
    def is_closed(self):
        self.circuit.delay(self.now)
        return self.circuit.state == "closed"

    def begin(self, calls=1):
        return [self.circuit.admit(self.now) for _ in range(calls)]

    def end(self, permits, result, after=None, is_retry=False):
        self.now += self.latency if after is None else after
        for permit in permits:
            self.circuit.record(self.now, permit, result, is_retry=is_retry)

    def call(self, result, after=None, is_retry=False):
        self.now += self.circuit.delay(self.now)
        self.end(self.begin(), result, after, is_retry)

    def failures_to_open(self, result=FAILURE, after=None, is_retry=False):
        for count in range(1, 1000):
            self.call(result, after, is_retry)
            if not self.is_closed:
                return count
        return inf

    def outage(self, result=FAILURE, after=None):
        self.failures_to_open(result, after)
        self.call(result, after)
        self.call(SUCCESS)

    def round_trips(self, rounds, latency_of):
        """Keep the circuit's limit filled, and return how many calls each round trip had."""
        flying, sizes = self.fill(), []
        for _ in range(rounds):
            sizes.append(len(flying))
            self.now += latency_of(len(flying))
            answered, flying = flying, []
            for permit in answered:
                self.circuit.record(self.now, permit, SUCCESS)
                flying += self.fill()
        self.end(flying, Result.NOTHING)
        return sizes

    def fill(self):
        permits = []
        while self.circuit.in_flight < 500 and not self.circuit.delay(self.now):
            permits += self.begin()
        return permits


@pytest.mark.parametrize(
    ("result", "is_retry", "failures"),
    [
        (FAILURE, False, 10),
        (FAILURE, True, inf),
        (TIMEOUT, False, 3),
        (Result.REQUEST_FAILURE, False, 60),
        (Result.REQUEST_FAILURE, True, inf),
    ],
)
def test_the_run_that_opens_it(result, is_retry, failures):
    assert Driver().failures_to_open(result, is_retry=is_retry) == failures


@pytest.mark.parametrize("share", [0.2, 0.5, 0.7, 0.9])
def test_a_steady_failure_rate_does_not_open_it_and_an_outage_still_does(share):
    driver, rng = Driver(), random.Random(1)
    for count in range(5000):
        driver.call(FAILURE if rng.random() < share else SUCCESS)
        assert driver.is_closed or count < 1000
    assert driver.failures_to_open() < 20 / (1 - share)


def test_failures_from_long_ago_are_forgotten():
    driver = Driver()
    driver.end(driver.begin(9), FAILURE)
    driver.now += 31
    assert driver.failures_to_open() == 10


def test_slow_timeouts_in_a_row_are_not_forgotten():
    assert Driver().failures_to_open(TIMEOUT, after=120) == 3


def test_successes_from_before_an_outage_do_not_hide_it():
    driver = Driver()
    earlier = driver.begin(20)
    while driver.is_closed:
        driver.end(driver.begin(3), FAILURE)
        driver.end([earlier.pop()], SUCCESS)
    assert len(earlier) == 15


def test_calls_that_hang_among_successes_do_not_open_it():
    driver = Driver()
    hung, served = driver.begin(20), driver.begin()
    driver.end(served, SUCCESS)
    driver.end(hung, TIMEOUT, after=1)
    assert driver.is_closed


@pytest.mark.parametrize(
    ("settings", "calls", "seconds", "is_closed"),
    [
        ({}, 5, 1.3, False),
        ({}, 5, 1.2, True),
        ({}, 4, 99, True),
        ({"latency": 3}, 5, 14, True),
        ({"latency": 3}, 5, 16, False),
        ({"calls": 0}, 50, 99, True),
        ({"consecutive": 10}, 50, 99, True),
    ],
    ids=str,
)
def test_silence(settings, calls, seconds, is_closed):
    driver = Driver(**settings)
    driver.begin(calls)
    driver.now += seconds
    assert driver.is_closed == is_closed


@pytest.mark.parametrize(("abandoned_after", "is_closed"), [(0.01, True), (3, False)])
def test_abandoned_calls_are_silence_only_if_they_were_overdue(abandoned_after, is_closed):
    driver = Driver()
    driver.end(driver.begin(10), Result.NOTHING, abandoned_after)
    driver.now += 5
    assert driver.is_closed == is_closed


def test_quick_refusals_do_not_make_slow_calls_overdue():
    driver = Driver(latency=10)
    for _ in range(500):
        driver.call(Result.REFUSAL, after=0.01)
    driver.begin(10)
    driver.now += 20
    assert driver.is_closed


@pytest.mark.parametrize(("cut_after", "failures"), [(0.4, inf), (0.6, 3)])
def test_a_deadline_counts_only_against_a_call_that_ran_far_longer_than_usual(cut_after, failures):
    assert Driver(latency=0.1).failures_to_open(Result.CUT_SHORT, cut_after) == failures


@pytest.mark.parametrize("fixed", [False, True])
def test_a_late_success_from_amid_the_failures_closes_it_at_once(fixed):
    driver = Driver(fixed_open_time=fixed)
    earlier, first, amid = driver.begin(), driver.begin(), driver.begin()
    driver.end(first + driver.begin(9), FAILURE)
    driver.end(earlier, SUCCESS, after=0)
    assert not driver.is_closed
    driver.end(amid, SUCCESS, after=0)
    assert (driver.is_closed, driver.circuit.limit) == (not fixed, inf)


def test_a_probe_that_hangs_is_followed_by_another():
    driver = Driver()
    driver.failures_to_open()
    driver.now += 1
    hung = driver.begin()
    assert (driver.circuit.delay(driver.now), driver.circuit.recheck_in(driver.now)) == (
        inf,
        pytest.approx(1.8),
    )
    driver.now += 2
    assert driver.circuit.delay(driver.now) == 0
    following = driver.begin()
    driver.end(hung, TIMEOUT)
    driver.end(following, SUCCESS)
    assert driver.is_closed


def test_a_slow_probe_that_outlasts_quick_failures_closes_it():
    driver = Driver(latency=20)
    driver.failures_to_open(after=0.01)
    driver.now += 2
    driver.begin()
    assert not driver.is_closed
    driver.now += 0.5
    assert driver.is_closed


def test_a_quiet_client_probes_less_often_than_it_calls():
    driver = Driver()
    for _ in range(20):
        driver.now += 4
        driver.call(SUCCESS)
    driver.failures_to_open(TIMEOUT, after=4)
    assert driver.circuit.delay(driver.now) == pytest.approx(12, rel=0.02)


def test_an_outage_ages_only_while_somebody_probes():
    driver = Driver()
    driver.failures_to_open()
    opened_at = driver.now
    for _ in range(50):
        driver.call(FAILURE)
    assert driver.circuit.outage_age(driver.now) == pytest.approx(driver.now - opened_at)
    driver.now += 3600
    driver.begin()
    assert driver.circuit.outage_age(driver.now) == 0


def test_after_an_outage_the_limit_doubles_and_is_then_lifted():
    driver = Driver()
    driver.outage()
    assert driver.round_trips(5, lambda calls: 0.02) == [1, 2, 4, 8, 16]
    driver.now += 6
    assert len(driver.fill()) == 500
    limits = [each.new for each in driver.circuit.changes if isinstance(each, LimitChanged)]
    assert limits == [1, inf]


def test_a_hiccup_needs_no_ramp():
    driver = Driver()
    driver.failures_to_open()
    driver.call(SUCCESS)
    assert (driver.is_closed, driver.circuit.limit) == (True, inf)


def test_a_slow_dependency_starts_near_its_old_concurrency():
    driver = Driver(calls=0, latency=20)
    driver.end(driver.begin(100), SUCCESS)
    driver.outage()
    assert 70 <= driver.circuit.limit <= 100


def test_the_limit_stops_where_a_queue_would_cause_timeouts():
    driver = Driver()
    driver.outage(TIMEOUT, after=1)
    rounds = driver.round_trips(30, lambda calls: calls / 50)
    assert all(5 <= calls <= 25 for calls in rounds[5:])


def test_the_limit_grows_back_if_the_dependency_is_slower_whatever_the_load():
    driver = Driver()
    driver.outage(TIMEOUT, after=1)
    assert driver.round_trips(8, lambda calls: 0.8)[-1] >= 100


@pytest.mark.parametrize(("latency", "limit"), [(0.9, 10), (0.02, inf)])
def test_a_timeout_starts_a_ramp_only_if_successes_have_become_slow(latency, limit):
    driver = Driver()
    hung = driver.begin()
    driver.end(driver.begin(20), SUCCESS, after=latency)
    driver.begin(39)
    driver.end(hung, TIMEOUT, after=1 - latency)
    assert driver.circuit.limit == limit


def test_calls_that_never_end_do_not_hold_the_limit_for_ever():
    driver = Driver()
    driver.outage()
    while driver.is_closed:
        assert driver.circuit.in_flight < 10
        if driver.circuit.delay(driver.now):
            driver.now += driver.circuit.recheck_in(driver.now)
        else:
            driver.begin()


def test_probes_that_hang_hold_few_threads():
    driver, began = Driver(), []
    driver.failures_to_open(TIMEOUT, after=0.5)
    while driver.now < 200:
        circuit = driver.circuit
        driver.now += min(circuit.delay(driver.now), circuit.recheck_in(driver.now))
        if not circuit.delay(driver.now):
            driver.begin()[0].is_blocking = True
            began.append(driver.now)
    assert len(began) <= 12
    assert began[-1] - began[-2] == pytest.approx(30)


@pytest.mark.parametrize(("result", "calls"), [(FAILURE, 4), (TIMEOUT, 2)])
def test_a_few_bad_requests_and_their_retries_are_no_outage(result, calls):
    driver = Driver()
    for call in range(1, calls + 1):
        assert driver.is_closed
        for attempt in range(5 if call < calls else 4):
            driver.call(result, after=0.1, is_retry=attempt > 0)
    assert not driver.is_closed


def test_one_hanging_request_is_an_outage_only_for_a_client_that_has_no_others():
    driver = Driver()
    for _ in range(20):
        driver.now += 5
        driver.call(SUCCESS)
    driver.call(TIMEOUT, after=1)
    assert driver.failures_to_open(TIMEOUT, after=1, is_retry=True) == 2


@pytest.mark.parametrize("is_retry", [False, True])
def test_retries_that_get_a_500_hold_it_open_for_seconds_only(is_retry):
    driver = Driver()
    driver.failures_to_open(Result.REQUEST_FAILURE)
    opened_at = driver.now
    while not driver.is_closed and driver.now < 100:
        driver.call(Result.REQUEST_FAILURE, is_retry=is_retry)
    assert driver.is_closed == is_retry == (8 < driver.now - opened_at < 11)
