import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import bide

from ..core.support import Service, every_form, http_error
from .readers import OpenTelemetry
from .test_events import failing


async def traced_retry(reader, **options):
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("test")
    undo = reader.instrument(**options)
    try:
        with tracer.start_as_current_span("request") as span:
            await bide.retrying(on=OSError, backoff=2, name="api").call(failing(OSError("hunter2")))
            bide.CircuitBreaker().force_open()
    finally:
        undo()
    return [(event.name, dict(event.attributes)) for event in span.events]


async def test_events_go_on_the_current_span_without_the_text_of_errors():
    assert await traced_retry(OpenTelemetry()) == [
        (
            "bide.retry_scheduled",
            {
                "bide.name": "api",
                "bide.attempt": 1,
                "bide.delay": 2,
                "bide.cause": "backoff",
                "error.type": "OSError",
            },
        ),
        (
            "bide.succeeded_after_retries",
            {"bide.name": "api", "bide.attempts": 2, "bide.elapsed": pytest.approx(2)},
        ),
        ("bide.breaker_state_changed", {"bide.old": "closed", "bide.new": "open"}),
    ]


async def test_span_events_can_be_turned_off():
    assert await traced_retry(OpenTelemetry(), span_events=False) == []


async def test_names_units_and_buckets_follow_the_conventions():
    reader = OpenTelemetry()
    await traced_retry(reader)
    metrics = {metric.name: metric for metric in reader.metrics()}
    retries, delay = metrics["bide.retries"], metrics["bide.retry.delay"]
    assert (retries.unit, delay.unit) == ("{retry}", "s")
    assert set(retries.data.data_points[0].attributes) == {"bide.name", "bide.cause", "error.type"}
    assert delay.data.data_points[0].explicit_bounds[0] < 0.01  # the default suits milliseconds


@every_form
async def test_each_attempt_can_have_a_span_around_its_work(form):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tracer = provider.get_tracer("test")
    service = Service(http_error(502), lambda: tracer.start_span("query").end())
    undo = OpenTelemetry().instrument(attempt_spans=True, tracer_provider=provider)
    try:
        with tracer.start_as_current_span("request"):
            await form(bide.retrying(on=OSError, name="api"), service)
    finally:
        undo()
    first, query, second, request = exporter.get_finished_spans()
    assert dict(first.attributes) == {
        "bide.name": "api",
        "bide.attempt": 1,
        "error.type": "OSError",
        "bide.code": "502",
    }
    assert (first.status.is_ok, second.status.is_ok) == (False, True)
    assert first.parent == second.parent == request.context
    assert query.parent == second.context
