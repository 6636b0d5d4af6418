import pytest

from tests.worker.kernels.attention_checks import CHECKS
from worker.engine.plan import Chunk
from worker.kernels.paged import Paging
from worker.kernels.torch_kernels import GATHER_TOKENS, TorchKernels, like_chunks


@pytest.mark.parametrize("check", [name for name in CHECKS if not name.startswith("fused")])
def test_torch_attention_matches_the_reference(check):
    CHECKS[check](TorchKernels)


def decodes(contexts):
    return Paging([Chunk([0], context - 1, range(context // 16 + 1), None) for context in contexts], block_size=16)


def test_one_long_sequence_does_not_pad_many_short_ones():
    contexts = [*range(20, 120), 8000, *range(120, 220)]
    batches = list(like_chunks(decodes(contexts)))
    assert sorted(span for batch in batches for span in batch) == list(range(len(contexts)))
    assert sum(len(batch) * max(contexts[span] for span in batch) for batch in batches) < 2 * sum(contexts)
    assert len(batches) < 10


def test_many_long_sequences_are_not_gathered_at_once():
    assert all(len(batch) * 3000 <= GATHER_TOKENS for batch in like_chunks(decodes([3000] * 50)))
