"""An operator changes a running fleet of two models, through either of two routers."""

import io
import os
import pty

import aiohttp
import yaml

from tests.support.counting_engine import CountingEngine
from tests.support.rollouts import QUICK, model, pool, write_fleet
from tests.support.stand_in import until


async def two_models(enter, replicas):
    chat, code = await enter(CountingEngine("chat")), await enter(CountingEngine("code"))
    specs = [model(pool("main", each), name=each.model) for each in (chat, code)]
    return chat, code, specs, await replicas([chat, code], *specs)


async def status_of(fleet, name, on=0):
    return (await fleet.post({"model": name, "prompt": "hi"}, on)).status


async def test_a_worker_is_added_and_removed_and_no_other_model_is_touched(enter, replicas):
    chat, code, _, fleet = await two_models(enter, replicas)
    added = await enter(CountingEngine("code"))
    status, error = await fleet.admin("POST /workers", {"url": added.url})
    assert (status, error["param"], "chat, code" in error["message"]) == (400, "model", True)
    for on, expected in ((0, "Added"), (1, "already")):
        done = await fleet.cli("workers", "add", added.id, "--model", "code", on=on)
        assert expected in done.stdout and "revision 2" in done.stdout
    await fleet.all_have(chat, code, added)

    read = await fleet.admin("GET /fleet", on=1)
    assert (read["revision"], read["models"][1]["pools"][0]["urls"]) == (2, [code.url, added.url])
    assert (await fleet.cli("workers", "remove", code.id)).returncode == 0
    status, error = await fleet.admin("POST /rollout", {"models": read["models"], "if_revision": 2}, on=1)
    assert (status, error["param"]) == (409, "if_revision")
    await fleet.all_have(chat, added)
    assert [await status_of(fleet, name, on) for name in ("chat", "code") for on in (0, 1)] == [200] * 4
    assert (await fleet.admin(f"DELETE /workers/{added.id}"))[1]["code"] == "last_worker"

    for on in (0, 1):
        form = aiohttp.FormData({"model": "code", "file": io.BytesIO(b"RIFF")})
        async with fleet.session.post(f"{fleet.routers[on].url}/v1/audio/transcriptions", data=form) as reply:
            assert await reply.json() == {"text": "code"}
        for path in ("/rerank", "/v2/rerank", "/score", "/pooling", "/classify", "/tokenize"):
            await fleet.post({"model": "chat", "query": "hi"}, on, path=path)
            assert (await fleet.admin("GET /status", on=on))["requests"][0]["worker"] == chat.id


async def test_routers_without_a_file_share_their_workers_and_keep_them_over_a_restart(enter, replicas, redis):
    first, second = await enter(CountingEngine()), await enter(CountingEngine())
    fleet = await replicas([first], flags=["--worker-urls", first.url])
    assert (await fleet.admin("POST /workers", {"url": second.url + "/v1"}))["revision"] is None
    await fleet.all_have(first, second)
    assert (await fleet.cli("workers", "remove", first.url, on=1)).returncode == 0
    await fleet.all_have(second)
    for router in fleet.routers:
        router.kill()
    redis.client.flushall()
    for router in fleet.routers:
        router.start()
    await fleet.all_have(second)
    assert (await fleet.admin("GET /fleet"))["models"][0]["pools"][0]["urls"] == [second.url]


async def test_dropping_a_model_is_shown_first_and_a_second_rollback_changes_nothing(enter, replicas, tmp_path):
    chat, code, specs, fleet = await two_models(enter, replicas)
    without_chat = write_fleet(tmp_path / "next.yaml", specs[1])
    for answer, exit_status in ((b"\n", 1), (b"y\n", 0)):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        done = await fleet.cli("apply", without_chat, stdin=terminal)
        os.close(keyboard), os.close(terminal)
        assert (done.returncode, "This stops serving chat.\nGo on?" in done.stderr) == (exit_status, True)
        assert await status_of(fleet, "chat") == (200 if exit_status else 404)

    assert "chat: add it" in (await fleet.cli("rollback", "--dry-run")).stdout
    assert await status_of(fleet, "chat") == 404
    first, second = [await fleet.cli("rollback", "--wait", on=on) for on in (0, 1)]
    assert "chat: add it" in first.stdout and "Revision 3 is complete" in first.stdout
    assert (second.returncode, "Nothing to do" in second.stdout) == (0, True)
    await fleet.all_have(chat, code)

    listed = (await fleet.cli("history", on=1)).stdout
    assert "Revision 2" in listed and "  chat: stop serving it" in listed
    shown = yaml.safe_load((await fleet.cli("history", "--show", 2)).stdout)
    assert [each["name"] for each in shown["models"]] == ["code"]
    for expected in ("Revision 4 is complete", "Nothing to do"):
        assert expected in (await fleet.cli("rollback", "--to", 2, "--yes")).stdout
    await fleet.all_have(code)
    missing = await fleet.cli("rollback", "--to", 9)
    assert (missing.returncode, "1, 2, 3, 4" in missing.stderr) == (1, True)


async def test_a_quiet_models_rollout_blocks_no_other_and_can_be_promoted(enter, replicas, tmp_path):
    chat, code, specs, fleet = await two_models(enter, replicas)
    green, added = await enter(CountingEngine("chat")), await enter(CountingEngine("code"))
    specs[0] = model(pool("green", green), name="chat", rollout=QUICK | {"steps": [25, 50, 100]})
    await fleet.admin("POST /rollout", {"models": specs})

    async def waits():
        return "waiting for traffic" in str((await fleet.admin("GET /rollout", on=1))["message"])

    await until(waits)
    specs[1] = model(pool("main", code, added), name="code")
    done = await fleet.cli("apply", write_fleet(tmp_path / "next.yaml", *specs), "--wait", on=1)
    assert "Revision 3 is complete" in done.stdout, done.stderr
    await fleet.all_have(chat, green, code, added)

    assert "25% moved, and paused" in (await fleet.cli("rollout", "pause")).stdout
    for _ in range(60):
        assert await status_of(fleet, "chat") == 200

    async def paused_on_the_other():
        report = await fleet.admin("GET /rollout", on=1)
        return report["models"][0]["paused"] and report

    assert (await until(paused_on_the_other))["percent"] == 25
    assert "50% moved, and paused" in (await fleet.cli("rollout", "promote", "--model", "chat", on=1)).stdout
    assert "50% moved." in (await fleet.cli("rollout", "resume")).stdout
    assert "Revision 3 is complete" in (await fleet.cli("rollout", "promote", "--full")).stdout
    await fleet.all_have(green, code, added)
    assert (await fleet.admin("POST /rollout/promote"))[1]["code"] == "no_rollout"
