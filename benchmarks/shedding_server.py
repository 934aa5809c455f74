"""The FastAPI service that `benchmarks.shedding` loads, in a process of its own."""

import asyncio
import contextvars
import socket
import sys
import threading
import time

import anyio
from fastapi import FastAPI, WebSocket
from fastapi.responses import StreamingResponse

import bide
from bide.http.asgi import Middleware

LIMIT_CONCURRENCY = 40
BULKHEADS = {
    "bide": lambda: bide.AdaptiveBulkhead(max_wait=0.5),
    "bide-fixed": lambda: bide.Bulkhead(200, max_wait=0.5),
}


def compute(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        sorted(range(200))


def priority_of(scope):
    return "critical" if (b"priority", b"critical") in scope["headers"] else "normal"


class LeastMiddleware:
    """Limits nothing. It only notes the priority and sees the response go by, as bide's has to."""

    priority = contextvars.ContextVar("priority")

    def __init__(self, app):
        self.app = app

    async def __call__(self, scope, receive, send):
        async def watch(message):
            await send(message)

        token = self.priority.set(priority_of(scope) if scope["type"] == "http" else None)
        try:
            await self.app(scope, receive, watch)
        finally:
            self.priority.reset(token)


def make_app(protection, sleep):
    app, connections = FastAPI(), anyio.Semaphore(10, fast_acquire=True)
    blocking_connections = threading.Semaphore(10)
    if protection in BULKHEADS:
        bulkhead = BULKHEADS[protection]()
        app.add_middleware(Middleware, bulkhead=bulkhead, priority=priority_of, exempt="/health")
    elif protection == "least":
        app.add_middleware(LeastMiddleware)

    @app.get("/empty")
    async def empty():
        return {}

    @app.get("/cpu")
    async def cpu():
        compute(0.007)

    @app.get("/mixed")
    async def mixed():
        compute(0.002)
        await sleep(0.02)
        compute(0.005)

    @app.get("/late")
    async def late():
        await sleep(0.02)
        compute(0.007)

    @app.get("/io")
    async def io():
        async with connections:
            await sleep(0.05)

    @app.get("/def-cpu")
    def def_cpu():
        compute(0.007)

    @app.get("/def-io")
    def def_io():
        with blocking_connections:
            time.sleep(0.05)

    @app.get("/health")
    async def health():
        return time.process_time()

    @app.get("/events")
    async def events():
        async def ticks():
            while True:
                yield "data: tick\n\n"
                await sleep(0.1)

        return StreamingResponse(ticks(), media_type="text/event-stream")

    @app.websocket("/echo")
    async def echo(websocket: WebSocket):
        await websocket.accept()
        async for text in websocket.iter_text():
            await websocket.send_text(text)

    return app


def serve(descriptor, server, protection):
    if server == "trio":
        import hypercorn.trio
        import trio

        config = hypercorn.Config()
        config.bind, config.backlog, config.errorlog = [f"fd://{descriptor}"], 2048, None
        trio.run(hypercorn.trio.serve, make_app(protection, trio.sleep), config)
    else:
        import uvicorn

        config = uvicorn.Config(
            make_app(protection, asyncio.sleep),
            loop=server,
            http="httptools",
            log_level="critical",
            access_log=False,
            limit_concurrency=LIMIT_CONCURRENCY if protection == "limit" else None,
        )
        uvicorn.Server(config).run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    serve(*sys.argv[1:])
