"""Draws docs/img/schedules.svg: delays sampled from each schedule and each kind of jitter."""

import argparse
import itertools
import random
import statistics
import tempfile
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

import bide

from .table import print_table

TARGET = Path(__file__).parent.parent / "docs" / "img" / "schedules.svg"
RETRIES, DOTS, SAMPLES = 12, 20, 2000


def schedules(rng):
    return {
        "Exponential()": bide.Exponential(rng=rng),
        'Exponential(jitter="equal")': bide.Exponential(jitter="equal", rng=rng),
        'Exponential(jitter="none")': bide.Exponential(jitter="none"),
        "Decorrelated()": bide.Decorrelated(rng=rng),
        "Fibonacci()": bide.Fibonacci(rng=rng),
        "Linear(step=1)": bide.Linear(step=1, rng=rng),
        "Constant(5, jitter=0.2)": bide.Constant(5, jitter=0.2, rng=rng),
        "Constant(5)": bide.Constant(5),
    }


def draw(target):
    """Save the plot, and return each schedule's mean delays."""
    rng, retries, means = random.Random(0), range(1, RETRIES + 1), {}
    figure = Figure(figsize=(10, 5), layout="constrained")
    panels = figure.subplots(2, 4, sharex=True, sharey=True).flat
    for axes, (title, schedule) in zip(panels, schedules(rng).items(), strict=True):
        runs = [list(itertools.islice(schedule, RETRIES)) for _ in range(SAMPLES)]
        means[title] = [statistics.fmean(delays) for delays in zip(*runs, strict=True)]
        across = [retry + rng.uniform(-0.2, 0.2) for _ in range(DOTS) for retry in retries]
        delays = list(itertools.chain(*runs[:DOTS]))
        axes.plot(across, delays, ".", markersize=3, color="#5b9bd5", label="one client's delay")
        axes.plot(retries, means[title], color="#c0392b", label="mean")
        axes.set_title(title, fontsize=10, family="monospace")
        axes.set_xticks([1, 4, 8, 12])
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].legend(loc="upper left", frameon=False, fontsize=8, handlelength=1)
    figure.supxlabel("retry", fontsize=10)
    figure.supylabel("delay (s)", fontsize=10)
    # Fixed ids and no date, so that the file changes only when the picture does.
    with matplotlib.rc_context({"svg.hashsalt": "bide", "svg.fonttype": "none"}):
        figure.savefig(target, metadata={"Date": None})
    return means


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="draw it, but keep no file")
    parser.add_argument("--output", type=Path, default=TARGET)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        means = draw(Path(scratch, TARGET.name) if arguments.quick else arguments.output)
    print_table(
        "Mean of the total wait, in seconds",
        ["Schedule", "4 retries", f"{RETRIES} retries"],
        [[f"`{name}`", f"{sum(each[:4]):.2f}", f"{sum(each):.1f}"] for name, each in means.items()],
    )


if __name__ == "__main__":
    main()
