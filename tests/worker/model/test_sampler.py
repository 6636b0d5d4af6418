import math

import pytest
import torch

from worker.engine.plan import NO_TOKEN, Sampling
from worker.model.sampler import report_logprobs, sample

ODDS = [0.1, 0.4, 0.05, 0.25, 0.2]
LOGITS = torch.tensor(ODDS).log() + 7
DRAWS = 8000


def shares(tokens):
    return (tokens.bincount(minlength=len(ODDS)) / len(tokens)).tolist()


def draw_by_seed(**options):
    return sample(LOGITS.expand(DRAWS, -1), [Sampling(seed=seed, **options) for seed in range(DRAWS)], [9] * DRAWS)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, ODDS),
        ({"temperature": 0.5}, [odds**2 for odds in ODDS]),
        ({"temperature": 2, "top_k": 4}, [0.1**0.5, 0.4**0.5, 0, 0.25**0.5, 0.2**0.5]),
        ({"min_p": 0.4}, [0, 0.4, 0, 0.25, 0.2]),
        ({"min_p": 0.3, "temperature": 0.5, "top_k": 4}, [0, 0.4**2, 0, 0.25**2, 0]),
        ({"top_k": 2}, [0, 0.4, 0, 0.25, 0]),
        ({"top_p": 0.7}, [0, 0.4, 0, 0.25, 0.2]),
        ({"top_p": 0.7, "top_k": 3}, [0, 0.4, 0, 0.25, 0]),  # 0.65 of the whole, but 0.76 of the top three
        ({"top_p": 0.7, "temperature": 0.5}, [0, 0.4**2, 0, 0.25**2, 0]),
        ({"top_k": 10**30}, ODDS),
        ({"top_k": 10**30, "top_p": 0.999}, ODDS),
        ({"temperature": math.inf, "top_k": 3}, [0, 1, 0, 1, 1]),
    ],
)
def test_draws_follow_the_distribution_that_the_options_leave(options, weights):
    observed = shares(draw_by_seed(**options))
    assert observed == pytest.approx([weight / sum(weights) for weight in weights], abs=0.02)
    assert [share > 0 for share in observed] == [weight > 0 for weight in weights]


@pytest.mark.parametrize(
    "options",
    [{"temperature": value} for value in (0, 5e-324, 1e-40, 2e-5)] + [{"top_k": 1}, {"top_p": 0}, {"top_p": 1e-300}],
)
def test_extreme_options_choose_the_likeliest_token(options):
    assert draw_by_seed(**options).unique().tolist() == [1]


@pytest.mark.parametrize("seed", [0, 2**64 - 1])
def test_one_seed_draws_independently_at_each_position(seed):
    tokens = sample(LOGITS.expand(DRAWS, -1), [Sampling(seed=seed)] * DRAWS, range(DRAWS))
    assert shares(tokens) == pytest.approx(ODDS, abs=0.02)
    repeats = (tokens[1:] == tokens[:-1]).float().mean().item()
    assert repeats == pytest.approx(sum(odds**2 for odds in ODDS), abs=0.02)


def test_a_row_that_is_not_finite_gets_no_token_and_spoils_no_other():
    logits = torch.stack([LOGITS, LOGITS.index_fill(0, torch.tensor(2), torch.nan), LOGITS + torch.inf])
    for sampling in (Sampling(0), Sampling(1e-3), Sampling(top_k=1)):
        assert sample(logits, [sampling] * 3, [0] * 3).tolist() == [1, NO_TOKEN, NO_TOKEN]


def test_logprobs_are_the_logs_of_the_odds():
    [report] = report_logprobs(LOGITS[None], torch.tensor([2]), 2).tolist()
    assert report == pytest.approx([math.log(0.05), math.log(0.4), math.log(0.25), 1, 3], abs=1e-5)


def test_a_long_tail_gets_its_share():
    vocab_size, draws = 20000, 600
    logits = torch.zeros(vocab_size)
    logits[0] = math.log(vocab_size)
    tokens = sample(logits.expand(draws, -1), [Sampling(seed=seed) for seed in range(draws)], [0] * draws)
    tail = tokens[tokens > 0]
    assert len(tail) / draws == pytest.approx(0.5, abs=0.07)
    assert tail.float().mean().item() / vocab_size == pytest.approx(0.5, abs=0.06)


def test_a_row_draws_the_same_in_any_batch():
    kinds = [{}, {"temperature": 0}, {"top_k": 20}, {"top_p": 0.8, "temperature": 1.5}]
    samplings = [Sampling(seed=row, **kinds[row % 4]) for row in range(40)]
    logits = torch.randn(40, 300, generator=torch.Generator().manual_seed(0))
    alone = [sample(logits[row : row + 1], [samplings[row]], [row * 3]).item() for row in range(40)]
    assert sample(logits, samplings, range(0, 120, 3)).tolist() == alone
