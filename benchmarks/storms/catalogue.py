"""Every storm: its scenario, its settings, and the target for each figure."""

import inspect
from collections.abc import Callable
from typing import NamedTuple

from . import everyday as daily
from . import scenarios as standard
from .servers import Bucket, FixedWindow, PunishingWindow, SlidingWindow
from .world import InternalError, Throttled, simulate


class Figure(NamedTuple):
    form: str
    noise: float  # a smaller difference between two libraries means nothing
    more_is_better: bool = False
    is_count: bool = False

    def shortfall(self, value, other):
        return other - value if self.more_is_better else value - other

    def clearly_beats(self, value, other):
        margin = self.noise if self.more_is_better else max(self.noise, 0.1 * other)
        return self.shortfall(other, value) > margin


FIGURES = {
    "success": Figure("{:.1f}% good", 1, more_is_better=True),
    "success after": Figure("{:.1f}% good afterwards", 1, more_is_better=True),
    "goodput": Figure("{:.0f}% goodput", 2, more_is_better=True),
    "lost": Figure("{:.4g} lost", 0.5, is_count=True),
    "errors": Figure("{:.0f} failed calls", 10, is_count=True),
    "delayed": Figure("{:.0f} delayed", 5, is_count=True),
    "crashes": Figure("{:.1f} crashes", 0.5),
    "load": Figure("{:.2f}x load", 0.05),
    "time": Figure("{:.2f}x time", 0.05),
    "median": Figure("median {:.2f} s", 0.05),
    "p99": Figure("p99 {:.3f} s", 0.05),
    "recovery": Figure("recovers in {:.1f} s", 0.25),
    "to fail": Figure("fails in {:.1f} s", 0.25),
}


class Plain(NamedTuple):
    """A target that is stated in terms of what plain retries get in the same storm."""

    times: float = 1
    plus: float = 0


_RATES = {"rate", "capacity", "limit", "tasks", "jobs", "burst", "warm_after", "max_queue"}
_LENGTHS = {"seconds", "down", "period", "rest", "jobs"}
_WHOLE = {"limit", "tasks", "jobs", "burst"}


class Scale(NamedTuple):
    """Factors on a storm's traffic and capacity, and on how long things last."""

    rates: float = 1
    lengths: float = 1

    def apply(self, name, value):
        if name not in _RATES | _LENGTHS:
            return value
        value *= (self.rates if name in _RATES else 1) * (self.lengths if name in _LENGTHS else 1)
        return max(1, round(value)) if name in _WHOLE else float(value)


FULL_SIZE = Scale()


class Storm(NamedTuple):
    name: str
    family: str
    scenario: Callable
    settings: dict
    targets: dict

    def scaled_settings(self, scale):
        arguments = inspect.signature(self.scenario).bind_partial(**self.settings)
        arguments.apply_defaults()
        return {name: scale.apply(name, value) for name, value in arguments.arguments.items()}

    def run(self, client, seed, scale=FULL_SIZE):
        return simulate(self.scenario, client, seed=seed, **self.scaled_settings(scale))

    def misses(self, figures, plain=None, scale=FULL_SIZE):
        """The targets that `figures` miss. A count may grow with a storm that is scaled up."""
        missed = {}
        for name, target in self.targets.items():
            if isinstance(target, Plain):
                target = plain[name] * target.times + target.plus
            elif FIGURES[name].is_count:
                target *= max(1, scale.rates) * max(1, scale.lengths)
            if FIGURES[name].shortfall(figures[name], target) > 0:
                missed[name] = target
        return missed


STORMS = {}
EVERYDAY = "everyday"


def family(title):
    def add(name, scenario, targets, **settings):
        STORMS[name] = Storm(name, title, scenario, settings, targets)

    return add


add = family("partial failure")
add("brownout", standard.random_errors, {"success": 99.8}, share=0.2, rate=100)
for percent, success in {40: 98, 50: 94, 60: 75, 70: 30}.items():
    add(f"partial.{percent}", standard.random_errors, {"success": success}, share=percent / 100)
others_served = {"success": 99.5, "load": 1.6}
add("shard.1of4.slow", standard.dead_shards, others_served, dead=1, rate=10)
for dead in (1, 2):
    add(f"shard.{dead}of4", standard.dead_shards, others_served, dead=dead)
for name, settings in (
    ("runs", {"jobs": 3000, "tasks": 20, "clumps": 4, "clump_size": (10, 50)}),
    ("pair", {"jobs": 1000, "tasks": 1, "clumps": 1, "clump_size": (2, 2)}),
):
    add(f"poison.{name}", standard.bad_jobs, {"lost": 0, "time": 1.7}, **settings)
add("chain.50", standard.three_tiers, {"success": 99}, share=0.5, rate=10)

add = family("outages")
for down, success in {0.3: 99.5, 1: 99.5, 2: 99.5, 5: 88}.items():
    add(f"blip.{down}", standard.blips, {"success": success, "errors": 40}, down=down)
fails_fast = {"success": 35, "errors": 40, "to fail": 1.5}
add("blip.30", standard.blips, fails_fast, down=30, rate=20, seconds=45)
add("flap", standard.blips, {"success": 99.5, "errors": 250}, down=1, period=5, seconds=55)
add("outage", standard.long_outage, {"errors": 50, "recovery": 1}, rate=200, down=30)
for down in (0.3, 2, 30):
    waits_it_out = {"lost": 0, "time": 1.1, "errors": 60}
    add(f"batch.{down}", standard.interrupted_batch, waits_it_out, down=down)
loses_few = {"lost": 40, "time": 1.1, "errors": 300}
add("batch.2.500", standard.interrupted_batch, loses_few, down=2, error=InternalError)
add("hung.5", standard.silence, {"errors": 65, "recovery": 1.5}, rate=20, down=30, timeout=5)
add("hung.30", standard.silence, {"errors": 65, "recovery": 1.5}, rate=10, down=60, timeout=30)
cold = {"rate": 60, "capacity": 100, "down": 10, "warm_after": 300, "max_queue": 50}
add("cold", standard.cold_start, {"success after": 80, "crashes": 0.4}, **cold)
many = {"clients": 100, "rate": 0.5, "down": 30}
add("fleet.outage.100", standard.fleet_outage, {"success after": 99, "load": 2}, **many)
add("chain.100", standard.three_tiers, {"load": 0.5}, share=1, rate=5)

add = family("overload")
add("overload", standard.slowdown, {"success after": 98}, rate=200, seconds=30)
for excess in (1.5, 3, 10):
    add(f"queue.{excess}x", standard.over_capacity, {"goodput": 90, "median": 1.5}, excess=excess)
for excess in (1.5, 3, 10):
    shedding = {"excess": excess, "max_backlog": 0.2}
    add(f"shed.{excess}x", standard.over_capacity, {"goodput": 95, "load": 2}, **shedding)
for clients, success in {50: 85, 250: 50}.items():
    many = {"clients": clients, "rate": 50 / clients, "start": 20, "seconds": 60}
    add(f"fleet.overload.{clients}", standard.slowdown, {"success after": success}, **many)

add = family("latency")
add("healthy.slow", standard.near_the_timeout, {"success": 99.8, "median": 0.7})
add("healthy.spell", standard.slow_spells, {"success": 99.8, "p99": 5.5})
add("tail", standard.slow_tail, {"p99": 0.08, "load": 1.08})
add("hedge.correlated", standard.slow_together, {"success": 99.5, "load": 1.1})

add = family("quotas")
paced = {"lost": 0, "time": 1.2, "errors": 400}
llm = {"latency": (2, 30), "timeout": 120}
quick = {"kind": Bucket, "limit": 100, "per": 1, "tasks": 100, "latency": (0.01, 0.01)}
closely_paced = paced | {"time": 1.05, "errors": 200}
add("quota.bucket", standard.batch_on_quota, closely_paced, jobs=3000, **quick)
for name, kind, limit, per, jobs, others, allowances in (
    ("second", FixedWindow, 50, 1, 2000, {}, {"time": 1.3}),
    ("minute", FixedWindow, 600, 60, 3000, {}, {}),
    ("hour", FixedWindow, 5000, 3600, 10_000, {}, {}),
    ("sliding", SlidingWindow, 100, 10, 1000, {}, {}),
    ("punishing", PunishingWindow, 100, 10, 1000, {}, {"time": 2}),
    ("3perminute", SlidingWindow, 3, 60, 60, {"tasks": 5}, {"lost": 1}),
    ("llm", Bucket, 300, 60, 1000, {"tasks": 200, **llm}, {"errors": 1200}),
):
    settings = {"kind": kind, "limit": limit, "per": per, "jobs": jobs, **others}
    add(f"quota.{name}", standard.batch_on_quota, paced | allowances, **settings)
    add(f"quota.{name}.hint", standard.batch_on_quota, paced | allowances, hint=True, **settings)
add("quota.changing", standard.shifting_quota, paced)
fills_the_slots = {"lost": 0, "time": 1.55}
add(
    "concurrency.fast", standard.limited_concurrency, fills_the_slots, jobs=2000, latency=(0.1, 0.3)
)
add("concurrency.llm", standard.limited_concurrency, fills_the_slots, jobs=500, **llm)
add("producer", standard.eager_producer, {"lost": 0, "time": 1.15})
add("overquota", standard.traffic_over_quota, {"goodput": 95}, seconds=120)
add("fleet.quota.50", standard.traffic_over_quota, {"goodput": 90}, seconds=60, clients=50)

add = family("stray 429s")
for percent in (1, 5):
    noise = {"share": percent / 100, "error": Throttled}
    add(f"noise.open.{percent}", standard.random_errors, {"success": 99.5}, **noise)
for name, time, settings in (
    ("batch.1", 1.5, {"share": 0.01}),
    ("batch.5", 1.5, {"share": 0.05}),
    ("batch.20", 2.2, {"share": 0.2}),
    ("batch.5.hint", 2.2, {"share": 0.05, "hint": 1}),
    ("llm.5", 1.5, {"share": 0.05, "jobs": 1000, "tasks": 100, "latency": 10, "timeout": 120}),
):
    add(f"noise.{name}", standard.random_throttling, {"lost": 0, "time": time}, **settings)
add("stray", standard.lone_refusal, {"success": 99.9, "delayed": 10})
add("stray.hint", standard.lone_refusal, {"success": 99.9, "delayed": 10}, hint=5)

# The callers must fare no worse than with plain retries. Where holding back would spare the server,
# it must also get fewer calls; elsewhere it must get no more. Plain retries shorten a batch by
# losing its jobs, so a batch's time is compared with the ideal.
add = family(EVERYDAY)
served = {"success": Plain(plus=-0.5)}
spared = {"errors": Plain(0.5)}
prompt = {"p99": Plain(1.25, plus=0.25)}
unharmed = served | prompt | {"errors": Plain(1.1)}
finished = {"lost": Plain(), "time": 1.25}
add("deploy.rolling", daily.rolling_restart, unharmed)
add("deploy.restart", daily.restart, served | spared)
add("deploy.late", daily.late_dependency, finished | spared)
add("deploy.failover", daily.failover, unharmed)
add("deploy.resets", daily.dropped_connections, finished | {"errors": Plain(1.25)})
add("busy.maintenance", daily.maintenance, finished | spared)
add("busy.site", daily.polite_site, finished | spared)
add("busy.outage", daily.outage_on_quota, finished | spared)
add("busy.tenant", daily.spent_tenant, unharmed)
add("busy.wide", daily.wide_batch, finished | {"errors": Plain()})
add("busy.noisy", daily.noisy_quota, finished | spared)
add("rest.same", daily.second_batch, finished | spared, lifted=False)
add("rest.lifted", daily.second_batch, finished | {"time": Plain(1.25)}, lifted=True)
for name, latency, timeout in (("near", 0.6, 1), ("far", 3, 10)):
    step = {"latency": latency, "timeout": timeout}
    add(f"step.{name}", daily.latency_step, served | prompt | {"load": Plain(1.02)}, **step)
add("freeze", daily.freezes, served | {"load": Plain()})
add("trickle.flaky", daily.quiet_and_flaky, served | {"load": Plain(1.1)})
add("trickle.429", daily.quiet_and_throttled, served | {"load": Plain(1.1)})
add("trickle.outage", daily.quiet_outages, served | {"errors": Plain(0.75)})
add("cron.quota", daily.cron, served | {"errors": Plain(0.75)}, quota=True)
add("cron.shed", daily.cron, served | {"errors": Plain()}, quota=False)
add("spike", daily.spike, served | {"load": Plain(0.5)})
