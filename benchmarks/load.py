"""A load generator for HTTP/1.1 on loopback. It costs far less than the server that it loads."""

import asyncio
import random
import time
from typing import NamedTuple

PATIENCE = 1.0
CRITICAL_SHARE = 0.2
GAVE_UP = 0  # the status of a request that got no answer in time


class Reply(NamedTuple):
    due: float  # when the request was to be sent, from the start of the run
    is_critical: bool
    status: int
    latency: float


class _Wire(asyncio.Protocol):
    """Reads responses that have a length, or whose connection ends with them."""

    def __init__(self):
        self.is_open, self._buffer, self._status = True, b"", None

    def connection_made(self, transport):
        self.transport = transport

    def ask(self, request):
        self._status = asyncio.get_running_loop().create_future()
        self.transport.write(request)
        return self._status

    def data_received(self, data):
        self._buffer += data
        end = self._buffer.find(b"\r\n\r\n")
        if end < 0:
            return
        lines = self._buffer[:end].lower().split(b"\r\n")
        headers = dict(line.split(b": ", 1) for line in lines[1:])
        if len(self._buffer) >= end + 4 + int(headers.get(b"content-length", 0)):
            self._buffer, self.is_open = b"", headers.get(b"connection") != b"close"
            self._answer(int(lines[0].split()[1]))

    def connection_lost(self, error):
        self.is_open = False
        self._answer(GAVE_UP)

    def _answer(self, status):
        if self._status is not None and not self._status.done():
            self._status.set_result(status)


class Clients:
    def __init__(self, port, *, keep_alive=True):
        self._port, self._keep_alive, self._idle = port, keep_alive, []

    async def get(self, path, *, is_critical=False):
        """Return the status. A client that gives up closes its connection."""
        mark = "priority: critical\r\n" if is_critical else ""
        request = f"GET {path} HTTP/1.1\r\nhost: bench\r\n{mark}\r\n".encode()
        wire, status = None, GAVE_UP
        try:
            async with asyncio.timeout(PATIENCE):
                wire = await self._connection()
                status = await wire.ask(request)
        except OSError:  # TimeoutError is one
            pass
        if wire is not None and self._keep_alive and status != GAVE_UP:
            self._idle.append(wire)
        elif wire is not None:
            wire.transport.close()
        return status

    async def _connection(self):
        while self._idle:
            if (wire := self._idle.pop()).is_open:
                return wire
        loop = asyncio.get_running_loop()
        return (await loop.create_connection(_Wire, "127.0.0.1", self._port))[1]

    def close(self):
        while self._idle:
            self._idle.pop().transport.close()

    async def throughput(self, path, seconds, workers=20):
        """Answers a second, with each of `workers` sending a request as soon as it has one."""
        began, served = time.monotonic(), []

        async def work():
            while time.monotonic() < began + seconds:
                served.append(await self.get(path) == 200)

        await asyncio.gather(*(work() for _ in range(workers)))
        return sum(served) / (time.monotonic() - began)

    async def offer(self, path, rate, seconds, seed=1):
        """Send requests at random times, whatever becomes of the earlier ones."""
        rng, began, due = random.Random(seed), time.monotonic(), 0.0

        async def send(due, is_critical):
            status = await self.get(path, is_critical=is_critical)
            return Reply(due, is_critical, status, time.monotonic() - began - due)

        sent = []
        while (due := due + rng.expovariate(rate)) < seconds:
            if (wait := began + due - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            sent.append(asyncio.create_task(send(due, rng.random() < CRITICAL_SHARE)))
        return await asyncio.gather(*sent)
