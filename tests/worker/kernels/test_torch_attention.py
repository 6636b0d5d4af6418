import pytest

from tests.worker.kernels.attention_checks import CHECKS
from worker.kernels.paged import Paging, Span
from worker.kernels.torch_attention import GATHER_TOKENS, TorchAttention, like_spans


@pytest.mark.parametrize("check", CHECKS)
def test_torch_attention_matches_the_reference(check):
    CHECKS[check](TorchAttention)


def decodes(contexts):
    return Paging([Span(context - 1, 1, range(context // 16 + 1)) for context in contexts], block_size=16)


def test_one_long_sequence_does_not_pad_many_short_ones():
    contexts = [*range(20, 120), 8000, *range(120, 220)]
    batches = list(like_spans(decodes(contexts)))
    assert sorted(span for batch in batches for span in batch) == list(range(len(contexts)))
    assert sum(len(batch) * max(contexts[span] for span in batch) for batch in batches) < 2 * sum(contexts)
    assert len(batches) < 10


def test_many_long_sequences_are_not_gathered_at_once():
    assert all(len(batch) * 3000 <= GATHER_TOKENS for batch in like_spans(decodes([3000] * 50)))
