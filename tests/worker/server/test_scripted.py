"""The worker's routes over a model that says what it is told to: tool calls, reasoning, and faults."""

import asyncio
import json

import anthropic
import openai
import pytest
from aiohttp.test_utils import TestClient, TestServer

from tests.support.checked_runner import CheckedRunner
from tests.support.tagged_model import write_tagged
from worker.cache.pool import BlockPool
from worker.engine.engine import Engine
from worker.engine.plan import NO_TOKEN, Compute
from worker.engine.scheduler import Limits
from worker.net.secret_files import Secret
from worker.protocol.errors import SetupError
from worker.protocol.feed import Announcement, Load
from worker.publisher.feed import Feed
from worker.rendering.renderer import Renderer
from worker.rendering.tokenizer import Tokenizer
from worker.server.main import WorkerSettings, build_app
from worker.server.options import Defaults
from worker.server.peer_copies import PeerCopies
from worker.server.pin_routes import PinRoutes
from worker.server.served import ReplyStyle, ServedModel
from worker.server.tool_calls import HERMES, LLAMA3, detect_format

TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}]
CHAT = {"model": "m", "messages": [{"role": "user", "content": "Rain?"}]}
REPLIES = {
    HERMES: 'Checking.\n<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>\n'
    '<tool_call>\n{"name": "weather", "arguments": {"city": "東京"}}\n</tool_call>',
    LLAMA3: '<|python_tag|>{"name": "weather", "parameters": {"city": "Zürich"}}; '
    '{"name": "weather", "parameters": {"city": "東京"}}',
}
SPECIAL = {HERMES: ["<tool_call>", "</tool_call>"], LLAMA3: ["<|python_tag|>"]}


class ScriptedRunner(CheckedRunner):
    """Each request says `script` and ends. An exception in the script is raised."""

    eos_token_ids = frozenset({2})

    def __init__(self, script):
        super().__init__(16, 64)
        self._script, self._firsts = script, {}

    def run(self, plan):
        said = []
        for chunk in plan.chunks:
            self.sampling = chunk.sampling
            end = chunk.start + len(chunk.tokens)
            said.append([*self._script, 2][end - self._firsts.setdefault(chunk.sampling.seed, end)])
            if isinstance(said[-1], BaseException):
                raise said[-1]
        return said


@pytest.fixture
async def serve():
    started = []

    async def start(renderer, runner, style=None):
        engine = Engine(runner, BlockPool(16, 64), Limits(1000))
        model = ServedModel(engine, renderer, ("m",), style=style or ReplyStyle(detect_format(renderer.tokenizer)))
        feed = Feed(Announcement("w", "http://127.0.0.1:1", ("m",), 16, 1024), Load)
        http = TestClient(
            TestServer(
                build_app(
                    model,
                    feed,
                    None,
                    PinRoutes(model),
                    PeerCopies(model.engine, "127.0.0.1", Secret()),
                    WorkerSettings(host="127.0.0.1"),
                )
            )
        )
        await http.start_server()
        client = openai.AsyncOpenAI(base_url=str(http.make_url("/v1")), api_key="none", max_retries=0)
        started.append((client, http, engine))
        return client, http

    yield start
    for client, http, engine in started:
        await client.close()
        await http.close()
        await asyncio.to_thread(engine.close)


@pytest.mark.parametrize(("call_format", "content"), [(HERMES, "Checking."), (LLAMA3, None)])
async def test_tool_calls_reach_the_openai_client_whole_and_streamed(serve, smollm2, call_format, content):
    definition = json.loads((smollm2 / "tokenizer.json").read_text())
    for added, tag in zip(definition["added_tokens"][3:], SPECIAL[call_format], strict=False):
        definition["model"]["vocab"][tag] = definition["model"]["vocab"].pop(added["content"])
        added["content"] = tag
    renderer = Renderer.load(smollm2)
    renderer.tokenizer = Tokenizer(json.dumps(definition))
    script = renderer.tokenizer.encode(REPLIES[call_format])
    assert renderer.tokenizer.special_ids.intersection(script)
    client, _ = await serve(renderer, ScriptedRunner(script))

    whole = await client.chat.completions.create(**CHAT, tools=TOOLS)
    async with client.chat.completions.stream(**CHAT, tools=TOOLS) as stream:
        deltas = [event async for event in stream if event.type == "tool_calls.function.arguments.delta"]
        streamed = await stream.get_final_completion()
    assert len(deltas) > 6
    for [choice] in (whole.choices, streamed.choices):
        calls = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", content)
        assert [json.loads(call.function.arguments)["city"] for call in calls] == ["Zürich", "東京"]
        assert {(call.type, call.function.name) for call in calls} == {("function", "weather")}
        assert calls[0].id != calls[1].id

    single = CHAT | {"tools": TOOLS, "parallel_tool_calls": False}
    one = await client.chat.completions.create(**single)
    async with client.chat.completions.stream(**single) as stream:
        one_streamed = await stream.get_final_completion()
    assert one.usage.completion_tokens < whole.usage.completion_tokens
    for [choice] in (one.choices, one_streamed.choices):
        assert (choice.finish_reason, choice.message.content or None) == ("tool_calls", content)
        assert [json.loads(call.function.arguments) for call in choice.message.tool_calls] == [{"city": "Zürich"}]

    answers = [{"role": "tool", "tool_call_id": call.id, "content": "dry"} for call in calls]
    messages = [*CHAT["messages"], whole.choices[0].message.model_dump(exclude_none=True), *answers]
    for options in ({"tools": TOOLS, "tool_choice": "none"}, {}):
        [choice] = (await client.chat.completions.create(model="m", messages=messages, **options)).choices
        assert (choice.finish_reason, choice.message.tool_calls) == ("stop", None) and "東京" in choice.message.content
    cut = await client.chat.completions.create(**CHAT, tools=TOOLS, max_tokens=len(script) - 4)
    assert cut.choices[0].finish_reason == "length"


@pytest.mark.parametrize("error", [RuntimeError("a secret prompt"), SystemExit()])
async def test_a_dead_step_loop_fails_its_stream_its_health_and_later_requests(serve, renderer, error):
    client, http = await serve(renderer, ScriptedRunner([100, 101, error]))
    assert (await http.get("/health")).status == 200
    with pytest.raises(openai.APIError, match=f"the engine failed: {type(error).__name__}$"):
        async for chunk in await client.chat.completions.create(**CHAT, stream=True):
            assert chunk.choices[0].finish_reason is None
    assert (await http.get("/health")).status == (await http.post("/v1/chat/completions", json=CHAT)).status == 503
    assert "warmroute_worker_failed 1.0" in await (await http.get("/metrics")).text()


async def test_logits_that_are_not_finite_fail_the_request_and_not_the_worker(serve, renderer):
    client, http = await serve(renderer, ScriptedRunner([100, NO_TOKEN]))
    with pytest.raises(openai.InternalServerError, match="not finite"):
        await client.chat.completions.create(**CHAT)
    assert (await http.get("/health")).status == 200


async def test_a_fallback_shows_in_health_and_metrics(serve, renderer):
    runner = ScriptedRunner([])
    runner.compute = Compute("cuda:0", "bfloat16", "triton", ("the CUDA graphs failed",))
    _, http = await serve(renderer, runner)
    compute = (await (await http.get("/health")).json())["compute"]
    assert (compute["path"], compute["fallbacks"]) == ("triton", ["the CUDA graphs failed"])
    metrics = await (await http.get("/metrics")).text()
    assert 'path="triton"} 1.0' in metrics and "warmroute_worker_self_check_failures 1.0" in metrics


THOUGHT = "The user asks about rain, so I had better look it up before I say anything.\n\nYes."
THOUGHTFUL_CALL = (
    f'<think>\n{THOUGHT}\n</think>\n\n<tool_call>\n{{"name": "weather", "arguments": {{"city": "Oslo"}}}}\n</tool_call>'
)


@pytest.fixture(params=[True, False], ids=["whole", "streamed"])
def whole(request):
    return request.param


@pytest.fixture(scope="module")
def thinking_model(smollm2, tmp_path_factory):
    folder = write_tagged(smollm2, tmp_path_factory.mktemp("model"), ["<think>", "</think>", *SPECIAL[HERMES]])
    renderer = Renderer.load(folder)
    return renderer, ReplyStyle.of(folder, renderer, ScriptedRunner([]))


@pytest.fixture
async def thinker(serve, thinking_model):
    renderer, style = thinking_model
    return await serve(renderer, ScriptedRunner(renderer.tokenizer.encode(THOUGHTFUL_CALL)), style)


def whole_blocks(tokens):
    return (tokens - 1) // 16 * 16  # the last token has no KV


async def test_a_chats_reasoning_comes_apart_and_hits_when_it_returns(thinker, whole):
    client, _ = thinker
    if whole:
        first = await client.chat.completions.create(**CHAT, tools=TOOLS)
    else:
        async with client.chat.completions.stream(
            **CHAT, tools=TOOLS, stream_options={"include_usage": True}
        ) as stream:
            first = await stream.get_final_completion()
    message = first.choices[0].message
    assert (message.reasoning, message.reasoning_content, message.content or None) == (THOUGHT, THOUGHT, None)
    assert 10 < first.usage.completion_tokens_details.reasoning_tokens < first.usage.completion_tokens - 10
    answer = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "dry"}
    messages = [*CHAT["messages"], message.model_dump(exclude_none=True), answer]
    second = await client.chat.completions.create(model="m", messages=messages, tools=TOOLS)
    assert second.usage.prompt_tokens_details.cached_tokens == whole_blocks(first.usage.total_tokens)
    unthinking = await client.chat.completions.create(**CHAT, reasoning_effort="none")
    assert "reasoning" not in unthinking.choices[0].message.model_extra


async def test_a_responses_reasoning_is_an_item_and_hits_when_it_returns(thinker, whole):
    client, _ = thinker
    asked = {"model": "m", "tools": [{"type": "function", **TOOLS[0]["function"]}]}
    if whole:
        first = await client.responses.create(**asked, input="Rain?")
    else:
        async with client.responses.stream(**asked, input="Rain?") as stream:
            deltas = [event.delta async for event in stream if event.type == "response.reasoning_text.delta"]
            first = await stream.get_final_response()
        assert "".join(deltas) == THOUGHT
    thought, call = first.output
    assert (thought.type, thought.content[0].text, call.name) == ("reasoning", THOUGHT, "weather")
    answer = {"type": "function_call_output", "call_id": call.call_id, "output": "dry"}
    second = await client.responses.create(**asked, input=[answer], previous_response_id=first.id)
    assert second.usage.input_tokens_details.cached_tokens == whole_blocks(first.usage.total_tokens)


async def test_a_messages_reasoning_is_a_block_and_hits_when_it_returns(thinker, whole):
    asked = {"model": "m", "max_tokens": 99, "tools": [{"name": "weather", "input_schema": {"type": "object"}}]}
    async with anthropic.AsyncAnthropic(base_url=str(thinker[1].make_url("")), api_key="none") as client:
        if whole:
            first = await client.messages.create(**asked, messages=CHAT["messages"])
        else:
            async with client.messages.stream(**asked, messages=CHAT["messages"]) as stream:
                first = await stream.get_final_message()
        thought, call = first.content
        assert (thought.type, thought.thinking, call.input) == ("thinking", THOUGHT, {"city": "Oslo"})
        answer = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "dry"}]}
        messages = [*CHAT["messages"], {"role": "assistant", "content": first.content}, answer]
        second = await client.messages.create(**asked, messages=messages)
    assert second.usage.cache_read_input_tokens == whole_blocks(first.usage.input_tokens + first.usage.output_tokens)


async def test_generation_config_fills_in_what_a_request_leaves_out(serve, renderer, tmp_path):
    path, runner = tmp_path / "generation_config.json", ScriptedRunner([100] * 20)
    path.write_text('\ufeff{"temperature": 0.6, "top_k": 20, "top_p": null, "max_new_tokens": 5, "do_sample": true}')
    client, _ = await serve(renderer, runner, ReplyStyle(defaults=Defaults.read(tmp_path)))
    for options, expected in [({"temperature": None}, (0.6, 20, 5)), ({"temperature": 0, "max_tokens": 9}, (0, 20, 9))]:
        usage = (await client.chat.completions.create(**CHAT, **options)).usage
        assert (runner.sampling.temperature, runner.sampling.top_k, usage.completion_tokens) == expected
    path.write_text('{"top_p": 7}')
    with pytest.raises(SetupError, match=r"generation_config.json is not valid.*top_p"):
        Defaults.read(tmp_path)
