from router.cli.sidecar import ENGINES
from worker.engines import STOCK_ENGINES


def test_the_sidecar_offers_every_stock_engine_and_each_has_what_a_sidecar_needs():
    assert list(STOCK_ENGINES) == ENGINES
    assert all(profile.cache and profile.flags and profile.default_url for profile in STOCK_ENGINES.values())
