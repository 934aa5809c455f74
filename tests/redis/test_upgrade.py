"""A fleet in which release 0.1, taken from the repository's history, still runs."""

import io
import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import anyio
import pytest

import bide

from .fleet import until
from .test_contract import HOUR, about, rejection

pytestmark = pytest.mark.parametrize("kind", ["redis"])

RELEASE = "92ee4f3"
# Runs each line that it is sent, and prints what that left in `result`.
OLD_PROCESS = """
import functools, json, sys, threading, time, redis, bide, bide.redis
assert bide.__file__.startswith(sys.argv[2])
client, times = redis.Redis.from_url(sys.argv[1]), []

def make(kind, *args, **options):
    return getattr(bide.redis, kind)(client, key, *args, store_timeout=20, **options)

def attempt(guard, error=None):
    try:
        with guard:
            if error:
                raise error
            times.append(time.monotonic())
    except bide.RejectedError as rejection:
        return rejection.retry_after or "refused"
    except OSError:
        pass
    return "admitted"

def queue(guard, count):
    threads = [threading.Thread(target=attempt, args=[guard], daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    return threads

for line in sys.stdin:
    result = None
    exec(line)
    print(json.dumps(result), flush=True)
"""


@pytest.fixture(scope="module")
def old_process(tmp_path_factory, server):
    folder, root = tmp_path_factory.mktemp("release"), Path(__file__).parents[2]
    archive = subprocess.run(["git", "archive", RELEASE, "src"], cwd=root, capture_output=True)
    if archive.returncode:
        pytest.skip(f"commit {RELEASE} is not in this copy of the repository")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    with subprocess.Popen(
        [sys.executable, "-c", OLD_PROCESS, server.url, str(folder)],
        env=os.environ | {"PYTHONPATH": str(folder / "src")},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as process:
        yield process
        process.kill()


@pytest.fixture
def old(old_process, fleet):
    def run(line):
        print(line, file=old_process.stdin, flush=True)
        return json.loads(old_process.stdout.readline())

    run(f"key = {fleet.key!r}; times.clear()")
    return run


async def test_old_and_new_share_one_rate(fleet, old):
    old("bucket = make('TokenBucket', 200); bucket.pause(0.1); threads = queue(bucket, 20)")
    began = old("result = time.monotonic()") - 0.1
    times = await fleet.crowd([fleet.bucket(200)] * 20)
    times += old("[thread.join() for thread in threads]; result = times")
    assert len(times) == 40
    assert all(at - began >= index / 200 for index, at in enumerate(sorted(times)))


async def test_each_sees_the_others_debt_rate_pause_and_waiters(fleet, old):
    old("bucket = make('TokenBucket', 1); bucket.set_rate(1, 3600); bucket.acquire_sync(2)")
    old("queue(bucket, 3)")
    await until(lambda: old("result = bucket.statistics().waiting") == 3)
    assert await rejection(fleet, fleet.bucket(1, max_wait=0)) == about(5 * HOUR)
    bucket, ask = fleet.bucket(1), "result = attempt(make('TokenBucket', 1, max_wait=0))"
    async with anyio.create_task_group() as group:
        group.start_soon(bucket.acquire, 2)
        await until(lambda: bucket.statistics().waiting)
        await bucket.pause(100)
        assert old(ask) == about(7 * HOUR + 100)
        group.cancel_scope.cancel()
    assert old(ask) == about(5 * HOUR + 100)


async def test_old_waiters_are_never_taken_for_dead(fleet, old, monkeypatch):
    monkeypatch.setattr("bide.redis._shared_bucket.RENEW_EVERY", 0.01)
    old("bucket = make('TokenBucket', 1, 3600); bucket.acquire_sync(); queue(bucket, 2)")
    await until(lambda: old("result = bucket.statistics().waiting") == 2)
    with anyio.move_on_after(0.1):
        await fleet.bucket(1, HOUR).acquire()
    await anyio.sleep(0.05)
    assert await rejection(fleet, fleet.bucket(1, HOUR, max_wait=0)) == about(3 * HOUR)


async def test_old_and_new_share_slots_in_order(fleet, old):
    old("bulkhead = make('Bulkhead', 2); bulkhead.__enter__()")
    bulkhead, times = fleet.bulkhead(2), []

    async def enter():
        times.append(await fleet.call(bulkhead))

    async with anyio.create_task_group() as group, fleet.holding(bulkhead):
        assert old("result = attempt(make('Bulkhead', 2, max_wait=0))") == "refused"
        for waiting in (1, 2):
            group.start_soon(enter)
            await until(lambda waiting=waiting: bulkhead.statistics().waiting == waiting)
            old("threads = queue(bulkhead, 1)")
            while old("result = bulkhead.statistics().waiting") < waiting:
                await anyio.sleep(0.003)
    others = old("threads[0].join(); bulkhead.__exit__(None, None, None); result = times")
    assert times[0] < others[0] < times[1] < others[1]


async def test_old_and_new_share_one_outage(fleet, old):
    old("attempt(make('CircuitBreaker', consecutive=1, open_for=3600), OSError)")
    assert await rejection(fleet, fleet.breaker(max_wait=0), bide.CircuitOpenError) == about(HOUR)
    assert await fleet.breaker().reset()
    assert old("result = attempt(make('CircuitBreaker'))") == "admitted"

    breaker = fleet.breaker(consecutive=1, open_for=0)
    await fleet.fail(breaker)
    async with fleet.holding(breaker):
        assert old("result = attempt(make('CircuitBreaker'))") != "admitted"
    assert old("b = make('CircuitBreaker'); attempt(b); result = b.state") == "closed"
