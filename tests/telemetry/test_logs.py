import contextlib
import logging
import subprocess
import sys

import pytest

import bide
from bide.testing import instant

from ..core.support import http_error


@pytest.fixture(autouse=True)
def clock(caplog):
    caplog.set_level(logging.INFO, "bide")
    with instant() as clock:
        yield clock


def fail(secret):
    raise ConnectionError(f"token={secret}")


def lines(caplog):
    return [(record.levelname, record.getMessage()) for record in caplog.records]


def test_retries_and_giving_up_are_warnings_without_secrets(caplog):
    with pytest.raises(ConnectionError):
        bide.retrying(on=OSError, attempts=2, backoff=1.5, name="api").call_sync(fail, "hunter2")
    assert lines(caplog) == [
        ("WARNING", "api: attempt 1 failed with ConnectionError; retrying in 1.5 s"),
        ("WARNING", "api: gave up on ConnectionError after attempt 2 (attempts)"),
    ]
    assert {key: value for key, value in vars(caplog.records[0]).items() if "bide" in key} == {
        "bide_name": "api",
        "bide_attempt": 1,
        "bide_delay": 1.5,
        "bide_cause": "backoff",
        "bide_error_type": "ConnectionError",
    }
    assert "hunter2" not in repr([vars(record) for record in caplog.records])


def test_success_after_a_retry_is_info(caplog):
    for attempt in bide.retrying(on=OSError):
        with attempt:
            if attempt.number == 1:
                raise OSError
    assert lines(caplog)[-1] == ("INFO", "unnamed: succeeded at attempt 2")


def test_a_flood_of_rejections_leaves_only_the_opening_and_the_recovery(caplog, clock):
    breaker = bide.CircuitBreaker("db", consecutive=1, open_for=600)
    policy = bide.retrying(on=(), breaker=breaker)
    for _ in range(100):
        with contextlib.suppress(ConnectionError, bide.CircuitOpenError):
            policy.call_sync(fail, "")
    clock.jump(600)
    policy.call_sync(int)
    breaker.force_open()
    assert lines(caplog) == [
        ("WARNING", "db: circuit open for 600 s"),
        ("INFO", "db: circuit closed"),
        ("WARNING", "db: circuit forced open"),
    ]


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("a\r\nERROR b", r"a\r\nERROR b"),
        ("a\u2028\x85\x1b[2J\ud800", r"a\u2028\x85\x1b[2J\ud800"),
        ('100%s %(x)d {0} it\'s "café"', '100%s %(x)d {0} it\'s "café"'),
    ],
)
def test_a_name_stays_text(caplog, name, shown):
    bide.CircuitBreaker(name).force_open()
    assert lines(caplog) == [("WARNING", f"{shown}: circuit forced open")]


def test_nothing_is_printed_unless_logging_is_configured():
    script = "import bide; bide.CircuitBreaker().force_open()"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=60)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def raise_(error):
    raise error


def test_a_line_has_the_status(caplog):
    with pytest.raises(OSError):
        bide.retrying(on=OSError, attempts=1, name="api").call_sync(raise_, http_error(502))
    assert lines(caplog) == [("WARNING", "api: gave up on OSError 502 after attempt 1 (attempts)")]
    assert caplog.records[0].bide_code == "502"


def test_an_outage_does_not_flood_the_log(caplog, clock):
    policy = bide.retrying(on=OSError, backoff=0, name="api")

    def call(status):
        with contextlib.suppress(OSError):
            policy.call_sync(raise_, http_error(status))

    for _ in range(500):
        call(502)
    assert len(lines(caplog)) == 20
    call(503)
    assert len(lines(caplog)) == 25, "another kind of failure still shows"
    clock.jump(30)
    call(502)
    assert lines(caplog)[25][1].endswith("(1990 similar lines were left out)")
