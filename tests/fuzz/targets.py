"""Each parser's property, its mutation, and the inputs that fuzzing starts from."""

import gzip
from pathlib import Path

from tests.fuzz import http_properties, mutation, properties
from tests.support.kv_events import DIALECTS, Dialect, chain_digests, pack_batch
from tests.support.speaking import SCRIPTS
from worker.protocol.feed import Announcement, Load, Tier, encode_message
from worker.publisher.log import FeedLog

STREAMS = [
    b': hello\r\n\r\ndata: {"id":"a","model":"m","choices":[{"index":0,"delta":{"role":"assistant","content":" a"}}]}'
    b'\r\n\r\ndata: {"choices":[{"delta":{"tool_calls":[1]},"finish_reason":"stop"}]}\n\n'
    b'data: {"choices":[],"usage":{"prompt_tokens":70,"completion_tokens":3,"prompt_tokens_details":'
    b'{"cached_tokens":64}}}\n\ndata: [DONE]\n\n',
    b'data: {"choices":[{"text":" b"}],"usage":null}\n\ndata: {"error":{"message":"x"}}\n\n',
    b'event: message_start\ndata: {"message":{"id":"a","usage":{"input_tokens":4,"cache_read_input_tokens":64,'
    b'"cache_creation_input_tokens":2}}}\n\ndata: {"usage":{"output_tokens":3}}\n\n',
    b'data: {"response":{"id":"r","usage":{"input_tokens":7,"input_tokens_details":{"cached_tokens":6}}}}\n\n',
]
REQUESTS = [
    b"POST /v1/completions?a=b HTTP/1.1\r\nHost: a\r\nExpect: 100-continue\r\nContent-Length: 3\r\n\r\nabc",
    b"POST /stream HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n1;x=y\r\na\r\n0\r\nLate: 1\r\n\r\n",
    b"POST http://a/stream HTTP/1.0\r\nConnection: keep-alive\r\nContent-Length: 1\r\n\r\na",
    b"POST / HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 3\r\n\r\nabc",
    b"GET /v1/realtime HTTP/1.1\r\nHost: a\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n\x81\x80abcd",
    b"HEAD / HTTP/1.1\r\nHost: a\r\n\r\nGET / HTTP/1.1\r\nHost: a\r\n\r\nGET /refused HTTP/1.1\r\nHost: a\r\n\r\n",
]
REPLIES = [
    b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 2\r\n\r\n{}",
    b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: 1\r\n\r\n{}",
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
    b"HTTP/1.1 103 Early Hints\r\nLink: a\r\n\r\nHTTP/1.0 500 Oops\r\n\r\nuntil it closes",
    b"HTTP/1.1 204 No Content\r\nContent-Length: 2\r\n\r\n{}",
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n\x88\x00",
    *(script.preamble + script.first + end for script in SCRIPTS.values() for end in (script.rest, script.error)),
]
TRACE = (
    b'{"timestamp":5,"input_length":1030,"output_length":2,"hash_ids":[1,2,3]}\n'
    b'{"timestamp":0,"input_length":512,"output_length":0,"hash_ids":["a"],"block_size":512,"version":1}\n'
)
SHORT_TRACE = b'{"timestamp":1,"input_length":9,"output_length":2,"hash_ids":[1,2,3]}\n'
WITH_SECRETS = b"""version: 1
redis: {url: "redis://:${SECRET}@cache:6379"}
models:
  - name: m
    pools:
      - &blue {name: blue, urls: ["http://a:1"], weight: 50}
      - {<<: *blue, name: "${file:secret}", urls: ["http://${UNSET:-b}:1"]}
"""


def _batches(name, size):
    dialect = Dialect(name)
    tokens = range(6 * size)
    digests = chain_digests(tokens, size)
    events = [
        [dialect.stored(digests[:4], None, tokens[: 4 * size], size, salt=properties.SECRET, adapter="x")],
        [dialect.stored(digests[4:], digests[3], tokens[4 * size :], size)],
        [dialect.stored(digests[:2], None, tokens[: 2 * size], size, medium="CPU"), dialect.removed(digests[1:2])],
        [dialect.cleared(), dialect.stored(digests[:2], None, tokens[: 2 * size], size)],
    ]
    return mutation.BATCH_GAP.join(pack_batch(each, 1.0) for each in events)


def _feed():
    log = FeedLog(Announcement("a", "http://a:1", ("m",), 16, 4096), "epoch")
    log.record({5: Tier.DEVICE, 6: Tier.HOST})
    messages = [log.status(Load(1, 2, 3, 4, 5)), *log.snapshot()]
    log.record({5: None, 6: Tier.DEVICE, 7: Tier.HOST})
    log.record({7: None}, reset=True)
    return b"\n".join(map(encode_message, [*messages, *(entry.change for entry in log.since(1)), messages[0]]))


def _fleet_files():
    files = [path.read_bytes() for path in sorted(Path(__file__).parents[2].glob("config/*.yaml"))]
    return [*files, WITH_SECRETS, WITH_SECRETS.decode().encode("utf-16"), b'{"version":\t1, "models": ["\\ud83d"]}']


TARGETS = {
    "stream": (properties.stream, mutation.json_lines, STREAMS),
    "engine_events": (properties.engine_events, mutation.batches, [_batches(n, s) for n in DIALECTS for s in (1, 4)]),
    "feed": (properties.feed, mutation.json_lines, [_feed()]),
    "fleet_file": (properties.fleet_file, mutation.yaml_document, _fleet_files()),
    "http_server": (http_properties.server, http_properties.mutate, REQUESTS),
    "http_client": (http_properties.client, http_properties.mutate, REPLIES),
    "trace": (
        properties.trace,
        mutation.json_lines,
        [TRACE, SHORT_TRACE, gzip.compress(TRACE, mtime=0), TRACE.decode().encode("utf-16")],
    ),
}
