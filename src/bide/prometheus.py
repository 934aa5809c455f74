"""Metrics for Prometheus. Needs `pip install "bide[prometheus]"`."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

try:
    from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, Histogram
except ImportError as error:
    raise ImportError('bide.prometheus needs: pip install "bide[prometheus]"') from error

from ._guards.protocol import InnerGuard
from ._telemetry import report
from ._telemetry.metrics import BUCKETS, MAX_NAMES, TABLE, Labels, Meter, Metric, Record

__all__ = ["instrument"]

_UNITS = {"s": "seconds", "{token}/s": "per_second"}
_METHODS = {"counter": "inc", "histogram": "observe", "gauge": "set"}


class _Meter(Meter):
    """Sets the gauges as guards change: in multiprocess mode a scrape only reads files."""

    def __init__(self, max_names: int) -> None:
        super().__init__(max_names)
        self._families = {metric: _family(metric) for metric in TABLE}

    def bind(self, metric: Metric, labels: Labels) -> Record:
        record: Record = getattr(self._families[metric].labels(*labels), _METHODS[metric.kind])
        return record

    def catch_up(self) -> None:
        self._publish(self.census.update_all())

    def on_guard(self, guard: InnerGuard) -> None:
        self._publish(self.census.update(guard))

    def _publish(self, changed: Iterable[tuple[Metric, Labels]]) -> None:
        for series in changed:
            published = None
            # Another thread's newer total may have been set just before this one's older.
            while (total := self.census.total(series)) != published:
                self.series(*series)(total)
                published = total

    # The collector's protocol.

    def describe(self) -> list[Any]:
        return [each for family in self._families.values() for each in family.describe()]

    def collect(self) -> list[Any]:
        self.catch_up()
        return [each for family in self._families.values() for each in family.collect()]


def _family(metric: Metric) -> Any:
    options: dict[str, Any] = {
        "name": metric.name.replace(".", "_"),
        "documentation": metric.description,
        "labelnames": ("name", *metric.labels),
        "unit": _UNITS.get(metric.unit, ""),
        "registry": None,
    }
    if metric.kind == "gauge":
        return Gauge(**options, multiprocess_mode="liveall")
    return Counter(**options) if metric.kind == "counter" else Histogram(**options, buckets=BUCKETS)


def instrument(
    registry: CollectorRegistry = REGISTRY, *, max_names: int = MAX_NAMES
) -> Callable[[], None]:
    """Record bide's metrics in a registry, and return a function that undoes that.

    Args:
        registry: Where to register them. In multiprocess mode, leave it alone.
        max_names: How many names of policies, and of each kind of guard, get series of their own.
            Later ones share the name `other`.

    Raises:
        RuntimeError: The registry is already instrumented.
    """
    if not isinstance(registry, CollectorRegistry):
        raise TypeError(f"registry must be a CollectorRegistry, not {registry!r}")
    meter = _Meter(max_names)
    with contextlib.ExitStack() as stack:
        meter.start(registry, stack)
        registry.register(meter)
        stack.callback(registry.unregister, meter)
        stack.callback(report.register(report.guard_observers, meter.on_guard))
        meter.catch_up()
        return stack.pop_all().close
