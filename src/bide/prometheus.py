"""Metrics for Prometheus. Needs `pip install "bide[prometheus]"`."""

import contextlib
import os
import threading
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
_REFRESH_INTERVAL = 1.0

# A fork waits for this, or the child could inherit a lock of prometheus_client's that is held.
_refreshing = threading.Lock()
if hasattr(os, "register_at_fork"):
    _release = _refreshing.release
    os.register_at_fork(
        before=_refreshing.acquire, after_in_parent=_release, after_in_child=_release
    )


class _Meter(Meter):
    """Sets the gauges as guards change: in multiprocess mode a scrape only reads files."""

    def __init__(self, max_names: int, durations: bool) -> None:
        super().__init__(max_names, durations)
        self.is_stopped = threading.Event()
        self._refresher: threading.Thread | None = None
        self._families = {metric: _family(metric) for metric in TABLE}

    def bind(self, metric: Metric, labels: Labels) -> Record:
        record: Record = getattr(self._families[metric].labels(*labels), _METHODS[metric.kind])
        return record

    def catch_up(self) -> None:
        if "PROMETHEUS_MULTIPROC_DIR" in os.environ:
            self._start_refreshing()
        self._publish(self.census.update_all())

    def _start_refreshing(self) -> None:
        """Queues and slots change too often to be written each time, so a thread reads them."""
        if self._refresher is None or not self._refresher.is_alive():  # as after a fork
            self._refresher = threading.Thread(target=self._refresh, name="bide", daemon=True)
            self._refresher.start()

    def _refresh(self) -> None:
        while not self.is_stopped.wait(_REFRESH_INTERVAL):
            with _refreshing:
                self.catch_up()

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
    registry: CollectorRegistry = REGISTRY, *, durations: bool = True, max_names: int = MAX_NAMES
) -> Callable[[], None]:
    """Record bide's metrics in a registry, and return a function that undoes that.

    Args:
        registry: Where to register them. In multiprocess mode, leave it alone.
        durations: Keep the histogram of call durations, which costs more than the counters.
        max_names: How many names of policies, and of each kind of guard, get series of their own.
            Later ones share the name `other`.

    Raises:
        RuntimeError: The registry is already instrumented.
    """
    if not isinstance(registry, CollectorRegistry):
        raise TypeError(f"registry must be a CollectorRegistry, not {registry!r}")
    meter = _Meter(max_names, durations)
    with contextlib.ExitStack() as stack:
        meter.start(registry, stack)
        stack.callback(meter.is_stopped.set)
        registry.register(meter)
        stack.callback(registry.unregister, meter)
        stack.callback(report.register(report.guard_observers, meter.on_guard))
        meter.catch_up()
        return stack.pop_all().close
