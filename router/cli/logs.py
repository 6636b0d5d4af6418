"""How every command logs: lines for people, or one JSON object a line."""

import json
import logging
import os
import sys
from datetime import UTC, datetime

from .admin_client import printable

_COLOURS = {"DEBUG": "2", "INFO": "36", "WARNING": "33", "ERROR": "31", "CRITICAL": "31"}


def start_logging(level: str, form: str) -> None:
    handler = logging.StreamHandler()
    coloured = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    handler.setFormatter(_JsonFormatter() if form == "json" else _TextFormatter(coloured))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(form == "json")
    logging.getLogger("warmroute").setLevel(level.upper())


class _TextFormatter(logging.Formatter):
    """Lines for people."""

    def __init__(self, coloured: bool) -> None:
        super().__init__()
        self._coloured = coloured

    def format(self, record: logging.LogRecord) -> str:
        """A message's further lines are indented, so that no name in it can pass for a line of its own."""
        level = record.levelname
        if self._coloured:
            level = f"\x1b[{_COLOURS.get(level, '0')}m{level}\x1b[0m"
        text = record.getMessage() + "".join(f" {key}={value}" for key, value in getattr(record, "fields", {}).items())
        if record.exc_info:
            text += "\n" + self.formatException(record.exc_info)
        lines = "\n    ".join(map(printable, text.split("\n")))
        return f"{self.formatTime(record, '%H:%M:%S')} {level} {lines}"


class _JsonFormatter(logging.Formatter):
    """One JSON object a line, for a log collector."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "pid": record.process,
            "message": record.getMessage(),
            "request_id": getattr(record, "request_id", None),
            **getattr(record, "fields", {}),
            "exception": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({key: value for key, value in entry.items() if value is not None})
