import gc

import pytest

import bide
from bide._timing.backoff import default_rng
from bide.testing import virtual_backends


@pytest.fixture(params=virtual_backends, ids=lambda backend: backend[0])
def anyio_backend(request):
    """Async tests run on asyncio and on trio, on virtual time, unless they override this."""
    return request.param


@pytest.fixture(autouse=True)
def seeded_jitter():
    default_rng.seed(0)


@pytest.fixture
def events():
    """The events of this test, in order."""
    seen = []
    unsubscribe = bide.subscribe(seen.append)
    yield seen
    unsubscribe()


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="fail if any test is skipped")


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--no-skips") and reporter and reporter.stats.get("skipped"):
        session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_collection_finish():
    """Or every full collection would walk the thousands of tests and all that they import."""
    gc.collect()
    gc.freeze()
