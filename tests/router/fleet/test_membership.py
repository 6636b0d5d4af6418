"""Which workers get requests, as their health, their ids and discovery change."""

import errno
import math
from types import SimpleNamespace

import pytest

from router.admin.notices import setup_notices
from router.fleet import health
from router.fleet.discovery.endpoints import Presence
from router.scheduling.request import TokenizedRequest, Traits
from tests.support.placing import tokenized
from tests.support.scripted_fleet import ScriptedFleet, cards, position
from tests.support.stand_in import until
from worker.protocol.errors import RequestError

A, B, C = "http://127.0.0.1:1", "http://127.0.0.1:2", "http://127.0.0.1:3"

pytestmark = pytest.mark.usefixtures("quick_checks")


def model(*urls, name="m", **fields):
    return {"name": name, "pools": [{"urls": list(urls), **fields}]}


def ids(world):
    return [member.view.id for member in world.fleet.members.values()]


def notices(world):
    return {notice.kind: notice.text for notice in setup_notices(world.fleet.members.values())}


@pytest.mark.parametrize("status", [401, 403, 404])
async def test_a_mesh_that_refuses_everything_gets_requests_only_while_no_other_worker_serves(status):
    async with ScriptedFleet().running() as world:
        await world.serve(model(A, B))
        world.answers[f"{A}/*"] = status
        await until(lambda: world.urls() == [B])
        member = world.fleet.members[A]
        assert member.shown_state == "down"
        assert f"it answers {status} to its health check" in member.problems[0]
        world.answers[f"{B}/*"] = 500
        await until(lambda: world.urls() == [A])
        world.answers.clear()
        await until(lambda: world.urls() == [A, B])
        assert member.problems == []


@pytest.mark.parametrize("health_answer", [{}, 404])
async def test_a_keyed_engine_serves_and_a_notice_names_the_flag(health_answer):
    async with ScriptedFleet().running() as world:
        world.answers = {f"{A}/health": health_answer, f"{A}/v1/models": 401}
        await world.serve(model(A, B))
        assert world.urls() == [A, B]
        assert "127.0.0.1:1" in notices(world)["worker_key"]
        assert "--worker-api-key" in notices(world)["worker_key"]
        world.answers.clear()
        await until(lambda: not notices(world))


@pytest.mark.parametrize("silence", [TimeoutError(), OSError(errno.EHOSTUNREACH, "no route")])
async def test_a_departed_worker_is_watched_until_its_last_request_ends(silence, monkeypatch):
    monkeypatch.setattr(health, "TIMEOUT_S", 0.01)
    async with ScriptedFleet().running() as world:
        await world.serve(model(A, B))
        view = world.fleet.members[A].view
        active = view.begin(view.match(tokenized([1] * 10), 0.0), 1, 0.0)
        await world.serve(model(B))
        world.answers[f"{A}/*"] = ConnectionRefusedError(errno.ECONNREFUSED, "it is finishing its requests")
        await world.checks(f"{A}/health", 12)
        assert world.abandoned == []
        world.answers[f"{A}/*"] = silence
        await until(lambda: world.abandoned)
        view.end(active, 0.0)
        calls = world.calls[f"{A}/health"]
        await world.checks(f"{B}/health", 5)
        assert (set(world.abandoned), world.calls[f"{A}/health"]) == ({A}, calls)


@pytest.mark.parametrize("number", [errno.EMFILE, errno.ENOBUFS, errno.EADDRNOTAVAIL])
@pytest.mark.parametrize("short", [A, C], ids=["worker", "sidecar"])
async def test_the_routers_own_shortage_blames_no_worker_and_wipes_no_index(short, number):
    async with ScriptedFleet().running() as world:
        world.answers[f"{C}/health"] = position("w", "epoch")
        await world.serve(model(A, feed_port=3) if short == C else model(A))
        member = world.fleet.members[A]
        request = tokenized([1] * 200)
        member.note_prefill(request, 0.0)
        world.answers[f"{short}/*"] = OSError(number, "short")
        await world.checks(f"{short}/health", 6)
        assert (world.urls(), member.problems[1:], bool(member.positions)) == ([A], [], short == C)
        assert member.view.match(request, 0.0).tokens


async def test_a_worker_that_could_never_be_checked_says_why():
    async with ScriptedFleet().running() as world:
        world.answers[f"{A}/*"] = OSError(errno.EADDRNOTAVAIL, "Cannot assign requested address")
        await world.serve(model(A))
        assert world.fleet.members[A].state == "starting"
        assert "the router lacks the means" in world.fleet.members[A].problems[0]


async def test_terminating_pods_are_a_last_resort_while_they_serve():
    async with ScriptedFleet().running() as world:
        await world.serve(model(A, B, C))
        world.pool().report({A: Presence.TERMINATING, B: Presence.STOPPING, C: Presence.READY}, None)
        assert world.urls() == [C]
        world.pool().report({A: Presence.TERMINATING, B: Presence.STOPPING, C: Presence.UNREADY}, None)
        assert world.urls() == [A]
        assert world.fleet.members[A].shown_state == "draining"


async def test_an_address_belongs_to_the_service_in_which_it_is_ready():
    async with ScriptedFleet().running() as world:
        world.answers[f"{A}/v1/models"] = 401  # so that only discovery can tell its model
        await world.serve(model(A), model(C, name="n"))
        world.pool().report({A: Presence.TERMINATING}, None)
        world.pool("n").report({A: Presence.READY}, None)
        assert (world.urls("m"), world.urls("n")) == ([], [A])


async def test_a_pod_that_is_unready_only_for_its_sidecar_stays_in_service():
    async with ScriptedFleet().running() as world:
        world.answers[f"{C}/health"] = position("w", "epoch")
        await world.serve(model(A, feed_port=3))
        world.pool().report({A: Presence.UNREADY}, None)
        assert world.urls() == []
        world.answers[f"{C}/*"] = ConnectionRefusedError(errno.ECONNREFUSED, "refused")
        await until(lambda: world.urls() == [A])
        del world.answers[f"{C}/*"]
        await until(lambda: world.urls() == [])


async def test_engines_at_several_paths_of_one_port_have_their_own_ids():
    async with ScriptedFleet().running() as world:
        await world.serve(
            model(f"{A}/pod-0", f"{A}/pod-1", f"{A}/pod-2", f"{B}/alone", C), drained=["127.0.0.1:1/pod-1"]
        )
        assert ids(world) == [
            "127.0.0.1:1/pod-0",
            "127.0.0.1:1/pod-1",
            "127.0.0.1:1/pod-2",
            "127.0.0.1:2",
            "127.0.0.1:3",
        ]
        assert world.urls() == [f"{A}/pod-0", f"{A}/pod-2", f"{B}/alone", C]
        assert notices(world) == {}


async def test_two_workers_with_one_id_are_named_and_told_apart():
    async with ScriptedFleet().running() as world:
        world.answers = {f"{A}/health": position("twin", "a"), f"{B}/health": position("twin", "b")}
        await world.serve(model(A, B), drained=["twin@127.0.0.1:1"])
        assert ids(world) == ["twin@127.0.0.1:1", "twin@127.0.0.1:2"]
        assert world.urls() == [B]
        assert f"the worker at {B} also has the id 'twin'" in world.fleet.members[A].problems[0]
        assert "twin" in notices(world)["duplicate_id"]
        world.answers[f"{B}/*"] = 500
        await until(lambda: not world.urls())
        assert ids(world) == ["twin@127.0.0.1:1", "twin@127.0.0.1:2"]
        await world.serve(model(A), drained=["twin@127.0.0.1:1"])
        assert (ids(world), world.urls(), notices(world)) == (["twin"], [], {})


@pytest.mark.parametrize("same_process", [True, False])
async def test_a_second_url_or_a_replaced_pod_is_no_clash(same_process):
    async with ScriptedFleet().running() as world:
        world.answers = {f"{A}/health": position("w", "a"), f"{B}/health": position("w", "a" if same_process else "b")}
        await world.serve(model(A))
        world.pool().report({A: Presence.READY if same_process else Presence.TERMINATING, B: Presence.READY}, None)
        await until(lambda: B in world.urls())
        assert ids(world) == ["w", "w"]


async def test_an_address_leaves_a_pool_once_its_id_no_longer_fits():
    def lease(worker_id):
        world.leases.by_name[worker_id] = SimpleNamespace(worker=SimpleNamespace(id=worker_id, url=A))
        world.runner.follow_leases()

    async with ScriptedFleet().running() as world:
        world.answers[f"{A}/health"] = position("blue-1", "a")
        blue = {"name": "blue", "leases": {"id_prefix": "blue-"}}
        green = {"name": "green", "leases": {"id_prefix": "green-"}, "weight": 0}
        await world.serve({"name": "m", "pools": [blue, green]})
        lease("blue-1")
        await until(lambda: world.urls() == [A])
        world.answers[f"{A}/health"] = position("green-1", "b")
        lease("green-1")
        await until(lambda: world.urls() == [])  # while the old lease has yet to expire
        assert world.fleet.members[A].pool.spec.name == "green"
        del world.leases.by_name["blue-1"]
        world.runner.follow_leases()
        assert (world.pool().endpoints, list(world.pool(number=1).endpoints)) == ({}, [A])


def sized(*prompt_tokens, max_tokens=math.inf, exact=True):
    prompts = [bytes(4 * count) for count in prompt_tokens]
    return TokenizedRequest(prompts, 0, Traits(model="m", max_tokens=max_tokens), None if exact else 0)


async def test_a_request_goes_only_where_the_context_is_long_enough():
    async with ScriptedFleet().running() as world:
        world.answers = {f"{A}/v1/models": cards(max_model_len=2048), f"{B}/v1/models": cards(max_model_len=32768)}
        await world.serve(model(A, B))
        route = world.fleet.route("m")

        def fitting(request):
            return [worker.url for worker in route.fitting(world.fleet.candidates("m"), request)]

        assert route.lengths_differ
        assert fitting(sized(2000, max_tokens=48)) == fitting(sized(1000, 1000, 1000)) == fitting(sized()) == [A, B]
        for request in (sized(2000, max_tokens=49), sized(2000), sized(10, 3000), sized(1500, exact=False)):
            assert fitting(request) == [B]
        assert fitting(sized(40_000)) == [B]  # whose own error the client then gets
        world.answers[f"{B}/*"] = 500
        await until(lambda: world.urls() == [A])
        assert fitting(sized(2000)) == fitting(sized(1500, exact=False)) == [A]
        with pytest.raises(RequestError) as caught:
            fitting(sized(3000))
        assert caught.value.status == 503


async def test_a_pause_route_is_left_alone_if_missing_and_its_last_answer_stands_if_slow():
    async with ScriptedFleet().running() as world:
        world.answers[f"{B}/is_sleeping"] = TimeoutError()
        await world.serve(model(A, B))
        await world.checks(f"{A}/health")
        assert (world.urls(), world.calls[f"{A}/is_sleeping"]) == ([A, B], 1)
        world.answers[f"{B}/is_sleeping"] = {"is_sleeping": True}
        await until(lambda: world.urls() == [A])
        world.answers[f"{B}/is_sleeping"] = TimeoutError()
        await world.checks(f"{B}/is_sleeping")
        assert world.urls() == [A]
