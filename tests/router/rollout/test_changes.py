"""Revisions of a fleet of two models, with no router around them."""

import random

import msgspec
import pytest

from router.config.hidden_secrets import with_secrets_of, without_secrets
from router.config.reader import parse_models
from router.replication.revisions import State, digest, last_applied
from router.rollout import changes
from worker.protocol.errors import RequestError


def fleet(**urls):
    """A pool is replaced by one that has none of its workers."""
    pools = {name: [{"urls": [f"{name}-{letter}:1" for letter in letters]}] for name, letters in urls.items()}
    return parse_models([{"name": name, "pools": each} for name, each in pools.items()])


def applied(*fleets):
    state = State()
    for now, models in enumerate(fleets, 1):
        state = changes.start(state, models, "apply", now)
    return state


def finished(state, name, now=50):
    return changes.advance(state, state.latest.model(name), now, to_end=True)


def outcomes(state):
    return [entry.outcome for entry in state.history]


def test_a_model_that_fails_its_gates_goes_back_alone():
    state = changes.stop(applied(fleet(chat="a", code="a"), fleet(chat="b", code="b")), ["chat"], "chat: errors", 10)
    assert (list(state.rollout.moving), state.latest.models) == (["code"], fleet(chat="a", code="b"))
    state = finished(state, "code")
    assert (state.stable.number, outcomes(state)) == (3, ["complete", "rolled_back", "complete"])
    assert last_applied(state.history).failed


def test_a_rollout_that_is_stopped_keeps_what_was_changed_beside_it():
    state = applied(fleet(chat="a", code="a"), fleet(chat="b", code="a"), fleet(chat="b", code="ab"))
    assert outcomes(state) == ["complete", "running", "complete"]
    state = changes.roll_back(state, 10)
    assert (state.stable.models, state.rollout) == (fleet(chat="a", code="ab"), None)
    assert changes.roll_back(state, 11) == state


def test_an_operators_rollback_undoes_the_whole_running_revision_and_makes_no_new_one():
    state = changes.roll_back(applied(fleet(chat="a", code="a"), fleet(chat="b", code="ab", new="a")), 10)
    assert (state.stable.number, state.stable.models) == (1, fleet(chat="a", code="a"))
    assert (outcomes(state), changes.roll_back(state, 11)) == (["complete", "rolled_back"], state)


def test_a_return_that_is_under_way_is_not_undone_by_another_rollback():
    returning = changes.roll_back(finished(applied(fleet(chat="a"), fleet(chat="b")), "chat"), 60)
    assert returning.rollout.rules(returning.latest.model("chat")).steps == (100,)
    assert changes.roll_back(returning, 61) == returning
    assert changes.roll_back_to(returning, 2, 62).stable.models == fleet(chat="b")


def test_a_moving_model_may_gain_workers_and_nothing_else():
    state = applied(fleet(chat="a"), fleet(chat="b"), fleet(chat="bc"))
    assert state.rollout.moving["chat"].revision == 2
    for models in (fleet(chat="d"), fleet(other="a")):
        with pytest.raises(RequestError, match="revision 2 is still rolling out chat"):
            changes.start(state, models, "apply", 9)


def test_a_rollout_that_the_release_stored_goes_on_and_can_be_undone():
    models = [msgspec.to_builtins(fleet(chat=each, code=each)) for each in "ab"]
    stored = {
        "stable": {"number": 1, "models": models[0]},
        "rollout": {
            "target": {"number": 2, "models": models[1]},
            "progress": {"chat": {"step": 3, "since": 1}, "code": {"step": 1, "since": 1}},
            "done": ["chat"],
        },
        "history": [
            {"revision": 1, "origin": "file", "started_at": 0, "outcome": "complete", "ended_at": 1},
            {"revision": 2, "origin": "apply", "started_at": 1},
        ],
    }
    state = msgspec.json.decode(msgspec.json.encode(stored), type=State)
    done = finished(state, "code")
    assert (done.stable.number, done.previous.models) == (2, fleet(chat="a", code="a"))
    assert changes.roll_back(state, 5).latest.models == fleet(chat="a", code="a")


@pytest.mark.parametrize("seed", range(40))
def test_a_number_always_names_one_spec_and_a_rollback_can_be_repeated(seed):
    rng, state, named = random.Random(seed), applied(fleet(chat="a", code="a")), {}
    for now in range(2, 60):
        moving = list(state.rollout.moving) if state.rollout else []
        try:
            match rng.choice(["apply", "apply", "finish", "fail", "back", "to"]):
                case "apply":
                    names = rng.choice([["chat", "code"]] * 4 + [["chat"]])
                    models = fleet(**{name: rng.choice(["a", "ab", "b", "c"]) for name in names})
                    state = changes.start(state, models, "apply", now)
                case "finish" if moving:
                    state = finished(state, rng.choice(moving), now)
                case "fail" if moving:
                    state = changes.stop(state, [rng.choice(moving)], "errors", now)
                case "back":
                    state = changes.roll_back(state, now)
                    assert changes.roll_back(state, now + 0.5) == state
                case "to":
                    wanted = rng.choice(state.kept)
                    state = changes.roll_back_to(state, wanted.number, now)
                    assert state.latest.models == wanted.models
                    assert changes.roll_back_to(state, wanted.number, now + 0.5) == state
        except RequestError as error:
            assert error.code in ("rollout_running", "nothing_to_roll_back", "revision_not_found")
        latest = state.latest
        assert named.setdefault(latest.number, digest(latest.models)) == digest(latest.models)
        moving = state.rollout.moving if state.rollout else {}
        assert bool(moving) == bool(state.rollout)
        assert {each.revision for each in state.history if each.outcome == "running"} == {
            each.revision for each in moving.values()
        }
        for model in latest.models:
            assert (model.name in moving) == changes._moves_traffic(state.stable.model(model.name), model)


def test_a_spec_is_shown_without_its_workers_keys_and_can_be_sent_back():
    args = ["--api-key", "one", "--admin-token=two", "--threads", "1"]
    models = parse_models([{"name": "m", "source": "x", "pools": [{"local": {"args": args}}]}])
    shown = without_secrets(models)
    assert shown[0].pools[0].local.args == ("--api-key", "(hidden)", "--admin-token=(hidden)", "--threads", "1")
    assert with_secrets_of(models, shown) == models
    with pytest.raises(RequestError, match="--api-key of the pool default is"):
        with_secrets_of((), shown)
