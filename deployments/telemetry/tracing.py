"""A request's OpenTelemetry spans. The ingress writes them all, so that even a replica that died has one."""

import os
import time
from importlib import import_module
from itertools import chain, islice
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvferry.deployments.telemetry.record import RequestRecord
from kvferry.engine.errors import ConfigError

PROTOCOL_VARIABLE = "OTEL_EXPORTER_OTLP_TRACES_PROTOCOL"
EXPORTERS = {"grpc": "grpc", "http/protobuf": "http"}
MOST_ATTEMPTS = 64  # that get a span. A request may have thousands of prompts


def exporter_class() -> Any:
    protocol = os.environ.get(PROTOCOL_VARIABLE, "grpc")
    if protocol not in EXPORTERS:
        raise ConfigError(f"{PROTOCOL_VARIABLE} is '{protocol}'. Use {' or '.join(EXPORTERS)}.")
    try:
        return import_module(f"opentelemetry.exporter.otlp.proto.{EXPORTERS[protocol]}.trace_exporter").OTLPSpanExporter
    except ImportError:
        raise ConfigError("otlp_traces_endpoint needs the OTLP exporter. Install kvferry's otel extra.") from None


class Tracing:
    def __init__(self, exporter: SpanExporter) -> None:
        resource = Resource.create({"service.name": os.environ.get("OTEL_SERVICE_NAME", "kvferry")})
        self.provider = TracerProvider(resource=resource)
        self.provider.add_span_processor(BatchSpanProcessor(exporter))  # it sends from a thread of its own
        self._tracer = self.provider.get_tracer("kvferry")

    def write(self, record: RequestRecord) -> None:
        """The names of the request's span and of its `gen_ai` attributes are vLLM's."""
        epoch = time.time() - time.monotonic()

        def span(name: str, parent: Context, start: float, facts: dict[str, Any], **options: Any) -> Span:
            known = {key: value for key, value in facts.items() if value is not None}
            return self._tracer.start_span(name, parent, attributes=known, start_time=at(start), **options)

        def at(moment: float) -> int:
            return int((epoch + moment) * 1e9)

        caller = TraceContextTextMapPropagator().extract(record.trace_headers, Context())
        request = span("llm_request", caller, record.arrived, _attributes(record), kind=SpanKind.SERVER)
        within = set_span_in_context(request)
        stages = {
            "tokenize": record.tokenizing or (None, None),
            "queue": (record.dispatched, record.scheduled),
            "prefill": (record.scheduled, record.first_token),
            "decode": (record.first_token if record.completion_tokens else None, record.ended),
        }
        for name, (start, end) in stages.items():
            if start is not None:
                span(name, within, start, {}).end(at(end or record.ended))
        for attempt in islice(chain.from_iterable(record.attempts), MOST_ATTEMPTS):
            facts = {"kvferry.replica": attempt.replica, "kvferry.pool": attempt.pool, "kvferry.move": attempt.cause}
            engine = span("engine", within, attempt.start, facts)
            if attempt.cause == "failure":
                engine.set_status(StatusCode.ERROR, attempt.reason)
            engine.end(at(attempt.end or record.ended))
        if record.outcome == "failed":
            request.set_status(StatusCode.ERROR, record.error)
        request.end(at(record.ended))


def _attributes(record: RequestRecord) -> dict[str, Any]:
    return {
        "gen_ai.request.id": record.id,
        "gen_ai.response.model": record.model,
        "gen_ai.usage.prompt_tokens": record.prompt_tokens,
        "gen_ai.usage.completion_tokens": record.completion_tokens,
        "gen_ai.latency.time_in_queue": record.queue_seconds,
        "gen_ai.latency.time_to_first_token": record.first_token_seconds,
        "gen_ai.latency.e2e": record.seconds,
        "kvferry.route": record.route,
        "kvferry.status": record.status,
        "kvferry.outcome": record.outcome,
        "error.type": record.error,
    }
