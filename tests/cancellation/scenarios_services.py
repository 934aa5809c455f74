"""A transaction's conflicts. gRPC needs a server, so its sweep is in tests/services."""

import sqlite3

import bide
import bide.sql

from .scenarios import scenario


def conflict():
    error = sqlite3.OperationalError("database is locked")
    error.sqlite_errorname = "SQLITE_BUSY"
    return error


@scenario()
async def transaction(trial):
    policy = bide.sql.policy(backoff=1, bulkhead=bide.Bulkhead(1))

    async def use():
        async for attempt in policy:
            async with attempt:
                await trial.call(1, conflict() if attempt.number < 3 else None)

    await trial.run(use, use, use)
    assert policy.bulkhead.statistics().in_use == 0
    assert policy.breaker.statistics().consecutive_failures == 0
