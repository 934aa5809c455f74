"""What happens in the standard storms. Each scenario takes a client, and returns its figures."""

import asyncio
import bisect
import math
import statistics

from .servers import NEVER, Bucket, ColdServer, Server, Slots, Workers, down_during
from .world import (
    IN_TIME,
    InternalError,
    Throttled,
    Unavailable,
    closed_loop,
    now,
    open_loop,
    poisson,
)

ONSET = 5  # a client has seen this many seconds of health when the trouble starts
JOB = 0.1  # the latency of a batch's call


async def steady(rng, rate, seconds, *calls, **options):
    return await open_loop(rng, poisson(rng, rate, seconds), *calls, **options)


def fleet(client, server, size):
    return [client(server.answer) for _ in range(size)]


async def random_errors(client, rng, *, share, rate=50, seconds=60, error=Unavailable):
    server = Server(lambda key: rng.random() < share and error)
    requests = await steady(rng, rate, seconds, client(server.answer))
    return {"success": requests.success(), "load": server.calls / len(requests)}


async def dead_shards(client, rng, *, dead, rate=50, seconds=60):
    """Of four shards, `dead` fail every call. Only requests for the others can succeed."""
    server = Server(lambda shard: shard < dead and Unavailable)
    requests = await steady(rng, rate, seconds, client(server.answer), keys=4)
    servable = requests.where(lambda request: request.key >= dead)
    return {"success": servable.success(), "load": server.calls / len(requests)}


async def bad_jobs(client, rng, *, jobs, tasks, clumps, clump_size):
    """Clumps of neighbouring jobs always get a 500. Only the other jobs count as lost."""
    poisoned = set()
    for clump in range(1, clumps + 1):
        first = clump * jobs // (clumps + 1)
        poisoned.update(range(first, first + rng.randint(*clump_size)))
    server = Server(lambda job: job in poisoned and InternalError, JOB)
    requests = await closed_loop(client(server.answer), range(jobs), tasks)
    sound = requests.where(lambda request: request.key not in poisoned)
    return {"lost": sound.lost(), "time": now() * tasks / (jobs * JOB)}


async def three_tiers(client, rng, *, share, rate, seconds=30):
    """Each tier has its own client, and turns any error into a 503. The bottom one is failing."""
    bottom = Server(lambda key: now() >= ONSET and rng.random() < share and Unavailable)

    def service_over(call):
        async def answer(key):
            try:
                await asyncio.sleep(0.001)
                await call(key)
            except Exception as error:
                raise Unavailable from error

        return answer

    call = client(bottom.answer)
    for timeout in (3, 9):
        call = client(service_over(call), timeout)
    requests = await steady(rng, rate, ONSET + seconds, call)
    stormy = requests.since(ONSET)
    calm_calls = len(requests) - len(stormy)
    return {"success": stormy.success(), "load": (bottom.calls - calm_calls) / len(stormy)}


async def blips(client, rng, *, down, rate=50, seconds=15, period=math.inf):
    server = Server(lambda key: now() >= ONSET and (now() - ONSET) % period < down and Unavailable)
    requests = await steady(rng, rate, ONSET + seconds, client(server.answer))
    failed = requests.where(lambda request: not request.answered)
    return {"success": requests.success(), "errors": server.errors, "to fail": failed.latency(0.5)}


def end_of_outage(rng, down):
    """It varies, so that no fixed interval between probes can line up with it."""
    return ONSET + rng.uniform(0.9 * down, 1.1 * down)


async def long_outage(client, rng, *, rate, down):
    end = end_of_outage(rng, down)
    server = Server(down_during(ONSET, end))
    requests = await steady(rng, rate, end + 7, client(server.answer))
    return {"errors": server.errors, "recovery": requests.recovery(end)}


async def silence(client, rng, *, rate, down, timeout):
    """An outage in which calls get no answer at all."""
    end = end_of_outage(rng, down)
    server = Server(down_during(ONSET, end), error_latency=NEVER)
    requests = await steady(rng, rate, end + 30, client(server.answer, timeout))
    return {"errors": server.errors, "recovery": requests.recovery(end)}


async def interrupted_batch(client, rng, *, down, jobs=3000, tasks=20, error=Unavailable):
    server = Server(down_during(ONSET, ONSET + down, error), JOB)
    requests = await closed_loop(client(server.answer), range(jobs), tasks)
    ideal = down + JOB * jobs / tasks
    return {"lost": requests.lost(), "time": now() / ideal, "errors": server.errors}


async def cold_start(client, rng, *, rate, capacity, down, warm_after, max_queue, seconds=40):
    server = ColdServer(ONSET, down, capacity, warm_after, max_queue)
    requests = await steady(rng, rate, ONSET + down + seconds, client(server.answer))
    return {"success after": requests.since(ONSET + down).success(), "crashes": server.crashes}


async def fleet_outage(client, rng, *, clients, rate, down):
    server = Server(down_during(20, 20 + down))
    requests = await steady(rng, clients * rate, 20 + down + 15, *fleet(client, server, clients))
    return {
        "success after": requests.since(20 + down).success(),
        "load": server.errors / down / (clients * rate),
    }


async def slowdown(client, rng, *, rate, seconds, clients=1, start=ONSET, down=10):
    """A worker at 80% load is five times slower for a while. Retries can keep it overloaded."""
    end, usual = start + down, 0.8 / (clients * rate)
    server = Workers(lambda time: 5 * usual if start <= time < end else usual)
    requests = await steady(rng, clients * rate, end + seconds, *fleet(client, server, clients))
    return {"success after": requests.since(end).success(), "load": server.calls / len(requests)}


async def over_capacity(client, rng, *, excess, capacity=30, seconds=30, max_backlog=math.inf):
    """More traffic than a worker can serve. Goodput is measured after the first 10 s."""
    server = Workers(lambda time: 1 / capacity, max_backlog=max_backlog)
    requests = await steady(rng, excess * capacity, 10 + seconds, client(server.answer))
    served = requests.served_between(10, 10 + seconds)
    return {
        "goodput": 100 * len(served) / capacity / seconds,
        "median": served.latency(0.5),
        "load": server.calls / len(requests),
    }


async def near_the_timeout(client, rng, *, rate=50, seconds=60):
    """Calls take most of their timeout and 3% hang, whatever the load. Holding back cannot help."""
    server = Server(latency=lambda: NEVER if rng.random() < 0.03 else rng.uniform(0.3, 0.9))
    requests = await steady(rng, rate, seconds, client(server.answer))
    return {"success": requests.success(), "median": requests.latency(0.5)}


async def slow_spells(client, rng, *, rate=20, seconds=65):
    """For the last 5 s of every 20, calls take 3 s, whatever the load. None fails."""
    server = Server(latency=lambda: 3 if now() % 20 > 15 else 0.02)
    requests = await steady(rng, rate, seconds, client(server.answer, 30))
    return {"success": requests.success(), "p99": requests.latency(0.99)}


async def slow_tail(client, rng, *, rate=200, seconds=30):
    server = Server(latency=lambda: 0.8 if rng.random() < 0.02 else rng.lognormvariate(-3.9, 0.25))
    requests = await steady(rng, rate, seconds, client(server.answer, hedged=True))
    return {"p99": requests.latency(0.99), "load": server.calls / len(requests)}


async def slow_together(client, rng, *, rate=100, seconds=40):
    """Four workers at 80% load are all three times slower for 1 s in 10, so a hedge only queues."""

    def work(time):
        return (3 if time % 10 > 9 else 1) * rng.lognormvariate(-0.03, 0.25) * 4 * 0.8 / rate

    server = Workers(work, count=4)
    requests = await steady(rng, rate, seconds, client(server.answer, hedged=True))
    waits = [request.latency if request.good else IN_TIME for request in requests]
    p99 = statistics.quantiles(waits, n=100)[-1]
    return {"success": requests.success(), "p99": p99, "load": server.calls / len(requests)}


async def batch_on_quota(
    client, rng, *, kind, limit, per, jobs, tasks=20, hint=False, latency=(0.05, 0.15), timeout=1
):
    """The client does not know the quota. Where a window lasts an hour, its user agrees to wait."""
    quota = kind(limit, per)
    server = Server(lambda job: quota.fault(job, hint=hint), lambda: rng.uniform(*latency), 0.01)

    async def travel(job):
        await asyncio.sleep(rng.uniform(0.008, 0.012))
        await server.answer(job)

    requests = await closed_loop(client(travel, timeout, patient=per >= 3600), range(jobs), tasks)
    ideal = quota.ideal_time(jobs, tasks, statistics.fmean(latency))
    return {"lost": requests.lost(), "time": now() / ideal, "errors": server.errors}


async def shifting_quota(client, rng, *, limit=60, seconds=20, tasks=30):
    """After `seconds` the quota is half of `limit`, and after as many again it is twice `limit`."""
    quotas = [Bucket(limit * factor) for factor in (1, 0.5, 2)]
    server = Server(lambda job: quotas[bisect.bisect((1, 2), now() / seconds)].fault(job))
    requests = await closed_loop(client(server.answer), range(round(3.5 * limit * seconds)), tasks)
    return {"lost": requests.lost(), "time": now() / (3 * seconds), "errors": server.errors}


async def limited_concurrency(client, rng, *, jobs, latency, timeout=1, limit=10, tasks=50):
    server = Slots(limit, lambda: rng.uniform(*latency))
    requests = await closed_loop(client(server.answer, timeout), range(jobs), tasks)
    ideal = jobs / limit * statistics.fmean(latency)
    return {"lost": requests.lost(), "time": now() / ideal, "errors": server.errors}


async def traffic_over_quota(client, rng, *, seconds, limit=30, clients=1):
    """Requests arrive at 1.5 times the quota. Goodput is measured in the second half."""
    server = Server(Bucket(limit).fault)
    requests = await steady(rng, 1.5 * limit, seconds, *fleet(client, server, clients))
    late = requests.served_between(seconds / 2, seconds)
    return {"goodput": 200 * len(late) / limit / seconds, "load": server.calls / len(requests)}


async def eager_producer(client, rng, *, limit=30, seconds=30):
    """A job starts tasks at three times the quota, and waits up to an hour for them."""
    call = client(Server(Bucket(limit).fault).answer)
    requests = await steady(rng, 3 * limit, seconds, call, grace=3600)
    return {"lost": requests.lost(), "time": now() / (len(requests) / limit)}


async def random_throttling(
    client, rng, *, share, jobs=3000, tasks=20, hint=None, latency=JOB, timeout=1
):
    """A batch gets 429s that no slowing down would cure."""
    server = Server(
        fault=lambda job: rng.random() < share and Throttled(hint),
        latency=lambda: rng.uniform(latency / 2, 1.5 * latency),
        error_latency=0.02,
    )
    requests = await closed_loop(client(server.answer, timeout), range(jobs), tasks)
    return {"lost": requests.lost(), "time": now() * tasks / (jobs * latency)}


async def lone_refusal(client, rng, *, hint=None, rate=200, seconds=20):
    server = Server(lambda key: now() >= ONSET and not server.errors and Throttled(hint))
    requests = await steady(rng, rate, seconds, client(server.answer))
    held_up = requests.where(lambda request: request.latency > 0.1)
    return {"success": requests.success(), "delayed": len(held_up)}
