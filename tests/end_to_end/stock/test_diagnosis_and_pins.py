"""The ledger, thrash, the estimate and pins, where all that is known comes from a sidecar's feed."""

import pytest

from tests.support.processes import http, wait_for
from tests.support.traffic import tokens

PROMPT_TOKENS = 65  # four blocks


@pytest.mark.slow
def test_only_cycling_more_than_fits_is_thrash_and_the_estimate_is_what_more_cache_gives(own_fleet):
    fleet = own_fleet
    engine = fleet.add(capacity_tokens=8 * 64)
    fleet.ready()
    sidecar = fleet.sidecars[engine]

    def run(seeds):
        """Whether the router and the sidecar call it thrash, and the tokens booked as evicted."""
        before = fleet.router.get("/stats")["missed_tokens"]["evicted"]
        for seed in seeds:
            _, _, predicted_tokens, cached_tokens = fleet.send(tokens(seed, PROMPT_TOKENS))
            assert predicted_tokens == cached_tokens
            fleet.caught_up()
        stats = fleet.router.get("/stats")
        assert stats["cached_tokens"] + sum(stats["missed_tokens"].values()) == stats["prompt_tokens"]
        return stats["thrashing"], sidecar.get("/cache/stats")["thrashing"], stats["missed_tokens"]["evicted"] - before

    assert run([*range(4)] * 2) == (False, False, 0)
    assert run([*range(4, 18)] * 2) == (True, True, 14 * 64)
    stats = sidecar.get("/cache/stats")
    shares = [blocks * 64 / (36 * PROMPT_TOKENS) for blocks in (4, 4 + 14)]
    assert [stats["estimated_hit_rate"][size] for size in ("1.5x", "2x")] == pytest.approx(shares)
    assert run(range(100, 118)) == (False, False, 0)
    assert sidecar.get("/cache/stats")["evicted_blocks"] == stats["evicted_blocks"] + 18 * 4


@pytest.mark.slow
def test_a_pin_is_kept_warm_through_a_flood_and_a_restart_and_its_residency_shows_both(fleet):
    engine, prefix = fleet.add(capacity_tokens=512), tokens("pin", PROMPT_TOKENS)
    fleet.ready()
    pins_url = f"{fleet.router.admin_url}/pins"

    def residency():
        return http.get(pins_url).json()["pins"][0]["residency"]

    pin = http.post(pins_url, json={"name": "support", "model": fleet.model, "prompt": prefix}).json()
    assert (pin["best_effort"], pin["workers"], pin["tokens"]) == (True, [engine.id], PROMPT_TOKENS)
    assert wait_for(residency) == 1
    for lose_it in (lambda: engine.complete(tokens("flood", 5120)), engine.restart):
        requests = len(engine.received)
        lose_it()
        wait_for(lambda: prefix in [body["prompt"] for _, body, _ in engine.received[requests:]], 15)  # noqa: B023
        assert engine.complete(prefix) == 64
        wait_for(lambda: 0 < (residency() or 1) < 1)
    assert http.delete(f"{pins_url}/support").is_success and http.get(pins_url).json()["pins"] == []
