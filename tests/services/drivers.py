"""One transaction through each database driver, on a connection of its own."""

import asyncio
import contextlib
from urllib.parse import urlsplit

import pytest


def asyncpg(url, *statements):
    driver = pytest.importorskip("asyncpg")

    async def transact():
        connection = await driver.connect(url)
        try:
            async with connection.transaction():
                for statement in statements:
                    await connection.execute(statement)
        finally:
            await connection.close()

    asyncio.run(transact())


def psycopg(url, *statements):
    with contextlib.closing(pytest.importorskip("psycopg").connect(url)) as db, db.transaction():
        for statement in statements:
            db.execute(statement)


def sqlalchemy(url, *statements):
    library = pytest.importorskip("sqlalchemy")
    engine = library.create_engine(url.replace(":", "+psycopg:", 1), poolclass=library.NullPool)
    with engine.begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)


def _async_engine(url, **options):
    library = pytest.importorskip("sqlalchemy.ext.asyncio")
    address = url.replace(":", "+asyncpg:", 1).replace("sslmode", "ssl")
    return library.create_async_engine(address, **options)


def sqlalchemy_asyncpg(url, *statements):
    engine = _async_engine(url, poolclass=pytest.importorskip("sqlalchemy").NullPool)

    async def transact():
        async with engine.begin() as connection:
            for statement in statements:
                await connection.exec_driver_sql(statement)

    asyncio.run(transact())


def django(url, *statements):
    settings = pytest.importorskip("django.conf").settings
    from django.db import connection, transaction

    if not settings.configured:
        database = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres"}
        settings.configure(
            LOGGING_CONFIG=None,
            DATABASES={"default": database | {"OPTIONS": {"sslmode": "disable"}}},
        )
        pytest.importorskip("django").setup()
    address = urlsplit(url)
    connection.settings_dict.update(HOST=address.hostname, PORT=address.port, USER=address.username)
    with contextlib.closing(connection), transaction.atomic(), connection.cursor() as cursor:
        for statement in statements:
            cursor.execute(statement)


DRIVERS = [asyncpg, psycopg, sqlalchemy, sqlalchemy_asyncpg, django]


# Each opens one connection, and gives an async function that commits a statement on it.


@contextlib.asynccontextmanager
async def open_asyncpg(url):
    db = await pytest.importorskip("asyncpg").connect(url)

    async def commit(statement):
        async with db.transaction():
            await db.execute(statement)

    yield commit
    db.terminate()


@contextlib.asynccontextmanager
async def open_psycopg(url):
    db = await pytest.importorskip("psycopg").AsyncConnection.connect(url)

    async def commit(statement):
        async with db.transaction():
            await db.execute(statement)

    yield commit
    await db.close()


@contextlib.asynccontextmanager
async def open_sqlalchemy(url):
    engine = _async_engine(url)

    async def commit(statement):
        async with engine.begin() as db:
            await db.exec_driver_sql(statement)

    async with engine.connect():
        pass
    yield commit
    await engine.dispose()


ASYNC_CONNECTIONS = [open_asyncpg, open_psycopg, open_sqlalchemy]
