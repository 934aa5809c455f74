"""Requests that wait at the ASGI middleware's guards."""

import anyio

import bide
from bide.http.asgi import Middleware

from .scenarios import assert_idle, paid, scenario


@scenario(
    bulkhead=(None, False),
    disguised=(None, True),
    limiter=(lambda: bide.TokenBucket(1, max_wait=9), False),
)
async def middleware(make_limiter, disguise, trial):
    bulkhead = bide.Bulkhead(1, max_wait=9)
    quota = bide.SlidingWindow(1000, per=1e6, max_wait=9)
    limiters = [quota, make_limiter()] if make_limiter else [quota]

    async def app(scope, receive, send):
        assert bulkhead.statistics().in_use == 1
        await trial.call(1, disguise=disguise)
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body"})

    async def send(message):
        assert message.get("status", 200) == 200

    guarded = Middleware(app, limiter=limiters, bulkhead=bulkhead, deadline=20)

    async def request():
        await guarded({"type": "http", "path": "/", "headers": []}, anyio.sleep_forever, send)

    await trial.run(request, request, request)
    await anyio.sleep(1)  # the loop's passes are watched for a little longer
    assert_idle(bulkhead, *limiters)
    assert paid(quota) == trial.calls
