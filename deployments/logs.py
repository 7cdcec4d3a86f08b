"""Where kvferry's own log lines go when it runs as a server or a command."""

import logging
import sys


def log_to_stderr() -> None:
    """To standard error, which Ray forwards to the terminal and keeps in its log folder."""
    logger = logging.getLogger("kvferry")
    if not logger.handlers:
        handler = logging.StreamHandler(sys.__stderr__)  # Serve turns `sys.stderr` into a buffered file
        handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(message)s"))
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
