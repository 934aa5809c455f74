"""`pool=`: a request to any of its origins goes to the chosen one."""

import ssl

import pytest
import trustme

import bide
import bide.http

from .drivers import ASYNC, quick
from .server import STALL, Reply, Server


@pytest.fixture
def other():
    """A server under another name, so that it has cookies of its own."""
    with Server(host="localhost") as other:
        yield other


async def test_a_request_fails_over_with_the_right_host(connect, server, dead_url):
    client = connect(pool=bide.Pool([dead_url], [server.url]))
    answer = await client.fetch(dead_url + "/a%2Fb?q=1", "POST", body=client.one_shot([b"x"]))
    assert answer.attempts == 2
    assert str(answer.response.url) == server.url + "/a%2Fb?q=1"
    (seen,) = server.seen
    assert (seen.path, seen.body) == ("/a%2Fb?q=1", b"x")
    assert seen.headers.get_all("Host") == [f"127.0.0.1:{server.port}"]
    await client.fetch(dead_url, headers={"Host": "own.example"})
    assert server.seen[-1].headers["Host"] == "own.example"


async def test_a_post_is_not_repeated_elsewhere(connect, server, other):
    client = connect(pool=bide.Pool([server.script(502)], [other.url]))
    assert (await client.fetch(other.url, "POST", body=b"x")).status == 502
    assert not other.seen


async def test_other_origins_are_left_alone(connect, server, other):
    await connect(policy=None, pool=[server.url.upper() + "/"]).fetch(other.url)
    assert (len(server.seen), len(other.seen)) == (0, 1)


async def test_the_tls_name_is_that_of_the_chosen_origin(connect, dead_url, tmp_path):
    authority, context, names = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    context.sni_callback = lambda connection, name, context: names.append(name)
    with Server(context, host="localhost") as server:
        client = connect(ca=str(tmp_path / "ca.pem"), pool=bide.Pool([server.url], [dead_url]))
        assert (await client.fetch(dead_url)).status == 200
    assert names == ["localhost"]


async def test_each_origin_gets_its_own_cookies(connect, server, other):
    pool = bide.Pool([server.url])
    client = connect(pool=pool)
    await client.fetch(server.script(Reply(200, {"Set-Cookie": "first=1"})))
    pool.update([other.script(Reply(200, {"Set-Cookie": "second=2"}))])
    for _ in range(2):
        await client.fetch(server.url)
    pool.update([server.url])
    await client.fetch(server.url)
    assert [seen.headers["Cookie"] for seen in other.seen] == [None, "second=2"]
    assert [seen.headers["Cookie"] for seen in server.seen] == [None, "first=1"]


async def test_a_redirect_goes_where_it_says(connect, server, other):
    client = connect(pool=bide.Pool([server.url], [other.url]))
    server.script(
        Reply(307, {"Location": "/here"}), Reply(307, {"Location": other.url + "/leader"})
    )
    assert (await client.fetch(other.url + "/start")).status == 200
    assert [seen.path for seen in server.seen] == ["/start", "/here"]
    assert [seen.path for seen in other.seen] == ["/leader"]


@pytest.mark.parametrize("adapter", ASYNC)
async def test_a_hedge_goes_to_another_origin(connect, server, other):
    for each in (server, other):
        each.script(lambda seen: STALL if len(server.seen + other.seen) == 1 else 200)
    policy = quick(hedge=bide.Hedge(0.05, max_load=1))
    await connect(policy=policy, pool=[server.url, other.url]).fetch(server.url)
    assert (len(server.seen), len(other.seen)) == (1, 1)


async def test_a_pool_of_origins_may_be_the_policys(connect, server, dead_url):
    client = connect(policy=quick(pool=bide.Pool([server.url], [dead_url])))
    assert (await client.fetch(dead_url)).attempts == 1


async def test_a_target_that_is_no_origin_is_refused(connect):
    for target in ("eu-1", "http://127.0.0.1/v1", "http://user:secret@127.0.0.1", 3):
        with pytest.raises(ValueError, match="pool: target 1 of tier 0 is not an origin") as raised:
            connect(pool=bide.Pool(["http://127.0.0.1", target]))
        assert "secret" not in str(raised.value)
    with pytest.raises(TypeError, match="pool must be"):
        connect(pool="http://127.0.0.1")


async def test_the_default_limiter_gives_way_to_those_of_each_target(connect, server, other):
    spent = server.script(Reply(429, {"Retry-After": "100"}))
    client = connect(
        policy=bide.http.policy(total_timeout=10), pool=bide.Pool([spent], [other.url])
    )
    for _ in range(3):
        assert (await client.fetch(spent, "POST")).status == 200
    assert len(server.seen) == 1


async def test_a_limiter_that_was_asked_for_stays(connect, server):
    limiter = bide.TokenBucket(1, per=3600, max_wait=0)
    client = connect(policy=bide.http.policy(limiter=limiter), pool=[server.url])
    await client.fetch(server.url)
    with pytest.raises(bide.RateLimitedError):
        await client.fetch(server.url)


async def test_a_policy_for_one_request_keeps_the_pool(connect, server, dead_url):
    client = connect(pool=bide.Pool([server.url], [dead_url]))
    with bide.http.using(quick(attempts=1)):
        assert (await client.fetch(dead_url)).status == 200


async def test_no_target_is_blamed_for_another_origin(connect, server, dead_url):
    client = connect(policy=quick(pool=(pool := bide.Pool([server.url]))))
    with pytest.raises(client.errors):
        await client.fetch(dead_url)
    assert (pool.statistics()[0].calls, server.seen) == (0, [])


@pytest.mark.parametrize("adapter", ["httpx-asyncio", "httpx2-blocking"])
async def test_auth_can_read_a_key_from_the_policys_pool(connect, server):
    def auth(request):
        request.headers["Authorization"] = bide.current_attempt().target
        return request

    client = connect(policy=bide.http.policy(pool=bide.Pool(["first"], ["second"])), auth=auth)
    await client.fetch(server.script(Reply(429, {"Retry-After": "100"}), 200), "POST")
    assert [seen.headers["Authorization"] for seen in server.seen] == ["first", "second"]
