"""A FastAPI service whose dependency fails, and then recovers.

While the dependency is down, the breaker opens and callers get a quick 503 with `Retry-After`.
Both servers run here, on loopback. Needs: fastapi, uvicorn, httpx.
"""

import asyncio
import contextlib
import socket

import httpx
import uvicorn
from fastapi import FastAPI, HTTPException, Request

import bide
import bide.http
from bide.http.asgi import Middleware
from bide.http.httpx import AsyncClient


def make_shop(inventory_url: str) -> FastAPI:
    policy = bide.http.policy(
        name="inventory",
        attempts=3,
        total_timeout=2,
        # The default breaker would do; this one opens sooner, to keep the example short.
        breaker=bide.CircuitBreaker("inventory", consecutive=6, open_for=1),
    )

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI):
        async with AsyncClient(base_url=inventory_url, policy=policy, trust_env=False) as client:
            yield {"inventory": client}

    shop = FastAPI(lifespan=lifespan)
    shop.add_middleware(
        Middleware,
        limiter=bide.Keyed(lambda address: bide.TokenBucket(50, burst=20, max_wait=0)),
        key=lambda scope: scope["client"][0],
        bulkhead=bide.Bulkhead(100, max_wait=0.5),
    )

    @shop.get("/products/{sku}")
    async def product(sku: int, request: Request):
        # While the breaker is open this raises CircuitOpenError, which the middleware answers.
        stock = await request.state.inventory.get(f"/stock/{sku}")
        if stock.is_error:
            raise HTTPException(502, f"no stock figure in {bide.http.attempts(stock)} attempts")
        return {"sku": sku, "in_stock": stock.json()}

    return shop


# The rest is the demonstration.

inventory = FastAPI()
inventory.state.is_up = True


@inventory.get("/stock/{sku}")
async def stock(sku: int):
    if not inventory.state.is_up:
        raise HTTPException(500)
    return 7


@contextlib.asynccontextmanager
async def serve(app: FastAPI):
    server = uvicorn.Server(uvicorn.Config(app, log_level="warning", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        task = asyncio.create_task(server.serve([listener]))
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await task


async def main() -> None:
    async with (
        serve(inventory) as inventory_url,
        serve(make_shop(inventory_url)) as shop_url,
        httpx.AsyncClient(base_url=shop_url, trust_env=False) as customer,
    ):

        async def visit(situation: str) -> httpx.Response:
            response = await customer.get("/products/1")
            print(f"{situation:<10} {response.status_code} {response.text.strip()}")
            return response

        await visit("healthy")
        inventory.state.is_up = False
        for _ in range(4):
            response = await visit("down")
        inventory.state.is_up = True
        await asyncio.sleep(int(response.headers.get("Retry-After", 1)))
        (await visit("recovered")).raise_for_status()


if __name__ == "__main__":
    asyncio.run(main())
