import pytest

from tests.support.stand_in import sse
from worker.protocol.reply_scanner import StreamScanner
from worker.protocol.stream_events import EventCutter, Usage, data_lines, sole_data, split_events

OPENAI = (
    b": comment\r\n\r\n"
    b'data: {"choices":[{"delta":{"content":"\\"prompt_tokens\\": 9, x_tokens"}}],"usage":null}\r\n\r\n'
    b'data: {"choices":[],"sglext":{"cached_tokens_details":{"device":1}}}\n\ndata: {"broken_tokens"\n\n'
    b'data:{"choices":[],"usage":{"prompt_tokens":70,"completion_tokens":3,"prompt_tokens_details":'
    b'{"cached_tokens":64}}}\r\n\r\ndata: [DONE]\r\n\r\n'
)
ANTHROPIC = sse(
    {"message": {"usage": {"input_tokens": 4, "cache_read_input_tokens": 64, "cache_creation_input_tokens": 2}}},
    {"usage": {"output_tokens": 3}},
)
RESPONSES = sse(
    {"response": {"usage": {"input_tokens": 70, "output_tokens": 3, "input_tokens_details": {"cached_tokens": 64}}}}
)


@pytest.mark.parametrize("stream", [OPENAI, ANTHROPIC, RESPONSES], ids=["openai", "anthropic", "responses"])
def test_usage_is_read_wherever_the_stream_is_cut(stream):
    for cut in range(len(stream)):
        usage = Usage()
        scanner = StreamScanner(usage)
        scanner.feed(stream[:cut])
        scanner.feed(stream[cut:])
        assert (usage, scanner.done) == (Usage(70, 64, 3), stream is OPENAI)


@pytest.mark.parametrize(("end", "done"), [(b"]\n", True), (b"]", True), (b"", False)])
def test_the_complete_lines_of_an_unfinished_last_event_count(end, done):
    scanner = StreamScanner(Usage())
    assert scanner.feed(b"data: {}\n\ndata: [DONE" + end) == b"data: {}\n\n"
    assert scanner.finish() == b"data: [DONE" + end
    assert (scanner.done, scanner.events) == (done, 2 if done else 1)


def test_an_event_is_returned_with_its_last_byte():
    events = [b": comment\r\n\r\n", b"event: a\ndata: 1\n\n", b"data:2\n\r\n"]
    cutter = EventCutter()
    for event in events:
        assert [cutter.feed(bytes([byte])) for byte in event] == [b""] * (len(event) - 1) + [event]
    assert split_events(b"".join(events)) == events
    assert list(data_lines(b"".join(events))) == [b"1", b"2"]
    assert [sole_data(event) for event in events] == [None, None, b"2"]


def test_an_event_over_the_limit_is_passed_on_in_pieces(monkeypatch):
    monkeypatch.setattr("worker.protocol.stream_events.MAX_EVENT_BYTES", 8)
    cutter = EventCutter()
    assert (cutter.feed(b"data: 12"), cutter.overflowed) == (b"", False)
    assert (cutter.feed(b"3"), cutter.overflowed) == (b"data: 123", True)


@pytest.mark.parametrize("document", [b"", b"[]", b'{"usage": 1}', b'{"usage": {"prompt_tokens": -1}}', b"\xff"])
def test_nonsense_leaves_the_counts_unknown(document):
    usage = Usage()
    usage.read(document)
    assert usage == Usage()
