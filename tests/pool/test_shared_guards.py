"""A target's guards may live in Redis, so that a fleet shares each key's quota."""

import uuid
from collections import Counter

import anyio
import pytest

import bide

from ..core.support import together
from ..redis.server import INSTALLED, redis_server

redis = pytest.importorskip("redis")
shared = pytest.importorskip("bide.redis")
pytestmark = pytest.mark.skipif(not INSTALLED, reason="redis-server is not installed")


@pytest.fixture(scope="module")
def url():
    with redis_server() as server:
        yield server.url


@pytest.fixture
def anyio_backend():
    return "asyncio"


def two_processes(client, role, make, *args, **options):
    prefix = uuid.uuid4().hex

    def factory(target):
        return make(client, prefix + target, *args, store_timeout=20, **options)

    return [bide.policy(on=OSError, pool=bide.Pool(["a", "b"], **{role: factory})) for _ in "12"]


def target():
    return bide.current_attempt().target


def test_each_targets_quota_is_spent_once_by_the_whole_fleet(url):
    with redis.Redis.from_url(url) as client:
        one, two = two_processes(
            client, "limiter", shared.TokenBucket, 3, 3600, burst=3, max_wait=5
        )
        picked = [one.call_sync(target), *(two.call_sync(target) for _ in range(5))]
        assert Counter(picked) == {"a": 3, "b": 3}
        with pytest.raises(bide.RateLimitedError) as refusal:
            one.call_sync(target)
        assert refusal.value.retry_after > 1000


async def test_each_targets_slot_has_one_holder_in_the_whole_fleet(url):
    inside = set()

    async def hold():
        assert target() not in inside
        inside.add(target())
        await anyio.sleep(0.01)
        inside.remove(target())
        return "ok"

    async with redis.asyncio.Redis.from_url(url) as client:
        policies = two_processes(client, "bulkhead", shared.Bulkhead, 1)
        with anyio.fail_after(30):
            outcomes, _ = await together(*(each.call(hold) for each in policies * 4))
        assert outcomes == ["ok"] * 8
        assert [one.in_flight for each in policies for one in each.pool.statistics()] == [0] * 4
