"""Usage without Redis, and the bounds on its labels."""

from router.replication.usage_totals import UsageTotals
from router.scheduling.usage_counts import Counts
from router.telemetry.request_log import Record
from router.telemetry.usage import UNLISTED_TENANT_LABELS, UsageMeter
from worker.net.redis_link import RedisLink


def cancelled(tenant, model="m"):
    return Record("id", "/", model, 0.0, tenant, outcome="cancelled", known_model=model)


def test_a_gateways_many_tenants_get_a_bounded_number_of_labels_and_are_all_counted():
    meter = UsageMeter(lambda tenant: tenant == "listed")
    for tenant in (*map(str, range(1000)), "listed"):
        meter.note(cancelled(tenant))
    assert len(meter.by_label) == UNLISTED_TENANT_LABELS + 2
    assert (meter.by_label["(other)", "m"].requests, meter.by_label["listed", "m"].requests) == (900, 1)
    assert len(meter.take_unstored()) == 1001


async def test_usage_outlasts_a_restart_and_moves_to_a_redis_once(tmp_path, redis):
    name = 'a"b\n:\u00e9'
    for _ in range(2):
        meter = UsageMeter(bool)
        meter.note(cancelled(name))
        await UsageTotals(meter.take_unstored, tmp_path, None).close()
    assert await UsageTotals(dict, tmp_path, None).totals() == {(name, "m"): Counts(2)}
    link = RedisLink(redis.url)
    for _ in range(2):
        totals = UsageTotals(dict, tmp_path, link)
        await totals.take_over_file()
        assert await totals.totals() == {(name, "m"): Counts(2)}
    await link.aclose()
