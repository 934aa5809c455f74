"""Downloads that are cut, through httpx with a transport that keeps virtual time."""

import contextlib
import importlib.util

import anyio

import bide

from .scenarios import assert_idle, scenario

FILE = bytes(range(96))

if importlib.util.find_spec("httpx"):  # the core's tests need no extra
    import httpx

    import bide.http
    from bide.http.httpx import AsyncClient

    class Part(httpx.AsyncByteStream):
        """Gives a third of the file, and is then cut unless that was the last."""

        def __init__(self, start, unclosed):
            self._start, self._unclosed = start, unclosed
            unclosed.append(self)

        async def __aiter__(self):
            await anyio.sleep(1)
            yield FILE[self._start : self._start + 32]
            if self._start + 32 < len(FILE):
                raise httpx.ReadError("cut")

        async def aclose(self):
            if self in self._unclosed:
                self._unclosed.remove(self)

    @scenario(whole=(False, True), streamed=(True, False))
    async def http_download(stream, is_pooled, trial):
        bulkhead, unclosed, statuses = bide.Bulkhead(1), [], iter([503])

        async def serve(request):
            await trial.call(1)
            start = int(request.headers.get("Range", "bytes=0-")[6:-1])
            headers = {"ETag": '"v1"', "Content-Range": f"bytes {start}-95/96"}
            status = next(statuses, 206 if start else 200)
            start = 64 if status == 503 else start
            return httpx.Response(status, headers=headers, stream=Part(start, unclosed))

        policy = bide.http.policy(bulkhead=bulkhead, backoff=bide.Constant(1))
        pool = ["http://a", "http://b"] if is_pooled else None
        client = AsyncClient(transport=httpx.MockTransport(serve), policy=policy, pool=pool)

        async def victim():
            with bide.deadline(100):
                response = await client.send(client.build_request("GET", "http://a"), stream=stream)
                async with contextlib.aclosing(response):
                    # In a cancelled scope, the outcome of the same tick may come out first.
                    assert response.status_code == 503 or await response.aread() == FILE

        await trial.run(victim, expected=httpx.ReadError)
        assert trial.landed or (trial.outcome, trial.calls) == (None, 4)
        assert not unclosed
        assert_idle(bulkhead)
