"""Transactions that fight over one row, and transactions through a restart, on a real PostgreSQL.

python -m benchmarks.databases [--quick]
"""

import argparse
import asyncio
import collections
import contextlib
import functools
import logging
import sqlite3
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import bide.sql
from tests.services import drivers
from tests.services.postgres import PROGRAMS, postgres_server

from .table import print_table

NEW_COUNTER = "DROP TABLE IF EXISTS counter", "CREATE TABLE counter AS SELECT 0 AS value"
INCREMENT = "UPDATE counter SET value = value + 1"
SLOW_INCREMENT = "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE", "SELECT pg_sleep(0.005)", INCREMENT


def unprotected(function):
    return function


async def fight_over_a_row(url, protect, transactions):
    """Return the commits, the transactions begun, and the seconds that it took."""
    import asyncpg

    counts = collections.Counter()

    @protect
    async def increment():
        async with pool.acquire() as db, db.transaction(isolation="serializable"):
            counts["begun"] += 1
            value = await db.fetchval("SELECT value FROM counter")
            await asyncio.sleep(0.005)
            await db.execute("UPDATE counter SET value = $1", value + 1)

    async with asyncpg.create_pool(url, min_size=transactions, max_size=transactions) as pool:
        await pool.execute(";".join(NEW_COUNTER))
        started = time.perf_counter()
        calls = [increment() for _ in range(transactions)]
        outcomes = await asyncio.gather(*calls, return_exceptions=True)
        seconds = time.perf_counter() - started
        assert await pool.fetchval("SELECT value FROM counter") == outcomes.count(None)
    return outcomes.count(None), counts["begun"], f"{seconds:.1f}"


def library_rows(url, transactions):
    import stamina
    import tenacity

    ways = {
        "no retries": unprotected,
        "tenacity, 5 attempts, random exponential waits": tenacity.retry(
            retry=tenacity.retry_if_exception(bide.sql.conflict),
            stop=tenacity.stop_after_attempt(5),
            wait=tenacity.wait_random_exponential(0.1),
        ),
        "stamina": stamina.retry(on=bide.sql.conflict),
        "`bide.sql.policy()`": bide.sql.policy(),
    }
    for way, protect in ways.items():
        yield way, *asyncio.run(fight_over_a_row(url, protect, transactions))


def in_threads(transact, transactions, meanwhile=lambda: None):
    """Return the commits, the attempts, and the seconds that it took."""
    attempts = []

    @bide.sql.policy()
    def attempt():
        attempts.append(None)
        transact()

    started = time.perf_counter()
    with ThreadPoolExecutor(transactions) as threads:
        futures = [threads.submit(attempt) for _ in range(transactions)]
        meanwhile()
    commits = [future.exception() for future in futures].count(None)
    return commits, len(attempts), f"{time.perf_counter() - started:.1f}"


def expect_counter(url, value):
    drivers.psycopg(url, f"DO $$ BEGIN ASSERT (SELECT value FROM counter) = {value}; END $$")


def driver_rows(url, chosen, transactions):
    for driver in chosen:
        driver(url, *NEW_COUNTER)
        row = in_threads(functools.partial(driver, url, *SLOW_INCREMENT), transactions)
        expect_counter(url, row[0])
        yield driver.__name__, *row
    with tempfile.NamedTemporaryFile() as file:

        def execute(statement):
            with contextlib.closing(sqlite3.connect(file.name, timeout=0)) as db, db:
                rows = db.execute(statement).fetchall()
                time.sleep(0.005)
                return rows

        execute(NEW_COUNTER[1])
        row = in_threads(functools.partial(execute, INCREMENT), transactions)
        assert execute("SELECT value FROM counter") == [row[:1]]
        yield "sqlite3", *row


def restart_rows(postgres, chosen, transactions, seconds):
    def come_back():
        time.sleep(seconds)
        postgres.start()

    for driver in chosen:
        driver(postgres.url, *NEW_COUNTER)
        postgres.stop()
        transact = functools.partial(driver, postgres.url, INCREMENT)
        row = in_threads(transact, transactions, come_back)
        expect_counter(postgres.url, row[0])
        yield driver.__name__, *row


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    is_quick = parser.parse_args().quick
    transactions, seconds = (5, 0.2) if is_quick else (60, 3)
    chosen = drivers.DRIVERS[:1] if is_quick else drivers.DRIVERS
    if PROGRAMS is None:
        return print("PostgreSQL is not installed.")
    logging.disable()
    columns = ["", "Committed", "Attempts", "Seconds"]
    with postgres_server() as postgres:
        title = f"{transactions} transactions on one row"
        print_table(f"{title}, with asyncpg", columns, library_rows(postgres.url, transactions))
        print_table(
            f"{title}, in threads", columns, driver_rows(postgres.url, chosen, transactions)
        )
        print_table(
            f"{transactions} transactions that begin while the server is down for {seconds:g} s",
            columns,
            restart_rows(postgres, chosen, transactions, seconds),
        )


if __name__ == "__main__":
    main()
