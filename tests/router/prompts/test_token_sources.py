"""`--tokenizer`: who makes the tokens, when an engine's differ from the router's or the router has none."""

import asyncio
import json
import shutil

import pytest
from aiohttp import web

from router.fleet.pools import RendererSource, load_renderer
from tests.support.fed_stand_in import FedStandIn
from tests.support.stand_in import StandIn, live_router, until
from tests.support.traffic import words
from worker.engines import SGLANG, VLLM
from worker.protocol.feed import Tier
from worker.protocol.hashing import block_hashes, unpack_tokens
from worker.rendering.renderer import Renderer

CHAT, COMPLETIONS, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/messages", "/v1/responses"
QUESTION = {"role": "user", "content": words(1, 100)}


class Engine(FedStandIn):
    """Its tokens are the router's own, and then whatever `alter` makes of them."""

    def __init__(self, renderer, alter=lambda body, tokens: tokens, engine=VLLM):
        super().__init__(engine=engine.name)
        self.alter, self.asked, self.hangs = alter, [], False
        self._render = lambda body: renderer.prompts(CHAT if "messages" in body else COMPLETIONS, body, engine.chat)
        self.app.add_routes([web.post("/tokenize", self._tokenize)])

    def tokens(self, body):
        return self.alter(body, list(unpack_tokens(self._render(body)[0].tokens)))

    def cache(self, body):
        """Returns the tokens that the body would hit."""
        tokens = self.tokens(body)
        self.feed.publish(dict.fromkeys(block_hashes(tokens), Tier.DEVICE), False)
        return (len(tokens) - 1) // 16 * 16

    async def answer(self, request):
        return web.json_response({"choices": []})

    async def _tokenize(self, request):
        self.asked.append(body := await request.json())
        await until(lambda: not self.hangs)
        return web.json_response({"tokens": self.tokens(body)})


def other_template(body, tokens):
    return [7, *tokens] if "messages" in body else tokens


def other_tokenizer(body, tokens):
    return [token + 1 for token in tokens]


async def described(router):
    [worker] = (await router.admin("/workers"))["workers"]
    return worker


async def predicted(router, body, path=CHAT):
    reply = await router.post(body, path)
    assert reply.status == 200, reply.data
    return int(reply.headers["x-warmroute-predicted-tokens"])


async def test_an_engine_that_agrees_is_not_asked_for_each_request(enter, renderer):
    engine = await enter(Engine(renderer))
    router = await enter(live_router([engine], renderer))
    engine.asked.clear()
    for number in range(60):
        await predicted(router, {"messages": [{"role": "user", "content": words(number, 10)}]})
    assert [(await described(router))[key] for key in ("tokenizer", "problems")] == ["local", []]
    assert 0 < len(engine.asked) < 30


@pytest.mark.parametrize(("alter", "named"), [(other_template, "chat template"), (other_tokenizer, "tokenizer")])
async def test_auto_finds_a_difference_before_the_first_request_and_predicts_the_engines_tokens(
    enter, renderer, alter, named
):
    engine = await enter(Engine(renderer, alter))
    chat, completion = {"messages": [QUESTION]}, {"prompt": words(2, 100)}
    hits = [engine.cache(body) for body in (chat, completion)]
    router = await enter(live_router([engine], renderer))
    worker = await described(router)
    assert (worker["tokenizer"], worker["index"]) == ("engine", "exact")
    assert worker["problems"][0].startswith(f"its {named} is not the router's")
    assert await predicted(router, chat) == hits[0]
    assert await predicted(router, chat | {"max_tokens": 5}, MESSAGES) == hits[0]
    assert await predicted(router, {"input": QUESTION["content"]}, RESPONSES) == hits[0]
    assert await predicted(router, completion, COMPLETIONS) == hits[1]
    assert await predicted(router, {"prompt": engine.tokens(completion)}, COMPLETIONS) == hits[1]
    assert await predicted(router, {"prompt": [completion["prompt"]] * 2}, COMPLETIONS) == 2 * hits[1]
    assert f'warmroute_engine_tokenizes{{worker="{engine.id}"}} 1' in await router.admin("/metrics")


@pytest.mark.parametrize(("has_thinking", "tokenizer"), [(True, "local"), (False, "engine")])
async def test_earlier_reasoning_is_rendered_as_the_engines_version_does(enter, smollm2, has_thinking, tokenizer):
    """Only newer releases of transformers give a template `message.thinking`."""
    template = "{% for message in messages %}{{ message.thinking }}{{ message.content }}{% endfor %}"
    ours = Renderer.load(smollm2, template)
    engine = await enter(Engine(ours if has_thinking else Renderer.load(smollm2, template.replace(".thinking", ".no"))))
    body = {"messages": [QUESTION, {"role": "assistant", "content": "Yes.", "reasoning": words(2, 100)}, QUESTION]}
    hit = engine.cache(body)
    router = await enter(live_router([engine], ours))
    assert ((await described(router))["tokenizer"], await predicted(router, body)) == (tokenizer, hit)
    assert (hit > 280) == has_thinking


async def test_each_engine_of_a_pool_is_matched_on_its_own_tokens(enter, renderer):
    engines = [await enter(Engine(renderer, *alter)) for alter in ([], [other_template], [other_tokenizer])]
    body = {"messages": [QUESTION]}
    hits = {engine.id: engine.cache(body) for engine in engines}
    router = await enter(live_router(engines, renderer))
    assert {each["id"]: each["cached_tokens"] for each in (await router.admin("/explain", body))["workers"]} == hits


@pytest.mark.parametrize("reply_agrees_with", ["tokenize", "router"])
async def test_a_difference_that_only_live_requests_show_is_found_unless_the_reply_refutes_it(
    enter, renderer, reply_agrees_with
):
    engine = await enter(Engine(renderer, lambda body, tokens: [7, *tokens] if "walnut" in str(body) else tokens))
    body = {"messages": [{"role": "user", "content": f"walnut {words(1, 100)}"}]}
    prompt_tokens = len(engine.tokens(body)) - (reply_agrees_with == "router")

    async def answer(_):
        return web.json_response({"usage": {"prompt_tokens": prompt_tokens}})

    engine.answer, hit = answer, engine.cache(body)
    router = await enter(live_router([engine], renderer))
    assert await predicted(router, body) == 0
    await until(lambda: "walnut" in str(engine.asked[-1]) and not router.app.sampler._checks)
    worker = await described(router)
    if reply_agrees_with == "router":
        assert (worker["tokenizer"], worker["problems"]) == ("local", [])
    else:
        assert (worker["tokenizer"], await predicted(router, body)) == ("engine", hit)
        assert CHAT in worker["problems"][0] and "walnut" not in worker["problems"][0]


async def test_local_names_the_difference_and_sends_no_clients_prompt(enter, renderer):
    engine = await enter(Engine(renderer, other_template))
    router = await enter(live_router([engine], renderer, tokenizer="local"))
    engine.asked.clear()
    await predicted(router, {"messages": [QUESTION]})
    await predicted(router, {"messages": [QUESTION], "chat_template": "{{ messages }}"})
    worker = await described(router)
    assert (worker["tokenizer"], engine.asked) == ("local", [])
    assert "--tokenizer auto" in worker["problems"][0]


@pytest.mark.parametrize(("has_tokenizer", "mode"), [(False, None), (False, "engine"), (True, "engine")])
async def test_the_engine_is_asked_on_request_and_when_the_router_has_no_tokenizer(
    enter, renderer, has_tokenizer, mode
):
    engine, body = await enter(Engine(renderer)), {"messages": [QUESTION]}
    hit = engine.cache(body)
    router = await enter(live_router([engine], renderer if has_tokenizer else None, tokenizer=mode))
    engine.asked.clear()
    assert [await predicted(router, body | {"temperature": number}) for number in range(3)] == [hit] * 3
    assert engine.asked == [body]
    assert [(await described(router))[key] for key in ("tokenizer", "index", "problems")] == ["engine", "exact", []]


async def test_an_answer_is_remembered_only_under_its_own_salt(enter, renderer):
    engine = await enter(Engine(renderer))
    router = await enter(live_router([engine], None))
    engine.asked.clear()
    for salt in ("a", "b", "a"):
        await predicted(router, {"messages": [QUESTION], "cache_salt": salt})
    assert len(engine.asked) == 2


async def test_a_slow_engine_costs_a_conversation_only_its_newest_turn_and_is_waited_for_again_later(enter, renderer):
    engine, messages = await enter(Engine(renderer)), [QUESTION]
    hit = engine.cache({"messages": messages})
    router = await enter(live_router([engine], None, tokenize_budget_s=0.3))
    await predicted(router, {"messages": messages})
    engine.hangs = True
    for number in range(3):
        later = [{"role": "assistant", "content": words(number, 50)}, QUESTION]
        assert hit <= await predicted(router, {"messages": messages + later}) <= hit + 16
    misses = router.app.preprocessor._tokenizer.misses
    assert (misses.total(), (await router.admin("/stats"))["unrendered_requests"]) == (2, {})
    engine.hangs = False
    await predicted(router, {"messages": [{"role": "user", "content": "Hi"}]})
    await until(lambda: not misses)


async def test_a_tokenize_that_fails_is_named_once_and_its_words_stay_out_of_the_log(enter, renderer, caplog):
    def fail(body, tokens):
        if "secret" in str(body):
            raise web.HTTPInternalServerError(text=json.dumps({"error": {"message": str(body)}}))
        return tokens

    router = await enter(live_router([await enter(Engine(renderer, fail))], None))
    for number in range(4):
        assert await predicted(router, {"prompt": f"secret {number}"}, COMPLETIONS) == 0
    assert (caplog.text.count("it answers 500"), "secret" in caplog.text) == (1, False)
    assert (await router.admin("/stats"))["unrendered_requests"] == {COMPLETIONS: 4}


async def test_a_coding_client_whose_billing_line_changes_keeps_its_worker(enter, renderer):
    """With deferred tools, both where the router renders the turn and where only its text can be matched."""
    workers = [await enter(StandIn(owner="vllm")) for _ in range(4)]
    tools = [{"name": f"tool{n}", "input_schema": {"type": "object"}, "defer_loading": n > 0} for n in range(6)]
    for more_tools in ([], [{"type": "tool_search_tool_regex_20251119", "name": "search"}]):
        router, messages, homes = await enter(live_router(workers, renderer)), [], set()
        for turn in range(8):
            messages.append({"role": "user", "content": words(turn, 200)})
            system = [f"x-anthropic-billing-header: cch={turn}", words("rules", 200)]
            body = {"system": [{"type": "text", "text": text} for text in system], "messages": messages}
            reply = await router.post(body | {"tools": tools + more_tools}, MESSAGES)
            assert turn == 0 or int(reply.headers["x-warmroute-predicted-tokens"]) >= 200 * turn
            homes.add(reply.headers["x-warmroute-worker"])
            messages.append({"role": "assistant", "content": "Done."})
        assert len(homes) == 1


@pytest.mark.parametrize("engine_kind", [VLLM, SGLANG], ids=lambda each: each.name)
async def test_tokenize_gets_every_field_that_can_change_the_prompt_where_the_engine_reads_it(
    enter, renderer, engine_kind
):
    engine = await enter(Engine(renderer, engine=engine_kind))
    router = await enter(live_router([engine], None))
    answer = {"role": "assistant", "content": "Rain.", "reasoning_content": "Hm."}
    fields = {"reasoning_effort": "low", "documents": [{"text": "a"}], "response_format": {"type": "json_object"}}
    fields |= {"thinking": {"type": "enabled"}, "reasoning": {"effort": "low"}, "a_later_field": 1}
    await predicted(router, {"messages": [QUESTION, answer], "stream": True, "add_generation_prompt": False} | fields)
    asked = engine.asked[-1]
    assert fields.items() <= asked.items() and "stream" not in asked
    if engine_kind is VLLM:
        kwargs = {"reasoning_effort": "low", "documents": [{"text": "a"}], "enable_thinking": True}
        assert (asked["chat_template_kwargs"], asked["messages"][1]["reasoning"]) == (kwargs, "Hm.")
    assert ("add_generation_prompt" in asked) == (engine_kind is VLLM)


@pytest.mark.parametrize("reply", [b'{"tokens":[]}', b"<html>", b'{"tokens":[{"id":1}]}'])
@pytest.mark.parametrize("mode", ["auto", "engine"])
async def test_a_server_whose_tokenize_gives_no_ids_is_matched_approximately(enter, renderer, caplog, reply, mode):
    server, calls = StandIn(), []

    async def tokenize(request):
        calls.append(await request.json())
        return web.Response(body=reply)

    server.app.add_routes([web.post("/tokenize", tokenize)])
    router = await enter(live_router([await enter(server)], renderer, tokenizer=mode))
    assert [await predicted(router, {"messages": [QUESTION]}) > 100 for _ in range(2)] == [False, True]
    worker = await described(router)
    assert (worker["tokenizer"], worker["index"], len(calls)) == ("local", "approximate", 1)
    assert "its /tokenize gives no token ids" in caplog.text


@pytest.mark.parametrize(
    "body",
    [
        {"messages": 1},
        {"messages": []},
        {"messages": [1]},
        {},
        {"prompt": [[]]},
        {"prompt": [-1]},
        {"prompt": [1, "a"]},
        {"input": [1]},
    ],
)
async def test_a_malformed_body_is_left_to_the_engine_to_judge(enter, renderer, body):
    router = await enter(live_router([await enter(Engine(renderer))], None))
    replies = await asyncio.gather(*(router.post(body, path) for path in (CHAT, COMPLETIONS, MESSAGES, RESPONSES)))
    assert [json.loads(reply.data) for reply in replies] == [{"choices": []}] * 4


@pytest.mark.parametrize("lacks", ["tokenizer.json", "a Jinja template that the engine uses"])
async def test_a_model_that_only_its_engine_renders_needs_no_setting(enter, renderer, smollm2, tmp_path, lacks):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm2 / name, tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gpt_oss"}')
    if lacks == "tokenizer.json":
        (tmp_path / "config.json").write_text('{"model_type": "kimi_k2"}')
        (tmp_path / "tokenizer.json").rename(tmp_path / "tiktoken.model")
    engine, body = await enter(Engine(renderer, other_template)), {"messages": [QUESTION]}
    hit = engine.cache(body)
    router = await enter(live_router([engine], load_renderer(RendererSource(str(tmp_path), None, None))))
    assert await predicted(router, body) == hit
    assert [(await described(router))[key] for key in ("tokenizer", "index", "problems")] == ["engine", "exact", []]
