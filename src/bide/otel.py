"""Metrics and span events for OpenTelemetry. Needs `pip install "bide[otel]"`."""

import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

try:
    from opentelemetry import context, metrics, trace
except ImportError as error:
    raise ImportError('bide.otel needs: pip install "bide[otel]"') from error

from . import events
from ._args import flag
from ._telemetry import report
from ._telemetry.metrics import (
    BUCKETS,
    MAX_NAMES,
    TABLE,
    UNNAMED,
    Labels,
    Meter,
    Metric,
    Record,
    error_type,
    running,
)
from ._timing.hints import code_of

__all__ = ["instrument"]


class _Meter(Meter):
    def __init__(
        self, provider: metrics.MeterProvider | None, max_names: int, durations: bool
    ) -> None:
        super().__init__(max_names, durations)
        self._record: dict[Metric, Callable[..., None]] = {}
        meter = metrics.get_meter("bide", meter_provider=provider)
        for metric in TABLE:
            about: dict[str, Any] = {"unit": metric.unit, "description": metric.description}
            if metric.kind == "counter":
                self._record[metric] = meter.create_counter(metric.name, **about).add
            elif metric.kind == "histogram":
                about["explicit_bucket_boundaries_advisory"] = BUCKETS
                self._record[metric] = meter.create_histogram(metric.name, **about).record
            else:
                observe = functools.partial(_observe, provider, metric)
                meter.create_observable_gauge(metric.name, [observe], **about)

    def bind(self, metric: Metric, labels: Labels) -> Record:
        return functools.partial(self._record[metric], attributes=_attributes(metric, labels))


def _attributes(metric: Metric, labels: Labels) -> dict[str, str]:
    keys = ("error.type" if key == "error_type" else f"bide.{key}" for key in metric.labels)
    pairs = zip(("bide.name", *keys), labels, strict=True)
    return {key: text for key, text in pairs if text or key != "bide.code"}


def _observe(provider: object, gauge: Metric, options: object) -> list[metrics.Observation]:
    # A provider keeps a gauge's first callback for ever, so that must find the present meter.
    if (meter := running.get(provider)) is None:
        return []
    return [
        metrics.Observation(total, _attributes(metric, labels))
        for metric, labels in meter.census.update_all()
        # The SDK drops an infinite value, with a warning.
        if metric is gauge and (total := meter.census.total((metric, labels))) < math.inf
    ]


def _attributes_of(error: BaseException) -> dict[str, str]:
    code = code_of(error)
    return {"error.type": error_type(error)} | ({} if code is None else {"bide.code": code})


def _begin_span(
    tracer: trace.Tracer, name: str | None, number: int, copy: int
) -> Callable[[BaseException | None], None]:
    attributes: dict[str, Any] = {"bide.name": name or UNNAMED, "bide.attempt": number}
    span = tracer.start_span(
        "bide.attempt", attributes=attributes | ({"bide.copy": copy} if copy else {})
    )
    token = context.attach(trace.set_span_in_context(span))

    def end(error: BaseException | None) -> None:
        context.detach(token)
        if isinstance(error, Exception):
            span.set_attributes(_attributes_of(error))
            span.set_status(trace.StatusCode.ERROR)
        span.end()

    return end


def _add_to_span(event: events.Event) -> None:
    span = trace.get_current_span()
    if span.is_recording():
        attributes: dict[str, Any] = {}
        for field in dataclasses.fields(event):
            value = getattr(event, field.name) if field.repr else None  # the rest may hold secrets
            if isinstance(value, Exception):
                attributes |= _attributes_of(value)
            elif value is not None:
                attributes[f"bide.{field.name}"] = str(value) if isinstance(value, str) else value
        name = re.sub(r"\B(?=[A-Z])", "_", type(event).__name__).lower()
        span.add_event(f"bide.{name}", attributes)


def instrument(
    meter_provider: metrics.MeterProvider | None = None,
    *,
    span_events: bool = True,
    attempt_spans: bool = False,
    tracer_provider: trace.TracerProvider | None = None,
    durations: bool = True,
    max_names: int = MAX_NAMES,
) -> Callable[[], None]:
    """Record bide's metrics and span events, and return a function that undoes that.

    Args:
        meter_provider: If unset, the global one, which may be set later.
        span_events: Add each event to the current span. Of an error, only its type and code are
            recorded.
        attempt_spans: Make a span for each attempt and each hedged copy.
        tracer_provider: For those spans. If unset, the global one.
        durations: Keep the histogram of call durations, which costs more than the counters.
        max_names: How many names of policies, and of each kind of guard, get series of their own.
            Later ones share the name `other`.

    Raises:
        RuntimeError: The provider is already instrumented.
    """
    if not isinstance(meter_provider, metrics.MeterProvider | None):
        raise TypeError(f"meter_provider must be a MeterProvider, not {meter_provider!r}")
    if not isinstance(tracer_provider, trace.TracerProvider | None):
        raise TypeError(f"tracer_provider must be a TracerProvider, not {tracer_provider!r}")
    provider = None if meter_provider is metrics.get_meter_provider() else meter_provider
    meter = _Meter(provider, max_names, durations)
    with contextlib.ExitStack() as stack:
        meter.start(provider, stack)
        if flag("span_events", span_events):
            stack.callback(report.subscribe(_add_to_span))
        if flag("attempt_spans", attempt_spans):
            tracer = trace.get_tracer("bide", tracer_provider=tracer_provider)
            stack.callback(report.register(report.tracers, functools.partial(_begin_span, tracer)))
        return stack.pop_all().close
