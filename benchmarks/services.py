"""The manual's recipes beside the real SDKs' own retries, against servers on loopback.

python -m benchmarks.services [--quick]
"""

import argparse
import asyncio
import contextlib
import logging
import os
import time
from unittest import mock

import anyio

import bide.http
import bide.http.httpx2
from bide.testing import instant
from tests.http.server import Server
from tests.services import sdks

from .table import print_table

WORKERS, LATENCY, OVERLOAD = 50, 0.05, 2.0
BACKOFF = bide.Exponential(0.5, 30, factor=3, jitter="equal")


def recipe():
    return bide.http.policy(backoff=BACKOFF)


def patient_recipe():
    return bide.http.policy(attempts=None, total_timeout=120, breaker=None, budget=None)


RECIPES = {
    sdks.openai: recipe,
    sdks.anthropic: recipe,
    sdks.stripe: recipe,
    sdks.azure: recipe,
    sdks.s3: recipe,
    sdks.dynamodb: patient_recipe,
    sdks.google: patient_recipe,
}


def survives(server, call, policy, outage, seed=None):
    """Whether one call outlasts `outage` seconds of 503s. With no policy, the SDK retries.

    The waits are skipped, the SDK's too.
    """
    with instant(seed=seed) as clock, mock.patch("time.sleep", clock.jump):
        down, up = sdks.json_reply(503, {"error": {}}), sdks.json_reply(200, {})
        url = server.script(lambda _: down if clock.skipped < outage else up)
        with contextlib.suppress(Exception):
            call(url, True) if policy is None else policy.call_sync(call, url, False)
            return True
    return False


def outage_rows(calls, outages, runs):
    with Server() as server:
        for call in calls:
            ways = {"own retries": lambda: None, "recipe": RECIPES[call]}
            for way, make in ways.items():
                saved = [
                    sum(survives(server, call, make(), outage, seed) for seed in range(runs))
                    for outage in outages
                ]
                yield f"{call.__name__}, {way}", *saved


class Overloaded:
    """Answers with 529 for `OVERLOAD` seconds, once it has seen a tenth of the prompts."""

    sdk = "anthropic"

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


class Spent:
    """An account with no credit left."""

    sdk = "openai"
    requests = 0

    async def answer(self):
        self.requests += 1
        return 429, {"error": {"type": "insufficient_quota", "code": "insufficient_quota"}}


# For each way: the SDK's own retries, what makes the policy, and whether that is in the client.
WAYS = {
    "no retries": (0, None, False),
    "the SDK's own retries": (2, None, False),
    "`bide.http.policy()` around the call": (0, bide.http.policy, False),
    "the recipe, around the call": (0, recipe, False),
    "the recipe, in the SDK's HTTP client": (0, recipe, True),
}


async def ask_all(sdk, way, prompts, url, **options):
    """Return how many of the prompts were answered."""
    import httpx2

    retries, make_policy, is_inside = WAYS[way]
    if is_inside:
        options |= {"policy": make_policy(), "idempotent": True}
    client = (bide.http.httpx2 if is_inside else httpx2).AsyncClient(trust_env=False, **options)
    module = __import__(sdk)
    kind = module.AsyncOpenAI if sdk == "openai" else module.AsyncAnthropic
    llm = kind(api_key="x", base_url=url, max_retries=retries, http_client=client)
    endpoint = llm.chat.completions if sdk == "openai" else llm.messages
    remaining, answers = iter(range(prompts)), []

    async def ask():
        return await endpoint.create(model="model", max_tokens=1, messages=sdks.MESSAGES)

    if make_policy and not is_inside:
        ask = make_policy()(ask)

    async def work():
        for _ in remaining:
            with contextlib.suppress(module.APIError, bide.RejectedError):
                answers.append(await ask())

    async with llm, anyio.create_task_group() as group:
        for _ in range(WORKERS):
            group.start_soon(work)
    return len(answers)


async def batch_row(model, way, prompts):
    from aiohttp import web
    from aiohttp.test_utils import RawTestServer

    async def handle(request):
        status, body = await model.answer()
        return web.json_response(body, status=status)

    __import__(model.sdk)
    async with RawTestServer(handle, host="127.0.0.1") as server:
        started = time.perf_counter()
        answered = await ask_all(model.sdk, way, prompts, str(server.make_url("/")))
        return way, answered, model.requests, f"{time.perf_counter() - started:.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    is_quick = parser.parse_args().quick
    prompts, unpaid, runs = (100, 10, 1) if is_quick else (1000, 300, 10)
    ways = list(WAYS)[2:3] if is_quick else WAYS
    logging.disable()
    sdks.forget_accounts(os.environ)
    columns = ["", "Answered", "Requests", "Seconds"]
    print_table(
        f"{prompts:,} prompts to Anthropic's SDK through {OVERLOAD:g} s of 529s",
        columns,
        [asyncio.run(batch_row(Overloaded(prompts), way, prompts)) for way in ways],
    )
    print_table(
        f"{unpaid} prompts to OpenAI's SDK with no credit left",
        columns,
        [asyncio.run(batch_row(Spent(), way, unpaid)) for way in ways],
    )
    outages = [1, 2, 4, 8, 20, 60]
    print_table(
        f"Lone calls that outlast an outage, of {runs}",
        ["", *[f"{seconds} s" for seconds in outages]],
        outage_rows(list(RECIPES)[:1] if is_quick else RECIPES, outages, runs),
    )


if __name__ == "__main__":
    main()
