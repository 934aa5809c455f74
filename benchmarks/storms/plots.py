"""Each storm over time: what reached the server, and what the callers got."""

import math

import matplotlib

matplotlib.use("svg")
from matplotlib import pyplot

from .world import quantile

COLOURS = {"tenacity": "#d55e00", "the same, 5 s open": "#999933", "bide": "#0072b2"}
LABELS = {"the same, 5 s open": "tenacity + interlock-cb (5 s open)"}
SECONDS_SHOWN = {"brownout": 30, "outage": 45, "overload": 45, "quota": 32, "tail": 30}


def _per_second(times, seconds):
    counts = [0] * seconds
    for time in times:
        if time < seconds:
            counts[int(time)] += 1
    return counts


def _outcome(storm, trace, seconds):
    if storm == "tail":
        latencies = [[] for _ in range(seconds)]
        for request in trace.requests:
            latencies[int(request.arrived)].append(1000 * (request.finished - request.arrived))
        return "p99 latency, ms", [quantile(each, 0.99) if each else math.nan for each in latencies]
    if storm == "quota":
        lost = [request.finished for request in trace.requests if not request.ok]
        return "jobs lost per second", _per_second(lost, seconds)
    done = [request.finished for request in trace.requests if request.ok]
    return "successes per second", _per_second(done, seconds)


def draw(storm, traces, path):
    """Draw one storm from the traces of the stacks in `COLOURS`."""
    seconds = SECONDS_SHOWN[storm]
    times = [second + 0.5 for second in range(seconds)]
    with pyplot.rc_context({"svg.hashsalt": "bide", "svg.fonttype": "none"}):
        figure, (server, callers) = pyplot.subplots(1, 2, figsize=(9, 3), layout="constrained")
        for name, colour in COLOURS.items():
            style = {"color": colour, "linewidth": 2.2 if name == "bide" else 1.3}
            calls = _per_second(traces[name].calls, seconds)
            server.plot(times, calls, label=LABELS.get(name, name), **style)
            title, values = _outcome(storm, traces[name], seconds)
            callers.plot(times, values, **style)
        server.set_title(f"{storm.title()}: calls per second at the server", loc="left", size=11)
        callers.set_title(f"For the callers: {title}", loc="left", size=11)
        for axes in (server, callers):
            axes.set_xlabel("seconds")
            axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})
        pyplot.close(figure)
