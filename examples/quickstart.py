"""Ride out a TCP server's outage with retries, a breaker and a bucket, on asyncio and on trio."""

import functools

import anyio
from anyio.abc import SocketAttribute

import bide
from bide import events

OUTAGE = (0.15, 2.6)  # the seconds between which the server hangs up on everyone


async def answer(clock, stream):
    async with stream:
        question = await stream.receive()
        if not OUTAGE[0] <= clock() < OUTAGE[1]:
            await stream.send(question.upper())


async def ask(policy, port, word):
    async for attempt in policy:
        async with attempt, await anyio.connect_tcp("127.0.0.1", port) as stream:
            await stream.send(word.encode())
            return (await stream.receive()).decode()


def narrate(say, event):
    match event:
        case events.RetryScheduled(attempt=attempt, delay=delay, cause=cause):
            say(f"attempt {attempt} failed; waiting {delay:.2f} s ({cause})")
        case events.BreakerStateChanged(new="open", open_for=seconds):
            say(f"breaker OPEN for {seconds:.2f} s")
        case events.BreakerStateChanged(new="half_open"):
            say("breaker half-open: sending one probe")
        case events.BreakerStateChanged(new="closed"):
            say("breaker CLOSED: the service has recovered")


async def main():
    began = anyio.current_time()

    def clock():
        return anyio.current_time() - began

    def say(text):
        print(f"  {clock():4.2f} s  {text}")

    policy = bide.retrying(
        on=(OSError, anyio.EndOfStream, anyio.BrokenResourceError),
        attempts=10,
        backoff=bide.Exponential(0.1, 0.8, jitter=0.1),
        attempt_timeout=1,
        total_timeout=6,
        # One caller is little evidence of an outage, so this breaker is told when to open.
        breaker=bide.CircuitBreaker("shout", consecutive=4, open_for=1),
        limiter=bide.TokenBucket(10),
    )
    unsubscribe = bide.subscribe(functools.partial(narrate, say))
    listener = await anyio.create_tcp_listener(local_host="127.0.0.1")
    async with listener, anyio.create_task_group() as group:
        group.start_soon(listener.serve, functools.partial(answer, clock))
        port = listener.extra(SocketAttribute.local_port)
        for word in ["one", "two", "three", "four", "five"]:
            say(f"{word} -> {await ask(policy, port, word)}")
        group.cancel_scope.cancel()
    unsubscribe()


if __name__ == "__main__":
    for backend in ("asyncio", "trio"):
        print(f"On {backend}:")
        anyio.run(main, backend=backend)
