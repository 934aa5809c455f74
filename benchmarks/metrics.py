"""What metrics add to a call that succeeds at once, beside the library's own increment."""

import argparse
import functools
import timeit

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry, Counter

import bide
import bide.otel
import bide.prometheus

from .table import print_table


def prometheus():
    registry = CollectorRegistry()
    counter = Counter("own", "", ["name", "outcome"], registry=registry)
    return counter.labels("api", "success").inc, functools.partial(
        bide.prometheus.instrument, registry
    )


def opentelemetry():
    provider = MeterProvider([InMemoryMetricReader()])
    counter = provider.get_meter("own").create_counter("own")
    add = functools.partial(counter.add, 1, {"name": "api", "outcome": "success"})
    return add, functools.partial(bide.otel.instrument, provider)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    # Many short rounds, so that some run without being interrupted.
    calls, rounds = 200, 20 if parser.parse_args().quick else 1000

    @bide.retrying(on=OSError, name="api")
    def call():
        pass

    def nanoseconds(function):
        function()  # the first call makes the series
        return timeit.timeit(function, number=calls) / calls * 1e9

    rows = []
    for name, library in {"prometheus_client": prometheus, "OpenTelemetry": opentelemetry}.items():
        increment, instrument = library()
        timings = []
        for _ in range(rounds):  # interleaved, so that drift touches all three alike
            measured = []
            for durations in (False, True):
                undo = instrument(durations=durations)
                measured.append(nanoseconds(call))
                undo()
            timings.append((nanoseconds(call), *measured, nanoseconds(increment)))
        off, on, timed, own = map(min, zip(*timings, strict=True))
        extra = on - off - own
        figures = (f"{figure:,.0f}" for figure in (off, own, extra, timed - on))
        rows.append([name, *figures])
    print_table(
        f"A successful decorated call, in ns (best of {rounds} rounds)",
        ["Library", "Metrics off", "Its own increment", "bide adds", "The histogram adds"],
        rows,
    )


if __name__ == "__main__":
    main()
