"""Reads, writes and shrinks traces in Mooncake's format, of any block size, with or without sessions."""

import itertools
import math
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from worker.protocol.errors import SetupError

from ...telemetry.trace_format import MAX_TOKENS, TRACE_VERSION, TraceRecord
from .trace_file import read_records

USUAL_BLOCK_SIZE = 512


class TraceRequest(Struct):
    """One request of a trace. Equal numbers at the start of two requests' `blocks` mean a shared prefix."""

    arrival_s: float
    prompt_tokens: int
    output_tokens: int
    blocks: "array[int]"  # the full ones, each as a small number
    session: int | None = None
    # If set, it is sent this long after the reply to its session's previous request, and `arrival_s` only orders it.
    delay_s: float | None = None


class Trace(Struct):
    """A trace in memory."""

    block_size: int
    requests: list[TraceRequest]  # by arrival, the first at 0

    def next_turns(self) -> dict[int, int]:
        """For each request whose reply another waits for, that other's index."""
        latest: dict[int | None, int] = {}
        following = {}
        for index, request in enumerate(self.requests):
            if request.delay_s is not None:
                following[latest[request.session]] = index
            latest[request.session] = index
        return following


class _Turn(Struct):
    """A row that names a session, while the trace is read."""

    where: str
    request: TraceRequest
    has_timestamp: bool
    delay_ms: float | None


def read_trace(path: Path, block_size: int | None = None) -> Trace:
    """Without `block_size`, it is the records' own, or else the one that their lengths and ids imply."""
    return assemble(str(path), read_records(path), block_size)


def assemble(name: str, records: Iterable[tuple[str, TraceRecord]], block_size: int | None = None) -> Trace:
    """Each record comes after its place, such as "a.jsonl, line 3", for error messages."""
    numbers: dict[int | str, int] = {}
    requests: list[TraceRequest] = []
    sessions: dict[str, list[_Turn]] = {}
    low, high = (block_size, block_size) if block_size else (1, MAX_TOKENS)
    for where, record in records:
        least, most = _block_sizes(record)
        if least > high or most < low or least > most:
            expected = str(low) if low == high else f"{low} to {high}"
            if least > most:  # the record contradicts its own `block_size`
                expected = str(record.block_size)
            raise SetupError(
                f"{where}: {len(record.hash_ids)} hash_ids for {record.input_length} tokens do not fit "
                f"the trace's block size, {expected}"
            )
        low = max(low, least)
        high = min(high, most)
        blocks = array("I", [numbers.setdefault(each, len(numbers)) for each in record.hash_ids])
        if record.timestamp is None and record.delay is None:
            raise SetupError(f"{where} has no `timestamp`, nor a `delay` after an earlier row of its session")
        request = TraceRequest(
            (record.timestamp or 0) / 1000, record.input_length, max(1, record.output_length), blocks
        )
        requests.append(request)
        if record.session_id is not None:
            turn = _Turn(where, request, record.timestamp is not None, record.delay)
            sessions.setdefault(str(record.session_id), []).append(turn)
        elif record.timestamp is None:
            raise SetupError(f"{where} has a `delay`, but no `session_id` to say which reply it follows")
    if not requests:
        raise SetupError(f"{name} holds no requests")
    block_size = _choose_block_size(name, low, high)
    session_numbers = itertools.count()
    for turns in sessions.values():
        _link(turns, session_numbers)
    requests.sort(key=lambda request: request.arrival_s)
    start_s = requests[0].arrival_s
    for request in requests:
        request.arrival_s -= start_s
        del request.blocks[request.prompt_tokens // block_size :]
    return Trace(block_size, requests)


def _link(turns: list[_Turn], numbers: Iterator[int]) -> None:
    """Makes the rows of one `session_id` wait for each other. They are in the file's order, unless all have a time.

    Among rows with a delay, one without begins a new session, as when two files that use the same ids are joined.
    """
    all_timed = all(turn.has_timestamp for turn in turns)
    if all_timed:
        turns.sort(key=lambda turn: turn.request.arrival_s)
    if not turns[0].has_timestamp:
        raise SetupError(f"{turns[0].where} is the first row of its session, so it needs a `timestamp`")
    has_delays = any(turn.delay_ms is not None for turn in turns)
    turns[0].request.session = next(numbers)
    for before, turn in itertools.pairwise(turns):
        request = turn.request
        if turn.delay_ms is None:
            request.session = next(numbers) if has_delays else before.request.session
            continue
        request.session = before.request.session
        request.delay_s = turn.delay_ms / 1000
        if not all_timed:
            request.arrival_s = before.request.arrival_s + request.delay_s


def as_records(trace: Trace) -> Iterator[TraceRecord]:
    """A partial last block gets an id of its own, since other readers of the format expect one."""
    spare_id = max(max(request.blocks, default=0) for request in trace.requests) + 1
    for index, request in enumerate(trace.requests):
        partial_ids = [spare_id + index] if request.prompt_tokens % trace.block_size else []
        yield TraceRecord(
            timestamp=round(request.arrival_s * 1000) if request.delay_s is None else None,
            input_length=request.prompt_tokens,
            output_length=request.output_tokens,
            hash_ids=[*request.blocks, *partial_ids],
            block_size=trace.block_size,
            version=TRACE_VERSION,
            session_id=request.session,
            delay=None if request.delay_s is None else round(request.delay_s * 1000),
        )


def as_lines(trace: Trace) -> Iterator[bytes]:
    return (msgspec.json.encode(record) + b"\n" for record in as_records(trace))


def shrink(trace: Trace, factor: int) -> Trace:
    """Divides every length, the block's included, so that each request keeps exactly its blocks."""
    if trace.block_size % factor:
        raise SetupError(f"--shrink {factor} does not divide the trace's block size, {trace.block_size}")
    size = trace.block_size // factor
    if size == 1 and any(not request.blocks for request in trace.requests) and factor > 1:
        raise SetupError(f"--shrink {factor} leaves nothing of the prompts under one block: choose a smaller factor")
    requests = [
        replace(
            each,
            prompt_tokens=max(1, each.prompt_tokens // factor),
            output_tokens=max(1, round(each.output_tokens / factor)),
        )
        for each in trace.requests
    ]
    return Trace(size, requests)


def _block_sizes(record: TraceRecord) -> tuple[int, int]:
    """The least and most that the block size can be, whether or not a partial last block has an id."""
    count = len(record.hash_ids)
    tokens = record.input_length
    least = tokens // (count + 1) + 1
    most = (tokens - 1) // (count - 1) if count > 1 else MAX_TOKENS
    if record.block_size:
        return max(least, record.block_size), min(most, record.block_size)
    return least, most


def _choose_block_size(name: str, low: int, high: int) -> int:
    if low == high:
        return low
    if low <= USUAL_BLOCK_SIZE <= high:
        return USUAL_BLOCK_SIZE
    powers = [1 << power for power in range(math.ceil(math.log2(low)), high.bit_length())]
    if len(powers) != 1:
        raise SetupError(f"the block size of {name} could be anything from {low} to {high}: give --trace-block-size")
    return powers[0]
