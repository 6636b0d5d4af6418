"""Turns a trace file into records. It reads JSON Lines or one JSON array, and names the formats that it cannot use."""

import gzip
import io
import itertools
import re
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from worker.files.text_files import FILE_MARKS, NOT_TEXT, text_stream
from worker.protocol.errors import SetupError

from ...telemetry.trace_format import TRACE_VERSION, TraceRecord

MAX_LINE_CHARS = 16 << 20
MAX_ARRAY_CHARS = 1 << 30
SIGNATURE_CHARS = 4096
NEEDED = (
    "a trace has one JSON object for each request, on a line of its own or in one array, "
    "with timestamp (in ms), input_length, output_length and hash_ids"
)
_NO_PREFIXES = "which does not say what prefixes the prompts share"
_NO_TIMES = "which holds text, and no arrival times"
_OTHER_FORMATS = {
    r"^[^{\[]*ContextTokens.+GeneratedTokens": f"Azure's LLM inference CSV, {_NO_PREFIXES}",
    r"^[^{\[]*Request tokens.+Response tokens": f"BurstGPT's CSV, {_NO_PREFIXES}",
    r'"conversations?"\s*:\s*\[': f"a ShareGPT data set, {_NO_TIMES}",
    r'"(messages|prompt|text_input)"\s*:': "a file of prompts, which holds text in place of lengths and block ids",
    r'^[\w" ]+([,;\t][\w" ]+)+$': "a CSV table",
}


def read_records(path: Path) -> Iterator[tuple[str, TraceRecord]]:
    """Each record after its place, such as "a.jsonl, line 3". Raises SetupError."""
    number = 0
    is_first = True
    try:
        with path.open("rb") as file, text_stream(_unpacked(path, file)) as text:
            while whole_line := text.readline(MAX_LINE_CHARS + 1):
                number += 1
                line = whole_line.strip().strip(FILE_MARKS).strip()
                if is_first and line.startswith("["):
                    yield from _items(path, whole_line.lstrip(FILE_MARKS), text)
                elif line:
                    is_first = False
                    yield f"{path}, line {number}", _parse(f"{path}, line {number}", line)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SetupError(f"{path} is damaged after line {number}: {error}") from None
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise SetupError(f"{path}, line {number + 1} or later: {NOT_TEXT}") from None


def _unpacked(path: Path, file: io.BufferedReader) -> io.BufferedReader:
    """Goes by magic bytes, since a pipe has no file name."""
    magic = file.peek(4)
    if magic.startswith(b"PAR1"):
        raise SetupError(f"{path} is a Parquet file; {NEEDED}")
    return io.BufferedReader(gzip.GzipFile(fileobj=file)) if magic.startswith(b"\x1f\x8b") else file


def _items(path: Path, start: str, text: io.TextIOWrapper) -> Iterator[tuple[str, TraceRecord]]:
    """The records of an array, of which `start` has been read."""
    document = start + text.read(MAX_ARRAY_CHARS + 1 - len(start))
    if len(document) > MAX_ARRAY_CHARS:
        raise _refusal(str(path), document, f"an array may have {MAX_ARRAY_CHARS} characters at most")
    try:
        items = msgspec.json.decode(document.rstrip().rstrip(FILE_MARKS), type=list[msgspec.Raw])
    except (msgspec.DecodeError, RecursionError) as error:
        raise _refusal(str(path), document, error) from None
    for number, item in enumerate(items, 1):
        yield f"{path}, item {number}", _parse(f"{path}, item {number}", bytes(item).decode())


def _parse(where: str, text: str) -> TraceRecord:
    if len(text) > MAX_LINE_CHARS:
        raise SetupError(f"{where} is over the limit of {MAX_LINE_CHARS} characters")
    try:
        decoded = msgspec.json.decode(text, type=dict[str, Any])
        fields = {key.strip().lower(): value for key, value in decoded.items()}
        record = msgspec.convert(fields, TraceRecord, strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _refusal(where, text, error) from None
    if record.version not in (None, TRACE_VERSION):
        raise SetupError(f"{where} has format version {record.version}; this release reads {TRACE_VERSION}")
    return _from_bailian(record) if "chat_id" in fields and "parent_chat_id" in fields else record


def _from_bailian(record: TraceRecord) -> TraceRecord:
    """Qwen-Bailian's times are in seconds, and each of its ids stands for one block's tokens, wherever they occur."""
    if record.timestamp is not None:
        record.timestamp *= 1000
    record.hash_ids = list(itertools.accumulate(record.hash_ids, lambda prefix, block: hash((prefix, block))))
    return record


def _refusal(where: str, text: str, problem: object) -> SetupError:
    """Names the format if `text` is of a known one, and otherwise the problem."""
    start = text[:SIGNATURE_CHARS]
    if '"hash_ids"' not in start:
        for signature, name in _OTHER_FORMATS.items():
            if re.search(signature, start, re.IGNORECASE):
                return SetupError(f"{where}: this looks like {name}; {NEEDED}")
    return SetupError(f"{where}: {problem}; {NEEDED}")
