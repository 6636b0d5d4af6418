"""LoRA adapters from the fleet file, and a model that scales from zero."""

import asyncio

from tests.support.counting_engine import CountingEngine
from tests.support.rollouts import model, pool
from tests.support.stand_in import until


async def test_adapters_are_kept_on_as_many_workers_as_asked(enter, replicas):
    engines = [await enter(CountingEngine()) for _ in range(3)]
    engines[0].adapters["by-hand"] = "/mine"

    def spec(*adapters):
        return model(pool("main", *engines), adapters=list(adapters))

    def holders(name, path):
        return [each for each in engines if each.adapters.get(name) == path]

    async def shown(on):
        return {each["name"]: each for each in (await fleet.admin("GET /adapters", on=on))["adapters"]}

    sql = {"name": "sql", "path": "/sql-1", "replicas": 2}
    fleet = await replicas(engines, spec(sql, {"name": "all", "path": "/all"}))
    await until(lambda: (len(holders("sql", "/sql-1")), len(holders("all", "/all"))) == (2, 3))
    first = holders("sql", "/sql-1")

    async def served_by_holders():
        replies = [await fleet.post({"model": "sql", "prompt": f"hi {number}"}, number % 2) for number in range(6)]
        return all(reply.headers.get("x-warmroute-worker") in {each.id for each in first} for reply in replies)

    await until(served_by_holders)
    first[0].adapters.pop("sql"), first[0].adapters.pop("all")  # as a restart does
    await until(lambda: (holders("sql", "/sql-1"), len(holders("all", "/all"))) == (first, 3))

    broken = {"name": "broken", "path": "/missing", "replicas": 1}
    await fleet.admin("POST /rollout", {"models": [spec(sql | {"path": "/sql-2", "replicas": 1}, broken)]})
    await until(lambda: [each.adapters["sql"] for each in engines if "sql" in each.adapters] == ["/sql-2"], 30)
    await until(lambda: not holders("all", "/all"))
    assert holders("by-hand", "/mine") == engines[:1]

    async def problem():
        return (await shown(1))["broken"]["problem"]

    assert "No adapter found for /missing" in await until(problem)
    assert "adapter" in [each["kind"] for each in (await fleet.admin("GET /status", on=1))["notices"]]
    assert (await fleet.post({"model": "broken", "prompt": "hi"})).status == 503


async def test_requests_wait_while_a_model_scales_from_zero(enter, replicas):
    engine = CountingEngine(loads_adapters=False)
    never = CountingEngine("never")
    never._sock.close()
    specs = [
        model(pool("main", engine), wait_for_workers_s=120, adapters=[{"name": "sql", "path": "/sql"}]),
        model(pool("main", never), name="never", wait_for_workers_s=0.2),
    ]
    fleet = await replicas([], *specs, flags=["--processes", 2])
    async with fleet.session.get(f"{fleet.routers[0].url}/readiness") as ready:
        assert ready.status == 200
    waiting = [asyncio.create_task(fleet.post({"model": "m", "prompt": "hi"})) for _ in range(4)]

    async def open_requests(count):
        return f'warmroute_model_open_requests{{model="m"}} {count}.0' in await fleet.admin("GET /metrics")

    await until(lambda: open_requests(4))
    waiting.pop().cancel()
    await until(lambda: open_requests(3))
    late = await fleet.post({"model": "never", "prompt": "hi"})
    assert (late.status, b"within 0.2 s" in late.data) == (503, True)
    await enter(engine)
    assert [reply.status for reply in await asyncio.gather(*waiting)] == [200] * 3
    await until(lambda: open_requests(0))

    async def problem():
        return (await fleet.admin("GET /adapters"))["adapters"][0]["problem"]

    assert "VLLM_ALLOW_RUNTIME_LORA_UPDATING" in await until(problem)
