"""A sidecar's routes and metrics, with its names and secrets given by variables."""

from tests.compat.engines import CHAT, prompt
from tests.compat.transcript import EXACT_FIELDS, Transcript
from tests.support.processes import Redis, wait_for
from tests.support.zmq_engine import ZmqEngine

TOKEN = "sidecar-token"


def tour(start, version, model):
    redis = start(Redis())
    engine = start(ZmqEngine(ranks=2, capacity_tokens=128, model=model))
    variables = {
        "WARMROUTE_ID": "stock",
        "WARMROUTE_ADVERTISE_URL": engine.url.replace("127.0.0.1", "localhost"),
        "WARMROUTE_ADMIN_TOKEN": TOKEN,
        "WARMROUTE_REDIS_URL": redis.url,
        "WARMROUTE_MODEL": model,
    }
    sidecar = start(version.sidecar(engine, variables=variables)).ready()
    for seed in (1, 2, 3, 1, 1):
        engine.complete(prompt(seed), rank=1)
    sidecar.caught_up()
    wait_for(lambda: sidecar.get("/health")["redis"] == "ok")

    transcript = Transcript()
    stranger = transcript.client("sidecar", sidecar.url)
    admin = transcript.client("sidecar", sidecar.url, {"Authorization": f"Bearer {TOKEN}"})
    health = stranger.call("GET /health", exact=EXACT_FIELDS | {"id"}).json()
    transcript.note("sidecar", [f"advertises the variable's URL: {'//localhost:' in health.get('engine_url', '')}"])
    stranger.call("GET /cache/blocks", case="no token")
    admin.call("GET /cache/blocks?rank=1", exact=EXACT_FIELDS | {"hash", "tier"})
    admin.call("GET /cache/blocks?rank=1&limit=2", exact=())
    admin.call("GET /cache/blocks?rank=2")
    admin.call("POST /cache/lookup", {"prompt": prompt(1)})
    admin.call("POST /cache/lookup", CHAT, case="a chat")
    admin.call("GET /cache/stats")
    admin.feed("GET /cache/events?rank=1", "change", meanwhile=lambda: engine.complete(prompt(4), rank=1))
    stranger.metrics()
    return transcript
