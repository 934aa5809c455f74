"""What is measured, and under which labels. `otel` and `prometheus` only say how to record it."""

import contextlib
import os
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from .. import events
from .._args import count, flag
from .._guards.protocol import InnerGuard
from .._runtime import read_clock
from .._runtime.lock import LOCK
from .._timing.hints import code_of
from . import report
from .census import Census

Labels: TypeAlias = tuple[str, ...]
Record: TypeAlias = Callable[[float], object]

MAX_NAMES = 200
UNNAMED, OTHER = "unnamed", "other"
BUCKETS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metric(NamedTuple):
    """Named as in OpenTelemetry. Each series has the label `name`, and then `labels`."""

    name: str
    kind: Literal["counter", "histogram", "gauge"]
    unit: str
    labels: tuple[str, ...]
    description: str


# fmt: off
TABLE = (
    CALLS := Metric(
        "bide.calls", "counter", "{call}", ("outcome",),
        "Calls that a policy finished, however many attempts each took."),
    CALL_DURATION := Metric(
        "bide.call.duration", "histogram", "s", ("outcome",),
        "The time that calls took, with all their attempts and waits."),
    RETRIES := Metric(
        "bide.retries", "counter", "{retry}", ("cause", "error_type", "code"),
        "Retries scheduled, by what set the delay."),
    RETRY_DELAY := Metric(
        "bide.retry.delay", "histogram", "s", (),
        "Waits scheduled between attempts."),
    DELAYS := Metric(
        "bide.delays", "counter", "{delay}", ("cause",),
        "Sleeps between the steps of delays() loops."),
    GIVE_UPS := Metric(
        "bide.give_ups", "counter", "{call}", ("reason", "error_type", "code"),
        "Calls that a policy gave up on."),
    TIMEOUTS := Metric(
        "bide.timeouts", "counter", "{timeout}", ("limit",),
        "Attempts and waits that a policy's time limit cut short."),
    HEDGES := Metric(
        "bide.hedges", "counter", "{hedge}", (),
        "Extra copies of slow attempts."),
    HEDGE_WINS := Metric(
        "bide.hedge.wins", "counter", "{hedge}", (),
        "Extra copies that succeeded first."),
    FALLBACKS := Metric(
        "bide.fallbacks", "counter", "{call}", ("error_type", "code"),
        "Calls that a fallback answered."),
    REJECTIONS := Metric(
        "bide.rejections", "counter", "{rejection}", ("guard",),
        "Attempts that a guard refused."),
    WAIT_DURATION := Metric(
        "bide.wait.duration", "histogram", "s", ("guard",),
        "Time in a guard's queue, of callers that had to wait and were admitted."),
    TRANSITIONS := Metric(
        "bide.breaker.transitions", "counter", "{transition}", ("state",),
        "Changes of a breaker's state, by the new state."),
    BREAKER_STATE := Metric(
        "bide.breaker.state", "gauge", "{breaker}", ("state",),
        "Breakers in each state."),
    LIMITER_RATE := Metric(
        "bide.limiter.rate", "gauge", "{token}/s", (),
        "The rate that limiters allow."),
    BULKHEAD_LIMIT := Metric(
        "bide.bulkhead.limit", "gauge", "{slot}", (),
        "The concurrent calls that bulkheads allow."),
    IN_USE := Metric(
        "bide.in_use", "gauge", "{call}", ("guard",),
        "The calls that hold a bulkhead's slot or a pool's target."),
    WAITING := Metric(
        "bide.waiting", "gauge", "{call}", ("guard",),
        "The callers in guards' queues."),
    POOL_TARGETS := Metric(
        "bide.pool.targets", "gauge", "{target}", ("state",),
        "A pool's targets that are up, paused and down."),
)
# fmt: on


def error_type(error: BaseException) -> str:
    kind = type(error)
    module = kind.__module__.partition("._")[0]  # a private module may move in any release
    return kind.__qualname__ if module == "builtins" else f"{module}.{kind.__qualname__}"


class Meter:
    """Turns calls, events and guards into series, for one registry or provider."""

    def __init__(self, max_names: int, durations: bool) -> None:
        self._has_durations = flag("durations", durations)
        self._max_names = count("max_names", max_names)
        self._names: dict[str, dict[str, str]] = {}
        self._series: dict[tuple[Metric, Labels], Record] = {}
        self._calls: dict[str | None, dict[str, tuple[Record, Record | None]]] = {}
        self._is_forked = False
        self.census = Census(self._read)

    def bind(self, metric: Metric, labels: Labels) -> Record:
        """Return the function that records in one series."""
        raise NotImplementedError

    def catch_up(self) -> None:
        """Bring the gauges up to date, if the library does not ask for them."""

    def start(self, target: object, stack: contextlib.ExitStack) -> None:
        """Measure for `target` until `stack` is closed."""
        with LOCK:
            if target in running:
                raise RuntimeError(
                    "bide is already instrumented there: call instrument() once, "
                    "or first call the function that it returned"
                )
            running[target] = self
        stack.callback(running.pop, target)
        stack.callback(report.register(report.call_observers, self._on_call))
        stack.callback(report.subscribe(self._on_event))

    def series(self, metric: Metric, labels: Labels) -> Record:
        if self._is_forked:
            self._is_forked = False
            self.catch_up()
        record = self._series.get((metric, labels))
        if record is None:
            record = self._series[metric, labels] = self.bind(metric, labels)
        return record

    def _label(self, family: str, text: str | None) -> str:
        """Each family has its own quota, so that a breaker per host crowds out no policy."""
        if text is None:
            return UNNAMED
        known = self._names.setdefault(family, {})
        if text not in known:
            with LOCK:
                if len(known) < self._max_names:
                    # A lone surrogate could not be encoded, and would fail the whole export.
                    known[text] = text.encode(errors="backslashreplace").decode()
        return known.get(text, OTHER)

    def _on_call(self, name: str | None, outcome: str, started: float) -> None:
        outcomes = self._calls.get(name)
        if outcomes is None:
            label = self._label("policy", name)
            key = OTHER if label == OTHER else name
            outcomes = self._calls.get(key)
            if outcomes is None:
                # All at once, so that a share of errors is 0 rather than missing.
                outcomes = self._calls[key] = {
                    each: self._records_of_call((label, each))
                    for each in get_args(report.CallOutcome)
                }
        add, observe = outcomes[outcome]
        add(1)
        if observe is not None:
            observe(read_clock() - started)

    def _records_of_call(self, labels: Labels) -> tuple[Record, Record | None]:
        if not self._has_durations:
            return self.series(CALLS, labels), None
        if labels[1] == "success":
            return self.series(CALLS, labels), self.series(CALL_DURATION, labels)
        # A histogram is many series, so those of failures are made only if there are any.
        return self.series(CALLS, labels), lambda value: self.series(CALL_DURATION, labels)(value)

    def _labels_of(self, value: object) -> Labels:
        if not isinstance(value, Exception):
            return (str(value),)
        code = code_of(value)
        return self._label("error", error_type(value)), self._label("code", code) if code else ""

    def _on_event(self, event: events.Event) -> None:
        def record(metric: Metric, *labels: Any, value: float = 1, family: str = "policy") -> None:
            texts = [text for each in labels for text in self._labels_of(each)]
            self.series(metric, (self._label(family, event.name), *texts))(value)

        match event:
            case events.RetryScheduled(delay=delay, cause=cause, error=error):
                record(RETRIES, cause, error)
                record(RETRY_DELAY, value=delay)
            case events.DelayScheduled(cause=cause):
                record(DELAYS, cause)
            case events.GaveUp(reason=reason, error=error):
                record(GIVE_UPS, reason, error)
            case events.TimedOut(limit=limit):
                record(TIMEOUTS, limit)
            case events.HedgeStarted():
                record(HEDGES)
            case events.HedgeWon():
                record(HEDGE_WINS)
            case events.FallbackUsed(error=error):
                record(FALLBACKS, error)
            case events.Rejected(guard=guard):
                record(REJECTIONS, guard, family=guard)
            case events.Waited(guard=guard, seconds=seconds):
                record(WAIT_DURATION, guard, value=seconds, family=guard)
            case events.BreakerStateChanged(new=state):
                record(TRANSITIONS, state, family="breaker")

    def _read(self, guard: InnerGuard) -> dict[tuple[Metric, Labels], float]:
        # Not `statistics()`: an exporter's thread must not move a guard to its own clock.
        name, kind = self._label(guard.kind, guard.name), guard.kind
        shares: dict[tuple[Metric, Labels], float] = {}
        for gauge, value in guard.gauges().items():
            match gauge:
                case "state":
                    for state in events.BreakerState:
                        shares[BREAKER_STATE, (name, str(state))] = int(state is value)
                case "rate" | "limit":
                    shares[LIMITER_RATE if gauge == "rate" else BULKHEAD_LIMIT, (name,)] = value
                case "in_use" | "waiting":
                    shares[IN_USE if gauge == "in_use" else WAITING, (name, kind)] = value
                case "up" | "paused" | "down":
                    shares[POOL_TARGETS, (name, gauge)] = value
        return shares


running: dict[object, Meter] = {}


def _note_fork() -> None:
    # A worker's gauges start empty. They are filled at its first measurement and not here, where a
    # lock of the metrics library may still be held, and the child may only be about to exec.
    for meter in running.values():
        meter._is_forked = True
        meter._calls.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
