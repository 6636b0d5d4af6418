"""Tenants are apart unless the operator says otherwise."""

import json

import pytest

from tests.promises.calls import BODY, KEYS, A, B, admin, cached_tokens, key, restart, serving
from tests.support.processes import Router, Worker, http, wait_for
from tests.support.storing_engine import StoringEngine
from tests.support.traffic import words

PLACEMENT = ("x-warmroute-worker", "x-warmroute-reason", "x-warmroute-predicted-tokens")
MESSAGE = {"model": "m", "max_tokens": 1, "messages": [{"role": "user", "content": words(2, 200)}]}


def make(router, headers, path="/v1/responses", **fields):
    reply = router.post(path, {"model": "m", "input": "mine"} | fields, headers=headers)
    assert reply.status_code == 200, reply.text
    return json.loads(reply.text.splitlines()[0][5:])["response"]["id"] if fields.get("stream") else reply.json()["id"]


def uses(router, headers, response_id):
    """The status of each way to use a stored response, its deletion last."""
    url, continuing = f"{router.url}/v1/responses", {"model": "m", "input": "on", "previous_response_id": response_id}
    replies = [
        http.get(f"{url}/{response_id}", headers=headers),
        http.get(f"{url}/{response_id}/input_items", headers=headers),
        http.post(f"{url}/{response_id}/cancel", headers=headers),
        http.post(url, json=continuing, headers=headers),
        http.post(f"{url}/", json=continuing, headers=headers, follow_redirects=True),
        http.post(f"{url}/input_tokens", json=continuing, headers=headers),
        http.delete(f"{url}/{response_id}", headers=headers),
    ]
    return {reply.status_code for reply in replies}


@pytest.mark.parametrize(
    "flags", [KEYS, (*KEYS, "--no-isolate-tenants"), ("--api-keys", "key-of-a", "key-of-b")], ids=" ".join
)
def test_what_a_tenant_stores_is_its_alone(start, engine, other_engine, flags):
    router = start(Router("--worker-urls", engine.url, other_engine.url, *flags)).ready(2)
    for response_id in (make(router, A), make(router, A, stream=True)):
        assert (uses(router, B, response_id), uses(router, A, response_id)) == ({404}, {200})
    video = f"{router.url}/v1/videos/{make(router, A, '/v1/videos')}/content"
    assert [http.get(video, headers=each).status_code for each in (B, A, A, A)] == [404, 200, 200, 200]
    assert http.get(f"{router.url}/v1/videos", headers=B).status_code == 403


def test_it_stays_its_own_after_an_idle_time_and_a_restart(start, engine, other_engine):
    flags = "--worker-urls", engine.url, other_engine.url, *KEYS, "--session-idle-s", 0.05
    router = start(Router(*flags)).ready(2)
    made = [make(router, A) for _ in range(4)]
    assert engine.stored and other_engine.stored
    assert (uses(router, B, made[0]), uses(router, A, made[0])) == ({404}, {200})
    restart(router).ready(2)
    assert [(uses(router, B, each), uses(router, A, each)) for each in made[1:3]] == [({404}, {200})] * 2


def test_every_replica_knows_whose_it_is_and_names_its_worker_alike(start, engine, redis):
    flags = "--worker-urls", engine.url, *KEYS, "--session-idle-s", 0.05, "--redis-url", redis.url
    first, second = start(Router(*flags)), start(Router(*flags))
    response_id = make(first.ready(), A)
    assert (uses(second.ready(), B, response_id), uses(second, A, response_id)) == ({404}, {200})
    wait_for(lambda: first.workers()[engine.id]["alias"] == second.workers()[engine.id]["alias"])
    assert response_id.encode() not in b"".join(redis.client.dump(name) or b"" for name in redis.client.scan_iter())
    redis.kill()
    assert http.get(f"{second.url}/v1/responses/unknown", headers=A).status_code == 503


def test_an_id_that_a_client_chooses_reaches_no_one_elses(start, engine):
    router = start(Router("--worker-urls", engine.url, *KEYS)).ready()
    response_id = make(router, A)
    image = {"type": "image_url", "image_url": None, "uuid": "a-photo"}
    for path, fields, name in [
        ("/v1/responses", {"input": "theirs", "request_id": response_id}, "request_id"),
        ("/v1/videos", {"request_id": response_id}, "request_id"),
        ("/v1/completions", {"prompt": "x", "session_params": {"id": "1"}}, "session_params"),
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": [image]}]}, "uuid"),
    ]:
        reply = router.post(path, fields, headers=B)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, name)
    router.post("/v1/completions", {"model": "/v1/responses", "prompt": "x"}, headers=B | {"x-session-id": response_id})
    assert uses(router, B, response_id) == {404} and engine.stored[response_id]["input"] == "mine"
    for headers in (A, B):
        router.post("/v1/completions", BODY | {"rid": "job-1"}, headers=headers)
    assert len({fields["rid"] for _, _, fields in engine.received[-2:]}) == 2


def test_a_guess_at_anothers_prompt_gets_no_answer_and_pins_are_hit(start, tiny_model):
    worker = start(Worker(tiny_model))
    router = start(Router("--worker-urls", worker.url, "--model", tiny_model, *KEYS)).ready()

    def hit(headers, prompt):
        reply = router.post("/v1/completions", {"prompt": prompt, "max_tokens": 1}, headers=headers)
        return cached_tokens(reply), int(reply.headers["x-warmroute-predicted-tokens"]), reply.headers[PLACEMENT[1]]

    session, secret = {"x-session-id": "1"}, words(3, 100)
    assert [hit(each | session, secret) for each in (A, B)] == [(0, 0, "cold")] * 2
    assert hit(A, secret)[0] > 0
    assert router.cli("explain", json.dumps({"prompt": secret}), "--tenant", "a", "--json").stdout.count("cache_match")
    explain = ("explain", json.dumps({"prompt": words(6, 100)}))
    assert "for the tenant b, and tenants share no cache" in router.cli(*explain, "--tenant", "b").stdout
    assert "name the sender" in router.cli(*explain).stdout
    assert "no tenant with a key is called 'aa'; did you mean 'a'?" in router.cli(*explain, "--tenant", "aa").stderr

    named, followed = words(4, 100), words(5, 100)
    assert router.cli("pin", "add", "named", "--prompt", named, "--tenants", "b").returncode == 0
    assert admin(router, "/pins", {"name": "followed", "prompt": followed}).json()["actual"] == 1
    assert admin(router, "/pins", {"name": "typo", "prompt": named, "tenants": ["c"]}).status_code == 400
    assert hit(A, f"{followed} first")[0] == 0
    wait_for(
        lambda: [(pin["tenants"], pin["actual"]) for pin in router.get("/pins")["pins"]] == [(["a"], 1), (["b"], 1)]
    )
    worker.post("/reset_prefix_cache")
    hits = [hit(headers, f"{prefix} next")[0] > 64 for prefix in (named, followed) for headers in (A, B)]
    assert hits == [False, True, True, False]
    restart(router).ready()
    for name in ("named", "followed"):
        assert admin(router, f"/pins/{name}", method="DELETE").json()["removed"]
    assert worker.get("/cache/pins")["pins"] == []


def test_tenants_share_a_cache_when_told_to(start, engine):
    router = start(Router("--worker-urls", engine.url, *KEYS, "--no-isolate-tenants")).ready()
    assert [cached_tokens(router.post("/v1/completions", BODY, headers=each)) for each in (A, B)] == [0, 192]


@pytest.mark.parametrize("counts", [True, False])
def test_no_tenant_is_sent_where_an_engine_drops_the_salt(start, counts):
    dropping = start(StoringEngine(unsalted=["/v1/messages"], counts=counts))
    obeying = start(StoringEngine(counts=counts))
    router = start(Router("--worker-urls", dropping.url, obeying.url, *KEYS, "--policy", "round_robin")).ready(2)
    for path, body in (("/v1/messages", MESSAGE), ("/v1/completions", BODY)):
        assert {router.post(path, body, headers=each).status_code for each in (A, B, A, B)} == {200}
    tenants_sent = {path for path, _, fields in dropping.received if str(fields["cache_salt"]).startswith("tenant:")}
    assert tenants_sent == {"/v1/completions"}
    assert "ignores cache_salt on /v1/messages" in router.workers()[dropping.id]["problems"][-1]
    admin(router, "/drain", {"worker": obeying.id})
    refusal = router.post("/v1/messages", MESSAGE, headers=A)
    assert (refusal.status_code, "--no-isolate-tenants" in refusal.text) == (403, True)


def test_an_unknown_engine_is_checked_on_every_route_and_a_failed_check_lets_nothing_through(start):
    engine = start(StoringEngine(owner="llamacpp", unsalted=["/v1/completions", "/v1/responses"], status=429))
    router = start(Router("--worker-urls", engine.url, *KEYS)).ready()
    assert router.post("/v1/completions", BODY, headers=A).status_code == 503
    engine.status = 200
    wait_for(lambda: router.post("/v1/completions", BODY, headers=A).status_code == 403)
    assert router.post("/v1/responses", {"input": "x"}, headers=A).status_code == 403
    assert not any(fields["cache_salt"].startswith("tenant:") for _, _, fields in engine.received)


def test_a_refusal_says_nothing_of_the_cache_or_the_worker(start):
    engine = start(StoringEngine(api_key="inner"))
    router = start(Router("--worker-urls", engine.url, "--worker-api-key", "inner")).ready()
    assert set(PLACEMENT) <= router.post("/v1/completions", BODY, headers=key("inner")).headers.keys()
    refusal = router.post("/v1/completions", BODY)
    assert refusal.status_code == 401 and not [name for name in refusal.headers if name.startswith("x-warmroute")]


def test_a_tenant_never_learns_a_workers_address(start, engine):
    router = serving(start(Router("--worker-urls", engine.url, *KEYS)))
    served = router.post("/v1/chat/completions", MESSAGE, headers=A)
    moved = router.post("/v1/chat/completions/?a=1", MESSAGE, headers=A)
    assert (moved.status_code, moved.headers["Location"]) == (307, "/v1/chat/completions?a=1")
    assert served.headers["x-warmroute-worker"] == router.workers()[engine.id]["alias"]
    assert engine.id not in repr([served.headers.items(), moved.headers.items()])
    alias = served.headers["x-warmroute-worker"]
    assert restart(router).post("/v1/completions", BODY, headers=B).headers["x-warmroute-worker"] == alias
