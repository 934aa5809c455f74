"""A GET whose body is cut goes on from where it stopped, and two versions are never spliced."""

import contextlib
import gzip
import os
import random
import tracemalloc

import anyio
import pytest

import bide
import bide.http
from benchmarks.http_servers import NGINX, CuttingProxy, run_nginx

from .drivers import ASYNC, EACH_KIND, quick, until
from .server import STALL, Reply

OLD, NEW = (random.Random(seed).randbytes(200_000) for seed in (1, 2))
STRONG = {"ETag": '"v1"'}
MONDAY, TUESDAY = "Mon, 04 Jan 2027 10:00:00 GMT", "Tue, 05 Jan 2027 10:00:00 GMT"
both_ways = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


def serving(body=OLD, headers=STRONG, *, most=None, shift=0, **options):
    """Honours `Range` and ignores `If-Range`. It cuts each reply after `most` bytes."""

    def answer(seen):
        start, status, extra = 0, 200, {}
        if seen.headers["Range"]:
            start = int(seen.headers["Range"].removeprefix("bytes=").removesuffix("-")) + shift
            status, extra = 206, {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"}
        is_cut = most is not None and most < len(body) - start
        ending = {"then": "cut" if is_cut else "finish"} | options
        return Reply(status, extra | headers, body[start:], sent=most, **ending)

    return answer


async def download(client, url, stream, **options):
    if not stream:
        answer = await client.fetch(url, **options)
        assert answer.status == 200
        return answer.body
    response = await client.open(url, **options)
    try:
        return b"".join([chunk async for chunk in client.chunks(response)])
    finally:
        await client.close(response)


def streaming(connect, adapter, stream, **options):
    """aiohttp would read a small body inside the attempt."""
    return connect(**options, **{"stream": True} if adapter == "aiohttp" and stream else {})


@pytest.fixture(scope="module")
def files():
    if NGINX is None:
        pytest.skip("nginx is not installed")
    with run_nginx("server {{ listen 127.0.0.1:{port}; root .; keepalive_timeout 0; }}") as running:
        yield running


@both_ways
async def test_a_file_from_nginx_arrives_through_many_cuts(connect, adapter, files, stream):
    port, root = files
    (root / "file").write_bytes(body := OLD * 8)
    bulkhead = bide.Bulkhead(1, max_wait=0)
    client = streaming(connect, adapter, stream, connections=1, policy=quick(bulkhead=bulkhead))
    with CuttingProxy(port, every=100_000) as proxy:
        assert await download(client, proxy.url + "/file", stream) == body
    assert proxy.relayed <= 1.05 * len(body)
    assert bulkhead.statistics().in_use == 0


@both_ways
async def test_a_file_that_changes_in_nginx_is_not_spliced(connect, adapter, files, stream):
    def change():
        (root / "changing").write_bytes(NEW[:50_000])
        os.utime(root / "changing", (0, 0))

    port, root = files
    (root / "changing").write_bytes(OLD)
    client = streaming(connect, adapter, stream)
    with (
        CuttingProxy(port, every=100_000, on_cut=change) as proxy,
        pytest.raises(client.errors) if stream else contextlib.nullcontext(),
    ):
        assert await download(client, proxy.url + "/changing", stream) == NEW[:50_000]


@pytest.mark.parametrize("adapter", EACH_KIND)
async def test_a_streamed_download_runs_in_flat_memory(connect, files):
    port, root = files
    (root / "large").write_bytes(OLD * 80)
    client, size = connect(), 0
    with CuttingProxy(port, every=5_000_000) as proxy:
        response = await client.open(proxy.url + "/large")
        tracemalloc.start()
        try:
            async for chunk in client.chunks(response):
                size += len(chunk)
            _, peak = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    assert size == 16_000_000
    assert peak < 4_000_000


@both_ways
@pytest.mark.parametrize(
    ("headers", "options"),
    [
        (STRONG, {"chunked": True}),
        ({"Last-Modified": MONDAY, "Date": TUESDAY}, {}),
    ],
    ids=["chunked", "dated"],
)
async def test_it_asks_for_the_rest_of_the_same_version(
    connect, adapter, server, stream, headers, options
):
    url = server.script(
        serving(OLD, headers, most=90_000, **options), 503, serving(OLD, headers, **options)
    )
    assert await download(streaming(connect, adapter, stream), url, stream) == OLD
    assert [seen.headers["If-Range"] for seen in server.seen[1:]] == [
        headers.get("ETag", MONDAY)
    ] * 2
    assert server.seen[-1].headers["Range"] == "bytes=90000-"


async def test_a_resumed_response_looks_whole(connect, server):
    answer = await connect().fetch(server.script(serving(most=90_000)))
    assert (answer.status, answer.body, answer.attempts) == (200, OLD, 3)
    assert answer.response.headers["Content-Length"] == "200000"
    assert "Content-Range" not in answer.response.headers


GZIPPED = STRONG | {"Content-Encoding": "gzip"}
UNSAFE = {
    "changed": (serving(most=90_000), serving(NEW, {"ETag": '"v2"'})),
    "resized": (serving(most=90_000), serving(NEW + b"!")),
    "ignores-range": (serving(most=90_000), Reply(200, {}, NEW)),
    "wrong-range": (serving(most=90_000), serving(NEW, shift=1)),
    "weak": (serving(OLD, {"ETag": 'W/"v1"'}, most=90_000), serving(NEW, {"ETag": 'W/"v1"'})),
    "no-validator": (serving(OLD, {}, most=90_000), serving(NEW, {})),
    "just-modified": (
        serving(OLD, {"Last-Modified": MONDAY, "Date": MONDAY}, most=90_000),
        serving(NEW, {"Last-Modified": MONDAY, "Date": MONDAY}),
    ),
    "compressed": (
        serving(gzip.compress(OLD), GZIPPED, most=90_000),
        serving(gzip.compress(NEW), GZIPPED),
    ),
    "unsatisfiable": (serving(most=90_000), 416, serving(NEW)),
}


@pytest.mark.parametrize("adapter", EACH_KIND)
@pytest.mark.parametrize("case", UNSAFE)
async def test_what_cannot_be_resumed_starts_again_or_fails(connect, adapter, server, case):
    body = await download(connect(), server.script(*UNSAFE[case]), stream=False)
    assert body.removesuffix(b"!") == NEW
    client = streaming(connect, adapter, stream=True)
    with pytest.raises(client.errors):
        await download(client, server.script(*UNSAFE[case]), stream=True)


@both_ways
async def test_a_short_range_is_followed_by_the_next(connect, adapter, server, stream):
    short = Reply(206, STRONG | {"Content-Range": "bytes 90000-99999/200000"}, OLD[90_000:100_000])
    url = server.script(serving(most=90_000), short, serving())
    assert await download(streaming(connect, adapter, stream), url, stream) == OLD


@both_ways
async def test_a_byte_for_each_connection_is_no_progress(connect, adapter, server, stream):
    client = streaming(connect, adapter, stream)
    with pytest.raises(client.errors):
        await download(client, server.script(serving(most=1)), stream)
    assert len(server.seen) == 3


async def test_nor_is_getting_as_far_again(connect, server):
    client = connect()
    with pytest.raises(client.errors):
        await client.fetch(server.script(Reply(200, STRONG, OLD, then="cut")))
    assert len(server.seen) <= 4


@both_ways
async def test_a_policy_without_retries_resumes_nothing(connect, adapter, server, stream):
    for policy in (quick(attempts=1), quick(on=())):
        client = streaming(connect, adapter, stream, policy=policy)
        with pytest.raises(client.errors):
            await download(client, server.script(serving(most=90_000)), stream)
    assert len(server.seen) == 2


@both_ways
async def test_a_range_of_the_callers_is_resumed_within_it(connect, adapter, server, stream):
    client = streaming(connect, adapter, stream)
    response = await client.open(
        server.script(serving(most=90_000)), stream=stream, headers={"Range": "bytes=50000-"}
    )
    assert client.status(response) == 206
    assert await (client.read_raw if stream else client.read)(response) == OLD[50_000:]


@pytest.mark.parametrize("adapter", EACH_KIND)
async def test_a_stream_that_stalls_is_resumed(connect, adapter, server):
    url = server.script(serving(most=90_000, then="stall"), serving())
    client = streaming(connect, adapter, stream=True, policy=quick(attempts=10))
    assert await download(client, url, stream=True, timeout=0.05) == OLD


@pytest.mark.parametrize("adapter", ASYNC)
async def test_a_download_goes_on_after_its_attempt_timeout(connect, server):
    url = server.script(serving(most=90_000, then="stall"), serving())
    client = connect(policy=quick(attempts=None, attempt_timeout=0.1))
    assert await download(client, url, stream=False) == OLD
    assert server.seen[-1].headers["Range"]


@pytest.mark.parametrize("adapter", ASYNC)
@pytest.mark.parametrize("second", [STALL, serving(most=10, then="stall")], ids=["head", "body"])
async def test_cancelling_a_resumption_leaks_nothing(connect, adapter, server, second):
    bulkhead = bide.Bulkhead(1, max_wait=0)
    client = streaming(connect, adapter, True, connections=1, policy=quick(bulkhead=bulkhead))
    url = server.script(serving(most=90_000), second, 200)
    async with anyio.create_task_group() as group:
        group.start_soon(download, client, url, True)
        await until(lambda: len(server.seen) == 2)
        await anyio.sleep(0.005)
        group.cancel_scope.cancel()
    assert (await client.fetch(url)).attempts == 1


@pytest.mark.parametrize("adapter", ["requests"])
async def test_raw_is_still_a_file(connect, server):
    with await connect().open(server.script(serving(most=70_000))) as response:
        blocks = list(iter(lambda: response.raw.read(50_000), b""))
    assert blocks == [OLD[start : start + 50_000] for start in range(0, 200_000, 50_000)]


@pytest.mark.parametrize("adapter", ["aiohttp"])
async def test_content_is_still_read_by_lines(connect, server):
    lines = [b"line %d\n" % number for number in range(20_000)]
    response = await connect(stream=True).open(server.script(serving(b"".join(lines), most=70_001)))
    assert [line async for line in response.content] == lines


@pytest.mark.parametrize("adapter", EACH_KIND)
async def test_any_pattern_of_cuts_gives_one_whole_version_or_an_error(connect, adapter, server):
    rng, outcomes = random.Random(adapter), set()
    versions = [(OLD[:5000], STRONG), (NEW[:5000], {"ETag": '"v2"'})]

    def anything(seen):
        version = versions[rng.random() < 0.1]
        options = {"most": rng.choice([0, 1, 700, 2000, None]), "chunked": rng.random() < 0.3}
        if options["most"] == 0:
            options["chunked"] = False  # an empty chunk would end the body
        shift = rng.choice([0] * 9 + [-1]) if seen.headers["Range"] else 0
        return serving(*version, shift=shift, **options)(seen)

    for stream in (False, True):
        client = streaming(connect, adapter, stream, policy=quick(breaker=None, budget=None))
        for _ in range(15):
            with contextlib.suppress(client.errors):
                outcomes.add(await download(client, server.script(anything), stream))
    assert OLD[:5000] in outcomes
    assert outcomes <= {body for body, _ in versions}
