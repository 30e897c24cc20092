"""This module opens the request log and the tracer that a recipe asks for."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import TYPE_CHECKING

from kimi_launch.orchestrator.monitoring.request_log import RequestLog
from kimi_launch.orchestrator.monitoring.request_record import RequestRecord
from kimi_launch.orchestrator.recipe.schema import Server
from kimi_launch.workers.spec.errors import LaunchError

if TYPE_CHECKING:
    from kimi_launch.orchestrator.monitoring.tracing import RequestTracer

_OTLP_EXPORTER = "opentelemetry-exporter-otlp-proto-http"  # It depends on the SDK.


@dataclass(frozen=True)
class Recorders:
    """The recorders take the record of each request that has ended."""

    log: RequestLog | None = None
    tracer: "RequestTracer | None" = None

    def add(self, record: RequestRecord) -> None:
        if self.tracer:  # It is first, since the log's line names the trace.
            self.tracer.add(record)
        if self.log:
            self.log.add(record)


def require_tracing_extra(server: Server) -> None:
    if server.otlp_traces_endpoint is None:
        return
    try:
        version(_OTLP_EXPORTER)
    except PackageNotFoundError:
        raise LaunchError(
            "server.otlp_traces_endpoint needs OpenTelemetry's exporter, which is not installed; install the otel "
            f"extra or run `pip install {_OTLP_EXPORTER}`, or pass --set server.otlp_traces_endpoint=null"
        ) from None


@contextmanager
def open_recorders(server: Server, log_path: Path) -> Iterator[Recorders]:
    with ExitStack() as stack:
        tracer = None
        if server.otlp_traces_endpoint is not None:
            from kimi_launch.orchestrator.monitoring.tracing import tracing

            tracer = stack.enter_context(tracing(server.otlp_traces_endpoint, server.served_model_name))
        log = stack.enter_context(closing(RequestLog(log_path))) if server.request_log else None
        yield Recorders(log, tracer)
