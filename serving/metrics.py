"""Prometheus metrics, under TF Serving's names. Times are in microseconds."""

import prometheus_client

_PREFIX = ":tensorflow:serving:"
_BUCKETS = [10 * 1.8**power for power in range(33)]


class Metrics:
    def __init__(self) -> None:
        prometheus_client.disable_created_metrics()
        self._registry = registry = prometheus_client.CollectorRegistry()
        prometheus_client.ProcessCollector(registry=registry)

        def histogram(name: str, help: str, labels: list[str], buckets: list[float]) -> prometheus_client.Histogram:
            return prometheus_client.Histogram(
                _PREFIX + name, help, ["model_name", *labels], registry=registry, buckets=buckets
            )

        # A Counter's name would get the suffix "_total".
        self.request_count = prometheus_client.Gauge(
            _PREFIX + "request_count", "Requests so far.", ["model_name", "status"], registry=registry
        )
        self.request_latency = histogram("request_latency", "Time in the server.", ["API", "entrypoint"], _BUCKETS)
        self.runtime_latency = histogram("runtime_latency", "Time in queue and graph.", ["API", "runtime"], _BUCKETS)
        self.batch_rows = histogram("batch_rows", "Rows in a run of the graph.", [], [2**power for power in range(14)])

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self._registry)
