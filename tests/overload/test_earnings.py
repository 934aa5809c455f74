"""The books of a retry budget on default settings, with no clock."""

import pytest

from bide._run.ledger import DEFERRED, FREE, SUCCESS_EARNS, Earnings


def retries_granted(ledger, now, started_at, attempt=1):
    return sum(ledger.try_spend(now, started_at, attempt) is not None for _ in range(1000))


def run_out(callers):
    ledger = Earnings()
    ledger.calls = callers
    retries_granted(ledger, 0, 0)
    return ledger


@pytest.fixture
def spent():
    """A service's ledger, whose calls have piled up since it ran out."""
    ledger = run_out(callers=10)
    ledger.calls = 100
    return ledger


def test_a_later_retry_is_deferred_until_the_callers_have_doubled():
    ledger = run_out(callers=10)
    grants = []
    for ledger.calls in (10, 21, 22, 10):
        grants.append(ledger.try_spend(1, 1, 1))
    assert grants == [DEFERRED, DEFERRED, None, None]
    assert ledger.try_spend(1, 0, 1) == FREE


@pytest.mark.parametrize(
    ("callers", "rest", "grant"), [(1, 0.01, DEFERRED), (1, 1, None), (5, 1, DEFERRED)]
)
def test_a_lone_caller_that_rests_between_calls_is_no_batch(callers, rest, grant):
    ledger = run_out(callers)
    for _ in range(callers):
        ledger.end_troubled_call(1)
    ledger.calls += 1
    assert ledger.calls >= ledger.review_at
    ledger.review(1 + rest)
    assert ledger.try_spend(2, 2, 1) == grant


def test_the_calls_under_way_when_it_runs_out_keep_their_retries(spent):
    assert [retries_granted(spent, 1, 0, attempt) for attempt in (1, 9, 10)] == [1000, 1000, 0]
    assert retries_granted(spent, 1, 0.5) == 0


def test_time_alone_earns_nothing_while_the_shortage_lasts(spent):
    assert [retries_granted(spent, now, now) for now in range(20, 200, 20)] == [0] * 9
    assert retries_granted(spent, 211, 211) == 1000


def test_the_last_of_the_balance_is_kept_for_first_retries(spent):
    spent.earned += 6
    assert [retries_granted(spent, 1, 1, attempt) for attempt in (2, 1)] == [2, 4]


def test_large_savings_fade_and_small_ones_do_not(spent):
    spent.earned += 1000
    assert spent.balance(0) == 1000
    assert spent.balance(600) == pytest.approx(25)


def test_a_long_calm_pays_for_a_short_storm_only(spent):
    spent.earned += 3600 * 100 * SUCCESS_EARNS  # an hour at 100 calls a second
    assert spent.balance(3600) == pytest.approx(25 + 20 * 100 * SUCCESS_EARNS, rel=0.01)
