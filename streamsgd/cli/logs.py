"""Log lines on standard error: plain, or as JSON for a collector."""

import json
import logging
import sys
from datetime import UTC, datetime

from streamsgd.errors import printable


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = printable(record.getMessage())
        line = f"error: {line}" if record.levelno >= logging.ERROR else line
        return f"{line}\n{self.formatException(record.exc_info)}" if record.exc_info else line


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def set_up_logging(as_json: bool = False) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonLines() if as_json else _Plain())
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.getLogger("streamsgd").setLevel(logging.INFO)
    logging.getLogger("streamsgd_producer").setLevel(logging.INFO)
