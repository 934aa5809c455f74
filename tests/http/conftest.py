import socket

import pytest

from .drivers import ALL, connector
from .server import Server


@pytest.fixture(params=ALL)
def adapter(request):
    """The name of a client. A test narrows it by parametrizing this."""
    return request.param


@pytest.fixture
def anyio_backend(adapter):
    return ALL[adapter][0]


@pytest.fixture
async def connect(adapter, anyio_backend):
    async with connector(adapter) as connect:
        yield connect


@pytest.fixture
def server():
    with Server() as server:
        yield server


@pytest.fixture
def dead_url():
    """A port that refuses connections, and that nobody else can take meanwhile."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"
