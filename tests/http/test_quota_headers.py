"""The clients stay within the quotas that the server's headers announce."""

import collections
import math

import pytest

import bide
import bide.http
from bide.testing import instant

from .drivers import EACH_KIND
from .server import Reply

pytestmark = pytest.mark.parametrize("adapter", EACH_KIND)


def credential_of(seen):
    headers = [seen.headers[name] for name in ("Host", "Authorization", "X-RapidAPI-Key")]
    return *headers, seen.path.partition("api_key=")[2]


class Quotas:
    """Five requests a minute, for each token and resource."""

    def __init__(self, clock):
        self.clock, self.began = clock, clock()
        self.used = collections.Counter()
        self.refusals = 0

    def __call__(self, seen):
        resource = "search" if seen.path.startswith("/search") else "core"
        window, into = divmod(self.clock() - self.began, 60)
        self.used[key := (credential_of(seen), resource, window)] += 1
        headers = {
            "X-RateLimit-Limit": 5,
            "X-RateLimit-Remaining": max(0, 5 - self.used[key]),
            "X-RateLimit-Reset": math.ceil(60 - into),
            "X-RateLimit-Resource": resource,
        }
        self.refusals += self.used[key] > 5
        return Reply(429 if self.used[key] > 5 else 200, headers)


@pytest.fixture
def quotas(server):
    with instant() as clock:
        server.script(quotas := Quotas(clock))
        yield quotas


async def fetch_all(client, url, count, **options):
    for number in range(count):
        assert (await client.fetch(f"{url}?page={number}", **options)).status == 200


async def test_no_request_is_refused(connect, server, quotas):
    await fetch_all(connect(policy=None), server.url + "/users", 15)
    assert quotas.refusals == 0
    assert quotas.clock.skipped < 125


async def test_a_spent_quota_holds_up_no_other_resource(connect, server, quotas):
    client = connect(policy=None)
    await fetch_all(client, server.url + "/search/code", 5)
    await fetch_all(client, server.url + "/users", 5)
    assert quotas.clock.skipped < 1
    await fetch_all(client, server.url + "/search/code", 1)
    assert quotas.refusals == 0


@pytest.mark.parametrize("by", ["header", "auth", "key", "query"])
async def test_nor_any_other_credential(connect, server, quotas, adapter, by):
    def signed(user):
        if by == "query":
            return {"params": {"api_key": user}}
        if by == "key":
            return {"headers": {"X-RapidAPI-Key": user}}
        if by == "header" or adapter == "aiohttp":
            return {"headers": {"Authorization": f"Bearer {user}"}}
        return {"auth": (user, "pw")}

    client = connect(policy=None)
    for user in ("ann", "bob"):
        await fetch_all(client, server.url + "/users", 5, **signed(user))
    assert quotas.clock.skipped < 1
    await fetch_all(client, server.url + "/users", 1, **signed("ann"))
    assert quotas.refusals == 0


async def test_each_origin_of_a_pool_has_its_own(connect, server, quotas):
    origins = [server.url, server.url.replace("127.0.0.1", "localhost")]

    await fetch_all(connect(policy=None, pool=bide.Pool(origins)), server.url, 10)
    assert (quotas.refusals, quotas.clock.skipped < 1) == (0, True)
