"""What operators see of the traffic: Prometheus metrics, and the request log."""

import datetime
import json
import time

import prometheus_client as prometheus
from aiohttp import web

from .context import RequestContext, Route
from .loading import Versions
from .settings import say

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Monitor:
    def __init__(self, versions: Versions) -> None:
        # A registry of its own, since a process may run several servers.
        self._registry = registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)

        def counter(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"t5_{name}", text, labels, registry=registry)

        def gauge(name: str, text: str) -> prometheus.Gauge:
            return prometheus.Gauge(f"t5_{name}", text, registry=registry)

        def histogram(name: str, text: str) -> prometheus.Histogram:
            return prometheus.Histogram(f"t5_{name}", text, buckets=_SECONDS, registry=registry)

        self._requests = counter("requests", "Requests that have ended. 499 is a hang-up.", "route", "status")
        self._input_tokens = counter("input_tokens", "Tokens read for answered requests.")
        self._output_tokens = counter("output_tokens", "Tokens written for answered requests.")
        self._cut_inputs = counter("truncated_inputs", "Inputs that were cut to max_input_length.")
        self._reloads = counter("reloads", "New versions, switched to or refused.", "result")
        self._first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self._duration = histogram(
            "request_duration_seconds", "From arrival to the end of an answered request."
        )
        self.in_flight = gauge("requests_in_flight", "Requests that have been let in and not yet answered.")
        gauge("queue_depth", "Rows that wait for a slot.").set_function(
            lambda: sum(x.model.activity().waiting_rows for x in versions.loaded)
        )
        gauge("slots_in_use", "Slots that the model is working on.").set_function(
            lambda: sum(x.model.activity().slots_in_use for x in versions.loaded)
        )
        gauge("model_version", "The version that new requests go to.").set_function(
            lambda: versions.current.number
        )

    async def scrape(self, context: RequestContext) -> web.Response:
        encode, content_type = prometheus.exposition.choose_encoder(context.request.headers.get("Accept", ""))
        return web.Response(body=encode(self._registry), headers={"Content-Type": content_type})

    def count_reload(self, result: str) -> None:
        self._reloads.labels(result).inc()

    def record(self, context: RequestContext, route: Route, status: int) -> None:
        seconds = time.monotonic() - context.started
        label = route.label or route.path
        self._requests.labels(label, status).inc()
        results = context.results if status == web.HTTPOk.status_code else []
        read, written = sum(x.input_tokens or 0 for x in results), sum(x.output_tokens or 0 for x in results)
        cut = sum(x.truncated for x in results)
        first_token_time = min((x.first_token_time for x in results if x.first_token_time), default=None)
        if results:
            self._duration.observe(seconds)
            self._input_tokens.inc(read)
            self._output_tokens.inc(written)
            self._cut_inputs.inc(cut)
        if first_token_time:
            self._first_token.observe(first_token_time - context.started)
        if not context.settings.log_requests:
            return
        # Neither the path nor an error's message is here, since both can hold a user's text.
        line = {
            "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
            "id": context.id,
            "method": context.request.method,
            "route": label,
            "status": status,
            "seconds": round(seconds, 4),
            "version": context.version.number,
        }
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
