"""Run the storms: `python -m benchmarks.storms --help`."""

import argparse
import itertools
import statistics
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ..table import print_table
from . import experiments
from .scenarios import STORMS
from .stacks import all_stacks
from .world import simulate

COLUMNS = {
    "brownout": ("Brownout: success", "{success:.2%}"),
    "outage": ("Outage: calls, recovery", "{calls:,.0f}, {recovery:.1f} s"),
    "overload": ("Overload: success", "{success:.1%}"),
    "quota": ("Quota: refused, lost, time", "{refused:,.0f}, {lost:,.0f}, {time:.2f}x"),
    "tail": ("Tail: p99, calls", "{p99:.3f} s, {calls:.3f}"),
}


def parse_arguments():
    parser = argparse.ArgumentParser(description="The five storms, and further experiments.")
    parser.add_argument("--seeds", type=int, default=9, help="runs to average")
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--rates", type=float, nargs="+", default=[200], help="requests a second")
    parser.add_argument("--quota-share", type=float, default=0.5, help="the quota over the rate")
    parser.add_argument("--outage", type=float, default=30, help="its mean length in seconds")
    parser.add_argument("--storms", nargs="*", choices=COLUMNS, default=list(COLUMNS))
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--no-experiments", action="store_true")
    parser.add_argument("--plots", type=Path, help="a folder to draw the first seed's runs in")
    parser.add_argument("--quick", action="store_true", help="only check that it runs")
    return parser.parse_args()


def run_storm(storm, stack, seed, settings):
    return simulate(storm, all_stacks()[stack], seed=seed, **settings)


def storm_figures(*arguments):
    return run_storm(*arguments).figures


def settings_for(storm, rate, arguments):
    if storm.__name__ == "quota":
        return {"limit": rate * arguments.quota_share}
    return {"rate": rate} | ({"seconds": arguments.outage} if storm.__name__ == "outage" else {})


def mean_of(runs):
    return {name: statistics.mean(run[name] for run in runs) for name in runs[0]}


def compare_stacks(pool, storms, seeds, arguments):
    stacks = ["bide"] if arguments.no_peers else list(all_stacks())
    rows = []
    for rate, stack in itertools.product(arguments.rates, stacks):
        row = [stack if len(arguments.rates) == 1 else f"{stack} at {rate:,g}/s"]
        for storm in storms:
            settings = settings_for(storm, rate, arguments)
            runs = [pool.submit(storm_figures, storm, stack, seed, settings) for seed in seeds]
            row.append(COLUMNS[storm.__name__][1].format(**mean_of([r.result() for r in runs])))
        rows.append(row)
    header = ["", *(COLUMNS[storm.__name__][0] for storm in storms)]
    print_table(f"The storms, mean of {len(seeds)} seeds", header, rows)


def run_experiments(pool, seeds, quick):
    rows = []
    for experiment, settings in (
        (experiments.changing_quota, {"limit": 20} if quick else {}),
        (experiments.shared_quota, {"seconds": 5} if quick else {}),
        (experiments.healthy_breaker, {"calls": 1000} if quick else {}),
        (experiments.worker_pool, {"phase": 1} if quick else {}),
        (experiments.llm_limits, {"minutes": 1} if quick else {}),
        *((experiments.contention, {"jitter": jitter}) for jitter in ("none", "full", "equal")),
    ):
        pending = [pool.submit(simulate, experiment, seed=seed, **settings) for seed in seeds]
        runs = [run.result() for run in pending]
        title = " ".join([experiment.__name__, *(f"{k}={v}" for k, v in settings.items())])
        for name, mean in mean_of(runs).items():
            values = [run[name] for run in runs]
            rows.append([title, name, f"{mean:.4g}", f"{min(values):.4g} to {max(values):.4g}"])
    print_table("Further experiments", ["Experiment", "Figure", "Mean", "Range"], rows)


def draw_storms(storms, seed, arguments):
    from . import plots

    for storm in storms:
        settings = settings_for(storm, arguments.rates[0], arguments)
        traces = {stack: run_storm(storm, stack, seed, settings) for stack in plots.COLOURS}
        plots.draw(storm.__name__, traces, arguments.plots / f"{storm.__name__}.svg")


def main():
    arguments = parse_arguments()
    if arguments.quick:
        arguments.seeds, arguments.rates = 1, [5]
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    storms = [storm for storm in STORMS if storm.__name__ in arguments.storms]
    with ProcessPoolExecutor() as pool:
        if storms:
            compare_stacks(pool, storms, seeds, arguments)
        if not arguments.no_experiments:
            run_experiments(pool, seeds, arguments.quick)
    if arguments.plots:
        draw_storms(storms, seeds[0], arguments)


if __name__ == "__main__":
    main()
