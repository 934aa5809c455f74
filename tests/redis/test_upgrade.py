"""A fleet in which release 0.1 still runs. The scripts in release_0_1 are that release's own."""

import itertools
import json
import secrets
from pathlib import Path

import anyio
import pytest

import bide

from .fleet import until
from .test_contract import HOUR, Throttled, about, rejection

pytestmark = pytest.mark.parametrize("kind", ["redis"])

SCRIPTS = Path(__file__).with_name("release_0_1")
NO_LIMIT = -1


class OldMember:
    """Sends the batches that a guard of release 0.1 sends."""

    def __init__(self, admin, key, kind, **settings):
        self._admin, self._settings = admin, settings
        self._id, self._batches = secrets.token_hex(8), itertools.count(1)
        self._script = "".join((SCRIPTS / f"{name}.lua").read_text() for name in ("batch", kind))
        suffixes = (f"reply:{self._id}", "fleet", "state", "claims")
        self._keys = [f"bide:1:{{{kind}:{key}}}:{suffix}" for suffix in suffixes]

    def __call__(self, *operation, **settings):
        message = json.dumps([self._settings | settings, [operation]])
        args = self._id, next(self._batches), message
        reply = self._admin.eval(self._script, len(self._keys), *self._keys, *args)
        _, self.fleet, self.state, [result] = json.loads(reply)
        return result


@pytest.fixture
def old_bucket(admin, fleet):
    return OldMember(admin, fleet.key, "bucket", quota=1, per=HOUR, burst=1, declared=1 / HOUR)


@pytest.mark.parametrize("first", ["old", "new"])
async def test_old_and_new_share_one_quota(fleet, admin, first):
    old = OldMember(admin, fleet.key, "bucket", quota=1, per=HOUR, burst=9, declared=1 / HOUR)
    new, admitted = fleet.bucket(1, HOUR, burst=9), []
    for turn in range(first == "new", 20):
        admitted.append(await new.try_acquire() if turn % 2 else old("take", 1, 0)[0] == 0)
    assert admitted == [True] * 9 + [False] * (len(admitted) - 9)
    assert old.fleet == 2


async def test_each_sees_the_others_debt_pause_and_waiters(fleet, old_bucket):
    for cost in (2, 1, 1, 1):
        old_bucket("take", cost, NO_LIMIT)
    assert await rejection(fleet, fleet.bucket(1, HOUR, max_wait=0)) == about(5 * HOUR)
    bucket = fleet.bucket(1, HOUR)
    async with anyio.create_task_group() as group:
        group.start_soon(bucket.acquire, 2)
        await until(lambda: bucket.statistics().waiting)
        await bucket.pause(100)
        assert old_bucket("take", 1, 0) == [about(7 * HOUR + 100)]
        group.cancel_scope.cancel()
    assert old_bucket("take", 1, 0) == [about(5 * HOUR + 100)]


async def test_each_sees_the_others_rate(fleet, old_bucket):
    bucket = fleet.bucket(1, HOUR, max_wait=0)
    await bucket.acquire()
    old_bucket("set_rate", 1, 2 * HOUR)
    assert await rejection(fleet, bucket) == about(2 * HOUR)
    await bucket.set_rate(1, 3 * HOUR)
    assert old_bucket("take", 1, 0) == [about(3 * HOUR)]


async def test_each_obeys_the_others_refusal(fleet, admin):
    settings = {"quota": 1000, "per": 1, "burst": 1, "declared": 1000}
    OldMember(admin, fleet.key, "bucket", **settings)("pause", 120, 120)
    assert await rejection(fleet, fleet.bucket(1000)) == about(120)

    fleet.key += "2"
    await fleet.fail(fleet.bucket(1000), Throttled(HOUR))
    assert OldMember(admin, fleet.key, "bucket", **settings)("take", 1, NO_LIMIT) == [about(120)]


async def test_old_waiters_are_never_taken_for_dead(fleet, old_bucket, monkeypatch):
    monkeypatch.setattr("bide.redis._shared_bucket.RENEW_EVERY", 0.01)
    for _ in range(3):
        old_bucket("take", 1, NO_LIMIT)
    with anyio.move_on_after(0.1):
        await fleet.bucket(1, HOUR).acquire()
    await anyio.sleep(0.05)
    assert await rejection(fleet, fleet.bucket(1, HOUR, max_wait=0)) == about(3 * HOUR)


async def test_new_waiter_gets_the_place_that_an_old_one_gave_up(fleet, old_bucket):
    _, cancelled, _ = [old_bucket("take", 1, NO_LIMIT) for _ in range(3)]
    old_bucket("give_back", 1, *cancelled[1:])
    assert await rejection(fleet, fleet.bucket(1, HOUR, max_wait=0)) == about(HOUR)


async def test_old_and_new_share_slots_in_order(fleet, admin):
    old = OldMember(admin, fleet.key, "bulkhead", limit=2, lease=30, is_waiting=True)
    bulkhead, served = fleet.bulkhead(2), []

    async def serve(number):
        served.append(number)

    assert old("join", 1, True) == [1]
    async with anyio.create_task_group() as group:
        async with fleet.holding(bulkhead):
            assert old("join", 2, False) == []
            for waiting in (1, 2):
                group.start_soon(fleet.call, bulkhead, serve, waiting)
                await until(lambda waiting=waiting: bulkhead.statistics().waiting == waiting)
                assert old("join", 2 + waiting, True) == [0]
        await until(lambda: old("look") == [] and old.state == [2, [1, 3]])
        assert served == [1]
        old("leave", 3)
    old("look")
    assert (served, old.state) == ([1, 2], [2, [1, 4]])


async def test_old_and_new_share_one_outage(fleet, admin):
    old = OldMember(admin, fleet.key, "breaker", probes=1, successes=1, probe_timeout=30)
    old("open", 0, HOUR, 1, HOUR)
    assert await rejection(fleet, fleet.breaker(), bide.CircuitOpenError) == about(HOUR)
    assert await fleet.breaker().reset()

    breaker = fleet.breaker(consecutive=1, open_for=0)
    await fleet.fail(breaker)
    [period] = old("probe", 1)
    assert not await fleet.admits(fleet.breaker())
    old("end_probe", 1, period, False)
    async with fleet.holding(breaker):
        assert old("probe", 2) == []
    old("look")
    _, is_open, *_ = old.state
    assert not is_open
