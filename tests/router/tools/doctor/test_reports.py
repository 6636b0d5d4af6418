import pytest

from router.tools.doctor.calls import Drift, Worker
from router.tools.doctor.reports import check_blocks, check_drift, check_feed


def worker(**fields):
    sound = {"id": "a", "url": "http://a", "state": "ready", "index": "exact", "engine": "sglang", "feed": "redis"}
    return Worker(**sound | {"feed_url": "http://a:8001", "block_size": 64, "capacity_tokens": 6400} | fields)


@pytest.mark.parametrize(
    ("fields", "status", "remedy"),
    [
        ({"feed": "http"}, "warning", "--redis-url"),
        ({"index": "partial"}, "warning", "--replay"),
        ({"index": "approximate", "feed": None}, "fault", "sidecar runs at http://a:8001"),
        ({"index": "approximate", "problems": ["its events cannot be read"]}, "fault", "--kv-events-config"),
        ({"index": "approximate"}, "fault", "--model"),
    ],
)
def test_a_feed_that_is_less_than_exact(fields, status, remedy):
    finding = check_feed(worker(**fields), "ok")
    assert (finding.status, remedy in finding.remedy) == (status, True)


def test_an_unknown_block_size_is_a_fault_and_an_unknown_capacity_a_warning():
    sizeless = check_blocks(worker(block_size=None))
    boundless = check_blocks(worker(capacity_tokens=0))
    assert (sizeless.status, "--page-size 64" in sizeless.remedy) == ("fault", True)
    assert (boundless.status, "--enable-metrics" in boundless.remedy) == ("warning", True)


def test_only_lasting_drift_is_a_fault():
    assert check_drift(worker(drift=Drift(100, {"lost": 1}))).status == "ok"
    finding = check_drift(worker(drift=Drift(100, {"lost": 5}, "lost")))
    assert (finding.status, "reset without an event" in finding.detail) == ("fault", True)
