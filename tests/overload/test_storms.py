"""Some storms of each family. They are on virtual time and seeded, so their figures are exact."""

import pytest

from benchmarks.storms import runner
from benchmarks.storms.catalogue import FULL_SIZE, STORMS

SAMPLE = [
    *("shard.1of4.slow", "poison.pair", "chain.50"),
    *("blip.1", "batch.30", "hung.30", "chain.100"),
    *("queue.1.5x", "shed.1.5x"),
    "healthy.spell",
    *("quota.sliding", "quota.3perminute.hint", "concurrency.fast", "concurrency.llm"),
    "noise.llm.5",
    *("deploy.late", "busy.site", "rest.same", "trickle.flaky"),
]


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level("CRITICAL", "bide")


def result_of(name, client):
    [(_, results)] = runner.compare([STORMS[name]], [client], seeds=[1], scale=FULL_SIZE)
    return results[client]


def test_the_sample_has_every_family():
    assert {STORMS[name].family for name in SAMPLE} == {storm.family for storm in STORMS.values()}


@pytest.mark.parametrize("name", SAMPLE)
def test_the_default_policy_is_on_target(name):
    result = result_of(name, "bide")
    assert not result.misses, result.figures


@pytest.mark.parametrize("name", ["batch.2", "poison.pair"])
def test_a_policy_with_its_guards_spelled_out_loses_no_job(name):
    assert result_of(name, "bide-guards").figures["lost"] == 0


def test_a_policy_with_its_guards_spelled_out_serves_the_healthy_shards():
    assert "success" not in result_of("shard.1of4.slow", "bide-guards").misses
