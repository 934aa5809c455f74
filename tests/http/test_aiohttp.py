"""aiohttp does not tell a middleware whether the body will be streamed."""

import gzip
import socket

import aiohttp
import anyio
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import bide
import bide.http

from .server import RESET, STALL, Reply

pytestmark = pytest.mark.parametrize("adapter", ["aiohttp"])

OPEN = Reply(then="stall", chunked=True)


async def test_stream_false_retries_a_chunked_body(connect, server):
    url = server.script(Reply(then="cut", chunked=True), 200)
    assert (await connect(stream=False).fetch(url)).attempts == 2


@pytest.mark.parametrize("gzipped", [False, True])
async def test_a_body_that_is_read_whole_is_retried(connect, server, gzipped):
    def version(number, then):
        body, headers = b'{"version": %d}' % number, {"Version": number}
        headers["Content-Type"] = "application/json"
        if gzipped:
            return Reply(200, headers | {"Content-Encoding": "gzip"}, gzip.compress(body), then)
        return Reply(200, headers, body, then, chunked=True)

    client = connect(connections=1)
    url = server.script(version(1, "cut"), 503, version(2, "finish"))
    async with client.client.get(url) as response:
        assert await response.json() == {"version": 2}
        assert (response.headers["Version"], bide.http.attempts(response)) == ("2", 3)
    with pytest.raises(aiohttp.ClientPayloadError):
        await client.fetch(server.script(version(1, "cut")))
    assert len(server.seen) == 3 + 3


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_but_not_for_a_post_or_another_status(connect, server, method):
    url = server.script(Reply(then="cut", chunked=True), 404 if method == "GET" else 200)
    with pytest.raises(aiohttp.ClientPayloadError):
        await connect().fetch(url, method)


async def test_nor_once_it_has_been_closed(connect, server):
    async with connect().client.get(server.script(OPEN, 200)) as response:
        pass
    with pytest.raises(aiohttp.ClientConnectionError):
        await response.read()
    assert len(server.seen) == 1


async def test_nor_once_a_part_has_been_read(connect, server):
    response = await connect().open(server.script(OPEN, 200))
    assert await response.content.readexactly(1) == b"h"
    server.connections[0].shutdown(socket.SHUT_RDWR)
    with pytest.raises(aiohttp.ClientPayloadError):
        await response.read()


async def test_the_total_timeout_covers_a_body_that_is_retried(connect, server):
    url = server.script(Reply(then="cut", chunked=True), OPEN)
    with pytest.raises(TimeoutError):
        await connect().fetch(url, timeout=aiohttp.ClientTimeout(0.1))


async def test_a_websocket_is_retried_and_then_left_alone(connect):
    async def echo(request):
        if not refused:
            refused.append(request)
            return web.Response(status=503)
        await (websocket := web.WebSocketResponse()).prepare(request)
        async for message in websocket:
            await websocket.send_str(message.data)
        return websocket

    app, refused = web.Application(), []
    app.router.add_get("/", echo)
    async with TestServer(app, host="127.0.0.1") as server:
        with bide.deadline(60):
            websocket = await connect().client.ws_connect(server.make_url("/"))
        async with websocket:
            await websocket.send_str("hi")
            assert await websocket.receive_str() == "hi"


async def test_stream_true_returns_at_the_headers(connect, server):
    response = await connect(stream=True).open(server.script(Reply(then="stall")))
    assert await response.content.readexactly(3) == b"hel"
    response.close()


async def test_a_body_read_ahead_can_still_be_streamed(connect, server):
    response = await connect().open(server.script(Reply(body=b"line\n" * 200_000)))
    assert response.connection is None
    assert await response.content.readline() == b"line\n"
    assert len(await response.content.read()) == 999_995


async def test_the_session_does_not_send_the_rest_of_a_generator(connect, server):
    async def endless():
        while True:
            yield b"x"
            await anyio.sleep(0.001)

    with pytest.raises(aiohttp.ClientError):
        await connect().fetch(server.script(RESET) + "/unread", "PUT", body=endless())
    assert len(server.seen) == 1


async def test_the_total_timeout_ends_the_attempts(connect, server, events):
    with pytest.raises(TimeoutError):
        await connect().fetch(server.script(STALL), timeout=aiohttp.ClientTimeout(0.05))
    assert not any(isinstance(event, bide.events.RetryScheduled) for event in events)
