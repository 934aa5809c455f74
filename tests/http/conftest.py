import socket
import ssl

import pytest
import trustme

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


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    """A server's context, the file of the authority behind it, and that of another."""
    own, other = trustme.CA(), trustme.CA()
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    own.issue_cert("127.0.0.1", "localhost").configure_cert(context)
    files = [str(tmp_path_factory.mktemp("ca") / "ca.pem") for _ in range(2)]
    own.cert_pem.write_to_path(files[0])
    other.cert_pem.write_to_path(files[1])
    return context, *files
