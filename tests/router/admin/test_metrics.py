"""What `/metrics` times, and the formats that it speaks."""

import pytest
from prometheus_client.openmetrics import parser as openmetrics
from prometheus_client.parser import text_string_to_metric_families

from router.config.limits import Limits, QueueLimits
from tests.support.stand_in import failing


async def test_every_placed_request_is_timed_up_to_its_timeouts(fleet):
    router, worker = await fleet()
    await router.post({"prompt": "a"})
    await router.post({"input": "a"}, "/v1/embeddings")
    worker.answer = failing(500)
    await router.post({"prompt": "a"})
    families = {family.name: family for family in text_string_to_metric_families(await router.admin("/metrics"))}
    samples = families["warmroute_request_duration_seconds"].samples
    *_, (longest_s, count), _ = [(float(each.labels["le"]), each.value) for each in samples if "le" in each.labels]
    assert count == 3
    assert longest_s >= QueueLimits().wait_s + Limits().reply_timeout_s


@pytest.mark.parametrize(
    ("accept", "label"),
    [
        ("text/plain;version=0.0.4", "text/plain; version=0.0.4"),
        ("*/*", "text/plain; version=0.0.4"),
        ("text/plain;version=1.0.0;escaping=underscores", "text/plain; version=1.0.0; charset=utf-8; escaping="),
        ("application/openmetrics-text;version=1.0.0,*/*;q=0.1", "application/openmetrics-text; version=1.0.0"),
    ],
)
async def test_a_scraper_gets_the_format_that_it_asks_for_with_the_same_series(fleet, accept, label):
    router, _ = await fleet()
    await router.post({"prompt": "a"})
    async with router.session.get(f"{router.admin_url}/metrics", headers={"Accept": accept}) as reply:
        assert reply.headers["Content-Type"].startswith(label)
        text = await reply.text()
    parse = openmetrics.text_string_to_metric_families if "openmetrics" in label else text_string_to_metric_families
    assert series(parse(text)) == series(text_string_to_metric_families(await router.admin("/metrics")))


def series(families):
    return {(sample.name, *sorted(sample.labels.items())) for family in families for sample in family.samples}
