"""Asking for a stream's usage on the client's behalf."""

import gzip
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from router.config.access import Access, TenantSpec
from router.prompts.edits import splice
from router.proxy.usage_hider import UsageHider
from tests.support.stand_in import USAGE, open_stream, sse
from worker.protocol.stream_events import EventCutter

TEXT = st.text('a"\\,:{}[] \xe9', max_size=6)
VALUES = st.recursive(TEXT | st.integers() | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner))
CONTENT = {"choices": [{"text": 'prompt_tokens"'}]}


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.dictionaries(TEXT, VALUES, max_size=4), st.data(), st.sampled_from([None, 1]))
def test_a_splice_sets_one_member_and_keeps_the_rest(fields, data, indent):
    name = data.draw(st.sampled_from([*fields, "new"]))
    assert json.loads(splice(json.dumps(fields, indent=indent).encode(), fields, {name: [1]})) == fields | {name: [1]}


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_only_the_usage_event_is_hidden_wherever_the_stream_is_cut(newline):
    kept = [CONTENT, CONTENT | {"usage": USAGE}, {"choices": [], "sglext": {"cached_tokens_details": {}}}]
    stream = (b": hello\n\n" + sse(*kept, {"choices": [], "usage": USAGE}, b"[DONE]")).replace(b"\n", newline)
    for cut in range(1, len(stream)):
        hider = UsageHider()
        cutter = EventCutter()
        output = b"".join(hider.edit(cutter.feed(chunk)) for chunk in (stream[:cut], stream[cut:])) + hider.release()
        assert output == (b": hello\n\n" + sse(*kept, b"[DONE]")).replace(b"\n", newline)


@pytest.fixture
async def asking(fleet):
    router, worker = await fleet(stream_usage=True)

    async def answer(request):
        response = await open_stream(request)
        await response.write(sse(CONTENT, {"choices": [], "usage": USAGE}, b"[DONE]"))
        return response

    worker.answer = answer
    return router, worker


@pytest.mark.parametrize(
    ("options", "forwarded"),
    [
        (b"", b'{"stream_options":{"include_usage":true}, "top_p":1.0e0,"prompt":"hi","stream":true}'),
        (
            b',"stream_options":null',
            b'{ "top_p":1.0e0,"prompt":"hi","stream":true,"stream_options":{"include_usage":true}}',
        ),
    ],
)
@pytest.mark.parametrize("compress", [False, True])
async def test_the_router_gets_usage_and_the_client_no_extra_chunk(asking, options, forwarded, compress):
    router, worker = asking
    body = b'{ "top_p":1.0e0,"prompt":"hi","stream":true' + options + b"}"
    reply = await router.post(
        gzip.compress(body) if compress else body, headers={"Content-Encoding": "gzip"} if compress else {}
    )
    [(seen, seen_body)] = worker.received
    assert (seen_body, seen.headers.get("Content-Encoding"), reply.data) == (forwarded, None, sse(CONTENT, b"[DONE]"))
    stats = await router.admin("/stats")
    assert (stats["prompt_tokens"], stats["missed_tokens"]["unknown"]) == (100, 0)


async def test_a_client_that_asks_gets_its_usage_and_an_ambiguous_body_is_refused(asking):
    router, worker = asking
    body = b'{"prompt":"hi","stream":true,"stream_options":{"include_usage":true}}'
    assert b'"usage"' in (await router.post(body)).data and worker.received[0][1] == body
    reply = await router.post(body[:-1] + b',"stream\\u005foptions":{}}')
    assert (reply.status, b"twice" in reply.data, len(worker.received)) == (400, True, 1)


@pytest.mark.parametrize("body", [b"{}", b" {\n} "])
async def test_an_empty_body_is_still_json_with_a_tenants_salt(fleet, body):
    router, worker = await fleet(access=Access((TenantSpec("x", api_keys=("key-of-x",)),)))
    for path in ("/v1/completions", "/v1/embeddings"):
        await router.post(body, path, headers={"Authorization": "Bearer key-of-x"})
        assert json.loads(worker.received[-1][1]) == {"cache_salt": "tenant:x:"}
