"""The manual's recipes, run against real servers."""

import asyncio
import contextlib
import types

import anyio
import httpx2
import pytest

from benchmarks.services import WAYS, Overloaded, Spent, ask_all, survives
from bide.testing import instant

from ..http.server import RESET, Reply
from ..test_docs import ROOT, blocks_of
from . import sdks
from .postgres import Proxy
from .sdks import event_stream, json_reply

NEEDED = "anthropic asyncpg boto3 grpc openai psycopg sqlalchemy stripe"
on_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])


@pytest.fixture(scope="module")
def page():
    for name in NEEDED.split():
        pytest.importorskip(name)
    module = types.ModuleType("page")
    exec("\n\n".join(blocks_of(ROOT / "docs/services.md")), vars(module))
    return module


@on_asyncio
async def test_an_overload_inside_a_stream(page, server, anyio_backend):
    stop = ("message_stop", {"type": "message_stop"})
    overload = ("error", {"type": "error", "error": {"type": "overloaded_error"}})
    page.llm.base_url = server.script(event_stream(stop, overload), event_stream(stop))
    async with page.llm:
        with instant():
            assert [event.type for event in await page.ask("Hello")] == ["message_stop"]
    assert len(server.seen) == 2


@on_asyncio
async def test_bides_client_inside_an_sdk_stops_at_spent_credit(page, server, anyio_backend):
    spent = json_reply(429, {"error": {"code": "insufficient_quota"}})
    page.gpt.base_url = server.script(json_reply(529, {}), spent)
    async with page.gpt:
        with instant(), pytest.raises(page.openai.RateLimitError):
            await page.gpt.chat.completions.create(model="model", messages=[])
    assert len(server.seen) == 2


def test_an_upload_is_whole_each_time(page, server, monkeypatch, tmp_path):
    slow_down = Reply(503, {}, b"<Error><Code>SlowDown</Code></Error>")
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.script(slow_down, Reply(200, {}, b"")))
    monkeypatch.setattr(page.boto3, "DEFAULT_SESSION", page.boto3.Session("key", "secret"))
    (tmp_path / "report").write_bytes(b"figures")
    with contextlib.closing(page.connect_to_s3()) as s3, instant():
        # The scripted server never says "100 Continue", for which botocore would wait a second.
        s3.meta.events.register(
            "before-send", lambda request, **_: request.headers.__delitem__("Expect")
        )
        page.upload(s3, tmp_path / "report", "bucket", "key")
    assert [seen.body for seen in server.seen] == [b"figures"] * 2


def test_a_refund_keeps_its_key(page, server):
    url = server.script(RESET, json_reply(200, {"id": "re_1"}))
    payments = page.connect_to_stripe("sk_test_x", base_addresses={"api": url})
    with instant():
        assert page.refund(payments, "ch_1", "refund-7").id == "re_1"
    assert [seen.headers["Idempotency-Key"] for seen in server.seen] == ["refund-7"] * 2


def test_the_grpc_channels(page):
    from .grpc_server import OK, UNARY, Server

    async def call_async():
        async with page.open_async_channel(server.address) as channel:
            await channel.unary_unary(UNARY)(b"")

    assert (page.is_read("/shop.Stock/GetItem"), page.is_read("/shop.Get/Order")) == (True, False)
    with Server() as server:
        with page.open_channel(server.address) as channel:
            stock = types.SimpleNamespace(GetItem=channel.unary_unary(UNARY))
            context = types.SimpleNamespace(time_remaining=lambda: 20)
            assert page.Shop(stock).GetItem(b"", context) == b"one two"
        assert server.seen[0] < 21
        server.script(page.grpc.StatusCode.UNAVAILABLE, OK)
        with pytest.raises(page.grpc.RpcError):
            asyncio.run(call_async())


@on_asyncio
async def test_reservations(page, postgres, anyio_backend):
    import asyncpg

    async with asyncpg.create_pool(postgres.url, min_size=3, max_size=3) as pool:
        await pool.execute("CREATE TABLE stock AS SELECT 'tea' AS item, 10 AS count")
        await asyncio.gather(*[page.reserve(pool, "tea") for _ in range(3)])
        assert await pool.fetchval("SELECT count FROM stock") == 7


@pytest.mark.parametrize("marker", [b"INSERT 0 1", b"COMMIT\0"])
def test_an_order_is_placed_once_wherever_the_connection_is_lost(page, postgres, orders, marker):
    from sqlalchemy import NullPool, create_engine, exc

    with Proxy(postgres.port, marker) as proxy, instant():
        engine = create_engine(proxy.url.replace(":", "+psycopg:", 1), poolclass=NullPool)
        is_commit = marker.startswith(b"COMMIT")
        with pytest.raises(exc.OperationalError) if is_commit else contextlib.nullcontext():
            page.place_order(engine, 1)
    assert orders() == 1


async def in_process(model, way, prompts):
    """Return how many prompts were answered, and the virtual seconds that it took."""
    pytest.importorskip(model.sdk)

    async def handle(request):
        status, body = await model.answer()
        return httpx2.Response(status, json=body)

    began, transport = anyio.current_time(), httpx2.MockTransport(handle)
    answered = await ask_all(model.sdk, way, prompts, "http://127.0.0.1", transport=transport)
    return answered, anyio.current_time() - began


@pytest.mark.parametrize("way", list(WAYS)[2:])
async def test_no_prompt_is_lost_to_two_seconds_of_overload(way):
    assert (await in_process(Overloaded(100), way, 100))[0] == 100


async def test_most_are_lost_without_retries():
    assert (await in_process(Overloaded(100), "no retries", 100))[0] < 50


@pytest.mark.parametrize("way", list(WAYS)[2:])
async def test_spent_credit_stalls_nothing(way):
    model = Spent()
    assert (await in_process(model, way, 20), model.requests) == ((0, 0), 20)


@pytest.mark.parametrize(
    ("call", "seconds"), [(sdks.openai, 2), (sdks.azure, 5), (sdks.dynamodb, 26)]
)
def test_the_recipe_outlasts_an_outage_that_the_sdk_gives_up_on(page, server, call, seconds):
    policy = page.patient if call is sdks.dynamodb else page.for_sdk("service")
    assert survives(server, call, policy, seconds)
    assert not survives(server, call, None, seconds)
