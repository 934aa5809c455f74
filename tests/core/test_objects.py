"""Errors, reprs, `explain`, and what survives a trip to another process."""

import dataclasses
import functools
import os
import pickle
import textwrap
import threading
import time

import pytest

import bide
from bide import retrying
from bide._runtime.lock import LOCK

from .support import Service, outcome_of


def copied(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize(
    ("error", "text"),
    [
        (bide.RejectedError(), "call rejected"),
        (bide.CircuitOpenError("db", 1.2345), "'db': the circuit is open; try again in 1.23 s"),
        (bide.RateLimitedError(retry_after=2), "the rate limit is reached; try again in 2 s"),
        (bide.BulkheadFullError("db"), "'db': the bulkhead is full"),
        (bide.AttemptTimeoutError("late"), "late"),
        (bide.TotalTimeoutError("late"), "late"),
        (bide.GaveUpError([], 1), "no acceptable result in 1 attempt"),
        (bide.GaveUpError(None, 10**6), "no acceptable result in 1000000 attempts"),
        (bide.TryAgain(), ""),
        (bide.TryAgain(after=2), "after 2 s"),
    ],
)
def test_errors_read_well_and_pickle(error, text):
    copy = copied(error)
    assert isinstance(error, bide.BideError)
    assert (type(copy), vars(copy), str(copy), str(error)) == (type(error), vars(error), text, text)


async def test_an_error_that_was_given_up_on_is_still_known_in_another_process():
    error = copied(await outcome_of(retrying(on=OSError).call(Service(OSError))))
    service = Service(error)
    await outcome_of(retrying(on=OSError, retry_exhausted=False).call(service))
    assert service.calls == 1


async def test_a_copy_of_a_policy_in_use_has_its_settings_and_none_of_its_callers():
    policy = retrying(
        on=OSError,
        breaker=bide.CircuitBreaker("db"),
        limiter=[bide.TokenBucket(1, 60), bide.SlidingWindow(5, 60).take(5)],
        bulkhead=bide.Bulkhead(1, max_wait=0),
        budget=bide.RetryBudget(),
    ).replace(total_timeout=9)
    before = repr(policy)
    async for attempt in policy:
        async with attempt:
            copy = copied(policy)
    assert repr(copy) == before
    assert await copy.call(Service()) == "ok"


def test_a_copy_of_a_keyed_starts_empty():
    keyed = bide.Keyed(bide.CircuitBreaker, max_keys=3)
    keyed["a"].force_open()
    copy = copied(keyed)
    assert repr(copy) == "<Keyed by CircuitBreaker: 0 of 3 keys>"
    assert copy["a"].state == "closed"


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (bide.Constant(1), "Constant(delay=1.0, jitter='none')"),
        (bide.delays([1]), "<delays of (1.0,), at step 0>"),
        (retrying(on=OSError), "retrying(on=OSError, attempts=5)"),
        (
            retrying(on=(KeyError, functools.partial(callable)), attempts=None, name="a"),
            "retrying(on=(KeyError, callable), attempts=None, name='a')",
        ),
        (retrying(on=(), total_timeout=2), "retrying(on=(), attempts=5, total_timeout=2.0)"),
        (next(iter(retrying(on=()))), "<Attempt 1>"),
        (next(iter(retrying(on=(), name="a"))), "<Attempt 1 of 'a'>"),
        (bide.CircuitBreaker("db"), "<CircuitBreaker 'db': closed>"),
        (bide.CircuitBreaker(shadow=True), "<CircuitBreaker: closed, shadow>"),
        (bide.TokenBucket(9, 60, burst=2), "<TokenBucket: 9 per 60 s, burst 2>"),
        (bide.SlidingWindow(9, 60).take(3), "<Charge: 3 of <SlidingWindow: 9 in any 60 s>>"),
        (bide.Bulkhead(2, name="a"), "<Bulkhead 'a': 0 of 2 in use>"),
        (
            bide.RetryBudget(0.5, min_per_second=2, window=3, name="a"),
            "<RetryBudget 'a': 50% of calls plus 6 in 3 s>",
        ),
        (bide.Hedge(2, max_load=0.5), "<Hedge: 1 extra after 2 s, 50% of calls at most>"),
        (
            bide.Hedge(quantile=0.5, extra=2, max_load=1),
            "<Hedge: 2 extra after the 0.5 quantile, 100% of calls at most>",
        ),
        (bide.Keyed(bide.CircuitBreaker), "<Keyed by CircuitBreaker: 0 of 10000 keys>"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_repr(value, text):
    assert repr(value) == text


@pytest.mark.parametrize(
    "source", [bide.CircuitBreaker(), bide.TokenBucket(1), bide.Bulkhead(1), bide.RetryBudget()]
)
def test_statistics_are_frozen(source):
    with pytest.raises(dataclasses.FrozenInstanceError):
        source.statistics().waiting = 1


def test_explain_a_plain_policy():
    assert retrying(on=OSError, attempts=3).explain() == textwrap.dedent("""\
        Policy
        Retries on: OSError
        Each attempt: the call
        Wait before attempt 2: 0 to 0.1 s
        Wait before attempt 3: 0 to 0.2 s
        A server's hint lengthens a wait, if it is 120 s or less
        Worst case: 3 calls, 0.3 s of backoff, and no limit on the time (set total_timeout)""")


def test_explain_a_full_policy():
    breaker, bulkhead, budget = bide.CircuitBreaker(), bide.Bulkhead(1), bide.RetryBudget()
    one, two, hedge = bide.TokenBucket(1), bide.SlidingWindow(1, 1), bide.Hedge(extra=2)
    policy = retrying(on=(), until=bool, backoff=[3], attempt_timeout=2, max_retry_after=None)
    guards = {"breaker": breaker, "bulkhead": bulkhead, "limiter": [one, two]}
    assert policy.replace(name="a", budget=budget, hedge=hedge, **guards).explain().split("\n") == [
        "Policy 'a'",
        "Retries on: no error, and results that `until` refuses",
        f"Each attempt: breaker check {breaker} -> bulkhead {bulkhead} -> limiter {one} and {two}"
        " -> breaker permit -> timeout of 2 s -> the call",
        "Wait before attempt 2: 3 s",
        "A server's hint lengthens a wait",
        f"Retries are paid from {budget}",
        f"Slow attempts are copied by {hedge}",
        "Worst case: 6 calls in 7 s, plus hints and queueing",
    ]


@pytest.mark.parametrize(
    ("settings", "ending"),
    [
        ({"attempts": 1, "total_timeout": 5}, "the call\nWorst case: 1 call in 5 s"),
        ({"total_timeout": 5, "attempt_timeout": 1}, "Worst case: 5 calls in 5 s"),
        ({"total_timeout": 60, "attempt_timeout": 1}, "in 60 s (9 s without hints and queueing)"),
        ({"attempts": None}, "any number of calls, and no limit on the time (set total_timeout)"),
        ({"attempts": None, "backoff": 0, "total_timeout": 5}, "any number of calls in 5 s"),
        ({"attempts": 20_001, "attempt_timeout": 1}, "in 40001 s, plus hints and queueing"),
        (
            {
                "attempts": None,
                "backoff": [1] * 10 + [7, 3],
                "retry_after": None,
                "total_timeout": 5,
            },
            "attempt 11: 1 s\nLater waits: up to 7 s\nWorst case: 13 calls in 5 s",
        ),
        (
            {
                "attempts": 3,
                "backoff": bide.Decorrelated(1, 99),
                "retry_after": None,
                "total_timeout": 5,
            },
            "1 to 3 s\nWait before attempt 3: 1 to 9 s\nWorst case: 3 calls in 5 s",
        ),
    ],
)
def test_explain_the_worst_case(settings, ending):
    assert retrying(on=(), backoff=1).replace(**settings).explain().endswith(ending)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.* may lead to deadlocks:DeprecationWarning")
def test_a_fork_does_not_inherit_the_lock_from_another_thread():
    locked = threading.Event()

    def hold():
        with LOCK:
            locked.set()
            time.sleep(0.05)

    (thread := threading.Thread(target=hold)).start()
    locked.wait()
    if not (pid := os.fork()):
        os._exit(0 if LOCK.acquire(blocking=False) else 1)
    thread.join()
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 0
