"""nginx, Redis, the openai SDK, and FastAPI under uvicorn."""

import json
import socket

import anyio
import fastapi
import httpx
import openai
import pytest
import uvicorn

import bide
import bide.http
import bide.redis
from benchmarks.http_quota import nginx
from benchmarks.http_servers import NGINX
from bide.http.asgi import Middleware
from bide.http.httpx2 import AsyncClient, Client

from ..redis.fleet import PATIENT
from ..redis.fleet import connect as connect_redis
from ..redis.server import INSTALLED, redis_server
from .drivers import BLOCKING, NO_TRUST, quick, until
from .server import RESET, Reply

JSON = {"Content-Type": "application/json"}
COMPLETION = Reply(200, JSON, json.dumps({"choices": [{"message": {"content": "hi"}}]}).encode())
QUESTION = {"model": "mock", "messages": [{"role": "user", "content": "?"}]}
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.mark.skipif(NGINX is None, reason="nginx is not installed")
@pytest.mark.parametrize("adapter", ["httpx2-trio"])
async def test_the_default_policy_loses_no_job_to_nginx(connect):
    client, statuses = connect(policy=None), []

    async def job():
        statuses.append((await client.fetch(url + "/plain")).status)

    with nginx(rate=50, burst=10) as (url, refusals):
        async with anyio.create_task_group() as group:
            for _ in range(30):
                group.start_soon(job)
        assert statuses == [200] * 30
        assert refusals() < 60


def sdk(server, kind=openai.OpenAI, client=Client, **options):
    http_client = client(verify=NO_TRUST, trust_env=False, **{"policy": quick()} | options)
    return kind(api_key="mock", base_url=server.url, http_client=http_client, max_retries=0)


def test_openai_is_retried_when_refused_and_otherwise_only_if_asked(server):
    with sdk(server) as llm:
        server.script(Reply(429, {"retry-after-ms": "1"}), COMPLETION)
        assert llm.chat.completions.create(**QUESTION).choices[0].message.content == "hi"
        server.script(500, COMPLETION)
        with pytest.raises(openai.InternalServerError):
            llm.chat.completions.create(**QUESTION)
        server.script(500, RESET, COMPLETION)
        with bide.http.idempotent():
            raw = llm.chat.completions.with_raw_response.create(**QUESTION)
    assert bide.http.attempts(raw.http_response) == 3
    assert len({seen.body for seen in server.seen}) == 1


def test_the_predicates_know_openais_errors(server):
    breaker = bide.CircuitBreaker()
    judged = []
    with sdk(server, policy=quick(attempts=1, breaker=breaker)) as llm:
        for step in (429, 529, RESET, 401, None):
            server.script(step) if step else breaker.force_open()
            with pytest.raises((openai.APIError, bide.CircuitOpenError)) as raised:
                llm.chat.completions.create(**QUESTION)
            judged.append((bide.http.transient(raised.value), bide.http.throttled(raised.value)))
    assert judged == [(True, True), (True, False), (True, False), (False, False), (False, False)]


@on_asyncio
async def test_an_openai_stream_holds_its_slot(server, anyio_backend):
    bulkhead = bide.Bulkhead(1)
    events = b'data: {"choices": [{"delta": {"content": "hi"}}]}\n\ndata: [DONE]\n\n'
    server.script(429, Reply(200, {"Content-Type": "text/event-stream"}, events, chunked=True))
    async with sdk(server, openai.AsyncOpenAI, AsyncClient, policy=quick(bulkhead=bulkhead)) as llm:
        stream = await llm.chat.completions.create(**QUESTION, stream=True)
        assert bulkhead.statistics().in_use == 1
        assert [chunk.choices[0].delta.content async for chunk in stream] == ["hi"]
        assert bulkhead.statistics().in_use == 0


@pytest.mark.skipif(not INSTALLED, reason="redis-server is not installed")
async def test_a_stream_holds_a_shared_slot(connect, server, adapter, anyio_backend):
    kind = {"asyncio": "redis", "trio": "coredis"}[anyio_backend]
    with redis_server() as store:
        async with connect_redis("redis-blocking" if adapter in BLOCKING else kind, store) as redis:

            def member(max_wait):
                slot = bide.redis.Bulkhead(redis, "k", 1, max_wait=max_wait, store_timeout=PATIENT)
                return connect(policy=quick(bulkhead=slot))

            holder = member(0)
            unfinished = Reply(body=b"hello", chunked=True, then="stall")
            response = await holder.open(server.script(unfinished, 200))
            with pytest.raises(bide.BulkheadFullError):
                await member(0).fetch(server.url)
            await holder.close(response)
            assert (await member(10).fetch(server.url)).status == 200


@on_asyncio
async def test_fastapi_under_uvicorn(server, anyio_backend):
    breaker = bide.CircuitBreaker("secret", consecutive=3, open_for=30)
    dependency = AsyncClient(policy=quick(breaker=breaker), verify=NO_TRUST, trust_env=False)
    app = fastapi.FastAPI()
    app.add_middleware(Middleware, limiter=bide.TokenBucket(2, per=600, burst=2, max_wait=0))

    @app.get("/")
    async def index():
        return (await dependency.get(server.script(500))).status_code

    service = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        client = httpx.AsyncClient(verify=NO_TRUST, trust_env=False, timeout=20)
        async with dependency, client, anyio.create_task_group() as group:
            group.start_soon(service.serve, [listener])
            await until(lambda: service.started)
            first, second, third = [await client.get(url) for _ in range(3)]
            service.should_exit = True
    assert first.json() == 500
    assert (second.status_code, second.text) == (503, "Service Unavailable\n")
    assert 0 < int(second.headers["retry-after"]) <= 30
    assert third.status_code == 429
