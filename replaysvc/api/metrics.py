"""Prometheus metrics."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from replaysvc.api.workers import ThreadPools
from replaysvc_core.messages import Json

# The key in a request's scope under which its route puts its name.
ROUTE = "replaysvc.route"
_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10)
_GAUGES = {
    "steps": "Steps held",
    "episodes": "Episodes held",
    "running_episodes": "Episodes that have not ended",
    "max_steps": "The step budget",
    "stored_bytes": "Compressed size of the held rows",
    "raw_bytes": "Decoded size of the held rows",
    "segments": "Segments on disk",
    "unsealed_rows": "Rows that are only in the journal",
    "damage_reports": "Damage found and not yet repaired",
}
_COUNTERS = {
    "rows_written": "Rows stored",
    "rows_sampled": "Rows in batches",
    "rows_erased": "Rows erased or trimmed",
    "episodes_erased": "Episodes erased",
}
_ARCHIVE = {
    "up": "1 while the bucket answers and uploads work",
    "fenced": "1 once the archive is another server's, so that this one uploads no more",
    "pending": "Datasets and snapshots with changes that the archive lacks",
    "lag_seconds": "Age of the oldest change that the archive lacks",
    "uploaded_bytes_total": "Bytes uploaded",
    "failures_total": "Requests to the bucket, and uploads, that failed",
    "backlog_bytes": "Erased segments that wait on disk to be kept",
    "skipped_segments_total": "Erased segments that were not kept, for want of room to wait in",
}


class Metrics(Collector):
    """The figures that `/metrics` shows, gathered from the store at each scrape."""

    def __init__(self, workers: ThreadPools) -> None:
        self._workers = workers
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self.latency = Histogram(
            "replaysvc_request_seconds",
            "Time to the start of a reply",
            ["route", "status"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.sent = Counter("replaysvc_sent_bytes", "Bytes in replies' bodies", registry=registry)
        workers.service.store.on_sync = Histogram(
            "replaysvc_fsync_seconds",
            "Time to write and sync one journal record",
            buckets=_SECONDS,
            registry=registry,
        ).observe

    def collect(self) -> Iterator[Metric]:
        store = self._workers.service.store
        figures: list[Json] = [
            vars(dataset.info()) | dataset.activity() for dataset in store.datasets()
        ]
        for family, meanings in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for key, meaning in meanings.items():
                metric = family(f"replaysvc_{key}", meaning, labels=["dataset"])
                for dataset in figures:
                    metric.add_metric([dataset["name"]], dataset[key])
                yield metric
        lead = GaugeMetricFamily(
            "replaysvc_limiter_lead_rows", "Rows owed to learners", labels=["dataset"]
        )
        for dataset in figures:
            if dataset["limiter"]:
                lead.add_metric([dataset["name"]], dataset["limiter"]["lead"])
        yield lead
        waiting = GaugeMetricFamily("replaysvc_waiting", "Requests that wait", labels=["kind"])
        for kind in ("samples", "writes"):
            waiting.add_metric([kind], self._workers.waiting[kind])
        yield waiting
        waited = self._workers.waited_seconds
        yield CounterMetricFamily("replaysvc_sample_wait_seconds", "Time waiting for data", waited)
        broken = len(store.broken)
        yield GaugeMetricFamily("replaysvc_broken_datasets", "Datasets that cannot open", broken)
        for key, value in store.archive_figures().items():
            family = CounterMetricFamily if key.endswith("_total") else GaugeMetricFamily
            yield family(f"replaysvc_archive_{key}", _ARCHIVE[key], value)


class Measure:
    """ASGI middleware that counts and times requests.

    Times each request by its route's name, which keeps users' text out of the labels.
    """

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()

        async def measured(message: Message) -> None:
            if message["type"] == "http.response.start":
                route = scope.get(ROUTE, "none")
                latency = self._metrics.latency.labels(route, message["status"])
                latency.observe(time.perf_counter() - started)
            else:
                self._metrics.sent.inc(len(message.get("body", b"")))
            await send(message)

        await self._app(scope, receive, measured)
