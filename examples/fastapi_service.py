"""A FastAPI service that stays useful when it is overloaded, and when its dependency is not.

It refuses some browsing so that every checkout gets through, answers 504 when the inventory is too
slow for a request's deadline, and gives a quick 503 while the inventory is down.
Both servers run here, on loopback. Needs: fastapi, uvicorn, httpx.
"""

import asyncio
import collections
import contextlib
import socket

import httpx
import uvicorn
from fastapi import FastAPI, HTTPException, Request

import bide
import bide.http
from bide.http.asgi import Middleware, client_address
from bide.http.httpx import AsyncClient


def priority_of(scope):
    return "critical" if scope["path"] == "/checkout" else "normal"


def make_shop(inventory_url: str) -> FastAPI:
    policy = bide.http.policy(
        name="inventory",
        attempts=2,
        backoff=0.05,
        # The default breaker would do; this one opens sooner, to keep the example short.
        breaker=bide.CircuitBreaker("inventory", consecutive=4, open_for=1, max_wait=0),
    )

    @contextlib.asynccontextmanager
    async def lifespan(app: FastAPI):
        async with AsyncClient(base_url=inventory_url, policy=policy, trust_env=False) as client:
            yield {"inventory": client}

    shop = FastAPI(lifespan=lifespan)
    shop.add_middleware(
        Middleware,
        limiter=bide.Keyed(lambda address: bide.TokenBucket(50, burst=100, max_wait=0)),
        key=client_address,
        # Small, so that it is easy to overload. AdaptiveBulkhead would find the limit by itself.
        bulkhead=bide.Bulkhead(4, max_waiters=8),
        priority=priority_of,
        deadline=lambda scope: 1 if scope["path"].startswith("/products") else None,
        exempt=["/health"],
    )

    @shop.get("/products/{sku}")
    async def product(sku: int, request: Request):
        # This obeys the request's deadline. The middleware answers a timeout or a rejection.
        stock = await request.state.inventory.get(f"/stock/{sku}")
        if stock.is_error:
            raise HTTPException(502, f"no stock figure in {bide.http.attempts(stock)} attempts")
        return {"sku": sku, "in_stock": stock.json()}

    @shop.get("/search")
    @shop.get("/checkout")
    async def query_the_database():
        await asyncio.sleep(0.2)

    @shop.get("/health")
    async def health():
        return "ok"

    return shop


# The rest is the demonstration.

inventory = FastAPI()
inventory.state.condition = "healthy"


@inventory.get("/stock/{sku}")
async def stock(sku: int):
    if inventory.state.condition == "down":
        raise HTTPException(500)
    while inventory.state.condition == "slow":
        await asyncio.sleep(0.05)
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
        httpx.AsyncClient(base_url=shop_url, trust_env=False) as customers,
    ):
        paths = ["/search"] * 30 + ["/checkout"] * 4 + ["/health"]
        responses = await asyncio.gather(*map(customers.get, paths))
        counts = collections.Counter((each.url.path, each.status_code) for each in responses)
        for (path, status), count in sorted(counts.items()):
            print(f"{'overload':<10} {status} for {count} of {paths.count(path)} to {path}")

        for condition in ["healthy", "slow", "down", "down", "down", "recovered"]:
            inventory.state.condition = condition
            if condition == "recovered":
                await asyncio.sleep(1)  # as the last answer's Retry-After said
            response = await customers.get("/products/1")
            print(f"{condition:<10} {response.status_code} {response.text.strip()}")


if __name__ == "__main__":
    asyncio.run(main())
