"""Log lines, as text or JSON. In either, a record is one line, whatever a request has put in its message."""

import datetime
import json
import logging
import os
import re


def configure(level: str, log_format: str) -> None:
    """Call this before gRPC is imported."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else TextFormatter())
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("gradwire_server").setLevel(level.upper())
    if log_format == "json":
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its core writes text of its own


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.datetime.fromtimestamp(record.created, datetime.UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "details", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class TextFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        details = "".join(f" {name}={json.dumps(value)}" for name, value in getattr(record, "details", {}).items())
        line = _printable(f"{self.formatTime(record)} {record.levelname} {record.getMessage()}{details}")
        # A traceback's lines are indented, so that none can pass for a record.
        traceback = self.formatException(record.exc_info).split("\n") if record.exc_info else []
        return "\n    ".join([line, *map(_printable, traceback)])


def _printable(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda match: ascii(match[0])[1:-1], text)
