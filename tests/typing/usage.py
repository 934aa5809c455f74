"""Checked by mypy and pyright, never run. An unneeded `type: ignore` is an error in both."""

import threading
from collections.abc import AsyncIterator, Awaitable
from datetime import timedelta
from typing import TypeVar, assert_type, overload

import anyio

import bide
import bide.testing

T = TypeVar("T")


def is_reset(error: OSError) -> bool:
    return error.errno == 104


policy = bide.retrying(on=OSError, total_timeout=timedelta(seconds=5))
breaker = bide.CircuitBreaker(on=(OSError, TimeoutError), open_for=30)
limiter = bide.TokenBucket(10, on=is_reset)
bide.retrying(on=OSError | ValueError, backoff=[0.1, 1], limiter=[limiter, limiter.take(3)])
bide.retrying(on=[OSError], backoff=bide.Exponential(jitter=0.2), bulkhead=bide.Bulkhead(3))
bide.retrying()  # type: ignore[call-arg]
bide.retrying(on=OSError, breaker=limiter)  # type: ignore[arg-type]
bide.Exponential(jitter="half")  # type: ignore[arg-type]


@bide.fallback(lambda error, *args, **kwargs: b"", on=OSError)
@policy
@breaker
@limiter
@bide.Bulkhead(3)
@bide.testing.Chaos()
async def fetch(url: str, *, timeout: float = 1) -> bytes:
    return url.encode()


@bide.fallback(lambda error, path: 0, on=OSError)
@policy
@breaker
def read(path: str) -> int:
    return len(path)


@policy
def identity(value: T) -> T:
    return value


@overload
def double(value: int) -> int: ...
@overload
def double(value: str) -> str: ...
@policy
def double(value: int | str) -> int | str:
    return value * 2


class Client:
    @policy
    async def get(self, key: str) -> int:
        return len(key)

    @breaker
    def put(self, key: str) -> bool:
        return bool(key)

    @classmethod
    @policy
    def connect(cls, port: int) -> "Client":
        return cls()

    @staticmethod
    @limiter
    def ping(host: str) -> float:
        return len(host)


async def decorated_functions_keep_their_signatures() -> None:
    assert_type(await fetch("url", timeout=2), bytes)
    assert_type(read("path"), int)
    assert_type(identity(Client()), Client)
    assert_type(double(read("path")), int)
    await fetch(1)  # type: ignore[arg-type]
    await fetch("url", retries=2)  # type: ignore[call-arg]
    read()  # type: ignore[call-arg]


async def decorated_methods_keep_their_signatures(client: Client) -> None:
    assert_type(await client.get("key"), int)
    assert_type(client.put("key"), bool)
    assert_type(Client.connect(80), Client)
    assert_type(client.ping("host"), float)
    await client.get(1)  # type: ignore[arg-type]
    Client.connect("80")  # type: ignore[arg-type]


async def calls_check_their_arguments(later: Awaitable[int]) -> None:
    assert_type(await policy.call(fetch, "url", timeout=2), bytes)
    assert_type(await policy.call(lambda: later), int)
    assert_type(policy.call_sync(read, "path"), int)
    assert_type(bide.testing.run(fetch, "url"), bytes)
    await policy.call(fetch, 1)  # type: ignore[arg-type]
    policy.call_sync(read, 1)  # type: ignore[arg-type]


async def loops_yield_their_types() -> bytes:
    async for delay in bide.delays():
        assert_type(delay, float)
    async for attempt in policy:
        async with attempt:
            assert_type(attempt.time_left, float | None)
            return await fetch("url")
    raise AssertionError("unreachable")


async def a_guard_is_known_not_to_swallow_errors() -> bytes:
    async with breaker, limiter.take(5) as charge:
        assert_type(charge, bide.Charge)
        return await fetch("url")


def keyed_keeps_its_types() -> None:
    def make(host: str) -> bide.CircuitBreaker:
        return bide.CircuitBreaker(host)

    breakers = bide.Keyed(make)
    assert_type(breakers["host"].statistics(), bide.BreakerStatistics)
    breakers[1]  # type: ignore[index]


def events_narrow(event: bide.events.Event) -> None:
    match event:
        case bide.events.RetryScheduled(name, delay=delay):
            assert_type(name, str | None)
            assert_type(delay, float)
        case _:
            pass


async def square(number: int) -> float:
    return float(number * number)


async def feed() -> AsyncIterator[bytes]:
    yield b""


async def batches_streams_and_reads() -> None:
    policy = bide.policy(on=OSError, pool=bide.Pool(["a", "b"], ["c"]), attempts=3)
    assert_type(await policy(square)(2), float)
    with bide.deadline(2), bide.priority("critical"):
        assert_type(bide.time_left(), float | None)
        assert_type(bide.current_attempt().number, int)
    async with bide.map(square, [1, 2]) as results:
        async for result in results:
            assert_type(result.item, int)
            assert_type(result.value, float)
    with bide.map(str.upper, ["a"]) as blocking_results:
        for blocking_result in blocking_results:
            assert_type(blocking_result.value, str)
    async with policy.stream(feed) as chunks:
        async for chunk in chunks:
            assert_type(chunk, bytes)
    assert_type(await bide.cached(on=OSError, stale_for=60)(square)(2), float)
    bide.retrying(on=OSError, stop=threading.Event())
    bide.retrying(on=OSError, stop=anyio.Event(), limiter=[bide.TokenBucket(1).take(1)])
