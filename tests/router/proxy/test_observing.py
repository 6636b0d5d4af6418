from tests.support.stand_in import StandIn, live_router
from tests.support.traffic import words


async def test_observing_counts_what_the_cache_would_have_saved(renderer):
    settings = {"observe": True, "policy": "round_robin"}
    async with StandIn() as first, StandIn() as second, live_router([first, second], renderer, **settings) as router:
        for _ in range(2):
            assert (await router.post({"model": "m", "prompt": words(1, 100)})).status == 200
        observed = (await router.admin("/stats"))["observed"]
    assert [observed[name] for name in ("prompt_tokens", "cached_tokens", "added_tokens")] == [200, 0, 96]
