import gzip
import json

import pytest

from router.tools.simulator.results import distinct_tokens, pooled_hit_rate
from router.tools.simulator.trace import as_lines, read_trace, shrink
from router.tools.simulator.workloads import WORKLOADS, generate
from worker.protocol.errors import SetupError


def line(timestamp, tokens, ids, **more):
    return json.dumps({"timestamp": timestamp, "input_length": tokens, "output_length": 5, "hash_ids": ids} | more)


LINES = [line(1000, 1100, [7, 8, 9]), line(2500, 1536, [7, 8, 10]), line(3000, 40, [11])]
TEXT = "\n".join(LINES) + "\n"


@pytest.fixture
def read(tmp_path):
    def write_and_read(content, block_size=None):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, block_size)

    return write_and_read


def unlimited_hit_rate(trace):
    return pooled_hit_rate(trace, distinct_tokens(trace))


def test_time_starts_at_zero_and_only_full_blocks_are_kept(read):
    trace = read(TEXT)
    assert trace.block_size == 512
    found = [(each.arrival_s, each.prompt_tokens, list(each.blocks)) for each in trace.requests]
    assert found == [(0, 1100, [0, 1]), (1.5, 1536, [0, 1, 3]), (2, 40, [])]


@pytest.mark.parametrize(
    "content",
    [
        gzip.compress(TEXT.encode(), mtime=0),
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        gzip.compress(TEXT.encode("utf-16"), mtime=0),
        "\n\n" + TEXT.replace("\n", " \n\t\n").rstrip(),
        TEXT.replace("timestamp", "Timestamp").replace("1100", '"1100"'),
    ],
    ids=["gzip", "BOM and CRLF", "gzipped UTF-16", "blank lines", "case and quotes"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, content):
    assert read(content) == read(TEXT)


def test_lines_may_come_in_any_order(read):
    assert [each.prompt_tokens for each in read("\n".join(reversed(LINES))).requests] == [1100, 1536, 40]


@pytest.mark.parametrize("size", [1, 16, 48, 64, 512, 2048])
@pytest.mark.parametrize("partial_has_id", [True, False])
def test_the_block_size_is_detected(read, size, partial_has_id):
    lengths = [200 * size + size // 2, 97 * size + size // 3, 300 * size]
    counts = [-(-tokens // size) if partial_has_id else tokens // size for tokens in lengths]
    trace = read("\n".join(line(0, tokens, list(range(n))) for tokens, n in zip(lengths, counts, strict=True)))
    assert (trace.block_size, [len(each.blocks) for each in trace.requests]) == (size, [200, 97, 300])


def test_an_unclear_block_size_is_asked_for(read):
    with pytest.raises(SetupError, match="--trace-block-size"):
        read(line(0, 70, [1, 2]))
    assert read(line(0, 70, [1, 2]), 64).block_size == read(line(0, 70, [1, 2], block_size=64)).block_size == 64


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("{", "JSON"),
        ("[1]", "one JSON object"),
        ('{"timestamp": 1}', "input_length"),
        (line(-1, 10, [1]), "timestamp"),
        (line(1, 0, []), "input_length"),
        (line(1, 90_000, [1]), "do not fit"),
        (line(1, 10, [1], version=2), "version 2"),
    ],
)
def test_a_bad_line_is_named(read, bad, cause):
    with pytest.raises(SetupError, match=f"line 5.*{cause}"):
        read(f"{TEXT}\n{bad}\n")


@pytest.mark.parametrize(
    ("content", "cause"), [("\n", "no requests"), (gzip.compress(b"\n", mtime=0)[:-4], "damaged"), (b"\xe9\n", "UTF-8")]
)
def test_a_file_that_is_no_trace_says_why(read, content, cause):
    with pytest.raises(SetupError, match=cause):
        read(content)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_workload_follows_from_its_seed_whatever_its_length(workload):
    trace = generate(workload, 200, seed=1)
    arrivals_s = [each.arrival_s for each in trace.requests]
    assert (len(arrivals_s), arrivals_s[0], arrivals_s) == (200, 0, sorted(arrivals_s))
    assert trace.requests[:50] == generate(workload, 50, seed=1).requests != generate(workload, 50, seed=2).requests


@pytest.mark.parametrize(
    ("workload", "low", "high"), [("chat", 0.3, 0.7), ("agent", 0.8, 1), ("documents", 0.7, 1), ("no_reuse", 0, 0)]
)
def test_a_workload_shares_what_its_name_says(workload, low, high):
    assert low <= unlimited_hit_rate(generate(workload, 1500)) <= high


def test_load_sets_how_often_conversations_start():
    slow, usual = (generate("no_reuse", 100, load=load).requests[-1].arrival_s for load in (0.1, 1))
    assert slow == pytest.approx(10 * usual, rel=0.01)


@pytest.mark.parametrize("workload", WORKLOADS)
def test_a_written_trace_reads_back_with_the_same_sharing(read, workload):
    trace = generate(workload, 300)
    back = read(b"".join(as_lines(trace)))
    assert unlimited_hit_rate(back) == unlimited_hit_rate(trace)
    for ours, theirs in zip(back.requests, trace.requests, strict=True):
        assert (ours.prompt_tokens, ours.output_tokens) == (theirs.prompt_tokens, theirs.output_tokens)
        assert ours.arrival_s == pytest.approx(theirs.arrival_s)


@pytest.mark.parametrize("factor", [1, 32, 256])
def test_shrinking_keeps_every_block(factor):
    trace = generate("no_reuse", 300)
    small = shrink(trace, factor)
    assert small.block_size * factor == 512
    for ours, theirs in zip(small.requests, trace.requests, strict=True):
        assert (ours.blocks, ours.prompt_tokens // small.block_size) == (theirs.blocks, len(theirs.blocks))
        assert min(ours.prompt_tokens, ours.output_tokens) >= 1
        assert abs(ours.output_tokens - theirs.output_tokens / factor) <= 1


@pytest.mark.parametrize(("factor", "cause"), [(10, "does not divide"), (512, "leaves nothing")])
def test_a_factor_that_would_change_the_sharing_is_refused(read, factor, cause):
    with pytest.raises(SetupError, match=cause):
        shrink(read(TEXT), factor)


def test_the_pooled_cache_evicts_the_ends_of_old_prompts_first(read):
    trace = read("\n".join([line(0, 1024, [1, 2]), line(1, 512, [3]), line(2, 1024, [1, 2])]))
    assert [pooled_hit_rate(trace, blocks * 512) for blocks in (1, 2, 3)] == [0, 1 / 5, 2 / 5]


@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_one_array_reads_like_lines(read, indent, encoding):
    array = json.dumps([json.loads(each) for each in LINES], indent=indent)
    assert read(f"\n {array}\n".encode(encoding)) == read(TEXT)


@pytest.mark.parametrize(
    ("content", "cause"), [(f"[{LINES[0]}, 3]", "item 2"), (f"[{LINES[0]}", "truncated"), ("[]", "no requests")]
)
def test_a_bad_array_says_where(read, content, cause):
    with pytest.raises(SetupError, match=cause):
        read(content)


def test_qwen_bailian_rows_count_seconds_and_hash_each_block_alone(read):
    rows = [(0.5, [1, 2, 3]), (61.114, [4, 2, 3]), (62, [4, 3, 2])]
    lines = [line(time_s, 48, ids, chat_id=n, parent_chat_id=-1) for n, (time_s, ids) in enumerate(rows)]
    trace = read("\n".join(lines))
    assert [each.arrival_s for each in trace.requests] == pytest.approx([0, 60.614, 61.5])
    assert (trace.block_size, unlimited_hit_rate(trace)) == (16, 1 / 9)


SHARE_GPT = {"id": "a", "conversations": [{"from": "human", "value": "Hello"}]}


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:00:00.1,10,2\n", "Azure"),
        ('"TIMESTAMP";"NumImages";"ContextTokens";"GeneratedTokens"\r\n', "Azure"),
        ("Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n1,GPT-4,3,4,7,API log\n", "BurstGPT"),
        ("arrived_at,num_prefill_tokens\n1,2\n", "CSV"),
        (json.dumps([SHARE_GPT], indent=2), "ShareGPT"),
        (json.dumps(SHARE_GPT), "ShareGPT"),
        ('{"messages": []}', "file of prompts"),
        (b"PAR1\x15\x04\xff", "Parquet"),
    ],
)
def test_another_format_is_refused_by_name(read, content, name):
    with pytest.raises(SetupError, match=f"{name}.*timestamp.*input_length, output_length and hash_ids"):
        read(content)
