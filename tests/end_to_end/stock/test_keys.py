"""The router and a stock engine name the same blocks, whatever the request's form and the engine's layout."""

from tests.support.kv_events import Dialect, chain_digests
from tests.support.processes import http, wait_for
from tests.support.traffic import tokens, words
from tests.support.zmq_engine import ZmqEngine

CHAT = "/v1/chat/completions"
PROMPT = tokens(1, 1000)


class TemplatedEngine(ZmqEngine):
    """Writes out by hand what the shared router's template gives."""

    def tokenize(self, body):
        if "prompt" in body:
            return super().tokenize(body)
        text = "<|im_start|>" + "".join(f"Tool: {tool['function']['name']}. " for tool in body.get("tools", ()))
        text += "".join(f"Mood: {mood}. " for mood in body.get("chat_template_kwargs", {}).values())
        for message in body.get("messages") or [{"role": "user", "content": body["input"]}]:
            content, joint = message["content"], " " if self.dialect.engine == "sglang" else "\n"
            content = content if isinstance(content, str) else joint.join(part["text"] for part in content)
            text += f"{message['role']}: {content}<|im_end|>"
        return super().tokenize({"prompt": text})

    async def _handle(self, request):
        if request.path == "/v1/responses":
            return self._generate(request, await request.json())
        return await super()._handle(request)


class SilentEngine(ZmqEngine):
    def publish(self, events, rank=0):
        pass


def test_every_form_of_request_goes_to_the_warm_engine_for_its_match(fleet, smollm2, monkeypatch):
    engines = []
    for seed, dialect in enumerate(("vllm", "sglang"), 2):
        monkeypatch.setenv("PYTHONHASHSEED", str(seed))
        engines.append(fleet.add(dialect, kind=TemplatedEngine, model=smollm2, block_size=64))
    fleet.ready()
    for engine in engines:
        texts = (words((engine.id, number), 200) for number in range(99))

        def chat(content=None):
            return {"messages": [{"role": "user", "content": content or next(texts)}]}  # noqa: B023

        requests = [
            (CHAT, chat()),
            (CHAT, chat() | {"tools": [{"type": "function", "function": {"name": "find"}}]}),
            (CHAT, chat() | {"chat_template_kwargs": {"mood": "calm"}}),
            (CHAT, chat([{"type": "text", "text": words(engine.id, 40)}, {"type": "text", "text": next(texts)}])),
            (CHAT, chat() | {"cache_salt": "tenant"}),
            ("/v1/responses", {"input": next(texts)}),
            ("/v1/completions", {"prompt": next(texts)}),
            ("/v1/completions", {"prompt": tokens(engine.id, 200)}),
        ]
        for path, body in requests:
            http.post(engine.url + path, json=body)
        fleet.caught_up()
        for path, body in requests:
            whole_tokens = (len(engine.tokenize(body)) - 1) // 64 * 64
            assert fleet.post(path, body) == (engine.id, "cache_match", whole_tokens, whole_tokens), body
            explained = http.post(
                f"{fleet.router.admin_url}/explain?worker={engine.id}", json=body | {"model": fleet.model}
            )
            assert explained.json()["token_ids"] == engine.tokenize(body)


def test_each_engine_is_matched_at_its_own_block_size_and_none_is_guessed(fleet):
    small, large = fleet.add(block_size=16), fleet.add(block_size=768)
    unsized = fleet.add(kind=SilentEngine, missing=["/metrics"])
    fleet.ready()
    assert [engine.complete(PROMPT) + engine.complete(PROMPT) for engine in (small, large, unsized)] == [992, 768, 992]
    fleet.caught_up()
    assert fleet.held(PROMPT) == {small.id: 992, large.id: 768, unsized.id: 0}
    wait_for(lambda: "block size is unknown" in str(fleet.seen(unsized)[0]["problems"]))
    [seen] = fleet.seen(unsized)
    assert (seen["index"], seen["block_size"]) == ("approximate", None)
    assert unsized.id in {fleet.send(tokens(("new", number), 100))[0] for number in range(12)}


def test_mixed_spellings_index_alike_and_a_corrupt_frame_is_fetched_again(fleet):
    engine = fleet.add()
    fleet.ready()
    digests, publisher = chain_digests(PROMPT, 16), engine.publishers[0]

    def stored(dialect, block, **more):
        parent = digests[block - 1] if block else None
        return [Dialect(dialect).stored([digests[block]], parent, PROMPT[16 * block : 16 * block + 16], 16, **more)]

    for block, dialect in enumerate(("vllm-arrays", "vllm-bytes", "vllm")):
        engine.publish(stored(dialect, block, added_later=1))
    fleet.caught_up()
    publisher.lose = 1
    engine.publish(stored("vllm", 3))
    publisher.send([b"kv", (3).to_bytes(8), b"\xc1"])
    wait_for(lambda: fleet.sidecars[engine].metric("corrupt_batches_total") == 1)
    fleet.caught_up()
    assert fleet.held(PROMPT) == {engine.id: 64}
    wait_for(lambda: fleet.seen(engine)[0]["index"] == "exact")


def test_an_unknown_format_is_matched_approximately_and_loudly(fleet):
    engine = fleet.add(kind=SilentEngine)
    fleet.ready()
    engine.publishers[0].publish(b'{"events": []}')
    wait_for(lambda: fleet.seen(engine)[0]["index"] == "approximate")
    assert "unknown format" in fleet.seen(engine)[0]["problems"][0] and "unknown format" in fleet.router.log
    assert [fleet.send(PROMPT)[1:] for _ in range(2)] == [("cold", 0, 0), ("approximate_match", 992, 992)]


def test_an_adapter_has_its_own_blocks_until_it_is_reloaded(fleet):
    x, y = f"{fleet.model}-x", f"{fleet.model}-y"
    base, tuned = fleet.add(), fleet.add(adapters={x: "/weights/1", y: "/weights/y"})
    fleet.ready()
    base.complete(PROMPT)
    tuned.complete(PROMPT, model=x)
    fleet.caught_up()
    assert fleet.held(PROMPT) == {base.id: 992, tuned.id: 0}
    assert fleet.send(PROMPT) == (base.id, "cache_match", 992, 992)
    assert fleet.send(PROMPT, model=x) == (tuned.id, "cache_match", 992, 992)
    assert fleet.held(PROMPT, model=y) == {tuned.id: 0}
    assert fleet.send(PROMPT, model=y) == (tuned.id, "cold", 0, 0)

    tuned.adapters[x] = "/weights/2"
    wait_for(lambda: fleet.held(PROMPT, model=x) == {tuned.id: 0})
    assert fleet.send(PROMPT, model=x) == (tuned.id, "cold", 0, 0)
    fleet.caught_up()
    assert [fleet.send(PROMPT, model=name)[1:] for name in (x, y)] == [("cache_match", 992, 992)] * 2


def test_the_warm_rank_is_chosen_by_header_and_outlives_anothers_reset(fleet):
    engine = fleet.add(ranks=2)
    fleet.ready()
    engine.complete(PROMPT, rank=1)
    engine.complete(PROMPT[:100], rank=0)
    fleet.caught_up()
    assert fleet.held(PROMPT) == {f"{engine.id}/0": 96, f"{engine.id}/1": 992}
    engine.reset(rank=0)
    fleet.caught_up()
    assert fleet.held(PROMPT) == {f"{engine.id}/0": 0, f"{engine.id}/1": 992}
    assert [fleet.send(PROMPT) for _ in range(2)] == [(f"{engine.id}/1", "cache_match", 992, 992)] * 2


def test_the_device_beats_the_host_and_a_sliding_window_is_no_hit(fleet):
    on_device, on_host, windowed = (fleet.add() for _ in range(3))
    fleet.ready()
    dialect, digests = on_host.dialect, chain_digests(PROMPT, 16)
    blocks = digests, None, PROMPT[:992], 16
    on_device.publish([dialect.stored(*blocks)])
    on_host.publish([dialect.stored(*blocks), dialect.stored(*blocks, medium="CPU")])
    on_host.publish([dialect.removed(digests)])
    windowed.publish([dialect.stored(*blocks, group_idx=1, kv_cache_spec_kind="sliding_window")])
    fleet.caught_up()
    explained = fleet.explain(PROMPT)
    held = {worker["id"]: (worker["cached_tokens"], worker["host_tokens"]) for worker in explained["workers"]}
    assert held == {on_device.id: (992, 0), on_host.id: (992, 992), windowed.id: (0, 0)}
    assert (explained["chosen"], explained["reason"]) == (on_device.id, "cache_match")
    on_device.reset()
    fleet.caught_up()
    assert fleet.explain(PROMPT)["chosen"] == on_host.id
