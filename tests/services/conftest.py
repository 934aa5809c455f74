import os

import pytest

from ..http.server import Server
from . import drivers
from .postgres import PROGRAMS, postgres_server


@pytest.fixture
def server():
    with Server() as running:
        yield running


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch):
    """Keep the SDKs from this machine's credentials, proxies and metadata service."""
    for name in list(os.environ):
        if name.upper().startswith(("AWS_", "OPENAI_", "ANTHROPIC_")) or "PROXY" in name.upper():
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)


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
