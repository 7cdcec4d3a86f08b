"""Where kvferry's own log lines go when it runs as a server or a command."""

import logging
import sys

BARE = "is_bare"  # set in a record's `extra`, it leaves out the level and the time, so that a line of JSON stays one


class LineFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return record.getMessage() if getattr(record, BARE, False) else super().format(record)


def log_to_stderr() -> None:
    """To standard error, which Ray forwards to the terminal and keeps in its log folder."""
    logger = logging.getLogger("kvferry")
    if not logger.handlers:
        handler = logging.StreamHandler(sys.__stderr__)  # Serve turns `sys.stderr` into a buffered file
        handler.setFormatter(LineFormatter("%(levelname)s %(asctime)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
