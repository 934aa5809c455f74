import gc
import warnings

import pytest

for module in ("redis", "valkey", "coredis"):
    pytest.importorskip(module)

import redis  # noqa: E402

from .fleet import RUNTIMES, Fleet, connect  # noqa: E402
from .server import INSTALLED, redis_cluster, redis_server  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def _needs_redis_server():
    if not INSTALLED:
        pytest.skip("redis-server is not installed")


@pytest.fixture(scope="session")
def server():
    with redis_server() as running:
        yield running


@pytest.fixture(scope="session")
def cluster():
    with redis_cluster() as servers:
        yield servers


@pytest.fixture
def coredis_leftovers(kind):
    """coredis does not close the memory streams of a connection that it failed to make or use."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unclosed <MemoryObject", ResourceWarning)
        yield
        if "coredis" in kind:
            gc.collect()


@pytest.fixture
def admin(server):
    """A client for looking at the server from outside."""
    with redis.Redis.from_url(server.url, decode_responses=True) as client:
        yield client


@pytest.fixture(params=RUNTIMES)
def kind(request):
    return request.param


@pytest.fixture
def anyio_backend(kind):
    return "trio" if kind.endswith("trio") else "asyncio"


@pytest.fixture
async def fleet(kind, server):
    if kind == "local":
        yield Fleet(None)
    else:
        async with connect(kind, server) as client:
            yield Fleet(client)
