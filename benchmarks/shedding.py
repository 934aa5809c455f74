"""A FastAPI service under uvicorn or hypercorn, offered three times what it can serve.

Clients give up after 1 s, and a fifth of their requests are critical. Capacity is what the
unprotected service gives to callers that connect in the same way and wait for each answer. Requests
that are sent in the first second of a storm, or as it ends, are not scored.

The parts are `storm` (with bide), `peers` (with no protection, and with `--limit-concurrency`),
`others` (threads, trio and a fixed limit), `calm` (80% load), `cost` (an empty handler) and
`beside` (health checks, WebSockets and streams in a storm, and the idle server after it).
The options pick cells of the first four, as in `storm --handler cpu --server uvloop`.
"""

import argparse
import asyncio
import contextlib
import functools
import itertools
import socket
import statistics
import subprocess
import sys
import time
from typing import NamedTuple

import httpx
import uvloop
from websockets.asyncio.client import connect

from .load import PATIENCE, Clients
from .table import print_table

SETTLING, ENDING = 1.0, 0.5
MOST_P99 = {"cpu": 0.1, "mixed": 0.15, "io": 0.15}
LOOPS = ("asyncio", "uvloop")


class Cell(NamedTuple):
    handler: str
    server: str
    connections: str
    protection: str


def cells(*choices):
    return [Cell(*each) for each in itertools.product(*choices)]


CELLS = {
    "storm": cells(MOST_P99, LOOPS, ["kept", "new"], ["bide"]),
    "peers": [
        *cells(MOST_P99, ["asyncio"], ["kept"], ["none", "limit"]),
        *cells(MOST_P99, ["uvloop"], ["new"], ["none", "limit"]),
    ],
    "others": [
        *cells(["def-cpu", "def-io"], ["uvloop"], ["kept"], ["bide"]),
        *cells(MOST_P99, ["trio"], ["kept"], ["bide"]),
        *cells(["cpu", "mixed", "late"], ["uvloop"], ["new"], ["bide-fixed"]),
    ],
    "calm": cells(MOST_P99, ["uvloop"], ["new"], ["bide"]),
}


@contextlib.asynccontextmanager
async def service(server, protection):
    """Start the service, and give its port."""
    with socket.create_server(("127.0.0.1", 0), backlog=2048) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        descriptor, port = listener.fileno(), listener.getsockname()[1]
        command = ["-m", "benchmarks.shedding_server", str(descriptor), server, protection]
        process = subprocess.Popen([sys.executable, *command], pass_fds=[descriptor])
    try:
        await cpu_time(port)
        yield port
    finally:
        process.kill()
        process.wait()


async def cpu_time(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(b"GET /health HTTP/1.1\r\nhost: bench\r\nconnection: close\r\n\r\n")
    response = await asyncio.wait_for(reader.read(), 30)
    writer.close()
    return float(response.partition(b"\r\n\r\n")[2])


@functools.cache
def capacity(handler, server, connections):
    async def measure():
        async with service(server, "none") as port:
            with contextlib.closing(Clients(port, keep_alive=connections == "kept")) as clients:
                await clients.get(f"/{handler}")
                return await clients.throughput(f"/{handler}", 1.2)

    return uvloop.run(measure())


def quantile(values, share):
    return sorted(values)[int(share * len(values))] if values else float("nan")


async def offer(cell, rate, seconds, seed):
    """Return the replies that are scored."""
    async with service(cell.server, cell.protection) as port:
        with contextlib.closing(Clients(port, keep_alive=cell.connections == "kept")) as clients:
            await clients.get(f"/{cell.handler}")
            span = SETTLING + seconds + ENDING
            replies = await clients.offer(f"/{cell.handler}", rate, span, seed)
    return [reply for reply in replies if SETTLING <= reply.due < SETTLING + seconds]


def is_served(reply):
    return reply.status == 200 and reply.latency <= PATIENCE


def storm_row(cell, options):
    most = capacity(*cell[:3])
    seconds = options.seconds / (1 if cell.protection.startswith("bide") else 3)
    replies = uvloop.run(offer(cell, options.load * most, seconds, options.seed))
    latencies = [reply.latency for reply in replies if is_served(reply)]
    goodput, p99 = len(latencies) / seconds / most, quantile(latencies, 0.99)
    critical = statistics.fmean(is_served(reply) for reply in replies if reply.is_critical)
    verdict = ""
    if cell in CELLS["storm"]:
        is_met = goodput >= 0.9 and critical >= 0.99 and p99 <= MOST_P99[cell.handler]
        verdict = "met" if is_met else "MISSED"
    return [*cell, f"{most:.0f}", f"{goodput:.1%}", f"{critical:.1%}", f"{p99 * 1e3:.0f}", verdict]


def calm_row(cell, options):
    rate = 0.8 * capacity(*cell[:3])
    replies = uvloop.run(offer(cell, rate, 1.5 * options.seconds, options.seed))
    lost = statistics.fmean(not is_served(reply) for reply in replies)
    p99 = quantile([reply.latency for reply in replies if is_served(reply)], 0.99)
    return [*cell, f"{lost:.2%}", f"{p99 * 1e3:.0f}", "met" if lost <= 0.005 else "MISSED"]


async def cost_row(server, seconds):
    """The services take short turns, so that a drift of the machine's speed cancels out."""
    async with contextlib.AsyncExitStack() as stack:
        everyone = []
        for protection in ("none", "least", "bide"):
            port = await stack.enter_async_context(service(server, protection))
            everyone.append(stack.enter_context(contextlib.closing(Clients(port))))
        rounds = [
            [await clients.throughput("/empty", 0.25) for clients in everyone]
            for _ in range(max(3, round(seconds / 0.5)))
        ]
    bare = statistics.median(rates[0] for rates in rounds)
    least, loss = [1 - statistics.median(each[i] / each[0] for each in rounds) for i in (1, 2)]
    verdict = "met" if loss <= 0.05 else "MISSED"
    return [server, f"{bare:.0f}", f"{least:.1%}", f"{loss:.1%}", verdict]


async def beside_row(server, rate, seconds):
    health, echoes, gaps = [], [], []

    async def check_health():
        clients = Clients(port, keep_alive=False)
        while True:
            health.append(await clients.get("/health") == 200)
            await asyncio.sleep(0.05)

    async def chat():
        async with connect(f"ws://127.0.0.1:{port}/echo", proxy=None) as websocket:
            while True:
                began = time.monotonic()
                await websocket.send("hello")
                await websocket.recv()
                echoes.append(time.monotonic() - began)
                await asyncio.sleep(0.05)

    async def listen():
        async with client.stream("GET", f"http://127.0.0.1:{port}/events") as response:
            last = time.monotonic()
            async for _ in response.raise_for_status().aiter_raw():
                gaps.append(-last + (last := time.monotonic()))

    async with service(server, "bide") as port, httpx.AsyncClient(trust_env=False) as client:
        async with asyncio.TaskGroup() as group:
            others = [group.create_task(each()) for each in (check_health, chat, *[listen] * 25)]
            await asyncio.sleep(0.3)
            with contextlib.closing(Clients(port)) as clients:
                replies = await clients.offer("/cpu", 3 * rate, SETTLING + seconds)
            for task in others:
                task.cancel()
        await asyncio.sleep(0.2)
        before = await cpu_time(port)
        await asyncio.sleep(0.5)
        idle = (await cpu_time(port) - before) / 0.5
    goodput = sum(is_served(each) and each.due >= SETTLING for each in replies) / seconds / rate
    worst = [f"{max(each) * 1e3:.0f}" for each in (echoes, gaps)]
    return [server, f"{goodput:.1%}", f"{sum(health)} of {len(health)}", *worst, f"{idle:.1%}"]


def run_part(part, options):
    picks = {name: getattr(options, name) for name in Cell._fields if getattr(options, name)}
    chosen = [cell for cell in CELLS.get(part, ()) if picks.items() <= cell._asdict().items()]
    if part in CELLS and not chosen:  # a cell that the part does not have
        chosen = [CELLS[part][0]._replace(**picks)]
    servers = [options.server] if options.server else LOOPS
    if part == "calm":
        header = [*Cell._fields, "not served", "p99, ms", "target"]
        print_table("At 80% of capacity", header, [calm_row(cell, options) for cell in chosen])
    elif part == "cost":
        header = ["server", "requests a second", "lost to a middleware that limits nothing"]
        header += ["lost to bide", "target"]
        rows = [uvloop.run(cost_row(server, options.seconds)) for server in servers]
        print_table("An empty handler", header, rows)
    elif part == "beside":
        header = ["server", "goodput", "health checks answered", "slowest echo, ms"]
        header += ["longest gap in 25 streams of 10 events a second, ms", "CPU when idle"]
        rows = [
            uvloop.run(beside_row(server, capacity("cpu", server, "kept"), options.seconds))
            for server in servers
        ]
        print_table("Beside a storm", header, rows)
    else:
        header = [*Cell._fields, "capacity", "goodput", "critical served", "p99, ms", "targets"]
        rows = [storm_row(cell, options) for cell in chosen]
        print_table(f"At {options.load:g} times capacity: {part}", header, rows)


def main():
    parts = [*CELLS, "cost", "beside"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="part", help=", ".join(parts))
    parser.add_argument("--handler", choices=[*MOST_P99, "late", "def-cpu", "def-io"])
    parser.add_argument("--server", choices=[*LOOPS, "trio"])
    parser.add_argument("--connections", choices=["kept", "new"])
    parser.add_argument("--protection", choices=["bide", "bide-fixed", "none", "limit"])
    parser.add_argument("--seconds", type=float, default=3.0, help="scored, in each storm")
    parser.add_argument("--load", type=float, default=3.0)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--quick", action="store_true", help="one short storm")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {min(unknown)}")
    if options.quick:
        options.parts, options.seconds = ["storm"], 1.0
        options.handler, options.server, options.connections = "cpu", "uvloop", "new"
    for part in options.parts or parts:
        run_part(part, options)


if __name__ == "__main__":
    main()
