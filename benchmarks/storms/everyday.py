"""What happens in the everyday storms: deployments, cron jobs, quiet nights and the like."""

import asyncio
import math

from .scenarios import JOB, ONSET, steady
from .servers import Bucket, Server, Workers, down_during
from .world import SlowDown, Throttled, Unavailable, closed_loop, now, open_loop, poisson


def service_figures(server, requests):
    return {"success": requests.success(), "p99": requests.latency(0.99), "errors": server.errors}


async def batch_figures(client, server, jobs, tasks, ideal):
    requests = await closed_loop(client(server.answer), range(jobs), tasks)
    return {"lost": requests.lost(), "time": now() / ideal, "errors": server.errors}


async def rolling_restart(client, rng, *, rate=30, down=6):
    """Each of three replicas in turn refuses connections, and the balancer does not notice."""

    def fault(key):
        turn, elapsed = divmod(now() - ONSET, 1.5 * down)
        return turn == rng.randrange(3) and elapsed < down and ConnectionRefusedError

    server = Server(fault)
    requests = await steady(rng, rate, 2 * ONSET + 4.5 * down, client(server.answer))
    return service_figures(server, requests)


async def restart(client, rng, *, rate=30, down=4, seconds=25):
    """The only server restarts, and is twenty times slower at first."""
    end = ONSET + down
    server = Server(
        fault=down_during(ONSET, end, ConnectionRefusedError),
        latency=lambda: 0.02 + 0.38 * math.exp((end - now()) / 5) if now() >= end else 0.02,
    )
    requests = await steady(rng, rate, end + seconds, client(server.answer))
    return {"success": requests.success(), "errors": server.errors}


async def late_dependency(client, rng, *, down=8, jobs=1000, tasks=10):
    """A batch starts before the server does, so its client has never seen a success."""
    server = Server(down_during(0, down, ConnectionRefusedError), JOB, 0.001)
    return await batch_figures(client, server, jobs, tasks, down + JOB * jobs / tasks)


async def failover(client, rng, *, rate=40, down=15, seconds=15):
    """While a database elects a primary, the writes fail. They are three requests in ten."""
    is_down = down_during(ONSET, ONSET + down)
    server = Server(lambda key: key < 3 and is_down(key))
    requests = await steady(rng, rate, ONSET + down + seconds, client(server.answer), keys=10)
    return service_figures(server, requests.where(lambda request: request.key >= 3))


async def maintenance(client, rng, *, down=20, jobs=1500, tasks=20):
    """Every call gets a 503 whose Retry-After gives the true end of the maintenance."""
    end = ONSET + down
    server = Server(lambda job: ONSET <= now() < end and SlowDown(end - now()), JOB)
    return await batch_figures(client, server, jobs, tasks, down + JOB * jobs / tasks)


async def polite_site(client, rng, *, limit=20, jobs=800, tasks=20):
    """A site that enforces its rate with 503 and Retry-After."""
    quota = Bucket(limit)
    server = Server(lambda job: quota.fault(job, SlowDown, hint=True), JOB, 0.02)
    return await batch_figures(client, server, jobs, tasks, jobs / limit)


async def outage_on_quota(client, rng, *, limit=30, down=8, jobs=1200, tasks=20):
    """The server goes down while it is throttling a batch."""
    quota, is_down = Bucket(limit), down_during(15, 15 + down)
    server = Server(lambda job: is_down(job) or quota.fault(job), JOB, 0.02)
    return await batch_figures(client, server, jobs, tasks, down + jobs / limit)


async def second_batch(client, rng, *, lifted, limit=20, rest=600, jobs=500, tasks=20):
    """A client runs a batch on a quota, rests, and runs another, of which the figures tell."""
    server = Server(Bucket(limit).fault, JOB, 0.02)
    call = client(server.answer)
    await closed_loop(call, range(jobs), tasks)
    await asyncio.sleep(rest)
    start, server.errors = now(), 0
    if lifted:
        server.fault = lambda job: None
    requests = await closed_loop(call, range(jobs), tasks)
    ideal = JOB * jobs / tasks if lifted else jobs / limit
    return {"lost": requests.lost(), "time": (now() - start) / ideal, "errors": server.errors}


async def spent_tenant(client, rng, *, rate=40, seconds=40):
    """One tenant in ten has used up its own quota. The figures are those of the other nine."""
    server = Server(lambda tenant: tenant == 0 and now() >= ONSET and Throttled(30))
    requests = await steady(rng, rate, seconds, client(server.answer), keys=10)
    return service_figures(server, requests.where(lambda request: request.key > 0))


async def latency_step(client, rng, *, latency, timeout, rate=30, seconds=40):
    """Traffic moves to a distant region for good. The server is as healthy as before."""
    server = Server(latency=lambda: rng.uniform(0.9, 1.1) * (latency if now() > 15 else 0.02))
    requests = await steady(rng, rate, 15 + seconds, client(server.answer, timeout))
    load = server.calls / len(requests)
    return {"success": requests.success(), "p99": requests.latency(0.99), "load": load}


async def freezes(client, rng, *, rate=30, down=2.5, period=20, seconds=50):
    """The server stops to collect garbage, and then answers all that came meanwhile."""
    server = Server(latency=lambda: 0.02 + max(0, down - (now() - ONSET) % period))
    requests = await steady(rng, rate, seconds, client(server.answer))
    return {"success": requests.success(), "load": server.calls / len(requests)}


async def dropped_connections(client, rng, *, period=6, jobs=2000, tasks=40):
    """A proxy reloads now and then, which resets every call that is in flight."""
    server = Server()

    async def answer(job):
        work, until_reload = rng.uniform(0.2, 0.6), period - now() % period
        await asyncio.sleep(min(work, until_reload + 0.001))
        if work > until_reload:
            server.errors += 1
            raise ConnectionResetError

    server.answer = answer
    return await batch_figures(client, server, jobs, tasks, 0.4 * jobs / tasks)


async def quiet_and_flaky(client, rng, *, rate=1 / 30, seconds=4 * 3600):
    """Two requests a minute, and three calls in ten fail."""
    server = Server(lambda key: rng.random() < 0.3 and Unavailable)
    requests = await steady(rng, rate, seconds, client(server.answer))
    return {"success": requests.success(), "load": server.calls / len(requests)}


async def quiet_outages(client, rng, *, rate=1 / 20, down=600, period=1800, seconds=3 * 3600):
    """Three requests a minute, and an outage of ten minutes in every thirty."""
    server = Server(lambda key: now() % period > period - down and Unavailable)
    requests = await steady(rng, rate, seconds, client(server.answer))
    return {"success": requests.success(), "errors": server.errors}


async def cron(client, rng, *, quota, capacity=25, burst=150, seconds=300):
    """Each minute starts with a burst, at a quota or at a worker that sheds its excess."""
    worker = Workers(lambda time: 1 / capacity, max_backlog=0.5)
    server = Server(Bucket(capacity).fault) if quota else worker
    minutes = range(math.ceil(seconds / 60))
    times = sorted(60 * minute + rng.uniform(0, 0.1) for minute in minutes for _ in range(burst))
    requests = await open_loop(rng, times, client(server.answer))
    return {"success": requests.success(), "errors": server.errors}


async def spike(client, rng, *, rate=20, capacity=50, down=8, seconds=30):
    """Traffic is six times the usual for a while, at a worker with an endless queue."""
    server, end = Workers(lambda time: 1 / capacity), 10 + down
    times = sorted(poisson(rng, rate, end + seconds) + poisson(rng, 5 * rate, end, start=10))
    requests = await open_loop(rng, times, client(server.answer))
    return {"success": requests.success(), "load": server.calls / len(requests)}


async def wide_batch(client, rng, *, capacity=100, jobs=2000, tasks=60):
    """A batch has more workers than the server has room for, and the server sheds the excess."""
    server = Workers(lambda time: 1 / capacity, max_backlog=0.2)
    return await batch_figures(client, server, jobs, tasks, jobs / capacity)


async def quiet_and_throttled(client, rng, *, rate=2, seconds=120):
    """Two requests a second, and one call in five gets a 429 whatever the rate."""
    server = Server(lambda key: rng.random() < 0.2 and Throttled)
    requests = await steady(rng, rate, seconds, client(server.answer))
    return {"success": requests.success(), "load": server.calls / len(requests)}


async def noisy_quota(client, rng, *, limit=50, jobs=3000, tasks=20):
    """A batch meets a quota, and one call in ten gets a 429 within the quota too."""
    quota = Bucket(limit)
    server = Server(lambda job: (rng.random() < 0.1 and Throttled) or quota.fault(job), JOB, 0.02)
    return await batch_figures(client, server, jobs, tasks, jobs / limit)
