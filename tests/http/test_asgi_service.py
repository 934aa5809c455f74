"""The middleware's priorities, deadlines and line, on virtual time."""

import collections
import random
import statistics
from datetime import timedelta

import anyio
import httpx
import pytest
from trio.testing import MockClock

import bide
from bide._runtime import current_clock
from bide._runtime.context import situation
from bide.events import Rejected, Waited
from bide.http.asgi import Middleware, client_address
from bide.http.httpx import AsyncClient
from bide.testing import virtual_backends


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    """Each test has a clock that starts at 0."""
    if request.param == "asyncio":
        return virtual_backends[0]
    return "trio", {"clock": MockClock(autojump_threshold=0)}


on_asyncio = pytest.mark.parametrize("anyio_backend", virtual_backends[:1], ids=["asyncio"])


class Exchange:
    """One request, with a `receive` and a `send` that behave as a server's do."""

    def __init__(self, path="/", chunks=(b"",), at=0, leaves_after=None, **scope):
        self.scope = {"type": "http", "path": path, "headers": [], **scope}
        self.at, self.leaves_after = at, leaves_after
        self.chunks = collections.deque(chunks)
        self.status = self.latency = None
        self._is_over = anyio.Event()

    async def receive(self):
        await anyio.lowlevel.checkpoint()
        if self.chunks:
            body = self.chunks.popleft()
            return {"type": "http.request", "body": body, "more_body": bool(self.chunks)}
        with anyio.CancelScope(deadline=self.at + (self.leaves_after or float("inf"))):
            await self._is_over.wait()
        return {"type": "http.disconnect"}

    async def send(self, message):
        if "status" in message:
            self.status, self.headers = message["status"], dict(message["headers"])
        elif not message.get("more_body"):
            self.latency = anyio.current_time() - self.at
            self._is_over.set()

    async def run(self, app):
        await app(self.scope, self.receive, self.send)
        return self.status


async def arrive(app, *exchanges, pace=0):
    """Start them in order, one in each pass of the loop, as libuv accepts connections."""
    async with anyio.create_task_group() as group:
        for each in exchanges:
            await anyio.sleep(max(pace, each.at - anyio.current_time()))
            group.start_soon(each.run, app)
    return [each.status for each in exchanges]


async def respond(send, headers=(), **last):
    await send({"type": "http.response.start", "status": 200, "headers": list(headers)})
    await send({"type": "http.response.body", "body": b"", **last})


class App:
    """Awaits for `sleeps` seconds, after it has held up the loop for `hogs`."""

    def __init__(self, sleeps=0, hogs=0):
        self.sleeps, self.hogs, self.paths = sleeps, hogs, []

    async def __call__(self, scope, receive, send):
        self.paths.append(scope["path"])
        current_clock().jump(self.hogs)
        if self.sleeps:
            await anyio.sleep(self.sleeps)
        await respond(send)


def by_path(scope):
    return {"c": "critical", "b": " Background "}.get(scope["path"][1:2])


def requests(*paths):
    return [Exchange(path, at=index / 100) for index, path in enumerate(paths)]


async def test_the_line_serves_higher_priorities_first_and_equals_in_order():
    app = App(1)
    guarded = Middleware(app, bulkhead=bide.Bulkhead(1, max_wait=9), priority=by_path)
    await arrive(guarded, *requests("/0", "/b", "/1", "/c1", "/2", "/c2"))
    assert app.paths == ["/0", "/c1", "/c2", "/1", "/2", "/b"]


async def test_a_full_line_drops_a_lower_request_or_else_the_newcomer(events):
    bulkhead = bide.Bulkhead(1, max_waiters=2, name="api")
    guarded = Middleware(App(1), bulkhead=bulkhead, priority=by_path)
    statuses = await arrive(guarded, *requests("/0", "/b", "/1", "/c", "/2"))
    assert statuses == [200, 503, 200, 200, 503]
    assert [type(each) for each in events] == [Rejected, Rejected, Waited, Waited]
    assert {(each.name, each.guard) for each in events} == {("api", "bulkhead")}


async def test_the_bulkhead_counts_and_wakes_the_requests_that_wait():
    bulkhead, exchanges = bide.Bulkhead(1, max_wait=9), requests("/0", "/1", "/2")
    async with anyio.create_task_group() as group:
        async with bulkhead:
            group.start_soon(arrive, Middleware(App(2), bulkhead=bulkhead), *exchanges)
            await anyio.sleep(1)
            assert bulkhead.statistics() == bide.BulkheadStatistics(1, 1, 3)
        await anyio.sleep(1)
        bulkhead.set_limit(3)
    assert [each.at + each.latency for each in exchanges] == pytest.approx([3, 4, 4])


async def test_the_handler_has_the_priority_and_the_deadline_and_the_caller_keeps_its_own():
    seen = []

    async def app(scope, receive, send):
        seen.append((situation().priority, bide.time_left(), situation().is_serving))
        await respond(send)
        seen.append((situation().priority, bide.time_left(), situation().is_serving))

    await Exchange("/c").run(Middleware(app, priority=by_path, deadline=timedelta(seconds=2)))
    assert seen == [("critical", 2, True), ("critical", None, False)]
    assert (situation().priority, situation().request) == ("normal", None)


async def test_no_header_is_trusted_and_an_inner_middleware_keeps_the_outer_priority():
    seen = []

    async def app(scope, receive, send):
        seen.append((situation().priority, bide.time_left()))

    await Exchange(headers=[(b"priority", b"critical"), (b"x-deadline", b"1")]).run(Middleware(app))
    await Exchange("/c").run(Middleware(Middleware(app), priority=by_path))
    assert seen == [("normal", None), ("critical", None)]


@pytest.mark.parametrize(("seconds", "status"), [(1, 504), (0, 504), (-1, 504), (None, 200)])
async def test_a_deadline_reaches_the_handlers_policy_and_gives_504(seconds, status):
    async def app(scope, receive, send):
        assert seconds is None or seconds > 0
        await bide.retrying(on=OSError).call(anyio.sleep, 5)
        await respond(send)

    exchange = Exchange()
    assert await exchange.run(Middleware(app, deadline=lambda scope: seconds)) == status
    assert exchange.latency == pytest.approx(5 if seconds is None else max(0, seconds))
    assert b"retry-after" not in exchange.headers


async def test_a_deadline_bounds_the_wait_and_spares_a_request_that_could_not_finish():
    app, exchanges = App(1), requests("/0", "/1", "/2", "/3", "/4")
    guarded = Middleware(app, bulkhead=bide.Bulkhead(1, max_wait=9), deadline=2.5)
    assert (await arrive(guarded, *exchanges))[:3] == [200, 200, 503]
    assert "/2" not in app.paths
    waiter = Exchange(at=9)
    await arrive(
        Middleware(App(5), bulkhead=bide.Bulkhead(1, max_wait=9), deadline=2),
        Exchange(at=9),
        waiter,
        pace=0.01,
    )
    assert (waiter.status, waiter.latency) == (503, pytest.approx(2.01))


@pytest.mark.parametrize(
    ("exempt", "scope"),
    [
        ("/health", {"path": "/health"}),
        (["/live", "/health/"], {"path": "/health"}),
        ({"/health"}, {"path": "/api/health/", "root_path": "/api"}),
        (lambda scope: scope["path"].startswith("/h"), {"path": "/health"}),
    ],
)
async def test_an_exempt_request_passes_spent_guards(exempt, scope):
    limiter, bulkhead = bide.TokenBucket(1, per=99, max_wait=0), bide.Bulkhead(1, max_wait=0)
    guarded = Middleware(App(1), limiter=limiter, bulkhead=bulkhead, exempt=exempt)
    exchanges = Exchange("/"), Exchange(**scope), Exchange("/x/health")
    assert await arrive(guarded, *exchanges, pace=0.1) == [200, 200, 429]


async def test_several_limiters_are_paid_together():
    each = bide.Keyed(lambda address: bide.TokenBucket(1, per=99, max_wait=0))
    overall = bide.TokenBucket(1, per=99, burst=3, max_wait=0)
    guarded = Middleware(App(), limiter=[each, overall], key=client_address)
    clients = [("a", 1), ("a", 2), None, None, ("b", 1), ("c", 1)]
    statuses = [await Exchange(client=client).run(guarded) for client in clients]
    assert statuses == [200, 429, 200, 429, 200, 429]
    assert each["c"].statistics().tokens == 1


async def test_a_client_that_waits_for_its_quota_takes_no_place_at_the_bulkhead():
    limiters = bide.Keyed(lambda path: bide.TokenBucket(1, per=5, max_wait=20))
    bulkhead = bide.Bulkhead(1, max_waiters=0)
    guarded = Middleware(App(1), limiter=limiters, key=lambda s: s["path"], bulkhead=bulkhead)
    exchanges = Exchange("/a"), Exchange("/a", at=1.5), Exchange("/b", at=2)
    assert await arrive(guarded, *exchanges) == [200] * 3


@pytest.mark.parametrize("kind", ["limiter", "bulkhead"])
async def test_a_queued_request_whose_client_has_left_is_not_run(kind):
    guard = {"limiter": bide.TokenBucket, "bulkhead": bide.Bulkhead}[kind](1, max_wait=9)
    app, gone = App(1), Exchange("/gone", (b"a", b"b"), at=0.1, leaves_after=0.3)
    last = Exchange("/last", at=0.2)
    await arrive(Middleware(app, **{kind: guard}), Exchange("/first"), gone, last)
    assert app.paths == ["/first", "/last"]
    assert (gone.latency, last.latency) == pytest.approx((0.3, 1.8))


@pytest.mark.parametrize("size", [0, 3, 500])
async def test_a_queued_request_keeps_its_body_and_hears_of_a_later_disconnect(size):
    chunks, seen = [b"%04d" % index * 256 for index in range(size)] or [b""], []

    async def app(scope, receive, send):
        if scope["path"] == "/first":
            await anyio.sleep(1)
            seen.append(len(upload.chunks))
        else:
            while (message := await receive())["type"] == "http.request":
                seen.append(message["body"])

    upload = Exchange("/upload", chunks, at=0.1, leaves_after=2)
    await arrive(Middleware(app, bulkhead=bide.Bulkhead(1, max_wait=9)), Exchange("/first"), upload)
    assert seen == [max(0, size - 64), *chunks]
    assert anyio.current_time() == pytest.approx(2.1)


async def test_a_client_that_expects_100_continue_is_not_asked_for_its_body():
    upload = Exchange(chunks=[b"large"], at=0.1, headers=[(b"expect", b"100-continue")])
    await arrive(Middleware(App(1), bulkhead=bide.Bulkhead(1, max_wait=0.2)), Exchange(), upload)
    assert (upload.status, list(upload.chunks)) == (503, [b"large"])


async def test_the_error_of_a_request_that_waited_comes_out_as_it_is():
    async def app(scope, receive, send):
        raise KeyError

    bulkhead = bide.TokenBucket(1, max_wait=5)
    await bulkhead.acquire()
    with pytest.raises(KeyError):
        await Exchange().run(Middleware(app, limiter=bulkhead))


async def test_a_background_task_holds_no_slot():
    async def app(scope, receive, send):
        await respond(send)
        await anyio.sleep(60)

    guarded = Middleware(app, bulkhead=bide.Bulkhead(1, max_wait=0))
    assert await arrive(guarded, *requests("/0", "/1")) == [200, 200]


@pytest.mark.parametrize(
    ("is_adaptive", "kind", "statuses"),
    [
        (False, b"text/event-stream", [503, 503]),
        (True, b"text/event-stream", [200, 200]),
        (True, b"text/csv", [503, 200]),
    ],
)
async def test_a_long_stream_has_no_deadline_and_no_slot_of_a_learned_limit(
    is_adaptive, kind, statuses
):
    async def app(scope, receive, send):
        if scope["path"] != "/stream":
            return await respond(send)
        await respond(send, [(b"content-type", kind)], more_body=True)
        for _ in range(5):
            await bide.retrying(on=()).call(anyio.sleep, 1)
            await send({"type": "http.response.body", "more_body": True})
        await send({"type": "http.response.body"})

    bulkhead = (
        bide.AdaptiveBulkhead(start=1, max_wait=0) if is_adaptive else bide.Bulkhead(1, max_wait=0)
    )
    stream, guarded = Exchange("/stream"), Middleware(app, bulkhead=bulkhead, deadline=2)
    assert await arrive(guarded, stream, Exchange(at=0.5), Exchange(at=2.5)) == [200, *statuses]
    assert (stream.latency, bulkhead.statistics().in_use) == (pytest.approx(5), 0)


async def test_routes_that_take_their_whole_deadline_do_not_shut_out_critical_ones():
    async def app(scope, receive, send):
        await anyio.sleep(0.005 if scope["path"] == "/c" else 1)
        await respond(send)

    bulkhead, exchanges = bide.Bulkhead(20, max_wait=0.9), storm(60, 6)
    await arrive(Middleware(app, bulkhead=bulkhead, priority=by_path, deadline=1), *exchanges)
    assert {each.status for each in exchanges if each.scope["path"] == "/c" and each.at > 1.5} == {
        200
    }


async def test_a_long_stream_does_not_make_queued_requests_look_hopeless():
    async def app(scope, receive, send):
        await respond(send, more_body=True)
        await anyio.sleep(60 if scope["path"] == "/stream" else 0.1)
        await send({"type": "http.response.body"})

    guarded = Middleware(app, bulkhead=bide.Bulkhead(1, max_wait=5), deadline=2)
    later = [Exchange(at=59.5 + index / 100) for index in range(3)]
    assert await arrive(guarded, Exchange("/stream"), *later) == [200] * 4


@pytest.mark.parametrize(
    "arguments",
    [
        {"priority": "critical"},
        {"deadline": 0},
        {"deadline": "2"},
        {"exempt": "health"},
        {"exempt": [b"/health"]},
        {"exempt": 3},
        {"limiter": [bide.Bulkhead(1, max_wait=0)]},
        {"bulkhead": bide.TokenBucket(1, max_wait=0)},
    ],
    ids=repr,
)
def test_a_bad_argument_names_itself(arguments):
    with pytest.raises((TypeError, ValueError), match=f"^{min(arguments)} must"):
        Middleware(App(), **arguments)


# Overload.


def storm(rate, seconds):
    rng, at, exchanges = random.Random(1), 0, []
    while (at := at + rng.expovariate(rate)) < seconds:
        exchanges.append(Exchange("/c" if rng.random() < 0.2 else "/", at=at, leaves_after=1))
    return exchanges


@pytest.mark.parametrize(
    ("app", "make", "capacity", "most_p99"),
    [
        ({"hogs": 0.007}, lambda: bide.AdaptiveBulkhead(max_wait=0.5), 1 / 0.007, 0.1),
        ({"hogs": 0.007}, lambda: bide.Bulkhead(20, max_waiters=100), 1 / 0.007, 0.1),
        ({"sleeps": 0.05}, lambda: bide.Bulkhead(5, max_wait=0.5), 100, 0.15),
    ],
)
async def test_three_times_capacity(app, make, capacity, most_p99):
    exchanges, bulkhead = storm(3 * capacity, 3.2), make()
    await arrive(Middleware(App(**app), bulkhead=bulkhead, priority=by_path), *exchanges)
    scored = [each for each in exchanges if 1.2 <= each.at < 2.2]
    served = [each.latency for each in scored if each.status == 200]
    assert len(served) > 0.95 * capacity
    assert statistics.quantiles(served, n=100)[-1] < most_p99
    assert {each.status for each in scored if each.scope["path"] == "/c"} == {200}
    assert (bulkhead.statistics().in_use, bulkhead.statistics().waiting) == (0, 0)


@on_asyncio
async def test_nothing_is_refused_at_four_fifths_of_capacity():
    guarded = Middleware(App(hogs=0.007), bulkhead=bide.AdaptiveBulkhead(max_wait=0.5))
    assert set(await arrive(guarded, *storm(0.8 / 0.007, 8))) == {200}


async def test_a_burst_that_has_slots_is_served_even_if_nobody_may_wait():
    guarded = Middleware(App(hogs=0.007), bulkhead=bide.Bulkhead(30, max_wait=0))
    assert set(await arrive(guarded, *[Exchange() for _ in range(30)])) == {200}


@on_asyncio
@pytest.mark.parametrize("rate", [20, 100, 600])
async def test_other_work_that_hogs_the_loop_does_not_shut_requests_out(rate):
    async def crunch():
        while True:
            current_clock().jump(0.006)
            await anyio.sleep(0)

    async def accept_all():
        for each in exchanges:
            if each.at > anyio.current_time():
                await anyio.sleep_until(each.at)
            group.start_soon(each.run, guarded)
        await anyio.sleep(1)
        group.cancel_scope.cancel()

    exchanges, guarded = (
        storm(rate, 1.5),
        Middleware(App(), bulkhead=bide.Bulkhead(50, max_wait=0.5)),
    )
    async with anyio.create_task_group() as group:
        group.start_soon(crunch)
        group.start_soon(accept_all)
    assert {each.status for each in exchanges} == {200}
    assert max(each.latency for each in exchanges) < 0.4


@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_a_rush_of_cheap_requests_keeps_the_limit_and_leaves_no_slot_behind(monkeypatch):
    monkeypatch.setattr("bide.http._door._RUSH_GAP", 1e9)  # however slow this machine is
    bulkhead, seen = bide.Bulkhead(3, max_wait=60), []

    async def app(scope, receive, send):
        seen.append(bulkhead.statistics().in_use)
        if scope["path"] == "/slow":
            await anyio.sleep(0.001)
        await respond(send)

    guarded = Middleware(app, bulkhead=bulkhead)
    exchanges = [Exchange("/slow" if index > 200 and index % 3 else "/") for index in range(260)]
    assert set(await arrive(guarded, *exchanges)) == {200}
    await anyio.sleep(0.01)
    assert (min(seen), max(seen), bulkhead.statistics().in_use) == (1, 3, 0)


@on_asyncio
async def test_the_default_client_gets_nearly_all_that_a_shedding_server_can_give():
    server, done = Middleware(App(0.1), bulkhead=bide.Bulkhead(3, max_wait=0.5)), []

    async def get():
        try:
            if (await client.get("http://shop/")).status_code == 200:
                done.append(anyio.current_time())
        except bide.RejectedError:
            pass

    async with (
        AsyncClient(transport=httpx.ASGITransport(server)) as client,
        anyio.create_task_group() as group,
    ):
        for each in storm(3 * 30, 20):
            await anyio.sleep_until(each.at)
            group.start_soon(get)
        group.cancel_scope.cancel()
    assert len(done) / 20 >= 0.95 * 30
