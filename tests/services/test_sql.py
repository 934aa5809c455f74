"""`bide.sql` against a real PostgreSQL, through each driver, and against sqlite3."""

import asyncio
import contextlib
import smtplib
import sqlite3
import threading
import urllib.error

import pytest

import bide
import bide.sql
from bide._timing.hints import code_of
from bide.testing import instant

from ..redis.server import free_port
from . import drivers
from .postgres import Proxy, url_of

every_driver = pytest.mark.parametrize("transact", drivers.DRIVERS)
INSERT = "INSERT INTO orders VALUES (1)"


def raising(state):
    return f"DO $$ BEGIN RAISE SQLSTATE '{state}'; END $$"


def run(policy, *functions):
    """Make each attempt with the next of `functions`. Return the attempts, and the last error."""
    calls = []

    def attempt():
        calls.append(None)
        functions[min(len(calls), len(functions)) - 1]()

    try:
        with instant():
            policy.call_sync(attempt)
    except Exception as error:
        return len(calls), error
    return len(calls), None


@every_driver
def test_conflicts_are_retried_and_a_mistake_is_not(postgres, orders, transact):
    policy = bide.sql.policy()
    steps = [raising("40001"), raising("40P01"), raising("55P03"), raising("23505")]
    calls, error = run(policy, *[lambda s=s: transact(postgres.url, INSERT, s) for s in steps])
    assert (calls, code_of(error), orders()) == (4, "23505", 0)
    assert not bide.sql.conflict(error)
    assert not bide.sql.outage(error)
    assert policy.breaker.statistics().consecutive_failures == 0


@every_driver
def test_a_connection_that_fails_to_open_is_retried(postgres, orders, transact):
    with Proxy(postgres.port, b"server_version\0") as cut_at_login:
        urls = [url_of(free_port()), cut_at_login.url, postgres.url]
        outcome = run(bide.sql.policy(), *[lambda url=url: transact(url, INSERT) for url in urls])
    assert (outcome, orders()) == ((3, None), 1)


@every_driver
def test_a_refused_login_is_permanent(postgres, transact):
    calls, error = run(bide.sql.policy(), lambda: transact(url_of(postgres.port, "stranger")))
    assert calls == 1
    assert "stranger" in str(error)


@every_driver
def test_a_commit_whose_reply_is_cut_is_not_repeated(postgres, orders, transact):
    with Proxy(postgres.port, b"COMMIT\0") as proxy:
        calls, error = run(bide.sql.policy(), lambda: transact(proxy.url, INSERT))
    assert (calls, orders()) == (1, 1)
    assert bide.sql.outage(error)


@every_driver
def test_nor_if_the_server_then_stays_away(postgres, orders, transact):
    with Proxy(postgres.port, b"COMMIT\0", then="refuse") as proxy:
        calls, error = run(bide.sql.policy(), lambda: transact(proxy.url, INSERT))
    assert (calls, orders()) == (1, 1)
    assert bide.sql.outage(error)


@every_driver
def test_a_lost_connection_is_retried_if_the_transaction_is_idempotent(postgres, orders, transact):
    with Proxy(postgres.port, b"INSERT 0 1") as proxy:
        outcome = run(bide.sql.policy(idempotent=True), lambda: transact(proxy.url, INSERT))
    assert (outcome, orders()) == ((2, None), 1)


@pytest.mark.parametrize("connect", drivers.ASYNC_CONNECTIONS)
@pytest.mark.parametrize(
    "settings",
    [
        {"attempt_timeout": 0.1},
        {"attempt_timeout": 0.1, "on": Exception},
        {"total_timeout": 0.1, "hedge": bide.Hedge(0.01, max_load=1)},
    ],
    ids=" ".join,
)
def test_a_commit_whose_reply_is_late_is_not_repeated(postgres, orders, connect, settings):
    calls = []

    async def main(proxy):
        async with connect(proxy.url) as commit:
            call = asyncio.ensure_future(policy.call(lambda: calls.append(None) or commit(INSERT)))
            while not (calls or call.done()):
                await asyncio.sleep(0)
            # A cancelled driver waits for the server to finish, so the reply must come in the end.
            await asyncio.wait([call], timeout=0.15)
            proxy.resume()
            with pytest.raises(TimeoutError):
                await call

    policy = bide.sql.policy().replace(backoff=0, **settings)
    with Proxy(postgres.port, b"COMMIT\0", then="stall") as proxy:
        asyncio.run(main(proxy))
    assert len(calls) == 1
    assert orders() <= 1


def test_a_refused_connection_to_something_else_repeats_no_commit(postgres, orders):
    def order_then_mail():
        drivers.psycopg(postgres.url, INSERT)
        smtplib.SMTP("127.0.0.1", free_port(), "localhost")

    calls, error = run(bide.sql.policy(), order_then_mail)
    assert (calls, type(error), orders()) == (1, ConnectionRefusedError, 1)


def test_nor_does_another_services_throttling():
    def order_then_notify():
        raise urllib.error.HTTPError("http://127.0.0.1", 429, "Slow down", {}, None)

    calls, error = run(bide.sql.policy(), order_then_notify)
    error.close()
    assert calls == 1


def test_a_restart_is_ridden_out(postgres, orders):
    sqlalchemy = pytest.importorskip("sqlalchemy")
    engine = sqlalchemy.create_engine(postgres.url.replace(":", "+psycopg:", 1), pool_pre_ping=True)

    def transact():
        with engine.begin() as db:
            db.exec_driver_sql(INSERT)

    def come_back(event):
        if clock.skipped >= 5:
            postgres.start()

    transact()
    postgres.stop()
    try:
        with instant() as clock:
            bide.sql.policy(before_retry=come_back).call_sync(transact)
    finally:
        postgres.start()
        engine.dispose()
    assert orders() == 2


def test_a_connection_that_died_while_idle_fails_at_begin_and_is_replaced(postgres, orders):
    psycopg = pytest.importorskip("psycopg")
    with contextlib.closing(psycopg.connect(postgres.url)) as stale:
        drivers.psycopg(
            postgres.url, f"SELECT pg_terminate_backend({stale.info.backend_pid}, 9000)"
        )

        def on_the_stale_one():
            with stale.transaction():
                stale.execute(INSERT)

        outcome = run(
            bide.sql.policy(), on_the_stale_one, lambda: drivers.psycopg(postgres.url, INSERT)
        )
    assert (outcome, orders()) == ((2, None), 1)


def test_asyncpg_used_between_the_servers_last_error_and_its_hanging_up():
    error = pytest.importorskip("asyncpg").InternalClientError
    assert bide.sql.outage(error("cannot switch to state 15; another operation (2) is in progress"))
    assert not bide.sql.outage(
        error("cannot switch to state 15; another operation (15) is in progress")
    )


def test_every_transaction_on_a_hot_row_succeeds(postgres):
    pytest.importorskip("asyncpg")
    from benchmarks.databases import fight_over_a_row

    committed, begun, _ = asyncio.run(fight_over_a_row(postgres.url, bide.sql.policy(), 60))
    assert committed == 60
    assert begun > 60


def test_a_given_number_of_attempts_is_a_hard_cap(postgres):
    calls, error = run(
        bide.sql.policy(attempts=2), lambda: drivers.psycopg(postgres.url, raising("40001"))
    )
    assert calls == 2
    assert bide.sql.conflict(error)


def test_sqlite_writers_all_succeed_and_a_missing_table_is_permanent(tmp_path):
    policy = bide.sql.policy()

    def execute(statement):
        with contextlib.closing(sqlite3.connect(tmp_path / "db", timeout=0)) as db, db:
            db.execute("PRAGMA synchronous = OFF")
            return db.execute(statement).fetchall()

    assert run(policy, lambda: execute(INSERT))[0] == 1
    execute("CREATE TABLE orders (id int)")
    with contextlib.closing(sqlite3.connect(tmp_path / "db")) as other:
        other.execute(INSERT)
        steps = [lambda: execute(INSERT)] * 10 + [lambda: (other.commit(), execute(INSERT))]
        assert run(policy, *steps) == (11, None)

    writers = [threading.Thread(target=policy(execute), args=(INSERT,)) for _ in range(8)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert execute("SELECT count(*) FROM orders") == [(10,)]


@pytest.mark.parametrize(
    ("name", "is_conflict", "is_outage", "is_retried"),
    [
        ("ER.LOCK_DEADLOCK", True, False, True),
        ("ER.LOCK_WAIT_TIMEOUT", True, False, True),
        ("ER.CON_COUNT_ERROR", False, True, True),
        ("CR.CR_CONN_HOST_ERROR", False, True, True),
        ("CR.CR_SERVER_LOST", False, True, False),
        ("CR.CR_SERVER_GONE_ERROR", False, True, False),
        ("ER.ACCESS_DENIED_ERROR", False, False, False),
    ],
)
def test_mysqls_codes(name, is_conflict, is_outage, is_retried):
    pymysql = pytest.importorskip("pymysql")
    group, constant = name.split(".")
    error = pymysql.OperationalError(getattr(getattr(pymysql.constants, group), constant), "")

    def fail():
        raise error

    assert (bide.sql.conflict(error), bide.sql.outage(error)) == (is_conflict, is_outage)
    assert run(bide.sql.policy(), fail, lambda: None)[0] == 1 + is_retried


def test_idempotent_is_a_bool():
    with pytest.raises(TypeError, match="idempotent"):
        bide.sql.policy(idempotent="no")
