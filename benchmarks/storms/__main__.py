"""Run the storms: `python -m benchmarks.storms --help`."""

import argparse
import contextlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from ..table import print_table
from . import experiments, picture, runner
from .catalogue import EVERYDAY, FIGURES, STORMS, Scale
from .clients import CLIENTS, PEERS, TITLES


def names(text):
    return text.split(",")


def parse_arguments():
    parser = argparse.ArgumentParser(description="Compare libraries in simulated storms.")
    option = parser.add_argument
    option("--only", type=names, help="starts of storms' or families' names, with commas between")
    option("--clients", type=names, default=["bide", *PEERS], help=f"of {','.join(CLIENTS)}")
    option("--seeds", type=names, default=[1, 2, 3], help="a figure is their mean (default: 1,2,3)")
    option("--rates", type=float, default=1, help="a factor on traffic, capacity and quotas")
    option("--lengths", type=float, default=1, help="a factor on storms, outages and batches")
    option("--workers", type=int, default=2, help="processes (default: 2)")
    option("--cache", type=Path, help="a folder in which to keep the peers' figures")
    option("--picture", type=Path, help="an SVG file to draw the results in")
    option("--experiments", action="store_true", help="run the further experiments instead")
    option("--quick", action="store_true", help="check in seconds that everything runs")
    arguments = parser.parse_args()
    if unknown := set(arguments.clients) - set(CLIENTS):
        parser.error(f"no such client: {', '.join(unknown)}")
    if not (arguments.rates > 0 and arguments.lengths > 0):
        parser.error("--rates and --lengths must be above 0")
    for start in arguments.only or ():
        if not select([start]):
            parser.error(f"no storm or family starts with {start!r}")
    arguments.seeds = [int(seed) for seed in arguments.seeds]
    if arguments.quick:
        arguments.seeds, arguments.rates, arguments.lengths = [1], 0.1, 0.4
    return arguments


def select(starts):
    starts = tuple(starts or [""])
    return [s for s in STORMS.values() if s.name.startswith(starts) or s.family.startswith(starts)]


def describe(result):
    def figure(name, value):
        text = FIGURES[name].form.format(value)
        return f"**{text}** (MISS {result.misses[name]:.4g})" if name in result.misses else text

    return ", ".join(figure(*item) for item in result.figures.items())


def print_scores(outcomes, clients):
    groups = {}
    for storm, results in outcomes:
        groups.setdefault(storm.family, []).append(results)
    everyday = groups.pop(EVERYDAY, [])
    groups["all standard storms"] = [results for group in groups.values() for results in group]
    groups[EVERYDAY] = everyday
    rows = [
        [title, len(group), *(sum(not each[client].misses for each in group) for client in clients)]
        for title, group in groups.items()
        if group
    ]
    print_table("Storms on target", ["Family", "Storms", *map(TITLES.get, clients, clients)], rows)


def main():
    arguments = parse_arguments()
    clients, outcomes = arguments.clients, []
    runner.prepare_process()
    with contextlib.ExitStack() as stack:
        spread = map
        if arguments.workers > 1:
            pool = ProcessPoolExecutor(arguments.workers, initializer=runner.prepare_process)
            spread = stack.enter_context(pool).map
        if arguments.experiments or arguments.quick:
            experiments.report(arguments.seeds, arguments.quick, spread)
        if arguments.experiments:
            return
        storms, scale = select(arguments.only), Scale(arguments.rates, arguments.lengths)
        runs = runner.compare(storms, clients, arguments.seeds, scale, arguments.cache, spread)
        print_table("Figures", ["Storm", *map(TITLES.get, clients, clients)], [])
        for storm, results in runs:  # each row is printed as soon as its storm is over
            outcomes.append((storm, results))
            print("|", " | ".join([storm.name, *map(describe, results.values())]), "|", flush=True)
    print_scores(outcomes, clients)
    drawing = picture.draw(outcomes)
    if arguments.picture:
        arguments.picture.write_text(drawing, encoding="utf-8")


if __name__ == "__main__":
    main()
