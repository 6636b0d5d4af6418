"""The two commands that start workers of their own."""

from tests.compat.engines import CHAT
from tests.compat.facts import shape_facts
from tests.compat.transcript import Transcript


def tour(start, version, model):
    transcript = Transcript()
    flags = "--model", model, "--workers", 1, "--block-size", 8, "--cache-tokens", 512
    router = start(version.router(*flags, command=("up",))).ready()
    reply = router.post("/v1/chat/completions", CHAT | {"max_tokens": 1})
    transcript.note("warmroute up", [f"answers {reply.status_code}"])
    transcript.note(
        "warmroute up", shape_facts(router.get("/workers"), exact={"block_size", "capacity_tokens", "engine"})
    )
    transcript.client("admin", router.admin_url).call("POST /pins", {"name": "rivers"} | CHAT, case="our own worker")
    router.process.terminate()
    transcript.note("warmroute up", [f"exits with {router.process.wait()} on SIGTERM"])

    flags = "--model", model, "--chats", 1, "--turns", 2, "--json"
    transcript.command(version, "demo", *flags, exact={"workers", "chats", "turns", "completed"})
    return transcript
