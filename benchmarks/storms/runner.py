"""Runs storms in worker processes, keeps the peers' figures, and judges the results."""

import functools
import gc
import hashlib
import importlib.metadata
import inspect
import json
import logging
import os
import statistics
from typing import NamedTuple

from . import servers, world
from .catalogue import EVERYDAY, FIGURES, STORMS
from .clients import CLIENTS, PEER_PACKAGES, PEERS

PLAIN = "tenacity"


class Result(NamedTuple):
    figures: dict
    misses: dict

    def beats(self, other):
        """Whether it is on target, and either `other` is not or is clearly worse in some figure."""
        ahead = (FIGURES[n].clearly_beats(v, other.figures[n]) for n, v in self.figures.items())
        return not self.misses and (bool(other.misses) or any(ahead))


def prepare_process():
    logging.disable()
    gc.set_threshold(50_000)  # a storm makes many short-lived tasks


@functools.cache
def _fingerprint(scenario, client):
    sources = [inspect.getsource(part) for part in (world, servers, scenario, CLIENTS[client])]
    return sources, [importlib.metadata.version(package) for package in PEER_PACKAGES]


def figures_of_one_run(name, client, seed, scale, cache):
    storm = STORMS[name]
    if cache is None or client not in PEERS:
        return storm.run(CLIENTS[client], seed, scale)
    inputs = (_fingerprint(storm.scenario, client), storm.scaled_settings(scale), seed)
    path = cache / f"{client}-{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}.json"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")  # an interrupted run leaves no half of a file
        draft.write_text(json.dumps(storm.run(CLIENTS[client], seed, scale)))
        draft.replace(path)
    return json.loads(path.read_text())


def mean_of(runs):
    return {name: statistics.fmean(run[name] for run in runs) for name in runs[0]}


def compare(storms, clients, seeds, scale, cache=None, map=map):
    """Yield each storm with a `Result` for each client. `map` may be that of a process pool."""

    def needed(storm):
        return dict.fromkeys([*clients, PLAIN] if storm.family == EVERYDAY else clients)

    jobs = [(s.name, client, seed) for s in storms for client in needed(s) for seed in seeds]
    one_run = functools.partial(figures_of_one_run, scale=scale, cache=cache)
    runs = map(one_run, *zip(*jobs, strict=True))
    for storm in storms:
        means = {client: mean_of([next(runs) for _ in seeds]) for client in needed(storm)}
        misses = functools.partial(storm.misses, plain=means.get(PLAIN), scale=scale)
        yield storm, {client: Result(means[client], misses(means[client])) for client in clients}
