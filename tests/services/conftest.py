import os
from unittest import mock

import pytest

from ..http.server import Server
from . import drivers, sdks
from .postgres import PROGRAMS, postgres_server


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture(autouse=True)
def no_real_account():
    with mock.patch.dict(os.environ):
        sdks.forget_accounts(os.environ)
        yield


@pytest.fixture(scope="session")
def postgres():
    if PROGRAMS is None:
        pytest.skip("PostgreSQL is not installed")
    with postgres_server() as running:
        yield running


@pytest.fixture
def orders(postgres):
    """Makes an empty table, and gives a function that counts its committed rows."""
    psycopg = pytest.importorskip("psycopg")
    drivers.psycopg(postgres.url, "DROP TABLE IF EXISTS orders", "CREATE TABLE orders (id int)")

    def count():
        with psycopg.connect(postgres.url) as db:
            return db.execute("SELECT count(*) FROM orders").fetchone()[0]

    return count
