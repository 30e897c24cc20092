"""This module sends an OpenTelemetry trace of each request. Importing it needs the `otel` extra."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http import trace_exporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kimi_launch.orchestrator.monitoring.request_record import RequestRecord
from kimi_launch.orchestrator.utils.log_throttle import throttled

CLOSE_TIMEOUT_S = 2.0


class RequestTracer:
    """The tracer makes a request's spans from its record once it has ended, so that serving it involves no tracing."""

    def __init__(self, provider: TracerProvider, model_name: str) -> None:
        self._tracer = provider.get_tracer("kimi_launch")
        self._propagator = TraceContextTextMapPropagator()
        self._model_name = model_name

    def add(self, record: RequestRecord) -> None:
        """Also gives the record its `trace_id`, if the trace is sampled."""

        def at(elapsed_s: float) -> int:
            return int(record.arrived_at * 1e9) + int(elapsed_s * 1e9)

        caller = self._propagator.extract({"traceparent": record.traceparent or ""}, Context())
        attributes = _attributes(record) | {"gen_ai.response.model": self._model_name}
        name = f"{record.method} {record.route}"
        span = self._tracer.start_span(name, caller, SpanKind.SERVER, attributes, start_time=at(0))
        if not span.is_recording():
            return
        record.trace_id = format_trace_id(span.get_span_context().trace_id)
        if (record.error_status or 0) >= 500:  # By OpenTelemetry's conventions, a 4xx is no error of a server's span.
            span.set_status(StatusCode.ERROR)
        inside = set_span_in_context(span, caller)
        for phase, began_s, ended_s in _phases(record):
            self._tracer.start_span(phase, inside, start_time=at(began_s)).end(at(ended_s))
        span.end(at(record.total_s))


@contextmanager
def tracing(endpoint: str, model_name: str) -> Iterator[RequestTracer]:
    """The SDK's thread sends the spans from a bounded queue, so nothing but the exit waits for the collector."""
    own = Resource.create({"service.name": "kimi-launch", "service.version": version("kimi-launch")})
    provider = TracerProvider(resource=own.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(trace_exporter.OTLPSpanExporter(endpoint)))
    with throttled(logging.getLogger(trace_exporter.__name__)):
        try:
            yield RequestTracer(provider, model_name)
        finally:
            closing = threading.Thread(target=provider.shutdown, daemon=True)  # It would wait 30 s for a dead one.
            closing.start()
            closing.join(CLOSE_TIMEOUT_S)


def _attributes(record: RequestRecord) -> dict[str, str | float]:
    """The names under `gen_ai` are those of vLLM's spans."""
    attributes = {
        "http.request.method": record.method,
        "http.route": record.route,
        "http.response.status_code": record.status,
        "error.type": record.error_status and (record.error_code or str(record.error_status)),
        "gen_ai.request.id": record.request_id,
        "gen_ai.usage.prompt_tokens": record.prompt_tokens,
        "gen_ai.usage.completion_tokens": record.output_tokens,
        "gen_ai.latency.time_in_queue": record.queue_s,
        "gen_ai.latency.time_to_first_token": record.first_token_s,
        "gen_ai.latency.e2e": record.total_s,
        "kimi.cached_tokens": record.cached_tokens,
        "kimi.finish_reasons": ",".join(record.finish_reasons) or None,
        "kimi.key_name": record.key_name,
        "kimi.client_left": record.client_left,
    }
    return {name: value for name, value in attributes.items() if value is not None}


def _phases(record: RequestRecord) -> Iterator[tuple[str, float, float]]:
    """Yields the name, start and end of each phase that is known to have passed."""
    if record.prepare_s is None:
        return
    yield "prepare", 0.0, record.prepare_s
    if record.queue_s is None:
        return
    scheduled_s = record.prepare_s + record.queue_s
    yield "queue", record.prepare_s, scheduled_s
    yield "prefill", scheduled_s, record.first_token_s or record.total_s
    if record.first_token_s is not None:
        yield "decode", record.first_token_s, record.total_s
