"""One face for every client, so that one suite tests them all. Blocking ones just block."""

import contextlib
import importlib
import inspect
import ssl
from dataclasses import dataclass

import aiohttp
import anyio
import requests

import bide
import bide.http
import bide.http.aiohttp
import bide.http.requests
from bide._runtime import run_blocking as run_blocking

from .server import PATIENCE

NO_TRUST = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the usual roots is slow


def quick(**overrides):
    """The default policy, without its waits."""
    limiter = bide.AdaptiveTokenBucket(on=bide.http.throttled, min_rate=1000)
    defaults = {"attempts": 3, "backoff": bide.Constant(0), "limiter": limiter}
    return bide.http.policy(**defaults | overrides)


async def until(condition):
    with anyio.fail_after(PATIENCE):
        while not condition():
            await anyio.sleep(0.002)


async def settled(value):
    return await value if inspect.isawaitable(value) else value


@dataclass
class Answer:
    status: int
    body: bytes
    attempts: int
    response: object


class Driver:
    async def fetch(self, url, method="GET", **options):
        response = await self.open(url, method, stream=False, **options)
        try:
            body = await self.read(response)
        finally:
            await self.close(response)
        return Answer(self.status(response), body, bide.http.attempts(response), response)

    def status(self, response):
        return response.status_code

    def one_shot(self, chunks):
        async def generate():
            for chunk in chunks:
                yield chunk

        return generate() if self.is_async else iter(chunks)


class Httpx(Driver):
    def __init__(self, name, is_async):
        self.library = importlib.import_module(name)
        adapter = importlib.import_module(f"bide.http.{name}")
        self._class = adapter.AsyncClient if is_async else adapter.Client
        self.is_async = is_async
        self.errors, self.status_error = self.library.TransportError, self.library.HTTPStatusError

    def connect(self, stack, *, connections=None, ca=None, proxy=None, **options):
        self.client = self._class(
            verify=ssl.create_default_context(cafile=ca) if ca else NO_TRUST,
            limits=self.library.Limits(max_connections=connections),
            proxy=proxy,
            trust_env=False,
            follow_redirects=True,
            **options,
        )
        close = self.client.aclose if self.is_async else self.client.close
        stack.push_async_callback(lambda: settled(close()))

    async def open(
        self, url, method="GET", *, stream=True, body=None, file=None, timeout=PATIENCE, **options
    ):
        files = file and {"upload": ("name", file)}
        auth = options.pop("auth", self.library.USE_CLIENT_DEFAULT)
        request = self.client.build_request(
            method, url, content=body, files=files, timeout=timeout, **options
        )
        return await settled(self.client.send(request, stream=stream, auth=auth))

    async def read(self, response):
        return await response.aread() if self.is_async else response.read()

    async def read_raw(self, response):
        if self.is_async:
            return b"".join([chunk async for chunk in response.aiter_raw()])
        return b"".join(response.iter_raw())

    async def chunks(self, response):
        if not self.is_async:
            for chunk in response.iter_bytes():
                yield chunk
            return
        async for chunk in response.aiter_bytes():
            yield chunk

    async def close(self, response):
        await response.aclose() if self.is_async else response.close()


class Requests(Driver):
    is_async = False
    errors, status_error = requests.RequestException, requests.HTTPError

    def connect(self, stack, *, connections=None, ca=None, proxy=None, **options):
        self.client = stack.enter_context(bide.http.requests.Session(**options))
        self.client.trust_env = False
        self.client.verify = ca or True
        self.client.proxies = {"all": proxy} if proxy else {}
        if connections:
            adapter = requests.adapters.HTTPAdapter(pool_maxsize=connections, pool_block=True)
            self.client.mount("http://", adapter)

    async def open(
        self, url, method="GET", *, stream=True, body=None, file=None, timeout=PATIENCE, **options
    ):
        files = file and {"upload": ("name", file)}
        return self.client.request(
            method, url, data=body, files=files, stream=stream, timeout=timeout, **options
        )

    async def read(self, response):
        return response.content

    async def read_raw(self, response):
        return response.raw.read()

    async def chunks(self, response):
        for chunk in response.iter_content(8192):
            yield chunk

    async def close(self, response):
        response.close()


class Aiohttp(Driver):
    is_async = True
    errors, status_error = aiohttp.ClientError, aiohttp.ClientResponseError

    def connect(self, stack, *, connections=0, ca=None, proxy=None, after=(), **options):
        trust = ssl.create_default_context(cafile=ca) if ca else NO_TRUST
        middlewares = [bide.http.aiohttp.middleware(**options), *after]
        connector = aiohttp.TCPConnector(limit=connections, ssl=trust)
        jar = aiohttp.CookieJar(unsafe=True)  # or it would ignore the cookies of an IP address
        self.client = aiohttp.ClientSession(
            connector=connector, proxy=proxy, middlewares=middlewares, cookie_jar=jar
        )
        stack.push_async_callback(self.client.close)

    async def open(
        self, url, method="GET", *, stream=True, body=None, file=None, timeout=PATIENCE, **options
    ):
        if file:
            body = aiohttp.FormData()
            body.add_field("upload", file, filename="name")
        if not isinstance(timeout, aiohttp.ClientTimeout):
            timeout = aiohttp.ClientTimeout(connect=timeout, sock_read=timeout)
        return await self.client.request(method, url, data=body, timeout=timeout, **options)

    def status(self, response):
        return response.status

    async def read(self, response):
        return await response.read()

    async def read_raw(self, response):
        return await response.content.read()

    def chunks(self, response):
        return response.content.iter_chunked(8192)

    async def close(self, response):
        response.release()


# By name: the backend, and what makes the driver.
ASYNC = {
    "httpx-asyncio": ("asyncio", lambda: Httpx("httpx", True)),
    "httpx2-trio": ("trio", lambda: Httpx("httpx2", True)),
    "aiohttp": ("asyncio", Aiohttp),
}
BLOCKING = {
    "httpx-blocking": ("asyncio", lambda: Httpx("httpx", False)),
    "httpx2-blocking": ("asyncio", lambda: Httpx("httpx2", False)),
    "requests": ("asyncio", Requests),
}
ALL = ASYNC | BLOCKING
HTTPX = [name for name in ALL if name.startswith("httpx")]
# One for each way in which bide's code differs, for tests that take longer.
EACH_KIND = ["httpx-asyncio", "httpx2-blocking", "requests", "aiohttp"]


@contextlib.asynccontextmanager
async def connector(name):
    """Yield a function that makes a connected driver, under `quick()` unless told otherwise."""
    async with contextlib.AsyncExitStack() as stack:

        def connect(**options):
            driver = ALL[name][1]()
            driver.connect(stack, **{"policy": quick()} | options)
            return driver

        yield connect
