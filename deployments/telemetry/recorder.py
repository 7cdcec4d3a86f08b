"""Opens a record for each request, and passes it to the log, the metrics and the traces when it ends."""

import asyncio
import logging
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from kvferry.cluster.config import LogForm
from kvferry.deployments.logs import BARE
from kvferry.deployments.telemetry.record import RequestRecord
from kvferry.deployments.telemetry.request_log import json_line, text_line
from kvferry.deployments.telemetry.totals import RequestTotals
from kvferry.deployments.telemetry.tracing import Tracing, exporter_class

REQUEST_ID = "x-request-id"
TRACE_HEADERS = ("traceparent", "tracestate")
LONGEST_ID = 200  # characters that are logged

logger = logging.getLogger(__name__)


class Recorder:
    def __init__(self, form: LogForm = "text", traces_endpoint: str | None = None) -> None:
        self.totals, self._form = RequestTotals(), form
        self.tracing = Tracing(exporter_class()(endpoint=traces_endpoint)) if traces_endpoint else None

    @contextmanager
    def recording(self, route: str, headers: Mapping[str, str]) -> Iterator[RequestRecord]:
        """Around one call. `headers` are those of HTTP, or gRPC's metadata."""
        given = headers.get(REQUEST_ID, "")[:LONGEST_ID]
        trace = {name: headers[name] for name in TRACE_HEADERS if name in headers}
        record = RequestRecord(given or str(uuid.uuid4()), route, trace, self._write)
        record.make_current()
        with record.hold():
            try:
                yield record
            except (asyncio.CancelledError, GeneratorExit):
                record.hang_up()
                raise
            except Exception:
                record.fail(500, "internal_error")
                raise

    def close(self) -> None:
        """Send the last spans. It may block for as long as the collector takes."""
        if self.tracing:
            self.tracing.provider.shutdown()

    def _write(self, record: RequestRecord) -> None:
        self.totals.add(record)
        if self._form == "json":
            logger.info(json_line(record), extra={BARE: True})
        elif self._form == "text":
            logger.info(text_line(record))
        if self.tracing:
            self.tracing.write(record)
