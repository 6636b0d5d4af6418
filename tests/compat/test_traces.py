"""A trace that the release wrote is read whole, and a current router can go on with it."""

import json

import pytest

from tests.compat import released_docs
from tests.compat.engines import prompt
from tests.compat.facts import value_facts
from tests.compat.versions import CURRENT, RELEASED, VERSIONS, in_parallel
from tests.support.zmq_engine import ZmqEngine

pytestmark = pytest.mark.compat

PROMPTS = [prompt(1, 200), prompt(1, 200) + prompt(2, 100), prompt(3, 30)]


def reading(version, trace):
    """The figures of a simulation that depend on the trace alone, and not on placement or timing."""
    report = version.json("simulate", trace, "--policy", "round_robin")
    figures = report["policies"]["round_robin"]
    of_trace = {name: report[name] for name in ("requests", "unlimited_hit_rate", "pooled_hit_rate")}
    return of_trace | {name: figures[name] for name in ("completed", "prompt_tokens")}


def record(start, version, model, trace):
    engine = start(ZmqEngine())
    flags = "--worker-urls", engine.url, "--model", model, "--record-trace", trace, "--record-key", "key"
    router = start(version.router(*flags)).ready()
    for tokens in PROMPTS:
        router.record(router.complete(tokens))
    router.process.terminate()
    assert router.process.wait() == 0


def test_each_generated_workload_is_read_as_the_release_reads_it(assert_kept, tmp_path):
    traces = {name: tmp_path / f"{name}.jsonl.gz" for name in released_docs.first_column("simulator.md", "Workloads")}
    for name, path in traces.items():
        RELEASED.output("generate", name, "--requests", 40, "--output", path)
    traces["the example in the docs"] = tmp_path / "example.jsonl"
    [example] = [block for block in released_docs.code_blocks("json") if "hash_ids" in block]
    traces["the example in the docs"].write_text(example)

    def facts(version):
        return list(value_facts({name: reading(version, path) for name, path in traces.items()}))

    assert_kept(*in_parallel(facts, VERSIONS))


def test_a_current_router_appends_to_a_recorded_trace_with_the_same_block_ids(assert_kept, start, smollm2, tmp_path):
    trace = tmp_path / "recorded.jsonl"
    record(start, RELEASED, smollm2, trace)
    released_text = trace.read_text()
    assert reading(CURRENT, trace) == reading(RELEASED, trace)

    record(start, CURRENT, smollm2, trace)
    assert trace.read_text().startswith(released_text)
    records = [json.loads(line) | {"timestamp": 0} for line in trace.read_text().splitlines()]
    assert_kept(value_facts(records[: len(PROMPTS)]), value_facts(records[len(PROMPTS) :]))
    joined = reading(CURRENT, trace)
    assert joined == reading(RELEASED, trace)
    assert joined["prompt_tokens"] == 2 * sum(map(len, PROMPTS))
