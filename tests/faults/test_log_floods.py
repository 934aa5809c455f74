"""An outage or an overload leaves few lines in the log, and the ones that matter."""

import contextlib
import logging
import sqlite3

import anyio

import bide
from bide._telemetry import report

from ..core.support import Service, outcome_of


def warnings(caplog):
    return [each.getMessage() for each in caplog.records if each.levelno >= logging.WARNING]


async def test_failed_probes_are_not_warnings(caplog):
    breaker = bide.CircuitBreaker("probed", consecutive=1, open_for=1)
    for _ in range(20):
        await outcome_of(breaker(Service(OSError))())
        await anyio.sleep(1.1)
    assert warnings(caplog) == ["probed: circuit open for 1 s"]


async def test_rejections_leave_one_line_in_each_period(caplog):
    for _ in range(2):
        for _ in range(100):
            report.emit(bide.events.Rejected("shed", "bulkhead", None))
        await anyio.sleep(31)
    first, second = warnings(caplog)
    assert first.startswith("shed: the bulkhead refused a call")
    assert "99 similar lines" in second


def test_a_limit_of_one_is_singular(caplog):
    with caplog.at_level(logging.DEBUG, "bide"):
        bide.Bulkhead(2, name="one").set_limit(1)
    assert "admits 1 call at a time" in caplog.text


def test_an_sqlite_error_is_logged_with_its_code(caplog):
    with contextlib.closing(sqlite3.connect(":memory:")) as db, contextlib.suppress(sqlite3.Error):
        bide.retrying(on=sqlite3.Error, attempts=2, backoff=0).call_sync(db.execute, "nonsense")
    assert "OperationalError SQLITE_ERROR" in caplog.text
