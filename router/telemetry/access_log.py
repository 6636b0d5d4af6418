"""`--access-log`: one JSON line for each request, written on a thread of its own. It holds nothing of a prompt."""

import json
import logging
import os
import queue
import threading
import time
from datetime import UTC, datetime

from worker.protocol.errors import SetupError

from .request_log import Record

log = logging.getLogger("warmroute.gateway")

BACKLOG_REQUESTS = 65_536
BATCH_REQUESTS = 256
CLOSE_TIMEOUT_S = 5.0
STANDARD_OUTPUT = "-"


class AccessLog:
    """A slow or full disk costs lines, which are counted, and never a request.

    The file is opened for each write, so it can be rotated by renaming it.
    """

    def __init__(self, path: str) -> None:
        self.dropped = 0
        self._path = path
        try:
            self._append(b"")
        except OSError as error:
            raise SetupError(f"cannot write {path} for --access-log: {error.strerror}") from None
        self._backlog: queue.Queue[dict[str, object] | None] = queue.Queue()
        self._thread = threading.Thread(target=self._run, name="access log", daemon=True)
        self._thread.start()

    def note(self, record: Record) -> None:
        if self._backlog.qsize() < BACKLOG_REQUESTS:
            self._backlog.put(fields_of(record))
        else:
            self._drop(1, "it is written too slowly")

    def close(self) -> None:
        self._backlog.put(None)
        self._thread.join(CLOSE_TIMEOUT_S)

    def _run(self) -> None:
        while True:
            batch = [self._backlog.get()]
            batch += [self._backlog.get() for _ in range(min(self._backlog.qsize(), BATCH_REQUESTS))]
            lines = [json.dumps(fields, separators=(",", ":")) + "\n" for fields in batch if fields]
            try:
                self._append("".join(lines).encode())
            except OSError as error:
                self._drop(len(lines), str(error.strerror))
            if None in batch:
                return

    def _append(self, lines: bytes) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
        descriptor = os.dup(1) if self._path == STANDARD_OUTPUT else os.open(self._path, flags, 0o600)
        with open(descriptor, "wb") as file:
            file.write(lines)

    def _drop(self, lines: int, cause: str) -> None:
        if not self.dropped:
            log.warning("the access log %s is losing lines: %s", self._path, cause)
        self.dropped += lines


def fields_of(record: Record) -> dict[str, object]:
    placement, charge = record.placement, record.charge
    arrived_at = time.time() - (record.duration_s or 0.0)
    times_s = {"held_s": record.held_s, "first_byte_s": record.first_byte_s, "duration_s": record.duration_s}
    return {
        "time": datetime.fromtimestamp(arrived_at, UTC).isoformat(timespec="milliseconds"),
        "request_id": record.id,
        "tenant": record.tenant or None,
        "model": record.known_model or record.model,
        "path": record.path,
        "status": record.status,
        "outcome": record.outcome,
        "streamed": record.streamed,
        "priority": record.priority.name.lower(),
        "worker": placement.chosen if placement else None,
        "prefill_worker": placement.prefill_worker if placement else None,
        "reason": placement.reason if placement else None,
        "failed_on": record.failed_on,
        "prompt_tokens": charge.prompt_tokens,
        "cached_tokens": charge.cached_tokens,
        "output_tokens": charge.output_tokens,
        "estimated": charge.estimated,
        **{name: seconds and round(seconds, 4) for name, seconds in times_s.items()},
    }
