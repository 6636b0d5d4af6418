"""`batch` and `compare`, on stand-ins for vLLM that cache and evict as it does, behind real sidecars."""

import json
import random

import pytest

from tests.support.processes import Router, run_cli
from tests.support.timed_engine import TimedFleet, Timing
from tests.support.traffic import tokens

pytestmark = pytest.mark.slow


def write_trace(path, prefixes):
    """Requests 40 ms apart, each with one of so many prefixes of 2,048 tokens."""
    rng = random.Random(0)
    order = [number % prefixes for number in range(48)]
    rng.shuffle(order)
    rows = (
        {"timestamp": 40 * at, "input_length": 2100, "output_length": 4}
        | {"hash_ids": [*range(4 * prefix, 4 * prefix + 4), 1000 + at]}
        for at, prefix in enumerate(order)
    )
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def test_a_shuffled_batch_hits_though_its_prefixes_are_three_times_the_caches(smollm2, start, tmp_path):
    timing = Timing(prefill_tokens_per_s=100_000, cache_tokens=400 * 4000 // 3 // 4)
    fleet = start(TimedFleet(smollm2, 4, tmp_path, timing))
    router = start(Router("--worker-urls", *fleet.sidecar_urls, "--model", smollm2)).ready(4)
    prefixes = [tokens(number, 4000) for number in range(400)]
    bodies = [{"model": "m", "prompt": prefixes[n % 400] + tokens(f"q{n}", 30), "max_tokens": 16} for n in range(2000)]
    random.Random(0).shuffle(bodies)
    rows = ({"custom_id": str(n), "url": "/v1/completions", "body": body} for n, body in enumerate(bodies))
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    done = run_cli("batch", tmp_path / "in.jsonl", "--output", tmp_path / "out.jsonl", "--url", router.url, "--json")
    print(done.stdout, done.stderr)
    summary = json.loads(done.stdout)
    assert (summary["served"], summary["hit_rate"] >= 0.7) == (2000, True)


@pytest.mark.parametrize(("prefixes", "outcome"), [(12, "better"), (48, "no_difference")])
def test_compare_tells_round_robin_from_the_default_only_where_prefixes_are_reused(
    smollm2, start, tmp_path, prefixes, outcome
):
    fleet = start(TimedFleet(smollm2, 4, tmp_path))
    trace, page = write_trace(tmp_path / "trace.jsonl", prefixes), tmp_path / "report.html"
    flags = "--worker-urls", *fleet.sidecar_urls, "--model", smollm2, "--report", page, "--json"
    done = run_cli("compare", trace, *flags)
    assert done.returncode == 0, done.stderr
    verdict = json.loads(done.stdout)["verdicts"]["round_robin"]
    print(verdict["text"])
    assert (verdict["outcome"], "hit_rate" in verdict["better_in"]) == (outcome, outcome == "better")
    assert "round_robin" in page.read_text()
