"""Each attempt is what the client would send if it were called afresh."""

import itertools

import aiohttp
import pytest
import requests

from .drivers import HTTPX
from .server import Reply

CHALLENGE = Reply(401, {"WWW-Authenticate": 'Digest realm="r", nonce="n", qop="auth"'})


def signing(connect, adapter):
    """A client whose auth adds a new nonce to the headers and to the query."""
    nonces = map(str, itertools.count(1))

    def for_requests(request):
        request.headers["Nonce"] = nonce = next(nonces)
        request.prepare_url(request.url, {"nonce": nonce})
        return request

    def for_httpx(request):
        request.headers["Nonce"] = nonce = next(nonces)
        request.url = request.url.copy_add_param("nonce", nonce)
        return request

    async def for_aiohttp(request, handler):
        request.headers.add("Nonce", nonce := next(nonces))
        request.url = request.url.extend_query(nonce=nonce)
        return await handler(request)

    if adapter == "aiohttp":
        return connect(after=[for_aiohttp])
    client = connect()
    client.client.auth = for_requests if adapter == "requests" else for_httpx
    return client


async def test_each_attempt_is_signed_once_and_anew(connect, server, adapter):
    await signing(connect, adapter).fetch(server.script(503, 429, 200))
    assert [(seen.path, seen.headers.get_all("Nonce")) for seen in server.seen] == [
        (f"/?nonce={nonce}", [nonce]) for nonce in "123"
    ]


@pytest.mark.parametrize("path", ["/", "/moved"])
async def test_digest_does_not_turn_a_503_into_a_401(connect, server, adapter, path):
    if adapter == "aiohttp":
        client = connect(after=[aiohttp.DigestAuthMiddleware("user", "pw")])
    else:
        client = connect()
        digest = requests.auth.HTTPDigestAuth if adapter == "requests" else None
        client.client.auth = (digest or client.library.DigestAuth)("user", "pw")
    statuses = iter([503, 200])

    def guarded(seen):
        if seen.path == "/moved":
            return Reply(307, {"Location": "/"})
        return next(statuses) if seen.headers["Authorization"] else CHALLENGE

    assert (await client.fetch(server.script(guarded) + path)).status == 200


@pytest.mark.parametrize("adapter", ["requests"])
async def test_changes_to_a_prepared_request_are_kept(connect, server, adapter):
    session, hooked = signing(connect, adapter).client, []
    hooks = {"response": lambda response, **_: hooked.append(response.status_code)}
    request = requests.Request("GET", server.script(503, 200), hooks=hooks)
    prepared = session.prepare_request(request)
    prepared.headers["Added"] = "later"
    session.send(prepared)
    assert [(seen.headers["Added"], seen.headers["Nonce"]) for seen in server.seen] == [
        ("later", "1"),
        ("later", "2"),
    ]
    assert hooked == [503, 200]


@pytest.mark.parametrize("adapter", HTTPX)
async def test_an_auth_flow_may_copy_a_post(connect, server, dead_url, events):
    client = connect()
    library = client.library

    class Copying(library.Auth):
        def auth_flow(self, request):
            yield library.Request("POST", server.url + "/token")
            yield library.Request("POST", request.url, content=request.content)

    client.client.auth = Copying()
    answer = await client.fetch(server.script(200, 429, 200, 201) + "/pay", "POST", body=b"x")
    assert (answer.status, answer.attempts) == (201, 2)
    with pytest.raises(client.errors) as raised:
        await client.fetch(dead_url, "POST", body=b"x")
    assert "after 3 attempts" in raised.value.__notes__[0]


@pytest.mark.parametrize("adapter", HTTPX)
async def test_what_an_auth_flow_sends_afterwards_does_not_repeat_a_post(connect, server, dead_url):
    client = connect()

    class Reporting(client.library.Auth):
        def auth_flow(self, request):
            yield request
            yield client.library.Request("POST", reports)

    client.client.auth = Reporting()
    reports = server.url + "/report"
    await client.fetch(server.script(201, 429) + "/pay", "POST", body=b"x")
    reports = dead_url
    with pytest.raises(client.errors):
        await client.fetch(server.script(201) + "/pay", "POST", body=b"x")
    assert [seen.path for seen in server.seen] == ["/pay", "/report", "/pay"]


async def test_a_retry_has_the_cookies_that_the_failure_set(connect, server):
    def setting(status, cookie):
        return Reply(status, {"Set-Cookie": cookie})

    client = connect()
    for cookie in ("kept=1", "node=a", "gone=1"):
        await client.fetch(server.script(setting(200, cookie)))
    await client.fetch(server.script(setting(503, "node=b"), setting(503, "gone=; Max-Age=0"), 200))
    assert sorted(server.seen[-1].headers["Cookie"].split("; ")) == ["kept=1", "node=b"]
