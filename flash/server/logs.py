"""The server's own log: a JSON object a line for a collector, or plain text for a person."""

import json
import logging
from datetime import UTC, datetime

from flash.common.settings import Settings
from flash.core.errors import FlashError


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = (f"{key}={json.dumps(value, default=str)}" for key, value in getattr(record, "fields", {}).items())
        return " ".join([super().formatMessage(record), *fields])


def set_up_logs(settings: Settings, shared: bool) -> None:
    """Configures logging from FLASH_LOG_FORMAT and FLASH_LOG_LEVEL."""
    form = (settings.log_format or ("json" if shared else "text")).lower()
    level = (settings.log_level or ("info" if shared else "warning")).upper()
    if form not in ("json", "text"):
        raise FlashError(f"FLASH_LOG_FORMAT={form}: it must be json or text")
    if level not in logging.getLevelNamesMapping():
        raise FlashError(f"FLASH_LOG_LEVEL={settings.log_level}: it must be debug, info, warning or error")
    handler = logging.StreamHandler()
    handler.setFormatter(_Json() if form == "json" else _Text("%(asctime)s %(levelname)s %(message)s"))
    # Libraries stay at warnings, since below that they log URLs and headers.
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("flash").setLevel(level)
