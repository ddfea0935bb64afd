"""What operators see of the traffic: Prometheus metrics, and the request log."""

import asyncio
import datetime
import json
import time
from collections.abc import Iterator
from typing import Any, TypeVar

import prometheus_client as prometheus
from aiohttp import web
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from .catalog import Catalog
from .context import RequestContext, Route
from .settings import say

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_RETIRED_SECONDS = 3600  # For so long a version's series outlast it, so that scrapes see its last counts.
_Metric = TypeVar("_Metric", prometheus.Counter, prometheus.Histogram)


class Monitor(Collector):
    """Only among several models do the metrics have the labels `model` and `version`."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._loop = catalog, asyncio.get_running_loop()
        self._last_used: dict[tuple[prometheus.Counter | prometheus.Histogram, tuple[str, ...]], float] = {}
        # A registry of its own, since a process may run several servers.
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)
        whose = self._if_several("model", "version")

        def counter(name: str, text: str, labels: tuple[str, ...] = whose) -> prometheus.Counter:
            return prometheus.Counter(f"t5_{name}", text, labels, registry=registry)

        def histogram(name: str, text: str) -> prometheus.Histogram:
            return prometheus.Histogram(f"t5_{name}", text, whose, buckets=_SECONDS, registry=registry)

        self._requests = counter(
            "requests", "Requests that have ended. 499 is a hang-up.", (*whose, "route", "status")
        )
        self._input_tokens = counter("input_tokens", "Tokens read for answered requests.")
        self._output_tokens = counter("output_tokens", "Tokens written for answered requests.")
        self._cut_inputs = counter("truncated_inputs", "Inputs that were cut to max_input_length.")
        self._reloads = counter("reloads", "New versions, switched to or refused.", (*whose[:1], "result"))
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._duration = histogram(
            "request_duration_seconds", "From arrival to the end of an answered request."
        )
        self.in_flight = prometheus.Gauge(
            "t5_requests_in_flight", "Requests that have been let in and not yet answered.", registry=registry
        )

    def collect(self) -> Iterator[GaugeMetricFamily]:
        def gauge(name: str, text: str) -> GaugeMetricFamily:
            return GaugeMetricFamily(f"t5_{name}", text, labels=self._if_several("model"))

        waiting = gauge("queue_depth", "Rows that wait for a slot.")
        slots = gauge("slots_in_use", "Slots that the model is working on.")
        number = gauge("model_version", "The version that new requests go to.")
        for name, current in self._catalog.current.items():
            activities = [x.model.activity() for x in self._catalog.loaded if x.name == name]
            waiting.add_metric(self._if_several(name), sum(x.waiting_rows for x in activities))
            slots.add_metric(self._if_several(name), sum(x.slots_in_use for x in activities))
            number.add_metric(self._if_several(name), current.number)
        yield from (waiting, slots, number)

    async def scrape(self, context: RequestContext) -> web.Response:
        encode, content_type = prometheus.exposition.choose_encoder(context.request.headers.get("Accept", ""))
        return web.Response(body=encode(self._registry), headers={"Content-Type": content_type})

    def count_reload(self, name: str, result: str) -> None:
        self._reloads.labels(*self._if_several(name), result).inc()
        if result == "switched" and self._catalog.has_several:  # Then it is the event loop that calls.
            self._forget_retired()

    def record(self, context: RequestContext, route: Route, status: int) -> None:
        seconds = time.monotonic() - context.started
        label, version = route.label or route.path, context.chosen
        whose = self._if_several(*((version.name, str(version.number)) if version else ("", "")))

        def own(metric: _Metric, *more: str) -> _Metric:
            if version and whose:
                self._last_used[metric, whose + more] = self._loop.time()
            return metric.labels(*whose, *more) if whose or more else metric

        own(self._requests, label, str(status)).inc()
        results = context.results if status == web.HTTPOk.status_code else []
        read, written = sum(x.input_tokens or 0 for x in results), sum(x.output_tokens or 0 for x in results)
        cut = sum(x.truncated for x in results)
        first_token_time = min((x.first_token_time for x in results if x.first_token_time), default=None)
        if results:
            own(self._duration).observe(seconds)
            own(self._input_tokens).inc(read)
            own(self._output_tokens).inc(written)
            own(self._cut_inputs).inc(cut)
        if first_token_time:
            own(self._first_token).observe(first_token_time - context.started)
        if not context.settings.log_requests:
            return
        # Neither the path nor an error's message is here, since both can hold a user's text.
        line: dict[str, Any] = {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
            "id": context.id,
            "method": context.request.method,
            "route": label,
            "status": status,
            "seconds": round(seconds, 4),
        }
        if version:
            line |= {"model": version.name} if whose else {}
            line["version"] = version.number
        if any(x.input_tokens is not None for x in results):
            line |= {
                "rows": len(results),
                "input_tokens": int(read),
                "output_tokens": int(written),
                "truncated_inputs": int(cut),
            }
        if first_token_time:
            line["first_token_seconds"] = round(first_token_time - context.started, 4)
        say(json.dumps(line))

    def _forget_retired(self) -> None:
        """Or each reload would add 50 lines to every later scrape."""
        loaded = {(version.name, str(version.number)) for version in self._catalog.loaded}
        for (metric, labels), used in list(self._last_used.items()):
            if labels[:2] not in loaded and used < self._loop.time() - _RETIRED_SECONDS:
                metric.remove(*labels)
                del self._last_used[metric, labels]

    def _if_several(self, *labels: str) -> tuple[str, ...]:
        return labels if self._catalog.has_several else ()
