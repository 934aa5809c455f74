"""The storms' own machinery, on which the published figures rest."""

import asyncio
from xml.etree import ElementTree

import pytest

from benchmarks.storms import picture, runner, servers
from benchmarks.storms.catalogue import EVERYDAY, STORMS, Scale
from benchmarks.storms.clients import bide_guards, no_library
from benchmarks.storms.runner import Result
from benchmarks.storms.world import now, open_loop, simulate


def test_a_seed_gives_the_same_run():
    first, same, other = (STORMS["chain.50"].run(bide_guards, n, Scale(0.3)) for n in (1, 1, 2))
    assert first == same != other


def test_only_an_answer_that_comes_in_time_is_good():
    async def scenario(rng):
        latencies = iter([9, 11, 1000, 1])
        requests = await open_loop(rng, [0, 1, 2, 5], lambda key: asyncio.sleep(next(latencies)))
        return [(request.answered, request.good) for request in requests]

    assert simulate(scenario, seed=1) == [(True, True), (True, False), (False, False), (True, True)]


@pytest.mark.parametrize(
    ("kind", "waits"),
    [
        (servers.FixedWindow, [0, 0, 2, 0, 0]),
        (servers.SlidingWindow, [0, 0, 3, 0, 1.5]),
        (servers.PunishingWindow, [0, 0, 6, 6, 9.5]),
    ],
)
def test_a_quota_tells_the_wait_for_room(kind, waits):
    async def scenario(rng):
        quota, seen = kind(2, 10), []
        for time in (1, 4, 8, 12, 12.5):
            await asyncio.sleep(time - now())
            seen.append(quota.take())
        return seen

    assert simulate(scenario, seed=1) == pytest.approx(waits)


def test_every_target_names_a_figure_of_its_storm():
    assert sum(storm.family != EVERYDAY for storm in STORMS.values()) == 70
    for storm in STORMS.values():
        assert set(storm.targets) <= set(storm.run(no_library, 1, Scale(0.05, 0.5))), storm.name


def test_targets_are_absolute_or_relative_to_plain_retries():
    figures = {"success": 90, "errors": 60}
    assert STORMS["blip.1"].misses(figures) == {"success": 99.5, "errors": 40}
    assert STORMS["blip.1"].misses(figures, scale=Scale(rates=2)) == {"success": 99.5}
    assert STORMS["deploy.restart"].misses(figures, {"success": 90, "errors": 100}) == {
        "errors": 50
    }


def test_a_peer_runs_once_for_each_input_and_bide_every_time(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "PEER_PACKAGES", ())

    def run(client, seed=1):
        return runner.figures_of_one_run("chain.100", client, seed, Scale(), tmp_path)

    assert run("none") == run("none") == {"success": 0, "load": 1}
    run("bide-guards")
    [kept] = tmp_path.iterdir()
    kept.write_text('{"load": 7}')
    assert run("none") == {"load": 7} != run("none", seed=2)


def test_the_picture_marks_a_peer_that_is_on_target_and_clearly_better():
    results = {
        "bide": Result({"load": 1.5}, {}),
        "none": Result({"load": 1.0}, {"success": 99}),
        "tenacity": Result({"load": 1.2}, {}),
        "stamina": Result({"load": 1.48}, {}),
    }
    drawing = ElementTree.fromstring(picture.draw([(STORMS["brownout"], results)]))
    cells = [path.get("d").count("M") for path in drawing.iterfind("{*}path")]
    assert cells == [3 + 2, 1 + 1, 1 + 1]  # on target, off target, better; the legend's are added
