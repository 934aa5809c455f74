"""Short runs of the storms. They are on virtual time and seeded, so their figures are exact."""

import statistics

import pytest

from benchmarks.storms import experiments, scenarios
from benchmarks.storms.stacks import bide_stack
from benchmarks.storms.world import simulate


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level("ERROR", "bide")


def storm(scenario, seed=1, **settings):
    return simulate(scenario, bide_stack, seed=seed, **settings).figures


def mean(scenario, figure, seeds, **settings):
    return statistics.mean(storm(scenario, seed, **settings)[figure] for seed in range(seeds))


def test_brownout():
    assert storm(scenarios.brownout, seconds=15)["success"] >= 0.998


def test_outage():
    assert storm(scenarios.outage)["calls"] <= 40
    assert mean(scenarios.outage, "recovery", 9, rate=20) <= 1.2


def test_overload():
    assert storm(scenarios.overload)["success"] >= 0.96


def test_quota():
    figures = storm(scenarios.quota)
    assert figures["refused"] <= 150
    assert figures["lost"] == 0
    assert figures["time"] <= 1.05


def test_quota_whose_refusals_ask_for_a_pause():
    figures = storm(scenarios.quota, seconds=10, retry_after=1)
    assert figures["refused"] <= 130
    assert figures["lost"] == 0
    assert figures["time"] <= 1.5


def test_tail():
    figures = storm(scenarios.tail, seconds=15)
    assert figures["p99"] <= 0.08
    assert figures["calls"] <= 1.07


def test_a_seed_gives_the_same_run():
    first, second = (simulate(scenarios.outage, bide_stack, seed=3, rate=10) for _ in range(2))
    assert first == second


def test_a_quota_that_halves_and_doubles():
    figures = simulate(experiments.changing_quota, seed=1, limit=60, phase=15)
    assert figures.pop("jobs lost") == 0
    assert max(figures.values()) <= 10


def test_eight_clients_share_a_quota():
    figures = simulate(experiments.shared_quota, seed=1)
    assert figures["quota used"] >= 0.9
    assert figures["calls refused"] < 0.1
    assert figures["least share"] >= 0.5


def test_random_failures_do_not_open_a_default_breaker():
    assert simulate(experiments.healthy_breaker, seed=1, calls=50_000) == {"calls rejected": 0}


@pytest.mark.parametrize("workers", [(10, 40), (40, 10)])
def test_adaptive_bulkhead_fills_a_pool_without_a_long_queue(workers):
    figures = simulate(experiments.worker_pool, seed=1, workers=workers, phase=40, service=0.2)
    for name, value in figures.items():
        assert value >= 0.9 if name.startswith("capacity") else value <= 2, name


def test_reserving_tokens_wastes_no_quota():
    figures = simulate(experiments.llm_limits, seed=1)
    assert figures["token quota used"] >= 0.95
    assert figures["wait of large over small"] <= 1.02


@pytest.mark.parametrize(("jitter", "writes"), [("none", 1850), ("full", 795), ("equal", 813)])
def test_contention_agrees_with_the_published_simulation(jitter, writes):
    runs = [simulate(experiments.contention, seed=seed, jitter=jitter) for seed in range(3)]
    assert statistics.mean(run["writes"] for run in runs) == pytest.approx(writes, rel=0.05)
