"""Quotas that a server announces in its headers."""

import copy
import gc
import logging
import math
import pickle

import anyio
import httpx
import pytest

import bide
from benchmarks import header_quotas
from bide._facade import inner_of
from bide._guards.quotas.readings import readings_in
from bide.events import LimiterPaused, LimiterResumed
from bide.http.httpx import AsyncClient

from ..core.support import Stopwatch, Throttled, every_form, outcome_of, pass_time, together

DATE = "Sun, 13 Sep 2020 12:26:40 GMT"  # 1,600,000,000


def counts(remaining, reset, limit=10, **more):
    values = {"limit": limit, "remaining": remaining, "reset": reset} | more
    return {f"x-ratelimit-{name}": str(value) for name, value in values.items()}


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        (counts(3, 1_600_000_030), [(10, 3, 30, False)]),
        (counts(3, 1_600_000_030_000), [(10, 3, 30, False)]),
        (counts(3, 1_700_000_000, **{"reset-after": 1.5}), [(10, 3, 1.5, False)]),
        ({"x-rate-limit-remaining": "3", "x-rate-limit-reset": "9"}, [(math.inf, 3, 9, False)]),
        (
            {"ratelimit-limit": "10, 10;w=60", "ratelimit-remaining": "3", "ratelimit-reset": "9"},
            [(10, 3, 9, False)],
        ),
        ({"ratelimit": "limit=10, remaining=3, reset=9"}, [(10, 3, 9, False)]),
        (
            {"ratelimit": '"a";r=3;t=9, "b";r=70;t=50', "ratelimit-policy": '"b";q=99;w=60'},
            [(math.inf, 3, 9, False), (99, 70, 50, False)],
        ),
        (
            {f"{name}-tokens": value for name, value in counts(3, "6m0s").items()},
            [(10, 3, 360, True)],
        ),
        (
            {
                "anthropic-ratelimit-requests-limit": "10",
                "anthropic-ratelimit-requests-remaining": "3",
                "anthropic-ratelimit-requests-reset": "2020-09-13T12:27:00Z",
            },
            [(10, 3, 20, True)],
        ),
        (counts(-1, 30, limit=-1), []),
        (counts(0, 0, limit=0), []),
        (counts(11, 30), []),
        (counts("many", 30), []),
        (counts(0, "nan"), []),
        (counts(0, 900_000_000), []),
        ({"x-ratelimit-remaining": "0"}, []),
    ],
)
def test_each_spelling_is_read_and_nonsense_is_not(headers, expected):
    readings = readings_in(headers | {"date": DATE})
    assert [(each.limit, each.remaining, each.reset, each.refills) for each in readings] == expected


@pytest.mark.parametrize(
    "name",
    ["window, 4 clients", "tokens", "Anthropic", "IETF, two windows", "stale window"],
)
def test_a_batch_keeps_within_its_quota(name):
    scenario = header_quotas.SCENARIOS[name]
    scenario = header_quotas.replace(scenario, jobs=scenario.jobs // 3)
    logging.disable()
    try:
        lost, refused, time = header_quotas.measure(scenario, seed=1)
    finally:
        logging.disable(logging.NOTSET)
    assert lost == 0
    assert refused <= scenario.most_refused
    assert time < 1.1


class Windows:
    """Gives each key `limit` calls a minute."""

    def __init__(self, limit):
        self.limit, self.used, self.elapsed, self.refused = limit, {}, Stopwatch(), 0

    def charge(self, key=None, limit=None, **more):
        limit, (window, spent) = limit or self.limit, divmod(self.elapsed(), 60)
        used = self.used[key, window] = self.used.get((key, window), 0) + 1
        self.refused += used > limit
        return used <= limit, counts(max(0, limit - used), math.ceil(60 - spent), limit, **more)

    def blocking(self):
        """Like an SDK, it raises before the caller can observe the reply."""
        is_admitted, headers = self.charge()
        if not is_admitted:
            error = Throttled()
            error.headers = headers
            raise error
        bide.current_attempt().observe(headers)
        return "ok"

    async def __call__(self):
        return self.blocking()


def observing_policy(**overrides):
    return bide.policy(on=ConnectionError, throttled=Throttled, name="api", **overrides)


@every_form
async def test_observed_replies_keep_calls_within_the_quota(form, events):
    policy, server = observing_policy(), Windows(5)
    for _ in range(12):
        assert await form(policy, server) == "ok"
    assert (server.refused, server.elapsed()) == (0, pytest.approx(121, abs=2))
    pauses = [event for event in events if isinstance(event, LimiterPaused | LimiterResumed)]
    assert pauses[:2] == [
        LimiterPaused("api", "quota", pytest.approx(60)),
        LimiterResumed("api", pytest.approx(60)),
    ]
    assert len(pauses) == 4


async def test_a_refusal_that_the_headers_explain_does_not_cut_the_rate():
    policy, server = observing_policy(), Windows(20)
    await policy.call(server)
    for _ in range(19):
        server.charge()  # another client
    outcomes, _ = await together(*(policy.call(server) for _ in range(10)))
    assert outcomes == ["ok"] * 10
    assert (server.refused, policy.limiter.rate) == (1, math.inf)


async def test_a_reset_beyond_max_retry_after_refuses_with_the_true_time_and_is_checked_again():
    policy, headers = observing_policy(), counts(0, 3000)

    async def call():
        bide.current_attempt().observe(headers)

    await policy.call(call)
    refusal = await outcome_of(policy.call(call))
    assert (type(refusal), refusal.retry_after) == (bide.RateLimitedError, pytest.approx(3000))
    pass_time(121)
    headers = counts(9, 2879)
    assert [await policy.call(call) for _ in range(3)] == [None] * 3


async def test_a_copy_knows_no_quota():
    policy, server = observing_policy(), Windows(1)
    await policy.call(server)
    assert not policy.limiter.try_acquire()
    assert copy.copy(policy.limiter).try_acquire()
    assert pickle.loads(pickle.dumps(policy.limiter)).try_acquire()


# Through an HTTP client, which knows the credential and the path of each request.


def client_for(charge, **options):
    async def handle(request):
        await anyio.sleep(0.01)
        is_admitted, headers = charge(request)
        return httpx.Response(200 if is_admitted else 429, headers=headers)

    return AsyncClient(transport=httpx.MockTransport(handle), base_url="http://api.test", **options)


async def in_turn(client, paths, **options):
    return [(await client.get(path, **options)).status_code for path in paths]


async def test_a_spent_search_quota_holds_up_no_other_path():
    server = Windows(1000)

    def charge(request):
        if request.url.path.startswith("/search"):
            return server.charge("search", 3, resource="search")
        return server.charge("core", resource="core")

    client = client_for(charge)
    searches = [in_turn(client, ["/search/code", "/search/issues"] * 2) for _ in range(2)]
    outcomes, times = await together(*searches, in_turn(client, (f"/repos/{n}" for n in range(99))))
    assert outcomes == [[200] * 4, [200] * 4, [200] * 99]
    assert times[2] == pytest.approx(0.99)
    assert server.refused <= 1


async def test_a_spent_credential_holds_up_no_other():
    server = Windows(5)
    client = client_for(lambda request: server.charge(request.headers["authorization"]))
    busy = in_turn(client, "abcdefgh", headers={"authorization": "one"})

    async def quiet():
        await anyio.sleep(1)
        return await in_turn(client, "abc", headers={"authorization": "two"})

    outcomes, times = await together(busy, quiet())
    assert outcomes == [[200] * 8, [200] * 3]
    assert (server.refused, times[1]) == (0, pytest.approx(1.03))


async def test_a_bucket_belongs_to_its_channel():
    server = Windows(3)
    client = client_for(lambda request: server.charge(request.url.path, bucket="messages"))
    await in_turn(client, ["/api/v10/channels/1/messages"] * 3)
    await in_turn(client, ["/api/v10/channels/2/messages"] * 3)
    await in_turn(client, ["/api/v10/channels/3/messages"] * 3)
    assert server.elapsed() < 1
    await in_turn(client, ["/api/v10/channels/1/messages"])
    assert (server.refused, server.elapsed() > 60) == (0, True)


@pytest.mark.parametrize("workers", [1, 200])
async def test_calls_to_an_announced_quota_that_never_returns_end_within_five_minutes(workers):
    client, elapsed = client_for(lambda request: (False, counts(0, 30))), Stopwatch()

    async def work():
        for _ in range(200 // workers):
            outcome = await outcome_of(client.get("/"))
            assert isinstance(outcome, bide.RateLimitedError) or outcome.status_code == 429

    assert (await together(*(work() for _ in range(workers))))[0] == [None] * workers
    assert elapsed() < 300


@pytest.mark.parametrize("anyio_backend", [bide.testing.virtual_backends[0]])
async def test_the_state_is_bounded_and_holds_no_credential(monkeypatch):
    monkeypatch.setattr("bide._guards.quotas.ledger._MOST_QUOTAS", 10)
    monkeypatch.setattr("bide._guards.quotas.routes._MOST_MARKS", 40)
    limiter = bide.AdaptiveTokenBucket(on=bide.http.throttled)
    client = client_for(lambda _: (True, counts(5, 30)), policy=bide.http.policy(limiter=limiter))
    sizes = []
    for number in range(200):
        await client.get(f"/hooks/secret{number}", headers={"authorization": f"secret{number}"})
        if number in (99, 199):
            gc.collect()
            sizes.append(
                len(pickle.dumps(vars(inner_of(limiter).machine.ledger) | {"_limiter": 0}))
            )
    assert b"secret" not in pickle.dumps(inner_of(limiter).machine)
    assert sizes[1] < 1.05 * sizes[0]
