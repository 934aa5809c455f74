"""What every client retries, and what it hands back."""

import io
import ssl
import time

import pytest

import bide
import bide.http
from bide.testing import instant

from .drivers import ALL, ASYNC, BLOCKING, EACH_KIND, quick
from .server import RESET, STALL, Reply, Server


def retries(events):
    return [event for event in events if isinstance(event, bide.events.RetryScheduled)]


async def test_transient_statuses_are_retried(connect, server):
    client = connect(policy=quick(attempts=8))
    answer = await client.fetch(server.script(408, 429, 500, 502, 503, 504, 529, 200))
    assert (answer.status, answer.body, answer.attempts) == (200, b"hello!", 8)


async def test_other_statuses_are_results(connect, server):
    breaker = bide.CircuitBreaker(consecutive=1)
    client = connect(policy=quick(breaker=breaker))
    for status in (200, 400, 401, 403, 404, 409, 501):
        answer = await client.fetch(server.script(status))
        assert (answer.status, answer.attempts) == (status, 1)
    assert len(server.seen) == 7
    assert breaker.state == "closed"


async def test_the_last_response_is_returned(connect, server):
    client = connect()
    answer = await client.fetch(server.script(500, 502, Reply(503, body=b"the third")))
    assert (answer.status, answer.body, answer.attempts) == (503, b"the third", 3)
    with pytest.raises(client.status_error) as raised:
        answer.response.raise_for_status()
    assert bide.http.transient(raised.value)
    assert not bide.http.throttled(raised.value)


@pytest.mark.parametrize("fault", [RESET, Reply(then="cut")], ids=["reset", "cut"])
async def test_broken_connections_are_retried(connect, server, fault):
    answer = await connect().fetch(server.script(fault, fault, 200))
    assert (answer.body, answer.attempts) == (b"hello!", 3)


async def test_stalls_are_retried_and_end_in_the_clients_own_error(connect, server, events):
    client = connect(policy=quick(attempts=2))
    with pytest.raises(client.errors) as raised:
        await client.fetch(server.script(STALL, Reply(then="stall")), timeout=0.03)
    assert "after 2 attempts" in raised.value.__notes__[0]
    assert bide.http.transient(raised.value)


async def test_attempts_are_not_multiplied(connect, server):
    client = connect()
    for total in (3, 6):
        with pytest.raises(client.errors):
            await client.fetch(server.script(RESET))
        assert len(server.seen) == total


async def test_a_post_that_may_have_arrived_is_not_repeated(connect, server):
    client = connect()
    assert (await client.fetch(server.script(503, 200), "POST", body=b"x")).status == 503
    for fault in (RESET, Reply(then="cut")):
        with pytest.raises(client.errors):
            await client.fetch(server.script(fault, 200), "POST", body=b"x")
    assert len(server.seen) == 3


async def test_a_post_that_was_refused_or_never_sent_is_repeated(connect, server, dead_url, events):
    client = connect()
    assert (await client.fetch(server.script(429, 200), "POST", body=b"x")).attempts == 2
    with pytest.raises(client.errors):
        await client.fetch(dead_url, "POST", body=client.one_shot([b"x"]))
    assert len(retries(events)) == 1 + 2


async def test_a_redirected_post_is_not_repeated(connect, server, dead_url):
    client = connect()
    await client.fetch(server.script(Reply(303, {"Location": "/next"}), 429), "POST", body=b"x")
    with pytest.raises(client.errors):
        await client.fetch(server.script(Reply(303, {"Location": dead_url})), "POST", body=b"x")
    assert [seen.method for seen in server.seen].count("POST") == 2


async def test_opting_in(connect, server):
    async def attempts(client, path="", **options):
        return (await client.fetch(server.script(503, 200) + path, "POST", **options)).attempts

    client = connect()
    assert await attempts(client, headers={"idempotency-KEY": "k"}) == 2
    with bide.http.idempotent():
        assert await attempts(client) == 2
    assert await attempts(client) == 1
    assert await attempts(connect(idempotent=True)) == 2
    client = connect(idempotent=lambda request: str(request.url).endswith("/search"))
    assert [await attempts(client, "/search"), await attempts(client, "/pay")] == [2, 1]


async def test_redirects_work_under_a_bulkhead_of_one(connect, server):
    client = connect(policy=quick(bulkhead=bide.Bulkhead(1, max_wait=0)))
    hops = Reply(302, {"Location": "/a"}), Reply(307, {"Location": "/b"})
    answer = await client.fetch(server.script(*hops, 200))
    assert [client.status(hop) for hop in answer.response.history] == [302, 307]
    assert (answer.body, server.seen[-1].path) == (b"hello!", "/b")


class Unseekable(io.RawIOBase):
    def __init__(self, data):
        self.readinto = io.BytesIO(data).readinto


async def test_a_body_that_can_be_read_once_is_not_sent_twice(connect, server):
    client = connect()
    answer = await client.fetch(server.script(429, 200), "PUT", body=client.one_shot([b"a", b"b"]))
    assert answer.status == 429
    assert [seen.body for seen in server.seen] == [b"ab"]


async def test_a_form_is_repeated_only_with_the_same_bytes(connect, server, adapter, tmp_path):
    client = connect()
    (tmp_path / "file").write_bytes(b"payload")
    with open(tmp_path / "file", "rb") as file:
        assert (await client.fetch(server.script(503, 200), "PUT", file=file)).attempts == 2
    assert server.seen[0].body == server.seen[1].body
    with Unseekable(b"payload") as file:
        answer = await client.fetch(server.script(503, 200), "PUT", file=file)
    assert answer.attempts == (2 if adapter == "requests" else 1)  # requests reads it up front
    assert all(b"payload" in seen.body for seen in server.seen)


@pytest.mark.parametrize("adapter", [*BLOCKING, "aiohttp"])  # async httpx takes no plain file
async def test_a_file_is_rewound_to_where_it_was(connect, server, tmp_path):
    (tmp_path / "file").write_bytes(b"skip,payload")
    with open(tmp_path / "file", "rb") as on_disk:
        for file in (on_disk, io.BytesIO(b"skip,payload")):
            file.seek(5)
            url = server.script(503, RESET, 200)
            await connect().fetch(url, "PUT", body=file, headers={"Content-Length": "7"})
    assert [seen.body for seen in server.seen] == [b"payload"] * 6


async def test_a_hint_is_a_floor(connect, server, events):
    started = time.monotonic()
    await connect().fetch(server.script(Reply(503, {"retry-after-ms": "20"}), 200))
    assert time.monotonic() - started >= 0.02
    assert [event.cause for event in retries(events)] == ["hint"]


THEN = "Tue, 05 Jan 2021 10:00:00 GMT"  # the server's clock is years behind
HINTS = {
    "epoch-ms": {"Date": THEN, "X-RateLimit-Remaining": 0, "X-RateLimit-Reset": 1609840830000},
    "dated": {"Date": THEN, "Retry-After": THEN.replace("00 GMT", "30 GMT")},
    "twice": {"Retry-After": [10, 30]},
    "two-quotas": {"RateLimit": ['"a";r=0;t=2', '"b";r=0;t=30', '"c";r=5;t=90']},
}


@pytest.mark.parametrize("adapter", EACH_KIND)
@pytest.mark.parametrize("hint", HINTS)
async def test_a_hint_is_read_as_the_server_meant_it(connect, server, hint):
    with instant() as clock:
        answer = await connect(policy=None).fetch(server.script(Reply(429, HINTS[hint]), 200))
    assert answer.status == 200
    assert 25 <= clock.skipped <= 40


async def test_a_cdns_gateway_error_is_retried_and_counted(connect, server):
    policy = quick()
    assert (await connect(policy=policy).fetch(server.script(522, 524, 200))).attempts == 3
    assert policy.breaker.statistics().failures == 2


async def test_a_malformed_hint_means_backoff_and_a_long_one_ends_it(connect, server):
    script = Reply(503, {"Retry-After": "soon"}), Reply(503, {"Retry-After": "3600"}), 200
    answer = await connect().fetch(server.script(*script))
    assert (answer.status, answer.attempts) == (503, 2)


@pytest.mark.parametrize(
    "refusal", [Reply(429), Reply(403, {"X-RateLimit-Remaining": "0"})], ids=["429", "403"]
)
async def test_throttling_slows_the_limiter_and_spares_the_breaker(connect, server, refusal):
    policy = quick(attempts=12)
    answer = await connect(policy=policy).fetch(server.script(refusal))
    assert answer.attempts == 12
    assert policy.limiter.rate == 1000
    assert policy.breaker.statistics().failures == 0


async def test_each_origin_has_its_own_default_policy(connect, server):
    client = connect(policy=None)
    await client.fetch(server.url)
    (breaker,) = [
        guard
        for guard in bide.live_guards()
        if isinstance(guard, bide.CircuitBreaker) and guard.name == server.url
    ]
    breaker.force_open()
    with pytest.raises(bide.CircuitOpenError) as raised:
        await client.fetch(server.url.replace("//", "//user:secret@") + "/path")
    assert raised.value.name == server.url
    with Server() as other:
        assert (await client.fetch(other.url)).status == 200


async def test_a_function_or_keyed_gives_each_origin_its_policy(connect, server):
    origins = []

    def policy_for(origin):
        origins.append(origin)
        return quick(attempts=2)

    keyed = bide.Keyed(policy_for)
    for client in (connect(policy=policy_for), connect(policy=keyed), connect(policy=keyed)):
        for path in ("/a", "/b"):
            assert (await client.fetch(server.script(503) + path)).attempts == 2
    assert origins == [server.url] * 2


async def test_nonsense_is_refused(connect, server):
    with pytest.raises(TypeError, match=r"policy must be a Policy.*3"):
        connect(policy=3)
    with pytest.raises(TypeError, match=r"call it, as in policy=bide.http.policy\(\)"):
        connect(policy=bide.http.policy)
    with pytest.raises(TypeError, match=r"idempotent must be.*POST"):
        connect(idempotent=["POST"])
    with pytest.raises(TypeError, match="policy must give a Policy"):
        await connect(policy=lambda origin: bide.Bulkhead(1)).fetch(server.url)


async def test_own_on_sees_the_clients_status_error_but_cannot_repeat_a_post(connect, server):
    status_error = connect().status_error
    client = connect(policy=quick(on=status_error))
    assert (await client.fetch(server.script(409, 200))).attempts == 2
    assert (await client.fetch(server.script(409, 200), "POST")).status == 409
    assert (await connect(policy=quick(on=())).fetch(server.script(503, 200))).status == 503


async def test_until_polls_but_cannot_repeat_a_post(connect, server):
    client = connect(policy=quick(until=lambda response: client.status(response) == 200))
    assert (await client.fetch(server.script(202, 404, 200))).attempts == 3
    assert (await client.fetch(server.script(202), "POST")).attempts == 1
    with pytest.raises(bide.GaveUpError) as raised:
        await client.fetch(server.url)
    assert client.status(raised.value.result) == 202


@pytest.mark.parametrize("adapter", ASYNC)
async def test_attempt_timeout_is_retried_only_where_that_is_safe(connect, server):
    client = connect(policy=quick(attempt_timeout=0.02))
    for method, retried in (("GET", True), ("POST", False)):
        with pytest.raises(bide.AttemptTimeoutError) as raised:
            await client.fetch(server.script(STALL), method)
        assert ("after 3 attempts" in str(getattr(raised.value, "__notes__", ""))) == retried


@pytest.mark.parametrize("adapter", BLOCKING)
async def test_a_blocking_client_refuses_what_it_cannot_do(connect):
    with pytest.raises(TypeError, match="attempt_timeout"):
        connect(policy=quick(attempt_timeout=1))
    with pytest.raises(TypeError, match="hedge"):
        connect(policy=quick(hedge=bide.Hedge(1)))


async def test_verify_works_and_a_bad_certificate_is_not_retried(connect, certificates, events):
    context, own, other = certificates
    with Server(context) as server:
        client = connect(ca=other)
        with pytest.raises(client.errors) as raised:
            await client.fetch(server.url)
        assert not bide.http.transient(raised.value)
        assert not retries(events)
        assert (await connect(ca=own).fetch(server.script(503, RESET, 200))).attempts == 3


async def test_local_mistakes_are_not_retried(connect, server, events):
    client = connect()
    for url, headers in (("ftp://127.0.0.1/", {}), (server.url, {"X": "a\nb"})):
        with pytest.raises((client.errors, ValueError)) as raised:
            await client.fetch(url, headers=headers)
        assert not bide.http.transient(raised.value)
    assert not retries(events)


async def test_an_error_being_handled_does_not_change_the_verdict(connect, server):
    client = connect()
    try:
        raise ssl.SSLCertVerificationError
    except OSError:
        assert (await client.fetch(server.script(RESET, 200))).attempts == 2


async def test_proxies_work_and_their_denial_is_not_retried(connect, server, dead_url):
    client = connect(proxy=server.script(503, 200, 407))
    assert (await client.fetch(dead_url + "/far")).attempts == 2
    assert server.seen[0].path == dead_url + "/far"
    with pytest.raises(client.errors):
        await client.fetch(dead_url.replace("http", "https"))
    assert len(server.seen) == 3


@pytest.mark.parametrize("adapter", [name for name in ALL if name != "aiohttp"])
async def test_auth_works_and_a_raising_hook_keeps_its_error(connect, server, adapter):
    def check(response, **_):
        response.raise_for_status()

    async def check_async(response):
        check(response)

    client = connect(connections=1)
    client.client.auth = ("user", "pw")
    hooks = client.client.hooks if adapter == "requests" else client.client.event_hooks
    hooks["response"].append(check_async if client.is_async else check)
    with pytest.raises(client.status_error):
        await client.fetch(server.script(503))
    assert [seen.headers["Authorization"] for seen in server.seen] == ["Basic dXNlcjpwdw=="] * 3
