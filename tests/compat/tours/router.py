"""A router with a fleet file and Redis: both of its ports, through traffic, pins, a rollout and a drain."""

from tests.compat import engines, released_docs
from tests.compat.engines import CHAT, add_engine, caught_up, prompt, rollout_reaches, write_fleet
from tests.compat.transcript import EXACT_FIELDS, Transcript
from tests.support.processes import Redis, wait_for

PROBES = ("GET /liveness", "GET /readiness", "GET /health")
TRACE_HEADERS = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01", "tracestate": "a=b"}


def tour(start, version, model, folder):
    redis = start(Redis())
    blue = add_engine(start, version, redis, "blue", model, capacity_tokens=512)
    green = add_engine(start, version, redis, "green", model)
    file = write_fleet(folder / "fleet.yaml", redis, engines.model(model, "blue", aliases=["alias"]))
    router = start(version.router(variables={"WARMROUTE_CONFIG": file}))
    blue.ready()
    green.ready()
    caught_up(router.ready(), blue)

    transcript = Transcript()
    user = transcript.client("inference", router.url)
    admin = transcript.client("admin", router.admin_url)
    for route in PROBES:
        user.call(route, exact={"status"})
        admin.call(route, exact={"status"})
    _inference(transcript, user, router, blue)
    _explanations(user, admin, router, blue)
    _sessions(user, admin)
    _misses(admin, router, blue)
    _pins(admin, router)
    _rollout(admin, router, model)
    _drain(user, admin)
    return transcript


def _inference(transcript, user, router, sidecar):
    def send(route, body, **options):
        user.call(route, {"model": "m"} | body, **options)
        caught_up(router, sidecar)

    user.call("GET /v1/models", exact={"id", "object"})
    send("POST /v1/completions", {"prompt": prompt(1)}, headers=TRACE_HEADERS | {"x-request-id": "first"})
    forwarded = {name: sidecar.engine.headers.get(name) for name in (*TRACE_HEADERS, "x-request-id")}
    transcript.note("toward the engine", [f"{name}: {value}" for name, value in forwarded.items()])
    send("POST /v1/completions", {"prompt": prompt(1)}, case="a hit")
    send("POST /v1/completions", {"prompt": prompt(1), "model": "alias"}, case="an alias", exact={"model"})
    for priority in ("interactive", "standard", "batch", "unknown"):
        send("POST /v1/completions", {"prompt": prompt(1)}, case=priority, headers={"x-warmroute-priority": priority})
    send("POST /v1/chat/completions", CHAT | {"stream": True, "stream_options": {"include_usage": True}})
    send("POST /v1/messages", CHAT | {"max_tokens": 1})
    send("POST /v1/responses", {"input": CHAT["messages"]})
    send("POST /v1/responses", {"input": "And then?", "previous_response_id": "resp_1"}, case="not rendered")
    send("POST /v1/embeddings", {"input": "rivers"})
    for route in ("POST /v1/chat/completions", "POST /v1/messages"):
        send(route, CHAT | {"model": "unknown"}, case="an unknown model")
        user.call(route, b"{", case="not JSON")
    user.call("POST /v1/load_lora_adapter", {})


def _explanations(user, admin, router, sidecar):
    body = {"model": "m", "prompt": prompt(1) + prompt(2)}
    exact = EXACT_FIELDS | {"chosen", "reason", "missed_tokens"}
    admin.call("POST /explain", body, exact=exact)
    admin.call("POST /explain?worker=blue&path=/v1/completions", body, exact=exact)
    reply = user.call("POST /v1/completions", body, case="to explain")
    router.record(reply)
    admin.call("GET /requests/{id}", exact=exact, id=reply.headers["x-request-id"])
    admin.call("GET /requests/{id}", case="unknown", id="unknown")
    caught_up(router, sidecar)
    admin.call("GET /workers", exact=EXACT_FIELDS | {"id", "model", "pool", "feed", "cached_blocks"})


def _sessions(user, admin):
    sources = released_docs.session_sources()
    ways = {name: ({name: f"by-{name}"}, {}) for name in sources["header"]}
    ways |= {name: ({}, {name: f"by-{name}"}) for name in sources["body"]}
    ways |= {name: ({"Cookie": f"{name}=by-cookie"}, {}) for name in sources["cookie"]}
    for name, (headers, fields) in ways.items():
        for turn in ("first", "second"):
            body = {"model": "m", "prompt": prompt(name + turn, 8)} | fields
            user.call("POST /v1/completions", body, case=f"the {turn} turn by {name}", headers=headers)
    admin.call("GET /stats", case="with sessions", exact={"sessions", "routers", "redis"})


def _misses(admin, router, sidecar):
    """Unstable prefixes and thrash, which each add fields to the reports."""
    for seed in range(4):
        router.record(router.complete(prompt("start", 20) + prompt(seed, 4) + prompt("end", 100), model="m"))
    for seed in [100, 101, 102] * 3:
        router.record(
            router.complete(prompt(seed, 256), model="m", stream=True, stream_options={"include_usage": True})
        )
        caught_up(router, sidecar)

    def is_complete():
        status = router.get("/status")
        return status["cache_estimate"] and any(point["ttft_p50_s"] for point in status["history"])

    wait_for(is_complete)
    admin.call("GET /stats", case="thrashing", exact={"thrashing", "position"})
    admin.call("GET /status", case="thrashing", exact={"kind", "level"})
    admin.call("GET /")


def _pins(admin, router):
    admin.call("POST /pins", {"name": "rivers", "model": "m", "replicas": 1, "ttl_s": 600} | CHAT)
    admin.call("POST /pins", {"name": "rivers"}, case="no prefix")
    wait_for(lambda: router.get("/pins")["pins"][0]["residency"])
    admin.call("GET /pins")
    admin.call("GET /status", case="with a pin", exact=())
    admin.metrics()
    admin.call("DELETE /pins/{name}", name="rivers")
    admin.call("DELETE /pins/{name}", case="again", name="rivers")


def _rollout(admin, router, model):
    revision = {"models": [engines.model(model, "green", min_samples=1000)]}
    admin.call("GET /rollout", case="at rest")
    admin.call("POST /rollout/rollback", case="nothing to undo")
    admin.call("POST /rollout/plan", revision)
    admin.call("POST /rollout", {"models": []}, case="no models")
    admin.call("POST /rollout", revision)
    admin.call("POST /rollout", {"models": [engines.model(model, "red")]}, case="during another")
    rollout_reaches(router, percent=100)
    router.record(router.complete(prompt(200), model="m"))
    wait_for(lambda: router.get("/rollout")["gates"]["error_rate"]["value"] is not None)
    admin.call("GET /rollout", case="running", exact=EXACT_FIELDS | {"target", "step", "percent", "limit"})
    admin.call("POST /rollout/rollback")


def _drain(user, admin):
    admin.call("POST /drain", {"worker": "blue"})
    admin.call("GET /rollout", case="drained")
    admin.call("POST /undrain", {"worker": "blue"})
    user.call("POST /v1/completions", {"model": "m", "prompt": prompt(300)}, case="undrained")
