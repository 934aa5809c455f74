"""A batch of prompts through an overload, and transactions that fight over one row.

python -m benchmarks.services [--quick]

The first uses Anthropic's SDK against a server on loopback, and the second a real PostgreSQL.
"""

import argparse
import asyncio
import contextlib
import logging
import time

import anthropic
import anyio

import bide.http
import bide.http.httpx2
import bide.sql

from .table import print_table

WORKERS, LATENCY, OVERLOAD = 50, 0.05, 2.0
MESSAGES = [{"role": "user", "content": "Hello"}]


class Model:
    """Answers with 529 for `OVERLOAD` seconds, once it has seen a tenth of the prompts."""

    def __init__(self, prompts):
        self.requests = 0
        self._first_refused = prompts // 10
        self._well_at = 0

    async def answer(self):
        self.requests += 1
        if self.requests == self._first_refused:
            self._well_at = anyio.current_time() + OVERLOAD
        if anyio.current_time() < self._well_at:
            return 529, {"type": "error", "error": {"type": "overloaded_error", "message": "Busy"}}
        await anyio.sleep(LATENCY)
        return 200, {"type": "message", "role": "assistant", "content": []}


def unprotected(function):
    return function


# For each way: the SDK's own retries, the class of its HTTP client, and what goes around the call.
WAYS = {
    "no retries": (0, anthropic.DefaultAsyncHttpxClient, unprotected),
    "the SDK's own retries": (2, anthropic.DefaultAsyncHttpxClient, unprotected),
    "`bide.http.policy()` around the call": (
        0,
        anthropic.DefaultAsyncHttpxClient,
        lambda function: bide.http.policy()(function),
    ),
    "bide's client inside the SDK": (
        0,
        lambda **options: bide.http.httpx2.AsyncClient(idempotent=True, **options),
        unprotected,
    ),
}


async def ask_all(way, prompts, url, **client_options):
    """Return how many of the prompts were answered."""
    retries, make_client, protect = WAYS[way]
    client = make_client(trust_env=False, **client_options)
    llm = anthropic.AsyncAnthropic(
        api_key="x", base_url=url, max_retries=retries, http_client=client
    )
    remaining, answers = iter(range(prompts)), []

    @protect
    async def ask():
        return await llm.messages.create(model="model", max_tokens=1, messages=MESSAGES)

    async def work():
        for _ in remaining:
            with contextlib.suppress(anthropic.APIError, bide.RejectedError):
                answers.append(await ask())

    async with llm, anyio.create_task_group() as group:
        for _ in range(WORKERS):
            group.start_soon(work)
    return len(answers)


async def overload_row(way, prompts):
    from aiohttp import web
    from aiohttp.test_utils import RawTestServer

    model = Model(prompts)

    async def handle(request):
        status, body = await model.answer()
        return web.json_response(body, status=status)

    async with RawTestServer(handle, host="127.0.0.1") as server:
        started = time.perf_counter()
        answered = await ask_all(way, prompts, str(server.make_url("/")))
        return way, answered, model.requests, f"{time.perf_counter() - started:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    prompts = 100 if parser.parse_args().quick else 1000
    logging.disable()
    print_table(
        f"{prompts:,} prompts through {OVERLOAD:g} s of 529s",
        ["", "Answered", "Requests", "Seconds"],
        [asyncio.run(overload_row(way, prompts)) for way in WAYS],
    )


if __name__ == "__main__":
    main()
