import pytest

import bide
from bide._backoff import default_rng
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
