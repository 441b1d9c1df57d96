"""Write log messages to stderr, as plain text or as JSON lines for a log collector."""

import json
import logging
import sys
from datetime import UTC, datetime

from demorphctl.cli.console import print_message

LOGGER_NAMES = ("demorphctl", "demorph_jobs")
LEVEL_PREFIXES = {logging.WARNING: "Warning: ", logging.ERROR: "Error: "}


class StderrHandler(logging.Handler):
    def __init__(self, as_json: bool) -> None:
        super().__init__()
        self.as_json = as_json

    def emit(self, record: logging.LogRecord) -> None:
        if not self.as_json:
            print_message(LEVEL_PREFIXES.get(record.levelno, "") + record.getMessage())
            return
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {"time": time, "level": record.levelname.lower(), "pid": record.process, "message": record.getMessage()}
        print(json.dumps(entry | getattr(record, "fields", {})), file=sys.stderr, flush=True)


def configure_logging(log_format: str | None, *, quiet: bool = False) -> None:
    """Install the handler for `log_format`. If `quiet`, log only warnings and errors."""
    as_json = log_format == "json"
    if quiet:
        level = logging.WARNING
    elif as_json:
        level = logging.DEBUG  # Adds a entry for each case, which is too much for a terminal.
    else:
        level = logging.INFO
    for logger in map(logging.getLogger, LOGGER_NAMES):
        logger.handlers = [StderrHandler(as_json)]
        logger.propagate = False
        logger.setLevel(level)
