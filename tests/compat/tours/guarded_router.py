"""A router with keys, limits and every report turned on, configured by variables alone."""

import json

from tests.compat.engines import WatchedEngine, prompt
from tests.compat.facts import shape_facts
from tests.compat.transcript import Transcript
from tests.support.processes import http, wait_for

TOKEN = "admin-token"


def tour(start, version, model, folder):
    engine = start(WatchedEngine(ranks=2, model=model))
    sidecar = start(version.sidecar(engine, "--id", "stock", "--admin-token", "sidecar-token"))
    variables = {
        "WARMROUTE_WORKER_URLS": engine.url,
        "WARMROUTE_FEED_PORT": sidecar.port,
        "WARMROUTE_MODEL": model,
        "WARMROUTE_WORKER_ADMIN_TOKEN": "sidecar-token",
        "WARMROUTE_WORKER_API_KEY": "engine-key",
        "WARMROUTE_ADMIN_TOKEN": TOKEN,
        "WARMROUTE_API_KEYS": "search:key-1,key-2",
        "WARMROUTE_ISOLATE_TENANTS": "true",
        "WARMROUTE_SESSION_SOURCES": "header:x-user,cookie:sid",
        "WARMROUTE_SESSION_COOKIE": "yes",
        "WARMROUTE_STREAM_USAGE": "1",
        "WARMROUTE_OBSERVE": "on",
        "WARMROUTE_RECORD_TRACE": folder / "trace.jsonl",
        "WARMROUTE_MAX_BODY_BYTES": "4_096",
        "WARMROUTE_LOG_FORMAT": "json",
        "WARMROUTE_LOG_LEVEL": "debug",
        "WARMROUTE_ADMIN_PORT": "nonsense, but the flag wins",
    }
    router = start(version.router(variables=variables))
    sidecar.ready()
    authorized = {"Authorization": f"Bearer {TOKEN}"}
    wait_for(lambda: _indexes(router, authorized) == ["exact", "exact"])

    transcript = Transcript()
    user = transcript.client("inference", router.url, {"X-data-parallel-rank": "1"})
    _inference(transcript, user, engine)
    _admin(transcript, router, authorized)
    _log(transcript, router)

    engine.stop()
    wait_for(lambda: router.post("/v1/completions", {"prompt": "a"}, headers={"x-api-key": "key-1"}).status_code == 503)
    user.call("POST /v1/completions", {"prompt": prompt(1)}, case="no worker", headers={"x-api-key": "key-1"})
    user.call("GET /readiness", case="no worker")
    router.process.terminate()
    transcript.note("warmroute router", [f"exits with {router.process.wait()} on SIGTERM"])
    return transcript


def _indexes(router, headers):
    workers = http.get(f"{router.admin_url}/workers", headers=headers).json()["workers"]
    return [worker["index"] for worker in workers if worker["state"] == "ready"]


def _inference(transcript, user, engine):
    def complete(case, key="key-1", headers=None, **fields):
        sent = {"Authorization": f"Bearer {key}"} | (headers or {})
        return user.call("POST /v1/completions", {"prompt": prompt(case)} | fields, case=case, headers=sent)

    complete("a wrong key", "wrong")
    complete("too large", prompt=prompt(1, 2000))
    complete("a pin without the right", pin_prefix=True)
    cookie = complete("a new session").headers.get("set-cookie", "")
    transcript.note("the session cookie", [f"is named {cookie.partition('=')[0]}"])
    complete("its cookie", headers={"Cookie": cookie.partition(";")[0]})
    for turn in ("first", "second"):
        complete(f"the {turn} turn by x-user", headers={"x-user": "ada"})

    for key in ("key-1", "key-2"):
        complete(f"a stream with {key}", key, stream=True)
        _, body, _ = engine.received[-1]
        forwarded = {name: engine.headers.get(name) for name in ("authorization", "x-data-parallel-rank")}
        forwarded |= {name: body.get(name) for name in ("cache_salt", "stream_options")}
        transcript.note(f"toward the engine, with {key}", [f"{name}: {value}" for name, value in forwarded.items()])


def _admin(transcript, router, authorized):
    stranger = transcript.client("admin", router.admin_url)
    stranger.call("GET /", case="no token")
    stranger.call("GET /workers", case="no token")
    stranger.metrics("observing")
    admin = transcript.client("admin", router.admin_url, authorized)
    admin.call("GET /workers", case="ranks", exact={"id", "rank", "feed"})
    admin.call("GET /stats", case="observing", exact={"redis"})
    admin.call("POST /rollout/rollback", case="no fleet file")


def _log(transcript, router):
    requests = [line for line in map(json.loads, router.log.splitlines()) if line.get("status") == 200]
    transcript.note("the JSON log of a request", shape_facts(requests, exact={"level", "tenant"}))
