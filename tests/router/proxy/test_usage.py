import pytest

from tests.support.stand_in import sse
from worker.protocol.stream_events import StreamScanner, Usage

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


@pytest.mark.parametrize("document", [b"", b"[]", b'{"usage": 1}', b'{"usage": {"prompt_tokens": -1}}', b"\xff"])
def test_nonsense_leaves_the_counts_unknown(document):
    usage = Usage()
    usage.read(document)
    assert usage == Usage()
