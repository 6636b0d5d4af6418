"""One real worker, through its HTTP routes."""

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import httpx
import openai
import pydantic
import pytest
import warmroute

from tests.support import processes
from tests.support.processes import Worker, http, wait_for
from tests.support.traffic import cached, events, tokens, words

CHAT = {"model": "m", "messages": [{"role": "user", "content": words(1, 20)}], "max_tokens": 24, "temperature": 0}
PINNED_TOKENS = "x-warmroute-pinned-tokens"


@pytest.fixture(scope="module")
def worker(tiny_model):
    with Worker(tiny_model, "--cache-tokens", 8192) as worker:
        yield worker.ready()


@pytest.fixture(scope="module")
def client(worker):
    return openai.OpenAI(base_url=f"{worker.url}/v1", api_key="none", max_retries=0)


def running(worker):
    return "warmroute_worker_requests_running 1.0" in http.get(f"{worker.url}/metrics").text


def test_a_stream_equals_the_whole_reply(client):
    whole = client.chat.completions.create(**CHAT)
    *chunks, last = client.chat.completions.create(**CHAT, stream=True, stream_options={"include_usage": True})
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason == "length"
    assert (last.choices, last.usage.completion_tokens) == ([], 24)
    assert last.usage.prompt_tokens_details.cached_tokens == (whole.usage.prompt_tokens - 1) // 16 * 16


def test_a_stream_has_no_extra_chunk_unless_asked(worker):
    reply = worker.post("/v1/chat/completions", CHAT | {"stream": True})
    assert all(event["choices"] and "usage" not in event for event in events(reply))
    assert reply.headers["x-warmroute-cached-tokens"].isdigit()


def test_a_batch_equals_its_prompts_alone(client):
    prompts = [words(seed, 5 + seed) for seed in range(3)]
    options = {"model": "m", "max_tokens": 6, "temperature": 0}
    alone = [client.completions.create(prompt=prompt, **options).choices[0].text for prompt in prompts]
    assert [choice.text for choice in client.completions.create(prompt=prompts, **options).choices] == alone
    streamed = [chunk.choices[0] for chunk in client.completions.create(prompt=prompts, stream=True, **options)]
    assert ["".join(choice.text for choice in streamed if choice.index == index) for index in range(3)] == alone


def test_a_stop_string_ends_the_reply_and_is_left_out(client):
    text = client.chat.completions.create(**CHAT).choices[0].message.content
    stop = text[30:37]
    choice = client.chat.completions.create(**CHAT, stop=["never said", stop]).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text[: text.index(stop)], "stop")


def test_a_seed_repeats_whatever_else_is_in_the_batch(worker):
    def sample(seed):
        return worker.complete("one", seed=seed, temperature=1, max_tokens=12).json()["choices"][0]["text"]

    alone = sample(-7)
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(sample, [-7, 1, 2, 3]))
    assert together[0] == alone and len(set(together)) == 4


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-9}, {"min_p": 1}])
def test_narrow_sampling_is_greedy(worker, narrowing):
    greedy = worker.complete("one", max_tokens=8).json()["choices"]
    assert worker.complete("one", max_tokens=8, temperature=2, **narrowing).json()["choices"] == greedy


def test_n_choices_differ_repeat_by_seed_and_count_their_prompt_once(client):
    options = CHAT | {"messages": [{"role": "user", "content": words(9, 40)}], "temperature": 1, "seed": 3}
    whole = client.chat.completions.create(**options, n=3, extra_body={"ignore_eos": True})
    texts = [choice.message.content for choice in whole.choices]
    assert ([choice.index for choice in whole.choices], len(set(texts))) == ([0, 1, 2], 3)
    alone = client.chat.completions.create(**options)
    assert alone.choices[0].message.content == texts[0]
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (alone.usage.prompt_tokens, 72)
    assert whole.usage.prompt_tokens_details.cached_tokens < alone.usage.prompt_tokens_details.cached_tokens
    with client.chat.completions.stream(**options, n=3) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices
    assert [(choice.message.role, choice.message.content) for choice in streamed] == [("assistant", t) for t in texts]


def test_the_choices_of_a_batch_follow_their_prompts(client):
    options = {"model": "m", "max_tokens": 4, "temperature": 0}
    one, two = (choice.text for choice in client.completions.create(prompt=["one", "two"], **options).choices)
    choices = client.completions.create(prompt=["one", "two"], n=2, **options).choices
    assert one != two and [choice.text for choice in choices] == [one, one, two, two]


def test_chat_logprobs_spell_the_reply_whole_and_streamed(client):
    options = CHAT | {"max_tokens": 6, "logprobs": True, "top_logprobs": 3}
    choice = client.chat.completions.create(**options).choices[0]
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == choice.message.content
    for entry in entries:
        first, second, third = entry.top_logprobs
        assert first.token == entry.token and 0 > entry.logprob == first.logprob > second.logprob > third.logprob
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**options, stream=True)]
    streamed = [entry.logprob for chunk in chunks if chunk.logprobs for entry in chunk.logprobs.content]
    assert streamed == pytest.approx([entry.logprob for entry in entries], abs=1e-4)


def test_a_bias_forces_a_token_and_logprobs_stay_the_models_own(client, renderer):
    [token] = renderer.tokenizer.encode(" cat")
    options = {"model": "m", "prompt": "one", "max_tokens": 3, "logit_bias": {str(token): 100}, "logprobs": 1}
    choice = client.completions.create(**options).choices[0]
    assert (choice.text, choice.logprobs.tokens, choice.logprobs.text_offset) == (" cat" * 3, [" cat"] * 3, [0, 4, 8])
    assert max(choice.logprobs.token_logprobs) < -5
    assert all(len(top) == 2 and " cat" in top for top in choice.logprobs.top_logprobs)


@pytest.mark.parametrize(
    ("penalty", "most_repeats"),
    [({}, 12), ({"frequency_penalty": 2}, 6), ({"presence_penalty": 2}, 12), ({"repetition_penalty": 100}, 1)],
)
def test_penalties_wear_down_a_favoured_token(worker, renderer, penalty, most_repeats):
    [token] = renderer.tokenizer.encode(" cat")
    reply = worker.complete("one", max_tokens=12, logit_bias={token: 12}, **penalty)
    assert most_repeats / 2 <= reply.json()["choices"][0]["text"].count(" cat") <= most_repeats


def test_max_completion_tokens_wins(client):
    assert client.chat.completions.create(**CHAT, max_completion_tokens=3).usage.completion_tokens == 3


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"best_of": 2}, 400, "`best_of`"),
        ({"n": 129}, 400, "$.n"),
        ({"n": 128, "prompt": ["a"] * 9}, 400, "`n` times"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"top_logprobs": 2}, 400, "`logprobs: true`"),
        ({"frequency_penalty": 2.5}, 400, "frequency_penalty"),
        ({"repetition_penalty": 0}, 400, "repetition_penalty"),
        ({"logit_bias": {"49152": 1}}, 400, "from 0 to 49151"),
        ({"logit_bias": {"-1": 1}}, 400, "token ids"),
        ({"logit_bias": {"1": 101}}, 400, "logit_bias"),
        ({"response_format": {"type": "regex"}}, 400, "`response_format.type`"),
        ({"tool_choice": "required"}, 400, "`tool_choice`"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"max_tokens": 10**30}, 400, "context"),
        ({"prompt": [49152]}, 400, "token ids"),
        ({"prompt": ["fits", "x " * 9000]}, 400, "tokens"),
        ({"model": "other"}, 404, "'other'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(worker, fields, status, named):
    reply = worker.post("/v1/completions", {"prompt": "one"} | fields)
    assert reply.status_code == status and named in reply.json()["error"]["message"]


# From the request classes of vLLM 0.32, SGLang 1.0.1 and OpenAI's SDK: a value that changes the reply, and the default.
CHANGING_FIELDS = {
    "json_schema": ('{"type": "object"}', None),
    "stop_regex": ("a+", []),
    "no_stop_trim": (True, False),
    "input_ids": ([5, 6], None),
    "extra_key": ("tenant", None),
    "session_params": ({"id": "s"}, {}),
    "custom_params": ({"thinking_budget": 1}, {}),
    "custom_logit_processor": ("code", None),
    "watermark": ({"key": 1}, {"enabled": False, "key": None}),
    "thinking": ({"type": "disabled"}, None),
    "reasoning": ({"effort": "low"}, {"effort": None}),
    "task": ("title", None),
    "return_hidden_states": ("last", False),
    "return_routed_experts": (True, False),
    "return_prompt_token_ids": (True, False),
    "return_meta_info": (True, False),
    "return_input_ids_in_sglext": (True, False),
    "return_output_ids_in_sglext": (True, False),
    "return_sampling_mask": (True, False),
    "return_flat_raw_output_top_logprobs": (True, False),
    "return_flat_raw_sampling_mask": (True, False),
    "thinking_token_budget": (0, -1),
    "include_reasoning": (False, True),
    "logprob_token_ids": ([5], []),
    "return_tokens_as_token_ids": (True, False),
    "return_prompt_text": (True, False),
    "repetition_detection": ({"max_pattern_size": 2, "min_count": 2}, None),
    "vllm_xargs": ({"a": 1}, {}),
    "moderation": ({"model": "m"}, None),
    "verbosity": ("low", "medium"),
}


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions"])
def test_a_field_that_changes_the_reply_is_refused_unless_it_is_neutral(worker, path):
    body = CHAT | {"prompt": "one", "max_tokens": 4}
    for name, (value, _) in CHANGING_FIELDS.items():
        reply = worker.post(path, body | {name: value})
        assert (name, reply.status_code) == (name, 400)
        assert reply.json()["error"]["param"] == name and f"`{name}`" in reply.json()["error"]["message"]
    neutral = {name: value for name, (_, value) in CHANGING_FIELDS.items()}
    neutral |= {"response_format": {"type": "text", "json_schema": None}}
    neutral |= {"separate_reasoning": True, "spaces_between_special_tokens": True, "priority": 1, "store": True}
    neutral |= {"parallel_tool_calls": False, "function_call": "auto", "metadata": {"a": "b"}, "best_of": 1}
    assert worker.post(path, body | neutral).json()["choices"] == worker.post(path, body).json()["choices"]


class Trip(pydantic.BaseModel):
    city: Literal["Oslo", "東京"]
    is_dry: bool


def test_a_model_with_random_weights_fills_a_schema_on_each_api(worker, client):
    asked = {"model": "m", "messages": CHAT["messages"]}
    choices = client.chat.completions.parse(**asked, response_format=Trip, n=3, extra_body={"ignore_eos": True}).choices
    parsed = [choice.message.parsed for choice in choices]
    parsed.append(client.responses.parse(model="m", input="Where?", text_format=Trip).output_parsed)
    with anthropic.Anthropic(base_url=worker.url, api_key="none") as claude:
        form = {"type": "json_schema", "schema": Trip.model_json_schema() | {"additionalProperties": False}}
        [block] = claude.messages.create(**asked, max_tokens=99, output_config={"format": form}).content
    assert [type(each) for each in [*parsed, Trip.model_validate_json(block.text)]] == [Trip] * 5


def test_a_forced_call_is_made_on_each_api(worker, client):
    asked, tool = {"model": "m", "messages": CHAT["messages"]}, openai.pydantic_function_tool(Trip)
    schema = tool["function"]["parameters"]
    with client.chat.completions.stream(
        **asked, tools=[tool], tool_choice="required", parallel_tool_calls=False
    ) as chat:
        [choice] = chat.get_final_completion().choices
    assert (choice.finish_reason, type(choice.message.tool_calls[0].function.parsed_arguments)) == ("tool_calls", Trip)
    named = {"type": "function", "name": "Trip"}
    [item] = client.responses.create(
        model="m", input="Go", tools=[named | {"parameters": schema}], tool_choice=named
    ).output
    with anthropic.Anthropic(base_url=worker.url, api_key="none") as claude:
        tools = [{"name": "Trip", "input_schema": schema}]
        [block] = claude.messages.create(
            **asked, max_tokens=200, tools=tools, tool_choice=named | {"type": "tool"}
        ).content
    assert Trip.model_validate_json(item.arguments) and Trip.model_validate(block.input)


def test_the_context_and_the_batch_have_flags(tiny_model):
    with Worker(tiny_model, "--max-model-len", 40, "--max-num-seqs", 1, "--cache-tokens", 256) as worker:
        assert http.get(f"{worker.ready().url}/v1/models/m").json()["max_model_len"] == 40
        assert "holds 40" in worker.post("/v1/completions", {"prompt": [5] * 30, "max_tokens": 11}).text
        body = {"prompt": [5], "n": 2, "max_tokens": 3, "ignore_eos": True, "stream": True, "return_token_ids": True}
        indexes = [event["choices"][0]["index"] for event in events(worker.post("/v1/completions", body))]
        assert indexes == [0, 0, 0, 1, 1, 1]


HANGS = """
import sys, threading
from router.cli.main import main
from worker.engine import loop
from worker.model.runner import ModelRunner
loop.CLOSE_WAIT_S = 0.2
ModelRunner.launch = lambda *_: threading.Event().wait()
sys.exit(main())
"""


def test_a_hung_step_fails_health_and_sigterm_ends_the_worker(tiny_model, monkeypatch):
    monkeypatch.setattr(processes, "WARMROUTE", [sys.executable, "-c", HANGS])
    with Worker(tiny_model, "--step-timeout-s", 0.3) as worker, ThreadPoolExecutor() as threads:
        reply = threads.submit(worker.ready().post, "/v1/chat/completions", CHAT)
        wait_for(lambda: "hung" in http.get(f"{worker.url}/health").text)
        worker.process.terminate()
        assert (reply.result().status_code, worker.process.wait(30)) == (500, 1)


def test_harmless_and_unknown_fields_are_ignored(worker):
    fields = {"n": 1, "logprobs": None, "presence_penalty": 0.0, "session_id": "s", "user": "u", "invented": [1]}
    assert worker.complete("one", **fields).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
def test_work_stops_when_the_client_leaves(worker, stream):
    body = {"prompt": "one", "max_tokens": 8000, "ignore_eos": True, "stream": stream}
    before = worker.get("/cache/stats")["cached_blocks"]
    if stream:
        with http.stream("POST", f"{worker.url}/v1/completions", json=body):
            assert running(worker)
    else:
        with pytest.raises(httpx.ReadTimeout):
            worker.post("/v1/completions", body, timeout=0.2)
    wait_for(lambda: not running(worker))
    assert worker.get("/cache/stats")["cached_blocks"] - before < 400


def test_outsiders_compute_the_same_tokens_and_hashes(worker, tiny_model):
    body = CHAT | {"cache_salt": "tenant", "return_block_hashes": True}
    prompt = warmroute.prompt_tokens(str(tiny_model), body)
    hashes = [warmroute.format_hash(each) for each in warmroute.block_hashes(prompt, salt="tenant")]
    assert worker.post("/tokenize", body).json()["tokens"] == prompt
    expected = {"prompt_tokens": len(prompt), "cached_tokens": 0, "block_hashes": hashes}
    assert worker.post("/cache/lookup", body).json() == expected
    reply = worker.post("/v1/chat/completions", body)
    assert reply.headers["x-warmroute-block-hashes"].split(",") == hashes
    assert reply.headers["x-warmroute-prefix-hash"] == hashes[-1]
    for request_id in (reply.headers["x-request-id"], reply.json()["id"]):
        assert worker.get(f"/cache/requests/{request_id}") == expected
    assert set(hashes) <= {block["hash"] for block in worker.get("/cache/blocks")["blocks"]}


def test_the_headers_of_a_long_prompt_fit_a_proxy(worker):
    headers = worker.complete(tokens(5, 4000), return_block_hashes=True).headers
    assert headers["x-warmroute-block-count"] == "250"
    assert sum(len(name) + len(value) + 4 for name, value in headers.items()) < 4000


def test_reset_drops_everything_but_pins(worker):
    assert worker.complete(tokens(6, 70), pin_prefix=40).headers[PINNED_TOKENS] == "32"
    assert worker.post("/reset_prefix_cache").json()["success"]
    assert [block["pinned"] for block in worker.get("/cache/blocks")["blocks"]] == [True, True]
    assert cached(worker.complete(tokens(6, 70))) == 32
    [pin] = worker.get("/cache/pins")["pins"]
    assert 3500 < pin["expires_in_s"] <= 3600
    assert http.delete(f"{worker.url}/cache/pins/{pin['name']}").json()["removed"]


def test_pins_lapse_on_an_idle_worker(worker):
    named = {"name": "a/b c?", "prompt": tokens(7, 40), "ttl_s": 0.3, "tenants": ["for routers"]}
    assert worker.post("/cache/pins", named).json()["tokens"] == 32
    assert worker.complete(tokens(9, 40), pin_prefix=True, pin_ttl_s=0.3).headers[PINNED_TOKENS] == "32"
    wait_for(lambda: worker.get("/cache/stats")["pinned_blocks"] == 0)


@pytest.fixture
def unpin(worker):
    yield
    for pin in worker.get("/cache/pins")["pins"]:
        http.delete(f"{worker.url}/cache/pins/{pin['name']}")


@pytest.mark.parametrize("ttl_s", [0, 1e300])
def test_a_requests_pin_lasts_a_day_at_most(worker, unpin, ttl_s):
    worker.complete(tokens(10, 40), pin_prefix=True, pin_ttl_s=ttl_s)
    [pin] = worker.get("/cache/pins")["pins"]
    assert 86_000 < pin["expires_in_s"] <= 86_400


def test_a_strangers_pin_refuses_nobody_and_shows_in_no_reply(worker, unpin):
    def replies():
        too_many = [tokens(12, 2100), tokens(13, 2100)]
        sent = [
            worker.complete(too_many, pin_prefix=True),
            worker.complete(tokens(12, 4200), pin_prefix=True),
            worker.complete("one", max_tokens=8200),
            worker.complete(tokens(14, 40), pin_prefix=True),
        ]
        return [(each.status_code, each.json().get("error"), each.headers.get(PINNED_TOKENS)) for each in sent]

    def fill_the_budget():
        reply = worker.complete(tokens(11, 4096), pin_prefix=True, pin_ttl_s=0, cache_salt="stranger")
        assert reply.headers[PINNED_TOKENS] == "4096"

    alone = replies()
    assert [status for status, _, _ in alone] == [409, 409, 400, 200]
    http.delete(f"{worker.url}/cache/pins/{worker.get('/cache/pins')['pins'][0]['name']}")
    fill_the_budget()
    assert replies() == alone
    fill_the_budget()
    assert worker.complete(tokens(15, 4200)).status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "status"),
    [
        ("/cache/pins", {"name": "big", "prompt": tokens(8, 5000)}, 409),
        ("/v1/completions", {"prompt": tokens(8, 5000), "pin_prefix": True}, 409),
        ("/cache/pins", {"name": "short", "prompt": "hi"}, 400),
        ("/cache/pins", {"name": "a\nb", "prompt": tokens(8, 50)}, 400),
    ],
)
def test_a_refused_pin_pins_nothing(worker, path, body, status):
    assert worker.post(path, body).status_code == status
    assert worker.get("/cache/pins")["pinned_tokens"] == 0


def test_start_up_pins_the_admin_token_and_switching_request_pins_off(start, tiny_model, tmp_path):
    system = {"role": "system", "content": words(2, 80)}
    brief = {"name": "brief", "prompt": tokens(3, 40), "ttl_s": 0.3}
    (tmp_path / "pins.yaml").write_text(f"version: 1\npins: [{brief}, {{name: support, messages: [{system}]}}]\n")
    flags = ["--pin-file", tmp_path / "pins.yaml", "--no-request-pins", "--admin-token", "secret"]
    worker = start(Worker(tiny_model, *flags)).ready()
    for path in ("/cache/pins", "/cache/blocks", "/cache/stats", "/cache/events"):
        assert http.get(worker.url + path).status_code == 401
    assert worker.post("/reset_prefix_cache").status_code == 401

    def pins():
        return http.get(f"{worker.url}/cache/pins", headers={"Authorization": "Bearer secret"}).json()["pins"]

    wait_for(lambda: [pin["name"] for pin in pins()] == ["support"])
    [pin] = pins()
    reply = worker.post("/v1/chat/completions", CHAT | {"messages": [system, *CHAT["messages"]]})
    assert cached(reply) == pin["tokens"] >= 80
    assert worker.complete(tokens(1, 40), pin_prefix=True).status_code == 403


def test_too_many_stop_token_ids_or_values_are_refused_by_their_limit(worker):
    assert worker.post("/v1/chat/completions", CHAT | {"stop_token_ids": list(range(1024))}).status_code == 200
    reply = http.post(f"{worker.url}/v1/chat/completions", json=CHAT | {"stop_token_ids": list(range(1025))})
    assert (reply.status_code, reply.json()["error"]["param"], "1024" in reply.text) == (400, "stop_token_ids", True)
    reply = http.post(f"{worker.url}/v1/completions", content=b'{"prompt":[' + b"1," * 3_000_000 + b"1]}")
    assert (reply.status_code, "2097152" in reply.text) == (413, True)


def test_a_huge_word_is_refused_before_it_is_tokenized(worker):
    word = "a" * 20_000_000
    chat = {"messages": [{"role": "user", "content": word}]}
    for path, body in (("/v1/completions", {"prompt": word}), ("/v1/chat/completions", chat), ("/tokenize", chat)):
        error = http.post(worker.url + path, json=body).json()["error"]
        assert (error["code"], "characters" in error["message"]) == ("context_length_exceeded", True)
