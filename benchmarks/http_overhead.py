"""The CPU that a request costs through each of bide's clients, against the plain client.

The server is nginx, in another process, so only the client's CPU is counted. Short rounds of the
contenders are interleaved in a shuffled order, and the medians are reported.

python -m benchmarks.http_overhead [--quick]
"""

import argparse
import asyncio
import contextlib
import logging
import random
import statistics
import time

import aiohttp
import httpx
import httpx2
import requests

import bide
import bide.http
import bide.http.aiohttp
import bide.http.httpx
import bide.http.httpx2
import bide.http.requests

from .http_quota import nginx

# An opener takes bide's arguments, or None for the plain client, and gives a `get(url)`.


def async_opener(plain, guarded):
    async def open_client(stack, options):
        client = plain(trust_env=False) if options is None else guarded(trust_env=False, **options)
        await stack.enter_async_context(client)

        async def get(url):
            return (await client.get(url)).status_code

        return get

    return open_client


def blocking_opener(plain, guarded, **arguments):
    async def open_client(stack, options):
        client = plain(**arguments) if options is None else guarded(**arguments, **options)
        stack.enter_context(client)
        if isinstance(client, requests.Session):
            client.trust_env = False

        async def get(url):
            return client.get(url).status_code

        return get

    return open_client


async def open_aiohttp(stack, options):
    middlewares = () if options is None else [bide.http.aiohttp.middleware(**options)]
    session = await stack.enter_async_context(aiohttp.ClientSession(middlewares=middlewares))

    async def get(url):
        async with session.get(url) as response:
            await response.read()
            return response.status

    return get


OPENERS = {
    "httpx, async": async_opener(httpx.AsyncClient, bide.http.httpx.AsyncClient),
    "httpx, blocking": blocking_opener(httpx.Client, bide.http.httpx.Client, trust_env=False),
    "httpx2, async": async_opener(httpx2.AsyncClient, bide.http.httpx2.AsyncClient),
    "httpx2, blocking": blocking_opener(httpx2.Client, bide.http.httpx2.Client, trust_env=False),
    "requests": blocking_opener(requests.Session, bide.http.requests.Session),
    "aiohttp": open_aiohttp,
}
ATTEMPTS = 5


async def measure(opener, url, rounds, calls):
    """Return the microseconds of CPU for each path, one figure per round."""
    retrying = bide.http.policy(
        attempts=ATTEMPTS,
        backoff=bide.Constant(0),
        breaker=bide.CircuitBreaker(consecutive=None, failure_rate=None),
        budget=bide.RetryBudget(ATTEMPTS),
    )
    open_breaker = bide.CircuitBreaker()
    open_breaker.force_open()
    rejecting = bide.http.policy(breaker=open_breaker)
    # The client's options, the path, the outcome, and the requests that one call makes.
    paths = {
        "plain": (None, "/free", 200, 1),
        "success": ({}, "/free", 200, 1),
        "plain 503": (None, "/down", 503, 1),
        "retry": ({"policy": retrying}, "/down", 503, ATTEMPTS),
        "rejection": ({"policy": rejecting}, "/free", "rejected", 1),
    }
    costs = {name: [] for name in paths}
    order, rng = list(paths), random.Random(0)
    async with contextlib.AsyncExitStack() as stack:
        getters = {name: await opener(stack, path[0]) for name, path in paths.items()}
        for _ in range(1 + rounds):
            rng.shuffle(order)
            for name in order:
                get, (_, path, expected, requests_per_call) = getters[name], paths[name]
                started = time.process_time()
                for _ in range(calls // requests_per_call):
                    try:
                        outcome = await get(url + path)
                    except bide.CircuitOpenError:
                        outcome = "rejected"
                    assert outcome == expected, (name, outcome)
                costs[name].append((time.process_time() - started) / calls * 1e6)
    return {name: figures[1:] for name, figures in costs.items()}  # the first round warms up


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    rounds, calls = (2, 5) if parser.parse_args().quick else (60, 50)
    logging.getLogger("bide").setLevel(logging.ERROR)
    print("Microseconds of CPU per request. Extra costs are over the plain client's.\n")
    print("| Client | Plain | Success, extra | Share | Retried 503, extra | Rejection, in all |")
    print("|---|--:|--:|--:|--:|--:|")
    with nginx() as (url, _):
        for name, opener in OPENERS.items():
            costs = asyncio.run(measure(opener, url, rounds, calls))
            plain, rejection = (statistics.median(costs[path]) for path in ("plain", "rejection"))
            success, retry = (
                statistics.median(a - b for a, b in zip(costs[path], costs[base], strict=True))
                for path, base in (("success", "plain"), ("retry", "plain 503"))
            )
            figures = f"{success:.1f} | {success / plain:.1%} | {retry:.0f} | {rejection:.0f}"
            print(f"| {name} | {plain:.0f} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
