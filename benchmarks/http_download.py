"""A large file from nginx, through a proxy that cuts the connection again and again.

python -m benchmarks.http_download [--quick]
"""

import argparse
import asyncio
import contextlib
import hashlib
import logging
import random
import time
import tracemalloc

import aiohttp

import bide.http.aiohttp
import bide.http.httpx
import bide.http.httpx2
import bide.http.requests

from .http_servers import CuttingProxy, run_nginx

CONFIG = "server {{ listen 127.0.0.1:{port}; root .; sendfile on; keepalive_timeout 0; }}"
MB = 10**6

# Each downloader gives the file to `take`, in pieces if `stream` and else in one.


def with_httpx(module):
    async def download(url, stream, take):
        async with module.AsyncClient(trust_env=False) as client:
            if not stream:
                return take((await client.get(url)).content)
            async with client.stream("GET", url) as response:
                async for chunk in response.aiter_bytes():
                    take(chunk)

    return download


def with_blocking_httpx(module):
    async def download(url, stream, take):
        with module.Client(trust_env=False) as client:
            if not stream:
                return take(client.get(url).content)
            with client.stream("GET", url) as response:
                for chunk in response.iter_bytes():
                    take(chunk)

    return download


async def with_requests(url, stream, take):
    with bide.http.requests.Session() as session:
        session.trust_env = False
        with session.get(url, stream=stream, timeout=20) as response:
            for chunk in response.iter_content(2**16) if stream else [response.content]:
                take(chunk)


async def with_aiohttp(url, stream, take):
    session = aiohttp.ClientSession(middlewares=[bide.http.aiohttp.middleware()])
    async with session, session.get(url) as response:
        if not stream:
            return take(await response.read())
        async for chunk in response.content.iter_any():
            take(chunk)


DOWNLOADERS = {
    "httpx, async": with_httpx(bide.http.httpx),
    "httpx, blocking": with_blocking_httpx(bide.http.httpx),
    "httpx2, async": with_httpx(bide.http.httpx2),
    "httpx2, blocking": with_blocking_httpx(bide.http.httpx2),
    "requests": with_requests,
    "aiohttp": with_aiohttp,
}


@contextlib.contextmanager
def peak_memory():
    tracemalloc.start()
    try:
        yield lambda: tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    size, every = (2, 1) if parser.parse_args().quick else (200, 25)
    logging.getLogger("bide").setLevel(logging.ERROR)
    print(f"A file of {size} MB, cut after every {every} MB.\n")
    print("| Client | Read | Right hash | Bytes sent, times the file's | Seconds | Peak MB |")
    print("|---|---|---|--:|--:|--:|")
    with run_nginx(CONFIG) as (port, root):
        rng, expected = random.Random(0), hashlib.sha256()
        with open(root / "file", "wb") as file:
            for _ in range(size):
                file.write(block := rng.randbytes(MB))
                expected.update(block)
        for name, download in DOWNLOADERS.items():
            for read, stream in (("streamed", True), ("whole", False)):
                digest = hashlib.sha256()
                with CuttingProxy(port, every * MB) as proxy, peak_memory() as peak:
                    started = time.monotonic()
                    asyncio.run(download(proxy.url + "/file", stream, digest.update))
                    seconds, memory = time.monotonic() - started, peak() / MB
                is_right = "yes" if digest.digest() == expected.digest() else "no"
                figures = f"{proxy.relayed / (size * MB):.3f} | {seconds:.1f} | {memory:.0f}"
                print(f"| {name} | {read} | {is_right} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
