"""A million calls through the full stack, with random failures and cancellations.

Memory must stay flat and all capacity must end up free, or the exit status is 1. It runs on virtual
time, so that calls meet real queues, backoffs and timeouts without anybody waiting for them.
"""

import argparse
import asyncio
import gc
import random
import sys
from collections import Counter
from functools import partial

import anyio

import bide
from bide.testing import run

WORKERS = 50
ROUNDS = 10
# In memory blocks. A full run shows a leak of one block in a thousand calls.
MOST_GROWTH = 300


class Soak:
    def __init__(self, backend):
        self.rng = random.Random(0)
        self.ways = ["scope"] if backend == "trio" else ["scope", "task", "timeout"]
        self.breaker = bide.CircuitBreaker(consecutive=4, open_for=0.02, max_wait=0.05)
        self.bulkhead = bide.Bulkhead(20, max_waiters=28)
        self.requests = bide.TokenBucket(1500, burst=10)
        self.tokens = bide.SlidingWindow(400, per=0.1)
        self.policy = bide.retrying(
            on=OSError,
            attempts=3,
            backoff=bide.Exponential(0.005, 0.05, rng=self.rng),
            attempt_timeout=0.05,
            total_timeout=0.15,
            breaker=self.breaker,
            bulkhead=self.bulkhead,
            limiter=[self.requests, self.tokens.take(2)],
            budget=bide.RetryBudget(window=1),
            hedge=bide.Hedge(0.02),
        )
        self.outcomes = Counter()
        self.blocks = []  # allocated, after each round
        self.held = 0

    async def dependency(self):
        fails, disguises = self.rng.random() < 0.15, self.rng.random() < 0.3
        try:
            # Whole milliseconds, so that many things fall in the same tick.
            await anyio.sleep(round(self.rng.expovariate(100), 3))
        except anyio.get_cancelled_exc_class() as cancellation:
            if disguises:
                raise ConnectionError from cancellation
            raise
        if fails:
            raise OSError

    async def call(self):
        try:
            await self.policy.call(self.dependency)
        except anyio.get_cancelled_exc_class():
            self.outcomes["cancelled"] += 1
            raise
        except ConnectionError:
            self.outcomes["cancelled"] += 1
        except bide.RejectedError:
            self.outcomes["rejected"] += 1
            await anyio.sleep(0.01)
        except OSError:
            self.outcomes["failed"] += 1
        else:
            self.outcomes["succeeded"] += 1

    async def call_and_cancel(self, way, seconds):
        if way == "scope":
            with anyio.move_on_after(seconds):
                await self.call()
        elif way == "timeout":
            try:
                async with asyncio.timeout(seconds):
                    await self.call()
            except TimeoutError:
                pass
        else:
            task = asyncio.create_task(self.call())
            await asyncio.wait([task], timeout=seconds)
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()

    async def work(self, calls):
        for _ in range(calls):
            if self.rng.random() < 0.3:
                way, seconds = self.rng.choice(self.ways), self.rng.randrange(1, 50) / 1000
                await self.call_and_cancel(way, seconds)
            else:
                await self.call()

    async def run(self, calls):
        for _ in range(ROUNDS):
            async with anyio.create_task_group() as group:
                for _ in range(WORKERS):
                    group.start_soon(self.work, calls // ROUNDS // WORKERS)
            await anyio.sleep(1)
            self.held += self.count_held()
            gc.collect()
            self.blocks.append(sys.getallocatedblocks())

    def count_held(self):
        """The slots, probes, waiters and tokens that have not come back."""
        guards = (self.breaker, self.bulkhead, self.requests, self.tokens)
        breaker, bulkhead, requests, tokens = every = [guard.statistics() for guard in guards]
        missing_tokens = max(0, 10 - requests.tokens) + 400 - tokens.tokens
        return breaker.probes + bulkhead.in_use + missing_tokens + sum(s.waiting for s in every)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="make 10,000 calls")
    calls = 10_000 if parser.parse_args().quick else 1_000_000
    outcomes = ["succeeded", "failed", "rejected", "cancelled"]
    print(
        "| Loop | Calls |", " | ".join(map(str.title, outcomes)), "| Memory blocks gained | Held |"
    )
    print("|---|" + "--:|" * 7)
    passed = True
    for backend in ("asyncio", "trio"):
        soak = Soak(backend)
        run(partial(soak.run, calls // 2), backend=backend)
        # The first rounds fill caches and windows.
        growth = soak.blocks[-1] - max(soak.blocks[:3])
        cells = [soak.outcomes.total(), *(soak.outcomes[name] for name in outcomes), growth]
        print(f"| {backend} |", " | ".join(f"{cell:,}" for cell in cells), f"| {soak.held:g} |")
        passed &= growth <= MOST_GROWTH and not soak.held
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
