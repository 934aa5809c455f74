"""Both metrics libraries' real readers, behind one interface that uses Prometheus' spelling."""

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

import bide.otel
import bide.prometheus


class Reader:
    def series(self, metric):
        """Map each series' label values, with `name` first, to its value."""
        return {
            (labels.pop("name"), *(labels[key] for key in sorted(labels) if labels[key])): value
            for name, labels, value in self.samples()
            if name == f"bide_{metric}"
        }

    def of(self, name, metric):
        """The non-zero series of one policy or guard, by their other labels."""
        found = self.series(metric).items()
        return {" ".join(key[1:]): value for key, value in found if key[0] == name and value}


class Prometheus(Reader):
    def __init__(self):
        self.registry = CollectorRegistry()

    def instrument(self, **options):
        return bide.prometheus.instrument(registry=self.registry, **options)

    def samples(self):
        for family in text_string_to_metric_families(generate_latest(self.registry).decode()):
            for name, labels, value, *_ in family.samples:
                for suffix in ("_total", "_seconds", "_per_second"):
                    name = name.replace(suffix, "")
                yield name, labels, value


class OpenTelemetry(Reader):
    def __init__(self):
        self.reader = InMemoryMetricReader()
        self.provider = MeterProvider([self.reader], shutdown_on_exit=False)

    def instrument(self, **options):
        return bide.otel.instrument(self.provider, **options)

    def metrics(self):
        data = self.reader.get_metrics_data()
        return data.resource_metrics[0].scope_metrics[0].metrics if data else []

    def samples(self):
        for metric in self.metrics():
            name = metric.name.replace(".", "_")
            for point in metric.data.data_points:
                labels = {key.removeprefix("bide."): text for key, text in point.attributes.items()}
                if hasattr(point, "value"):
                    yield name, labels, point.value
                else:
                    yield f"{name}_sum", labels.copy(), point.sum
                    yield f"{name}_count", labels, point.count
