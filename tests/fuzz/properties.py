"""What must hold for any bytes that a parser is given. Each function raises if it does not."""

import functools
import gzip
import json
import os
import random
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import msgspec

from router.config.expansion import Expander
from router.config.fleet_file import FleetFile
from router.config.reader import FleetFileError, read_fleet_file
from router.proxy.transcript import Transcript
from router.proxy.usage_hider import UsageHider
from router.scheduling.index import ON_DEVICE, ON_HOST, BlockIndex
from router.tools.simulator.trace import as_lines, read_trace
from tests.fuzz.mutation import BATCH_GAP
from tests.support.placing import Placing
from worker.protocol.errors import RequestError, SetupError
from worker.protocol.feed import Change, FeedError, Snapshot, Status, decode_message, encode_message
from worker.protocol.hashing import unpack_hashes
from worker.protocol.reply_scanner import StreamScanner, is_cut_json, read_whole
from worker.protocol.stream_events import Usage
from worker.sidecar.events import BatchError, Removed, Stored, decode_batch
from worker.sidecar.mirror import Mirror, MirrorRules

SECRET = "Zq7xKw93vT"


@functools.cache
def _folder():
    folder = tempfile.TemporaryDirectory(prefix="warmroute-fuzz-")
    Path(folder.name, "secret").write_text(SECRET)
    return folder


def _file(data):
    path = Path(_folder().name, "input")
    path.unlink(missing_ok=True)
    path.write_bytes(data)
    return path


def _chunks(data):
    rng = random.Random(zlib.crc32(data))
    start = 0
    while start < len(data):
        end = start + rng.choice([1, 1, 2, 3, 17, 200])
        yield data[start:end]
        start = end


def _read_stream(chunks):
    usage = Usage()
    hider = UsageHider()
    first = Transcript()
    resumed = Transcript()
    scanner = StreamScanner(usage)
    resumed.edit(b'data: {"id":"first","choices":[{"text":"a "}]}\n\n')
    resumed.resume(5, " ")
    runs = [scanner.feed(chunk) for chunk in chunks]
    rest = scanner.finish()
    passed = [
        b"".join(runs) + rest,
        b"".join(map(hider.edit, [*runs, rest])) + hider.release(),
        b"".join(map(first.edit, runs)) + rest,
        b"".join(map(resumed.edit, runs)) + rest,
    ]
    for event in first.ending(True, 1, 1, True).split(b"\n\n")[:-2]:
        json.loads(event.removeprefix(b"data:"))
    verdict = scanner.done, scanner.has_output, scanner.said_all, scanner.opens_with_tool_call
    error = RequestError(scanner.failure.message if scanner.failure else "")
    last = error.event("/v1/responses", scanner.response, scanner.next_sequence_number)
    assert last.count(b"\n") == 3
    return (
        passed,
        usage,
        scanner.failure and scanner.failure.status,
        verdict,
        [(t.text, t.plain, t.finished) for t in (first, resumed)],
    )


def stream(data):
    """Nothing is raised, the bytes before an error pass unchanged, and where the chunks end makes no difference."""
    whole = _read_stream([data] if data else [])
    assert whole == _read_stream(list(_chunks(data)))
    (cut, hidden, transcribed, _), usage, failed, *_ = whole
    assert cut == transcribed and (data.startswith(cut) if failed else cut == data)
    read_whole(data, Usage())
    is_cut_json(data)
    assert hidden == cut or b'_tokens"' in data
    assert all(count is None or count >= 0 for count in (usage.prompt_tokens, usage.cached_tokens, usage.output_tokens))


def engine_events(data):
    """Only BatchError is raised. What is published, and what is saved, both equal the sidecar's own map."""
    decoded = []
    for payload in data.split(BATCH_GAP):
        try:
            decoded += decode_batch(payload).events
        except BatchError as error:
            assert SECRET not in str(error)
    for rules in (MirrorRules(), MirrorRules(counts_copies=False, min_block_size=4)):
        mirror = Mirror(rules)
        published = {}
        mirror.capacity_tokens = 16
        for event in decoded:
            blocks = mirror.blocks
            if isinstance(event, Stored):
                mirror.store(event)
            elif isinstance(event, Removed):
                mirror.remove(event)
            else:
                assert sorted(mirror.clear()) == sorted(published)
            mirror.check_counts()
            moved = (published if mirror.blocks is blocks else {}) | mirror.blocks.take_delta().moves
            published = {block: tier for block, tier in moved.items() if tier}
        saved, records = mirror.export()
        for blocks in (mirror.blocks, Mirror.restore(rules, saved, iter(records)).blocks):
            assert {block: blocks.tier(block) for block in blocks} == published


def feed(data):
    """Only FeedError is raised, a message survives encoding, the index equals a plain dict, and placement works."""
    placing = Placing("AB")
    expected = {}
    view = placing.workers["A"]
    for line in data.split(b"\n"):
        try:
            message = decode_message(line)
            assert message is None or decode_message(encode_message(message)) == message
            index = view.kv_cache.index
            seq = view.kv_cache.index.seq
            if isinstance(message, Status):
                view.note_report(message.load, 0.0)
                view.kv_cache.block_size = message.worker.block_size or 16
                view.kv_cache.capacity_tokens = message.worker.capacity_tokens
                view.kv_cache.host_capacity_tokens = message.worker.host_capacity_tokens
                placing.placer.set_workers(list(placing.workers.values()))
                active = placing.send(range(40), only="A")
                view.has_room(placing.decide(range(50)).chosen.match.request, 1)
                placing.answer(active)
                placing.finish(active)
                continue
            if isinstance(message, Snapshot):
                index = BlockIndex(message.epoch, message.seq)
                expected = {}
                index.place(message.device, message.host)
                view.kv_cache.install(index, 0.0)
            elif isinstance(message, Change):
                placing.placer.apply(view, message, 0.0)
        except FeedError:
            continue
        if isinstance(message, Snapshot) or index.seq != seq:
            for packed, tier in (
                (message.device, ON_DEVICE),
                (message.host, ON_HOST),
                (getattr(message, "gone", b""), 0),
            ):
                expected |= dict.fromkeys(unpack_hashes(packed), tier)
        assert {block: index.tiers[block] or 0 for block in expected} == expected
        tiers = list(expected.values())
        assert (index.blocks, index.host_blocks) == (len(tiers) - tiers.count(0), tiers.count(ON_HOST))


class _Confined(Expander):
    """Reads no file outside the folder of the input."""

    def _file(self, name):
        return super()._file(name.replace("/", "_").replace("~", "_"))


def fleet_file(data):
    """Only FleetFileError is raised, on a line of the file and without a secret. A file that is read can be stored."""
    with mock.patch.dict(os.environ, SECRET=SECRET), mock.patch("router.config.reader.Expander", _Confined):
        try:
            file = read_fleet_file(_file(data))
        except FleetFileError as error:
            lines = data.count(b"\n") + data.count(b"\r") + 1
            assert error.problems and all(0 <= problem.line <= lines for problem in error.problems)
            assert SECRET not in str(error) or SECRET.encode() in data
            return
    assert msgspec.json.decode(msgspec.json.encode(file), type=FleetFile) == file


def trace(data):
    """Only SetupError is raised, gzip makes no difference, and a trace that is read can be written and read again."""

    def read(content):
        try:
            return read_trace(_file(content))
        except SetupError:
            return None

    found = read(data)
    assert data.startswith(b"\x1f\x8b") or read(gzip.compress(data, 1)) == found
    if found:
        arrivals = [request.arrival_s for request in found.requests]
        assert arrivals[0] == 0 and arrivals == sorted(arrivals)
        assert all(len(each.blocks) == each.prompt_tokens // found.block_size for each in found.requests)
        again = read(b"".join(as_lines(found)))
        assert again.block_size == found.block_size
        assert [(r.prompt_tokens, r.output_tokens, len(r.blocks)) for r in again.requests] == [
            (r.prompt_tokens, r.output_tokens, len(r.blocks)) for r in found.requests
        ]
