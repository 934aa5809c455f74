"""The middleware under uvicorn, on loopback."""

import asyncio

import httpx
import pytest
from fastapi import BackgroundTasks, FastAPI, Request, WebSocket
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient

import bide
from bide.http.asgi import Middleware
from examples import fastapi_service


@pytest.fixture
def anyio_backend():
    return "asyncio"


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


def make_app(bulkhead, has_wrappers=False):
    app, gate, bodies = FastAPI(), asyncio.Event(), []

    def wrap():
        if has_wrappers:  # these have a `receive` and a `send` of their own, and run tasks
            app.middleware("http")(lambda request, call_next: call_next(request))

    wrap()
    app.add_middleware(Middleware, bulkhead=bulkhead, exempt="/health")
    wrap()

    @app.get("/hold")
    async def hold():
        await gate.wait()

    @app.post("/upload")
    async def upload(request: Request):
        bodies.append(await request.body())

    @app.get("/later")
    async def later(tasks: BackgroundTasks):
        tasks.add_task(gate.wait)

    @app.get("/stream")
    async def stream():
        return StreamingResponse(iter(["a", "b"]))

    @app.get("/health")
    async def health():
        return "ok"

    @app.websocket("/echo")
    async def echo(websocket: WebSocket):
        await websocket.accept()
        await websocket.send_text(await websocket.receive_text())

    return app, gate, bodies


@pytest.mark.parametrize("has_wrappers", [False, True])
async def test_queued_requests_keep_their_bodies_unless_their_clients_leave(has_wrappers, caplog):
    bulkhead, body = bide.Bulkhead(1, max_wait=60), bytes(range(256)) * 4000
    app, gate, bodies = make_app(bulkhead, has_wrappers)
    async with (
        fastapi_service.serve(app) as url,
        httpx.AsyncClient(base_url=url, trust_env=False, timeout=60, verify=False) as client,
    ):
        assert (await client.get("/later")).status_code == 200
        calls = [asyncio.create_task(client.get("/hold"))]
        await until(lambda: bulkhead.statistics().in_use)
        leaver = asyncio.create_task(client.post("/upload", content=b"left"))
        calls += [asyncio.create_task(client.post("/upload", content=each)) for each in (body, b"")]
        calls.append(asyncio.create_task(client.get("/stream")))
        await until(lambda: bulkhead.statistics().waiting == 4)
        leaver.cancel()
        await until(lambda: bulkhead.statistics().waiting == 3)
        assert (await client.get("/health")).status_code == 200
        gate.set()
        responses = await asyncio.gather(*calls)
    assert [each.text for each in responses] == ["null", "null", "null", "ab"]
    assert sorted(bodies) == [b"", body]
    assert bulkhead.statistics() == bide.BulkheadStatistics(1, 0, 0)
    assert not [record for record in caplog.records if record.levelname == "ERROR"]


def test_each_request_may_have_a_loop_of_its_own_and_a_websocket_needs_no_slot():
    bulkhead = bide.Bulkhead(1, max_wait=0)
    client = TestClient(make_app(bulkhead)[0])
    assert [client.get("/stream").text for _ in range(3)] == ["ab"] * 3
    with bulkhead, client.websocket_connect("/echo") as websocket:
        websocket.send_text("hello")
        assert websocket.receive_text() == "hello"
        assert client.get("/stream").status_code == 503


async def test_the_example_sheds_browsing_and_answers_for_its_dependency(capsys):
    await fastapi_service.main()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[:2] == [
        "overload 200 for 4 of 4 to /checkout",
        "overload 200 for 1 of 1 to /health",
    ]
    starts = {" ".join(line.split()[:2]) for line in lines}
    assert starts >= {"overload 503", "healthy 200", "slow 504", "down 503", "recovered 200"}
