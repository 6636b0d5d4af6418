"""A worker's routes, request fields and metrics, with its secrets and its pin file given by variables."""

from tests.compat import released_docs
from tests.compat.engines import CHAT, prompt
from tests.compat.transcript import EXACT_FIELDS, Transcript
from tests.support.processes import Redis, wait_for

KEY, TOKEN = "worker-key", "worker-token"
TOOL = {"type": "function", "function": {"name": "find", "parameters": {"type": "object", "properties": {}}}}
GREEDY = {"model": "m", "max_tokens": 3, "temperature": 0}
# Each is added to a greedy chat. The weights are random, so a field shows in the tokens or in the reply's form.
REQUEST_FIELDS = [
    {"logit_bias": {"5000": 100}},
    {"repetition_penalty": 1.5, "frequency_penalty": 0.5, "presence_penalty": 0.5},
    {"temperature": 1, "top_k": 1, "top_p": 0.9, "min_p": 0.1, "seed": 7},
    {"n": 2},
    {"logprobs": True, "top_logprobs": 2},
    {"max_tokens": None, "max_completion_tokens": 2},
    {"stop": ["e", "a"], "max_tokens": 20},
    {"stop_token_ids": [5000], "logit_bias": {"5000": 100}},
    {"ignore_eos": True, "skip_special_tokens": False, "logit_bias": {"2": 100}},
    {"stream": True, "stream_options": {"include_usage": True}, "return_cached_tokens_details": True},
    {"tools": [TOOL], "chat_template_kwargs": {"unused": 1}, "add_special_tokens": True},
    {"add_generation_prompt": False, "continue_final_message": True},
    {"cache_salt": "salt", "return_block_hashes": True},
    {"return_cached_tokens_details": True},
    {"pin_prefix": True, "pin_ttl_s": 600},
    {"best_of": 2},
    {"model": "unknown"},
]


def tour(start, version, model):
    redis = start(Redis())
    variables = {
        "WARMROUTE_ID": "own",
        "WARMROUTE_API_KEY": KEY,
        "WARMROUTE_ADMIN_TOKEN": TOKEN,
        "WARMROUTE_REDIS_URL": redis.url,
        "WARMROUTE_PIN_FILE": released_docs.RELEASE_FILES / "config/pins.yaml",
    }
    flags = "--cache-tokens", 512, "--host-cache-tokens", 256, "--eviction", "lru"
    worker = start(version.worker(model, *flags, variables=variables)).ready()
    wait_for(lambda: worker.get("/health")["redis"] == "ok")

    transcript = Transcript()
    stranger = transcript.client("worker", worker.url)
    user = transcript.client("worker", worker.url, {"Authorization": f"Bearer {KEY}"})
    admin = transcript.client("worker", worker.url, {"Authorization": f"Bearer {TOKEN}"})
    admin.call("GET /cache/pins", case="of the released pin file", exact=EXACT_FIELDS | {"name"})
    _access(stranger)
    _inference(user)
    _cache(user, admin)
    _pins(admin)
    stranger.call("GET /health")
    stranger.metrics()
    return transcript


def _access(stranger):
    stranger.call("GET /v1/models", case="no key")
    stranger.call("GET /v1/models", case="x-api-key", headers={"x-api-key": KEY})
    stranger.call("GET /cache/stats", case="no token")


def _inference(user):
    user.call("GET /v1/models", exact={"id", "object"})
    user.call("POST /tokenize", CHAT)
    user.call("POST /v1/chat/completions", GREEDY | CHAT)
    for fields in REQUEST_FIELDS:
        user.call("POST /v1/chat/completions", GREEDY | CHAT | fields, case=", ".join(fields))
    completions = {
        "text": {"prompt": "Name three rivers."},
        "a batch": {"prompt": [prompt(1, 8), prompt(2, 8)], "logprobs": 1},
        "a stream": {"prompt": prompt(3), "stream": True},
        "the default length": {"prompt": prompt(4, 8), "max_tokens": None},
        "too long": {"prompt": prompt(5, 1000)},
    }
    for case, fields in completions.items():
        user.call("POST /v1/completions", GREEDY | fields, case=case)
    user.call("POST /v1/completions", b"{", case="not JSON")


def _cache(user, admin):
    def complete(seed, case):
        body = GREEDY | {"prompt": prompt(seed)}
        return user.call("POST /v1/completions", body, case=case, headers={"x-request-id": f"request-{seed}"})

    admin.call("POST /reset_prefix_cache")
    for seed in range(10, 17):
        complete(seed, "filling the cache")
    complete(10, "from the host tier")
    admin.call("POST /cache/lookup", {"prompt": prompt(10)})
    admin.call("GET /cache/requests/{id}", id="request-10")
    admin.call("GET /cache/requests/{id}", case="unknown", id="unknown")
    admin.call("GET /cache/blocks", exact=EXACT_FIELDS | {"hash", "tier"})
    first_page = admin.call("GET /cache/blocks?limit=2", exact=())
    admin.call("GET /cache/blocks?cursor={cursor}", exact=(), cursor=first_page.json().get("next"))
    admin.call("GET /cache/stats")
    admin.feed("GET /cache/events", "change", meanwhile=lambda: complete(20, "while the feed is read"))


def _pins(admin):
    admin.call("POST /cache/pins", {"name": "rivers", "ttl_s": 600, "cache_salt": "s"} | CHAT)
    admin.call("POST /cache/pins", {"name": "large", "prompt": prompt(30, 400)}, case="over budget")
    admin.call("GET /cache/pins", exact=EXACT_FIELDS | {"name"})
    admin.call("DELETE /cache/pins/{name}", name="rivers")
    admin.call("DELETE /cache/pins/{name}", case="again", name="rivers")
