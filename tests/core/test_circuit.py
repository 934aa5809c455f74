"""The breaker's state machine, with no clock."""

from math import inf

import pytest

from bide._guards.circuit import _HEALTHY_SPELL, Circuit, Rules
from bide._guards.outage import Result
from bide._timing.backoff import Ladder
from bide._timing.rolling import RollingSum

RULES = Rules(
    consecutive=inf,
    failure_rate=inf,
    window_calls=10,
    window=inf,
    min_calls=1,
    slow_after=inf,
    probes=1,
    successes=1,
    probe_timeout=30,
    fixed_open_time=True,
)
RESULTS = {"x": Result.FAILURE, ".": Result.SUCCESS, "-": Result.NOTHING}
OF = {True: Result.FAILURE, False: Result.SUCCESS}


def make(open_for=(1, 2, 4), **rules):
    return Circuit(RULES._replace(**rules), Ladder("open_for", open_for))


def play(circuit, results, now=0):
    """Make a call for each of `results`: x failed, . succeeded, - showed nothing."""
    for result in results:
        assert circuit.delay(now) == 0
        circuit.record(now, circuit.admit(now), RESULTS[result])
    return circuit.state_at(now)


def tripped(**rules):
    circuit = make(consecutive=1, **rules)
    play(circuit, "x")
    return circuit


@pytest.mark.parametrize(
    ("rules", "results"),
    [
        ({"consecutive": 3}, "xx.xx.xxx"),
        ({"consecutive": 2}, "x--x"),
        ({"failure_rate": 0.5, "min_calls": 4}, "xxxx"),
        ({"failure_rate": 0.5, "min_calls": 4}, "xx-.."),
        ({"failure_rate": 0.5, "min_calls": 4}, "...x.xxx"),
        ({"failure_rate": 0.5, "window_calls": 4}, "." * 50 + "x..x"),
        ({"failure_rate": 0.5, "window_calls": 4}, "...x...x...xx"),
        ({"failure_rate": 1, "window_calls": 3, "min_calls": 3}, "xx.xxx"),
        ({"failure_rate": 0.5, "window": 60, "window_calls": 2}, "......xxxxxx"),
    ],
    ids=str,
)
def test_it_opens_at_the_last_of_these_results(rules, results):
    circuit = make(**rules)
    assert play(circuit, results[:-1]) == "closed"
    assert play(circuit, results[-1]) == "open"


def test_with_both_rules_off_it_stays_closed():
    assert play(make(), "x" * 100) == "closed"


@pytest.mark.parametrize(("gap", "state"), [(50, "open"), (61, "closed")])
def test_a_timed_window_forgets(gap, state):
    circuit = make(failure_rate=1, window=60, min_calls=3)
    play(circuit, "xx", now=100)
    assert play(circuit, "x", now=100 + gap) == state


@pytest.mark.parametrize(("took", "failed", "state"), [(2, False, "closed"), (2.1, False, "open")])
def test_a_slow_call_is_a_failure(took, failed, state):
    circuit = make(consecutive=1, slow_after=2)
    circuit.record(100, circuit.admit(50), Result.NOTHING)  # unless it was cancelled
    circuit.record(100 + took, circuit.admit(100), OF[failed])
    assert circuit.state == state


def test_a_whole_cycle():
    circuit = tripped()
    assert (circuit.state_at(0.25), circuit.delay(0.25)) == ("open", 0.75)
    assert (circuit.state_at(1), circuit.delay(1)) == ("half_open", 0)
    assert play(circuit, "-x", now=1) == "open"
    assert play(circuit, ".", now=3) == "closed"
    assert [(each.old, each.new, each.open_for) for each in circuit.changes] == [
        ("closed", "open", 1),
        ("open", "half_open", None),
        ("half_open", "open", 2),
        ("open", "half_open", None),
        ("half_open", "closed", None),
    ]
    assert circuit.period.window(3) == (0, 0)


def test_probes_at_a_time_and_successes_to_close():
    circuit = tripped(probes=2, successes=3)
    first = circuit.admit(1)
    assert circuit.delay(1) == 0
    second = circuit.admit(1)
    assert circuit.delay(1) == inf
    circuit.record(2, first, Result.SUCCESS)
    assert play(circuit, ".", now=2) == "half_open"
    circuit.record(2, second, Result.SUCCESS)
    assert circuit.state == "closed"


@pytest.mark.parametrize(("failed", "state"), [(False, "closed"), (True, "open")])
def test_a_probe_that_hangs_frees_its_place_and_still_counts(failed, state):
    circuit = tripped(probes=2)
    slow, _ = circuit.admit(1), circuit.admit(5)
    assert (circuit.delay(30), circuit.recheck_in(30)) == (inf, 1)
    assert circuit.delay(31) == 0
    circuit.admit(31)
    assert circuit.delay(31) == inf
    circuit.record(32, slow, OF[failed])
    assert circuit.state == state


@pytest.mark.parametrize("failed", [False, True])
@pytest.mark.parametrize("since", ["", "-", "."])
def test_a_stale_result_is_ignored(failed, since):
    circuit = make(consecutive=1)
    stale = circuit.admit(0)
    play(circuit, "x")
    play(circuit, since, now=1)
    before = circuit.state, circuit.reopens_at, list(circuit.changes)
    circuit.record(1, stale, OF[failed])
    assert (circuit.state, circuit.reopens_at, circuit.changes) == before


@pytest.mark.parametrize(
    ("open_for", "healthy_for", "expected"),
    [
        ((1, 2), _HEALTHY_SPELL - 1, 2),
        ((1, 2), _HEALTHY_SPELL + 1, 1),
        ((100, 200), 199, 200),
        ((100, 200), 201, 100),
    ],
)
def test_the_open_time_grows_on_a_quick_relapse(open_for, healthy_for, expected):
    circuit = tripped(open_for=open_for)
    play(circuit, ".", now=1000)
    play(circuit, "x", now=1000 + healthy_for)
    assert circuit.delay(1000 + healthy_for) == expected


def test_reset_restarts_the_open_time():
    circuit = tripped()
    circuit.reset()
    play(circuit, "x")
    assert circuit.delay(0) == 1


def test_a_rolling_sum_forgets_a_slice_at_a_time():
    recent = RollingSum(20)
    assert [recent.add(now, 1) for now in range(0, 60, 2)] == [*range(1, 11), *[10] * 20]
    assert [recent.add(now) for now in (59.9, 60, 69, 77.9, 78, 1000)] == [10, 9, 5, 1, 0, 0]
    assert [recent.add(1000, 3), recent.add(1019.9), recent.add(1020)] == [3, 3, 0]


def test_what_is_taken_back_from_a_rolling_sum_leaves_no_trace():
    recent = RollingSum(10)
    recent.add(0, 2)
    recent.take_back(5, 1)
    assert [recent.add(5), recent.add(6), recent.add(10)] == [1, 1, 0]
    recent.take_back(11, 1)
    assert recent.add(11) == 0


def test_it_is_the_latest_addition_that_is_taken_back():
    recent = RollingSum(10)
    for now in (0, 4):
        recent.add(now, 1)
    recent.take_back(6, 1)
    assert [recent.add(9), recent.add(10)] == [1, 0]
