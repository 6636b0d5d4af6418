"""The load that a sidecar publishes, from the metrics of real engines."""

import gzip
import json
from pathlib import Path

import pytest

from tests.support.processes import wait_for
from tests.support.zmq_engine import Sidecar, ZmqEngine
from worker.engines import SGLANG, VLLM
from worker.protocol.feed import Load
from worker.sidecar.engine_report import Prefills, RankReport, read_metrics
from worker.sidecar.load import FRESH_S, LoadGauge

FIXTURES = Path(__file__).parents[2] / "fixtures"
VLLM_METRICS = json.loads(gzip.decompress((FIXTURES / "vllm-0.32/recording.json.gz").read_bytes()))["metrics"]
SGLANG_METRICS = (FIXTURES / "sglang-1.0.1/metrics.txt").read_text()


def load_of(*reports, age_s=0.0):
    gauge = LoadGauge()
    for report in reports:
        gauge.note(report, 10.0)
    return gauge.load(10.0 + age_s)


def without(text, name):
    return "".join(line for line in text.splitlines(keepends=True) if not line.startswith(name))


@pytest.mark.parametrize(
    ("text", "engine", "expected"),
    [
        (VLLM_METRICS, VLLM, Load(free_tokens=2144, prefills=14, prefill_tokens=4307, prefill_s=10.76434787399944)),
        (
            SGLANG_METRICS,
            SGLANG,
            Load(free_tokens=2048, prefills=10, prefill_tokens=3306, prefill_s=0.9265895559997261),
        ),
    ],
    ids=["vllm", "sglang"],
)
def test_an_idle_engine_gives_its_room_and_its_prefill_totals(text, engine, expected):
    metrics = read_metrics(text)
    assert (metrics.engine, load_of(*metrics.ranks)) == (engine, expected)


def test_tensor_parallel_ranks_count_once_and_data_parallel_ranks_apart():
    labels = ['dp_rank="0",tp_rank="0"', 'dp_rank="0",tp_rank="1"', 'dp_rank="1",tp_rank="2"']
    text = "".join(SGLANG_METRICS.replace('tp_rank="0"', each) for each in labels)
    assert [rank.prefills.tokens for rank in read_metrics(text).ranks] == [3306, 3306]


def test_a_prefill_time_without_its_tokens_is_left_out():
    [rank] = read_metrics(without(VLLM_METRICS, "vllm:request_prefill_kv_computed_tokens")).ranks
    assert rank.prefills == Prefills()


def test_the_chunks_of_an_unfinished_prefill_wait_for_its_time():
    done, unfinished = RankReport(prefills=Prefills(1, 100, 0.5)), RankReport(prefills=Prefills(1, 8292, 0.5))
    assert load_of(done, unfinished).prefill_tokens == 100
    assert load_of(done, unfinished, RankReport(prefills=Prefills(2, 9100, 3.0))).prefill_tokens == 9100


def test_no_room_is_claimed_without_a_queue_gauge():
    [rank] = read_metrics(without(SGLANG_METRICS, "sglang:num_queue_reqs")).ranks
    assert (rank.capacity_tokens, load_of(rank).free_tokens) == (2048, 0)


def test_no_room_is_claimed_while_a_poll_hangs():
    assert load_of(*read_metrics(VLLM_METRICS).ranks, age_s=FRESH_S + 0.1).free_tokens == 0


def test_the_room_goes_and_returns_with_the_engines_metrics(start):
    engine = start(ZmqEngine(capacity_tokens=4096))
    sidecar = start(Sidecar(engine)).ready()
    for missing, free_tokens in [((), 4096), (["/metrics"], 0), ((), 4096)]:
        engine.missing = set(missing)
        wait_for(lambda: sidecar.status()["load"]["free_tokens"] == free_tokens)  # noqa: B023
