"""A batch of requests against nginx's `limit_req`, whose limit the clients are not told.

python -m benchmarks.http_quota [--quick] [--only-bide] [--repeat N]
"""

import argparse
import asyncio
import contextlib
import logging
import time

import httpx

import bide
import bide.http
from bide.http.httpx import AsyncClient

from .http_servers import run_nginx

RATE, BURST = 100, 10

# `limit_req` applies only where a file is served: `return` would bypass it.
CONFIG = """
    keepalive_requests 1000000;
    limit_req_zone $server_port zone=quota:1m rate={rate}r/s;
    limit_req_status 429; limit_req_log_level info;
    map $status $hint {{ 429 1; }}
    server {{
        listen 127.0.0.1:{port}; root .;
        location = /plain {{ limit_req zone=quota burst={burst} nodelay; }}
        location = /hinted {{
            limit_req zone=quota burst={burst} nodelay; add_header Retry-After $hint always;
        }}
        location = /free {{ access_log off; }}
        location = /down {{ access_log off; return 503; }}
    }}
"""


@contextlib.contextmanager
def nginx(rate=RATE, burst=BURST):
    """Run nginx with a quota. Yield its URL, and a function that counts its refusals."""
    with run_nginx(CONFIG, rate=rate, burst=burst) as (port, root):
        for name in ("plain", "hinted", "free"):
            (root / name).write_text("ok")
        log = root / "access.log"
        yield f"http://127.0.0.1:{port}", lambda: log.read_text().count('" 429 ')


# Each contender makes a client, and a function that does one job with it.


def with_bide(**limiter):
    def policy(origin):
        bucket = bide.AdaptiveTokenBucket(on=bide.http.throttled, **limiter)
        return bide.http.policy(limiter=bucket)

    client = AsyncClient(policy=policy if limiter else None, trust_env=False)
    return client, client.get


def with_httpx_retries():
    from httpx_retries import Retry, RetryTransport

    retry = Retry(total=5, backoff_factor=0.5)  # its default has no backoff at all
    client = httpx.AsyncClient(transport=RetryTransport(retry=retry), trust_env=False)
    return client, client.get


def with_stamina():
    import stamina

    stamina.instrumentation.set_on_retry_hooks([])
    client = httpx.AsyncClient(trust_env=False)

    def should_retry(error):
        if not isinstance(error, httpx.HTTPStatusError):
            return isinstance(error, httpx.TransportError)
        return float(error.response.headers.get("retry-after", 0)) or True

    @stamina.retry(on=should_retry)
    async def get(url):
        return (await client.get(url)).raise_for_status()

    return client, get


CONTENDERS = {
    "bide": with_bide,
    "bide, `start_rate=20`": lambda: with_bide(start_rate=20),
    "httpx-retries": with_httpx_retries,
    "stamina": with_stamina,
}


async def run_batch(contender, url, jobs, tasks, time_limit):
    """Return the jobs done and the seconds taken."""
    client, get = contender()
    queue, done = iter(range(jobs)), 0

    async def work():
        nonlocal done
        for _ in queue:
            with contextlib.suppress(httpx.HTTPError, bide.RejectedError):
                response = await get(url)
                done += response.status_code == 200

    async with client:
        started = time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(time_limit), asyncio.TaskGroup() as group:
                for _ in range(tasks):
                    group.create_task(work())
        return done, time.monotonic() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    parser.add_argument("--only-bide", action="store_true", help="leave out the other libraries")
    parser.add_argument("--repeat", type=int, default=1, help="runs of each row")
    args = parser.parse_args()
    logging.getLogger("bide").setLevel(logging.ERROR)
    jobs, tasks, time_limit = (20, 5, 0.5) if args.quick else (1000, 100, 60)
    ideal = (jobs - BURST - 1) / RATE
    print(f"{jobs} jobs from {tasks} tasks; {RATE}/s with burst {BURST}; ideally {ideal:.1f} s.\n")
    print("| Server's hint | Client | Jobs undone | Refusals | Seconds | Times ideal |")
    print("|---|---|--:|--:|--:|--:|")
    for hint, path in (("none", "/plain"), ("`Retry-After: 1`", "/hinted")):
        for name, contender in CONTENDERS.items():
            for _ in range(args.repeat if name.startswith("bide") or not args.only_bide else 0):
                with nginx() as (url, refusals):
                    batch = run_batch(contender, url + path, jobs, tasks, time_limit)
                    done, seconds = asyncio.run(batch)
                    figures = (
                        f"{jobs - done} | {refusals()} | {seconds:.1f} | {seconds / ideal:.2f}"
                    )
                    print(f"| {hint} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
