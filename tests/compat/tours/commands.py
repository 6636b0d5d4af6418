"""The exit statuses and the JSON of the commands that end by themselves."""

import json
import socket

from tests.compat import engines, released_docs
from tests.compat.engines import CHAT, add_engine, write_fleet
from tests.compat.transcript import Transcript
from tests.support.processes import Redis, http, wait_for

TOKEN = "admin-token"
EXACT = frozenset("actual drained name ok outcome prompt_tokens removed replicas revision state tokens".split())


def offline_tour(version, folder):
    transcript = Transcript()
    wrong = folder / "wrong.yaml"
    wrong.write_text("version: 1\nmodels:\n  - name: chat\n    pools: [{url: x}]\n")
    valid = released_docs.RELEASE_FILES / "config/minimal.yaml"
    for case, file in {"valid": valid, "wrong": wrong, "absent": folder / "absent.yaml"}.items():
        transcript.command(version, "check", file, "--json", case=case, exact={"ok", "line"})
    transcript.command(version, "--version")
    transcript.command(version, "unknown")
    transcript.command(version, "router", "--port", 0, "--admin-port", 0, case="no workers")
    transcript.command(version, "generate", "chat", "--requests", 30, "--output", folder / "chat.jsonl")
    options = "--requests", 30, "--json", "--report", folder / "report.html"
    transcript.command(version, "simulate", "chat", *options, exact={"requests", "simulated"})
    transcript.note("the report", [f"is written: {(folder / 'report.html').exists()}"])
    options = "--engine", "warmroute", "--host-cache-tokens", 4096, "--routers", 2, "--policy", "cache_aware"
    transcript.command(version, "simulate", "agent", "--requests", 10, "--json", *options, case="our engine")
    transcript.command(version, "simulate", folder / "absent.jsonl", case="no trace")
    return transcript


def router_tour(start, client, server, model, folder):
    """The commands of the version `client`, against a router and sidecars of the version `server`."""
    redis = start(Redis())
    sidecars = [add_engine(start, server, redis, name, model) for name in ("blue", "green")]
    file = write_fleet(folder / "blue.yaml", redis, engines.model(model, "blue"))
    router = start(server.router("--config", file, "--admin-token", TOKEN, "--stream-usage"))
    for sidecar in sidecars:
        sidecar.ready()
    transcript = Transcript()
    variables = {"WARMROUTE_ADMIN_URL": router.admin_url, "WARMROUTE_ADMIN_TOKEN": TOKEN, "WARMROUTE_URL": router.url}

    def run(*arguments, case="", exact=EXACT):
        return transcript.command(client, *arguments, "--json", case=case, variables=variables, exact=exact)

    wait_for(lambda: http.get(f"{router.url}/readiness").is_success)
    run("doctor", exact={"ok", "check"})
    run("explain", json.dumps(CHAT | {"model": "m"}))
    run("explain", "unknown", case="an unknown id")
    run("replay", _small_trace(folder), "--token-ids", exact={"completed", "prompt_tokens", "simulated"})
    _add_pins(run, folder)
    wait_for(lambda: _is_measured(router))
    run("pin", "list")
    run("status", exact=())
    run("pin", "remove", "a")
    run("status", "--admin-token", "wrong", case="a wrong token")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        run("status", "--admin-url", f"http://127.0.0.1:{deaf.getsockname()[1]}", case="no router")

    green = write_fleet(folder / "green.yaml", redis, engines.model(model, "green"))
    run("rollback", case="nothing to undo")
    run("plan", green)
    run("apply", green, "--wait")
    run("rollback", "--wait")
    run("drain", "blue", "--wait")
    run("undrain", "blue")
    return transcript


def _small_trace(folder):
    path = folder / "small.jsonl"
    record = {"input_length": 64, "output_length": 1, "hash_ids": [1, 2], "block_size": 32}
    path.write_text("".join(json.dumps(record | {"timestamp": time_ms}) + "\n" for time_ms in (0, 50)))
    return path


def _is_measured(router):
    """Whether the figures that start as null have values."""
    status = http.get(f"{router.admin_url}/status", headers={"Authorization": f"Bearer {TOKEN}"}).json()
    return any(point["ttft_p50_s"] for point in status["history"]) and all(pin["residency"] for pin in status["pins"])


def _add_pins(run, folder):
    text = CHAT["messages"][0]["content"] * 3
    (folder / "system.txt").write_text(text + "\n")
    (folder / "body.json").write_text(json.dumps(CHAT))
    run("pin", "add", "a", "--system", text, "--replicas", 1, "--ttl-s", 600, "--model", "m", case="--system")
    run("pin", "add", "b", "--system-file", folder / "system.txt", case="--system-file")
    run("pin", "add", "c", "--prompt", text, case="--prompt")
    run("pin", "add", "d", "--file", folder / "body.json", case="--file")
