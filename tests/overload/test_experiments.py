"""The further experiments. They are on virtual time and seeded, so their figures are exact."""

import statistics

import pytest

from benchmarks.storms import experiments
from benchmarks.storms.world import simulate


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level("ERROR", "bide")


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
