"""Records the router's traffic as a trace: times, lengths, sessions and keyed block ids, and no text."""

import contextlib
import logging
import os
import queue
import secrets
import threading
import time
from hashlib import blake2b
from pathlib import Path

import msgspec

from worker.protocol.errors import SetupError
from worker.protocol.hashing import TOKEN_BYTES, hash_block, hash_chain

from ..scheduling.request import TokenizedRequest
from .recorded_sessions import RecordedSessions
from .trace_format import TRACE_VERSION, TraceRecord

log = logging.getLogger("warmroute.gateway")

BLOCK_SIZE = 64
BACKLOG_REQUESTS = 1024
ID_BYTES = 6  # an id stays exact in tools that read every JSON number as a float


class Recorder:
    """Implements `--record-trace`, on a thread of its own. A slow or full disk costs records, and never a request."""

    def __init__(self, path: Path, key: str) -> None:
        if path.suffix.lower() == ".gz":
            raise SetupError(f"--record-trace writes plain text: drop the .gz from {path}")
        try:
            self._file = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        except OSError as error:
            raise SetupError(f"cannot write {path} for --record-trace: {error.strerror}") from None
        self.dropped = 0
        self._path = path
        self._key = blake2b(key.encode(errors="replace")).digest()
        self._sessions = RecordedSessions(BLOCK_SIZE)
        self._backlog: queue.Queue[tuple[TokenizedRequest, float, float, int] | None] = queue.Queue(BACKLOG_REQUESTS)
        self._thread = threading.Thread(target=self._run, name="recorder", daemon=True)
        self._thread.start()

    def record(self, tokenized: TokenizedRequest, arrival_unix_s: float, output_tokens: int) -> None:
        """Called as the reply ends."""
        try:
            self._backlog.put_nowait((tokenized, arrival_unix_s, time.time(), output_tokens))
        except queue.Full:
            self._drop("the disk is too slow")

    def close(self) -> None:
        self._backlog.put(None)
        self._thread.join()
        os.close(self._file)

    def _run(self) -> None:
        while item := self._backlog.get():
            try:
                self._append(self._lines(*item))
            except OSError as error:
                self._drop(str(error.strerror))

    def _append(self, lines: bytes) -> None:
        """One write, so that routers may share a file. Half a line would spoil the trace, so it is taken back."""
        written = os.write(self._file, lines)
        if written < len(lines):
            with contextlib.suppress(OSError):
                os.ftruncate(self._file, os.lseek(self._file, 0, os.SEEK_CUR) - written)
            self._drop("the disk is full")

    def _lines(
        self, tokenized: TokenizedRequest, arrival_unix_s: float, end_unix_s: float, output_tokens: int
    ) -> bytes:
        records = []
        for prompt in tokenized.prompts:
            hashes = hash_chain(tokenized.root, prompt, BLOCK_SIZE * TOKEN_BYTES)
            chain = [tokenized.root, *hashes]
            if rest := prompt[len(hashes) * BLOCK_SIZE * TOKEN_BYTES :]:
                hashes.append(hash_block(chain[-1], rest))
            record = TraceRecord(
                timestamp=round(arrival_unix_s * 1000),
                input_length=len(prompt) // TOKEN_BYTES,
                output_length=output_tokens // len(tokenized.prompts),
                hash_ids=[self._keyed(block_hash) for block_hash in hashes],
                block_size=BLOCK_SIZE,
                version=TRACE_VERSION,
            )
            if len(tokenized.prompts) == 1:
                self._add_session(record, prompt, chain, arrival_unix_s, end_unix_s)
            records.append(record)
        return msgspec.json.Encoder().encode_lines(records)

    def _add_session(
        self, record: TraceRecord, prompt: bytes, chain: list[int], arrival_unix_s: float, end_unix_s: float
    ) -> None:
        """A later turn keeps its timestamp, so a reader that knows no sessions plays the traffic as it came."""
        previous = self._sessions.take_previous(prompt, chain, arrival_unix_s)
        session_id = previous.session_id if previous else secrets.randbits(8 * ID_BYTES)
        record.session_id = session_id
        if previous:
            record.delay = round((arrival_unix_s - previous.end_s) * 1000)
        self._sessions.add(prompt, chain, session_id, end_unix_s)

    def _keyed(self, block_hash: int) -> int:
        """A bare block hash would confirm a guessed prompt."""
        return int.from_bytes(blake2b(block_hash.to_bytes(8), key=self._key, digest_size=ID_BYTES).digest())

    def _drop(self, why: str) -> None:
        if not self.dropped:
            log.warning("requests are missing from %s: %s", self._path, why)
        self.dropped += 1
