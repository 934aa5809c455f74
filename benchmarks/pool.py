"""How a pool fails over, beside round robin with retries: python -m benchmarks.pool [--quick]

The storms run on virtual time. The cost of a pick, and the case on sockets, use the real clock.
"""

import argparse
import asyncio
import contextlib
import itertools
import logging
import math
import random
import signal
import statistics
import subprocess
import sys
import timeit
from collections import Counter
from dataclasses import dataclass, field

import anyio

import bide
from bide.testing import instant, run

from .table import print_table

TIMEOUT = 1


class Unavailable(Exception):
    pass


class Throttled(Exception):
    pass


ERRORS = (Unavailable, Throttled, OSError)


@dataclass(frozen=True)
class Load:
    """Random arrivals, and when the fault begins and ends."""

    rate: float = 100
    fault_from: float = 5
    fault_until: float = 35
    end: float = 49
    jobs: int = 3000  # of the batch


@dataclass(frozen=True)
class Kind:
    """A server: its mean latency and workers, and how it behaves during the fault."""

    latency: float = 0.02
    workers: int = 8
    fails: float = 0
    slowdown: float = 1
    quota: float = math.inf  # per second, with a burst of 10

    @property
    def is_faulty(self):
        return self.fails > 0 or self.slowdown > 1


@dataclass(eq=False)
class Server:
    kind: Kind
    load: Load
    rng: random.Random
    calls_in_fault: int = 0
    served: Counter = field(default_factory=Counter)  # by quarter of a second

    def __post_init__(self):
        self._busy_until = [0.0] * self.kind.workers
        self._quota_due = 0.0

    async def __call__(self):
        kind, now = self.kind, anyio.current_time()
        in_fault = self.load.fault_from <= now < self.load.fault_until
        self.calls_in_fault += in_fault
        if self._quota_due - now > 9 / kind.quota:
            await anyio.sleep(0.005)
            raise Throttled
        self._quota_due = max(now, self._quota_due) + 1 / kind.quota
        if in_fault and self.rng.random() < kind.fails:
            await anyio.sleep(0.001)
            raise Unavailable
        if in_fault and kind.slowdown == math.inf:
            await anyio.sleep(3600)
        work = kind.latency * self.rng.lognormvariate(-(0.3**2) / 2, 0.3)
        work *= kind.slowdown if in_fault else 1
        worker = min(range(kind.workers), key=self._busy_until.__getitem__)
        self._busy_until[worker] = done = max(now, self._busy_until[worker]) + work
        await anyio.sleep(done - now)
        self.served[int(now * 4)] += 1


@dataclass(frozen=True)
class Storm:
    """Tiers of servers, and the bounds on its figures: the least success, the most of the rest."""

    tiers: list
    bounds: dict
    is_hedged: bool = False


WELL, DEAD, HUNG, BACKUP = Kind(), Kind(fails=1), Kind(slowdown=math.inf), Kind(0.06, 32)
SERVED = {"success": 99.9, "back": 6}
STORMS = {
    "All five are healthy": Storm([[WELL] * 5], {"success": 100, "p99": 42}),
    "One of five is dead": Storm([[DEAD] + [WELL] * 4], SERVED | {"wasted": 25, "p99": 46}),
    "One of five hangs": Storm([[HUNG] + [WELL] * 4], SERVED | {"wasted": 25, "p99": 46}),
    "One of five is ten times slower": Storm(
        [[Kind(slowdown=10)] + [WELL] * 4], SERVED | {"p99": 46}
    ),
    "One of five fails 40% at once": Storm(
        [[Kind(fails=0.4)] + [WELL] * 4], SERVED | {"wasted": 100}
    ),
    "All five fail 60%": Storm([[Kind(fails=0.6)] * 5], {"success": 70}),
    "All five are dead": Storm([[DEAD] * 5], {"wasted": 160, "back": 3}),
    "Unequal replicas at 80% load": Storm(
        [[Kind(0.064, 1)] * 2 + [Kind(0.032, 1)] * 3], {"p99": 260}
    ),
    "The primary is dead": Storm([[DEAD], [BACKUP]], SERVED | {"wasted": 40}),
    "The primary hangs (hedged)": Storm([[HUNG], [BACKUP]], SERVED | {"p99": 160}, is_hedged=True),
}
KEYS = [Kind(0.05, 100, quota=quota) for quota in (10, 30, 60)]


def round_robin(tiers, send, attempts, is_hedged=False):
    """With tiers, each call starts at the primary."""
    policy = bide.retrying(
        on=ERRORS,
        attempts=attempts,
        attempt_timeout=TIMEOUT,
        hedge=bide.Hedge() if is_hedged else None,
    )
    shared = itertools.cycle(tiers[0])

    async def call():
        order = itertools.cycle(itertools.chain(*tiers)) if len(tiers) > 1 else shared
        await policy.call(lambda: send(next(order)))

    return call


def pooled(tiers, send, attempts, is_hedged=False):
    @bide.policy(
        on=ERRORS,
        throttled=Throttled,
        attempts=attempts,
        attempt_timeout=TIMEOUT,
        hedge=bide.Hedge() if is_hedged else None,
        pool=bide.Pool(*tiers),
    )
    async def call():
        await send(bide.current_attempt().target)

    return call


CLIENTS = {"round robin": round_robin, "bide": pooled}


async def offer(call, rate, seconds, rng):
    """Return when each request began, and its latency, which is `None` if it failed."""
    requests, start = [], anyio.current_time()

    async def request():
        began, latency = anyio.current_time(), None
        with contextlib.suppress(*ERRORS, bide.RejectedError):
            await call()
            latency = anyio.current_time() - began
        requests.append((began - start, latency))

    async with anyio.create_task_group() as group:
        due = start
        while (due := due + rng.expovariate(rate)) < start + seconds:
            await anyio.sleep_until(due)
            group.start_soon(request)
    return requests


def success_and_p99(latencies):
    served = sorted(latency for latency in latencies if latency is not None)
    p99 = 1000 * served[len(served) * 99 // 100] if served else math.nan
    return {"success": 100 * len(served) / len(latencies), "p99": p99}


async def weather(storm, client, load, rng):
    tiers = [[Server(kind, load, rng) for kind in tier] for tier in storm.tiers]
    call = client(tiers, Server.__call__, 3, storm.is_hedged)
    requests = await offer(call, load.rate, load.end, random.Random(rng.random()))
    faulty = [server for server in tiers[0] if server.kind.is_faulty]
    # They are back once they serve 90% of a second's requests, or one of many half of its share.
    share = 0.9 if len(faulty) == len(tiers[0]) else len(faulty) / len(tiers[0]) / 2
    offered = Counter(int(began * 4) for began, _ in requests)
    served = sum((server.served for server in faulty), Counter())
    back = next(
        (
            quarter / 4 - load.fault_until
            for quarter in range(int(load.fault_until * 4), int(load.end * 4) - 3)
            if sum(served[q] - share * offered[q] for q in range(quarter, quarter + 4)) >= 0
        ),
        math.inf,
    )
    in_fault = [took for began, took in requests if load.fault_from <= began < load.fault_until]
    wasted = sum(server.calls_in_fault for server in faulty)
    return success_and_p99(in_fault) | {"wasted": wasted, "back": back}


async def batch(keys, client, load, rng):
    call = client([[Server(kind, load, rng) for kind in keys]], Server.__call__, 5)
    jobs, lost = iter(range(load.jobs)), []

    async def work():
        for job in jobs:
            try:
                await call()
            except (*ERRORS, bide.RejectedError):
                lost.append(job)

    async with anyio.create_task_group() as group:
        for _ in range(100):
            group.start_soon(work)
    ideal = load.jobs / sum(kind.quota for kind in keys)
    return {"lost": len(lost), "time": anyio.current_time() / ideal}


def measure(simulation, scenario, client, load, seeds):
    """The mean of each figure over the seeds."""
    runs = []
    for seed in seeds:
        with instant(seed=seed):
            runs.append(run(simulation, scenario, client, load, random.Random(seed)))
    return {name: statistics.mean(each[name] for each in runs) for name in runs[0]}


def misses(figures, bounds):
    def is_met(name, bound):
        return figures[name] >= bound if name == "success" else figures[name] <= bound

    return [name for name, bound in bounds.items() if not is_met(name, bound)]


def report_storms(load, seeds):
    rows = []
    for title, storm in STORMS.items():
        for name, client in CLIENTS.items():
            figures = measure(weather, storm, client, load, seeds)
            cells = [f"{figures[key]:.1f}" for key in ("success", "p99", "wasted", "back")]
            rows.append([title, name, *cells, ", ".join(misses(figures, storm.bounds)) or "none"])
    header = ["Success %", "p99 ms", "Calls to the faulty", "Back after s", "Bounds missed"]
    print_table(f"{load.rate:g} requests a second", ["Storm", "Client", *header], rows)
    rows = []
    for name, client in CLIENTS.items():
        figures = measure(batch, KEYS, client, load, seeds)
        rows.append([name, f"{figures['lost']:.0f}", f"{figures['time']:.3f}"])
    title = f"{load.jobs:,} jobs on keys with unknown quotas of 10, 30 and 60 a second"
    print_table(title, ["Client", "Jobs lost", "Time over the ideal"], rows)


def report_picking(calls):
    """The whole of a blocking call that does nothing. The rounds take turns, to share any noise."""
    pools = {"no pool": None} | {f"{size:,}": bide.Pool(range(size)) for size in (5, 1000, 10_000)}
    functions = {
        title: bide.policy(on=OSError, pool=pool)(lambda: None) for title, pool in pools.items()
    }
    best = dict.fromkeys(functions, math.inf)
    for _ in range(7):
        for title, function in functions.items():
            best[title] = min(best[title], timeit.timeit(function, number=calls) / calls)
    rows = [[title, f"{seconds * 1e6:.1f}"] for title, seconds in best.items()]
    print_table("A call under bide.policy", ["Targets", "µs"], rows)


SERVER = """
import asyncio
async def answer(reader, writer):
    await asyncio.sleep(0.005)
    writer.write(b"ok")
    writer.close()
async def main():
    server = await asyncio.start_server(answer, "127.0.0.1", 0, backlog=1000)
    print(server.sockets[0].getsockname()[1], flush=True)
    await server.serve_forever()
asyncio.run(main())
"""


async def ask(port):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        if await reader.read() != b"ok":
            raise ConnectionResetError
    finally:
        writer.close()


async def on_sockets(client, seconds):
    """Of three server processes, one is killed after a sixth of the run and one frozen at half."""
    with contextlib.ExitStack() as stack:
        servers = []
        for _ in range(3):
            process = subprocess.Popen([sys.executable, "-c", SERVER], stdout=subprocess.PIPE)
            servers.append(stack.enter_context(process))
            stack.callback(process.kill)
        ports = [int(server.stdout.readline()) for server in servers]
        loop = asyncio.get_running_loop()
        loop.call_later(seconds / 6, servers[0].kill)
        loop.call_later(seconds / 2, servers[1].send_signal, signal.SIGSTOP)
        requests = await offer(client([ports], ask, 3), 200, seconds, random.Random(0))
    latencies = [latency for _, latency in requests]
    stuck = sum(latency is not None and latency >= TIMEOUT for latency in latencies)
    return len(latencies), latencies.count(None), stuck, f"{success_and_p99(latencies)['p99']:.0f}"


def report_sockets(seconds):
    rows = [[name, *asyncio.run(on_sockets(client, seconds))] for name, client in CLIENTS.items()]
    header = ["Client", "Requests", "Failed", "Waited for a timeout", "p99 ms"]
    print_table("Three servers on sockets, one killed and one frozen", header, rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="short runs, to see that it works")
    parser.add_argument("--rate", type=float, default=100, help="requests a second in the storms")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--only", choices=["storms", "picking", "sockets"])
    options = parser.parse_args()
    logging.disable(logging.CRITICAL)
    quick = options.quick
    load = Load(options.rate, 1, 3, 6, 300) if quick else Load(options.rate)
    if options.only in (None, "storms"):
        report_storms(load, options.seeds[:1] if quick else options.seeds)
    if options.only in (None, "picking"):
        report_picking(500 if quick else 10_000)
    if options.only in (None, "sockets"):
        report_sockets(0.6 if quick else 9)


if __name__ == "__main__":
    main()
