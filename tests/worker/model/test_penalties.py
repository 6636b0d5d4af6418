import pytest
import torch

from worker.engine.plan import Chunk, History, Sampling
from worker.model.penalties import adjust

LOGITS = [4.0, -4.0, 4.0, -4.0, 4.0]
PROMPT, OUTPUT = [0, 1, 1], [2, 3, 2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"presence_penalty": 1}, [4, -4, 3, -5, 4]),
        ({"frequency_penalty": -0.5}, [4, -4, 5, -3.5, 4]),
        ({"repetition_penalty": 2}, [2, -8, 2, -8, 4]),
        ({"logit_bias": ((4, -1.0), (0, 2.0))}, [6, -4, 4, -4, 3]),
        ({"logit_bias": ((2, 4.0),), "repetition_penalty": 2, "frequency_penalty": 1}, [2, -8, 2, -9, 4]),
    ],
)
@pytest.mark.parametrize("known_tokens", [5, 6])
def test_only_the_row_that_asks_is_adjusted(options, expected, known_tokens):
    sampling, logits = Sampling(**options), torch.tensor([LOGITS] * 2)
    history = History((PROMPT + OUTPUT)[:known_tokens], 3) if sampling.penalized else None
    chunks = [Chunk([0], 5, [0], Sampling()), Chunk([0], 5, [0], sampling, history=history)]
    adjusted = adjust(logits, chunks, [chunk.sampling for chunk in chunks], torch.tensor([1, OUTPUT[-1]]))
    assert (adjusted.tolist(), logits.tolist()) == ([LOGITS, expected], [LOGITS] * 2)


def test_the_prompts_last_token_is_no_output():
    sampling = Sampling(presence_penalty=1, repetition_penalty=2)
    chunk = Chunk([4, 0], 0, [0], sampling, history=History([4, 0], 2))
    assert adjust(torch.tensor([LOGITS]), [chunk], [sampling], torch.tensor([0])).tolist() == [[2, -4, 4, -4, 2]]


def test_a_mask_leaves_only_its_tokens_whatever_their_bias():
    sampling, logits = Sampling(logit_bias=((0, 100.0),)), torch.zeros(2, 11)
    chunks = [Chunk([0], 5, [0], Sampling()), Chunk([0], 5, [0], sampling, mask=bytes([0b10, 0b101, 0, 0]))]
    adjusted = adjust(logits, chunks, [chunk.sampling for chunk in chunks], torch.tensor([0, 0]))
    assert [row.isfinite().nonzero().flatten().tolist() for row in adjusted] == [list(range(11)), [1, 8, 10]]
