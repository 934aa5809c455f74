"""Failures below HTTP: TLS, proxies and HTTP/2."""

import gc

import anyio
import pytest

import bide
import bide.http
from benchmarks.http_servers import NGINX, run_nginx

from .drivers import ALL, quick
from .server import Reply, Server


def answering(*messages):
    def greet(connection):
        for message in messages:
            connection.recv(2**16)
            connection.sendall(message)

    return greet


INTERNAL_ERROR, HANDSHAKE_FAILURE = (b"\x15\x03\x03\x00\x02\x02%c" % code for code in (80, 40))


async def test_tls_that_breaks_is_retried(connect, certificates):
    client = connect(ca=certificates[1], policy=quick(attempts=4))
    with Server(certificates[0]) as server:
        server.greetings += [answering(INTERNAL_ERROR), answering(b""), lambda connection: None]
        answer = await client.fetch(server.url, "POST", body=client.one_shot([b"x"]))
        assert (answer.attempts, [seen.body for seen in server.seen]) == (4, [b"x"])
        answer = await client.fetch(server.script(Reply(then="damage"), 200))
        assert (answer.body, answer.attempts) == (b"hello!", 2)


@pytest.mark.parametrize("reply", [HANDSHAKE_FAILURE, b"HTTP/1.1 400 Plain\r\n\r\n"])
async def test_tls_that_cannot_be_agreed_is_not_retried(connect, server, events, reply):
    client = connect()
    server.greetings.append(answering(reply))
    with pytest.raises(client.errors) as raised:
        await client.fetch(server.url.replace("http", "https"))
    assert not bide.http.transient(raised.value)
    assert not events


@pytest.mark.parametrize(("status", "tries"), [(503, 3), (429, 3), (403, 1), (404, 1)])
async def test_a_proxy_that_opens_no_tunnel_sent_nothing(connect, server, dead_url, status, tries):
    client = connect(proxy=server.script(status))
    with pytest.raises(client.errors):
        await client.fetch(dead_url.replace("http", "https"), "POST", body=client.one_shot([b"x"]))
    assert [seen.method for seen in server.seen] == ["CONNECT"] * tries


@pytest.mark.parametrize("adapter", [name for name in ALL if name != "aiohttp"])  # it has no SOCKS
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # httpcore leaves the socket open
@pytest.mark.parametrize(
    ("replies", "is_retried"),
    [
        ([b"\x05\x02", b"\x01\x01"], False),
        ([b"\x05\xff"], False),
        ([b"\x05\x02", b"\x01\x00", b"\x05\x02\x00\x01" + bytes(6)], False),
        ([b"\x05\x02", b"\x01\x00", b"\x05\x05\x00\x01" + bytes(6)], True),
    ],
    ids=["password", "method", "ruleset", "refused"],
)
async def test_socks(connect, server, dead_url, replies, is_retried):
    client = connect(proxy=f"socks5://user:wrong@127.0.0.1:{server.port}")
    server.greetings += [answering(*replies)] * 3
    with pytest.raises(client.errors):
        await client.fetch(dead_url, "POST", body=b"x")
    assert len(server.greetings) == (0 if is_retried else 2)


# By default nginx sends GOAWAY after 1,000 requests. This one does so sooner.
RECYCLING = "server {{ listen 127.0.0.1:{port} http2; keepalive_requests 50; return 200 ok; }}"


@pytest.mark.skipif(NGINX is None, reason="nginx is not installed")
@pytest.mark.parametrize("adapter", ["httpx-asyncio", "httpx2-trio"])
@pytest.mark.filterwarnings("ignore::ResourceWarning")  # httpcore drops some such connections open
async def test_no_request_is_lost_when_nginx_recycles_http2_connections(connect):
    client, statuses = connect(policy=None, http1=False, http2=True), []

    async def work():
        for _ in range(4):
            statuses.append((await client.fetch(f"http://127.0.0.1:{port}")).status)

    with run_nginx(RECYCLING) as (port, _):
        async with anyio.create_task_group() as group:
            for _ in range(40):
                group.start_soon(work)
    assert statuses == [200] * 160
    gc.collect()
