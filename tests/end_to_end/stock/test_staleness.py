"""The router's index follows a stock engine's cache through restarts, resets and lost events."""

import pytest

from tests.support.kv_events import chain_digests, pack_batch
from tests.support.processes import http, wait_for
from tests.support.traffic import tokens

A, B, C = (tokens(seed, 113) for seed in "abc")  # seven blocks can hit


def stored(engine, prompt):
    return engine.dialect.stored(chain_digests(prompt, 16), None, prompt[:112], 16)


def held(fleet, engine):
    return [fleet.held(prompt)[engine.id] for prompt in (A, B, C)]


@pytest.mark.parametrize("replay", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_restarted_engine_is_cold_before_it_takes_traffic_and_a_late_event_revives_nothing(fleet, replay):
    engine = fleet.add(replay=replay)
    fleet.ready()
    assert [fleet.send(A)[3] for _ in range(2)] == [0, 112]
    late = [b"kv", engine.publishers[0].seq.to_bytes(8), pack_batch([stored(engine, A)])]
    engine.stop()
    wait_for(lambda: fleet.seen(engine)[0]["state"] == "down")
    engine.start()
    wait_for(lambda: fleet.seen(engine)[0]["state"] == "ready")
    assert held(fleet, engine) == [0, 0, 0]

    fleet.ready()
    engine.complete(B)  # so that the late batch has the very number that is due
    engine.publishers[0].send(late)
    engine.complete(C)
    fleet.caught_up()
    assert held(fleet, engine) == [0, 112, 112]
    assert fleet.sidecars[engine].metric("late_batches_total") == 1


def test_a_reset_ends_all_credit_at_once_or_with_the_first_reply_that_shows_it(fleet):
    engine = fleet.add()
    fleet.ready()
    engine.complete(A)
    fleet.caught_up()
    assert held(fleet, engine) == [112, 0, 0]
    engine.reset()
    engine.complete(B)
    engine.complete(C)
    fleet.caught_up()
    assert held(fleet, engine) == [0, 112, 112]

    engine.reset(announce=False)
    assert fleet.send(B) == (engine.id, "cache_match", 112, 0)
    wait_for(lambda: held(fleet, engine) == [0, 112, 0])
    [seen] = fleet.seen(engine)
    assert (seen["index"], seen["drift"]["counts"]) == ("partial", {"lost": 1})
    assert "reset without an event" in seen["problems"][0]
    metrics = http.get(f"{fleet.router.admin_url}/metrics").text
    assert f'warmroute_prediction_drift_total{{cause="lost",worker="{engine.id}"}} 1.0' in metrics


@pytest.mark.parametrize(("replay", "expected"), [(True, [0, 112, 112]), (False, [0, 0, 112])])
def test_a_lost_removal_leaves_no_credit_and_a_repeated_batch_counts_once(fleet, replay, expected):
    engine = fleet.add(replay=replay)
    fleet.ready()
    publisher = engine.publishers[0]
    engine.publish([stored(engine, A)])
    engine.publish([stored(engine, B)])
    fleet.caught_up()
    publisher.lose = 1
    engine.publish([engine.dialect.removed(chain_digests(A, 16))])
    engine.publish([stored(engine, C)])
    publisher.send([b"kv", *publisher.buffer[-1]])
    fleet.caught_up()
    assert held(fleet, engine) == expected
    wait_for(lambda: fleet.seen(engine)[0]["index"] == ("exact" if replay else "partial"))
    engine.publish([engine.dialect.removed(chain_digests(C, 16))])
    fleet.caught_up()
    assert fleet.held(C) == {engine.id: 0}


@pytest.mark.slow
def test_a_block_stored_twice_counts_until_its_last_removal_and_nothing_beyond_a_hole_does(fleet):
    each, last = fleet.add(), fleet.add(flags=["--removals", "last"])
    fleet.ready()
    digests = chain_digests(A, 16)
    for engine in (each, last):
        engine.publish([stored(engine, A), engine.dialect.stored([digests[2]], digests[1], A[32:48], 16)])
        engine.publish([engine.dialect.removed([digests[2]])])
    fleet.caught_up()
    assert fleet.held(A) == {each.id: 112, last.id: 32}
    each.publish([each.dialect.removed([digests[2]])])
    fleet.caught_up()
    assert fleet.held(A) == {each.id: 32, last.id: 32}


@pytest.mark.slow
def test_an_idle_fleet_is_known_again_after_its_router_redis_or_sidecar_loses_everything(own_fleet):
    fleet = own_fleet
    engine = fleet.add(buffer_steps=1)
    fleet.ready()
    for prompt in (A, B):
        engine.complete(prompt)
    fleet.caught_up()

    fleet.router.kill()
    fleet.redis.client.flushall()
    fleet.router.start()  # it has no list of workers, so only the sidecar's new lease can show the engine
    fleet.ready()
    wait_for(lambda: fleet.seen(engine)[0]["feed"] == "redis")
    assert (held(fleet, engine), fleet.seen(engine)[0]["index"]) == ([112, 112, 0], "exact")

    sidecar = fleet.sidecars[engine]
    sidecar.kill()
    sidecar.forget()
    sidecar.start()
    wait_for(lambda: any("events were missed" in problem for problem in fleet.seen(engine)[0]["problems"]))
    fleet.ready()
    assert (held(fleet, engine), fleet.seen(engine)[0]["index"]) == ([0, 112, 0], "partial")
    assert len(engine.received) == 2
