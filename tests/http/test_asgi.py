import anyio
import httpx
import pytest

import bide
from bide.http.asgi import Middleware
from bide.testing import virtual_backends


@pytest.fixture(params=virtual_backends, ids=lambda backend: backend[0])
def anyio_backend(request):
    return request.param


async def slow(scope, receive, send):
    await send({"type": "http.response.start", "status": 200, "headers": []})
    await anyio.sleep(1)
    await send({"type": "http.response.body", "body": b"ok"})


def raising(error):
    async def app(scope, receive, send):
        raise error

    return app


async def get(app, path="/"):
    return await httpx.ASGITransport(app).handle_async_request(
        httpx.Request("GET", f"http://test{path}")
    )


def wrapping(error):
    wrapper = RuntimeError("an SDK's connection error")
    wrapper.__cause__ = error
    return wrapper


@pytest.mark.parametrize(
    ("error", "seconds"),
    [
        (bide.CircuitOpenError("secret", 2.1), "3"),
        (bide.BulkheadFullError("secret"), "1"),
        (wrapping(bide.RateLimitedError("secret", 0.01)), "1"),
        (ExceptionGroup("", [bide.CircuitOpenError("secret", n) for n in (2, 7)]), "7"),
    ],
)
async def test_an_escaping_rejection_is_a_503_without_names(error, seconds):
    response = await get(Middleware(raising(error)))
    assert (response.status_code, response.headers["retry-after"]) == (503, seconds)
    assert await response.aread() == b"Service Unavailable\n"
    assert "secret" not in str(response.headers)


@pytest.mark.parametrize(
    "error", [ValueError(), ExceptionGroup("", [bide.CircuitOpenError(), ValueError()])]
)
async def test_other_errors_pass_and_free_the_slot(error):
    bulkhead = bide.Bulkhead(1, max_wait=0)
    with pytest.raises(type(error)):
        await get(Middleware(raising(error), bulkhead=bulkhead))
    assert bulkhead.statistics().in_use == 0


async def test_a_rejection_after_the_headers_passes():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        raise bide.CircuitOpenError

    with pytest.raises(bide.CircuitOpenError):
        await get(Middleware(app))


async def test_each_key_has_its_own_quota():
    limiters = bide.Keyed(lambda key: bide.TokenBucket(1, per=10, max_wait=0))
    app = Middleware(slow, limiter=limiters, key=lambda scope: scope["path"])
    responses = [await get(app, path) for path in ("/a", "/b", "/a")]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert responses[-1].headers["retry-after"] in ("8", "9")


async def test_a_full_bulkhead_is_a_503_that_costs_no_token():
    limiter = bide.TokenBucket(2, per=1000, burst=2, max_wait=0)
    bulkhead = bide.Bulkhead(1, max_waiters=0)
    app = Middleware(slow, limiter=limiter, bulkhead=bulkhead)
    async with anyio.create_task_group() as group:
        group.start_soon(get, app)
        await anyio.sleep(0.5)
        assert (await get(app)).status_code == 503
    assert [(await get(app)).status_code for _ in range(2)] == [200, 429]


async def test_cancellation_frees_the_slot_and_the_queue():
    bulkhead = bide.Bulkhead(1, max_wait=5)
    app = Middleware(slow, bulkhead=bulkhead)
    with anyio.move_on_after(0.5):
        async with anyio.create_task_group() as group:
            for _ in range(3):
                group.start_soon(get, app)
    assert bulkhead.statistics() == bide.BulkheadStatistics(1, 0, 0)


async def test_a_dependencys_hint_does_not_pause_the_inbound_limiter():
    error = OSError()
    error.retry_after = 60
    limiter = bide.TokenBucket(100, max_wait=0)
    with pytest.raises(OSError):
        await get(Middleware(raising(error), limiter=limiter))
    assert limiter.statistics().paused_for == 0


async def test_other_protocols_are_not_guarded():
    seen = []

    async def app(scope, receive, send):
        seen.append(scope["type"])

    middleware = Middleware(app, limiter=bide.TokenBucket(1, per=100, max_wait=0))
    for kind in ("lifespan", "websocket", "websocket"):
        await middleware({"type": kind}, None, None)
    assert seen == ["lifespan", "websocket", "websocket"]


async def test_unbounded_queues_and_mismatched_arguments_are_refused():
    for guard in ({"limiter": bide.TokenBucket(1)}, {"bulkhead": bide.Bulkhead(1)}):
        with pytest.raises(ValueError, match="max_wait"):
            Middleware(slow, **guard)
    keyed = bide.Keyed(lambda key: bide.TokenBucket(1))
    with pytest.raises(ValueError, match="max_wait"):
        await get(Middleware(slow, limiter=keyed, key=lambda scope: None))
    for arguments in ({"limiter": keyed}, {"key": repr}):
        with pytest.raises(TypeError, match="go together"):
            Middleware(slow, **arguments)
    with pytest.raises(TypeError, match="bulkhead must be"):
        Middleware(slow, bulkhead=3)
