"""Chooses a token from each row of logits.

A draw is a race (the Gumbel-max trick): each token gets noise that is a hash of the seed, the position and its own
id, and the highest sum of logit and noise wins. There is no generator whose state a batch could disturb. Rounding
differences between batch shapes change the winner only in a near tie, whereas a search of the cumulative
distribution would feel the error of every token before it.
"""

import struct
from collections.abc import Sequence

import torch
import xxhash
from torch import Tensor

from ..engine.plan import Sampling

_GREEDY_BELOW_TEMPERATURE = 1e-5
_MAX_TEMPERATURE = 1e30  # finite in float32

# SplitMix64's constants, as signed integers.
_STRIDE = 0x9E3779B97F4A7C15 - 2**64
_MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64))


def sample(logits: Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> Tensor:
    """One token for each row of float32 `logits`. `positions` are those that the new tokens will have."""
    vocab_size = logits.shape[1]
    # A row's route depends on its own settings alone, and only the truncated ones pay for a sort.
    whole: list[int] = []
    truncated: list[int] = []
    for row, sampling in enumerate(samplings):
        if sampling.temperature >= _GREEDY_BELOW_TEMPERATURE:
            (truncated if sampling.top_p < 1 or 0 < sampling.top_k < vocab_size else whole).append(row)

    tokens = logits.argmax(dim=1)
    for rows, draw in ((whole, _draw_whole), (truncated, _draw_truncated)):
        if rows:
            index = torch.tensor(rows, device=logits.device)
            streams = _column([_stream(samplings[row].seed, positions[row]) for row in rows], torch.int64, logits)
            tokens[index] = draw(logits[index], [samplings[row] for row in rows], streams)
    return tokens


def _draw_whole(logits: Tensor, samplings: list[Sampling], streams: Tensor) -> Tensor:
    token_ids = torch.arange(logits.shape[1], device=logits.device)
    return (_tempered(logits, samplings) + _gumbel_noise(streams, token_ids)).argmax(dim=1)


def _draw_truncated(logits: Tensor, samplings: list[Sampling], streams: Tensor) -> Tensor:
    """Top-k first, then top-p over what it leaves."""
    vocab_size = logits.shape[1]
    top_k = _column([s.top_k if 0 < s.top_k < vocab_size else vocab_size for s in samplings], torch.int64, logits)
    top_p = _column([s.top_p if s.top_p < 1 else torch.inf for s in samplings], torch.float32, logits)

    ranked, token_ids = logits.sort(dim=1, descending=True, stable=True)
    scores = _tempered(ranked, samplings)
    scores.masked_fill_(torch.arange(vocab_size, device=logits.device) >= top_k, -torch.inf)
    mass_before = scores.softmax(dim=1).cumsum(dim=1)[:, :-1]
    scores[:, 1:].masked_fill_(mass_before >= top_p, -torch.inf)  # the likeliest token always stays
    winners = (scores + _gumbel_noise(streams, token_ids)).argmax(dim=1, keepdim=True)
    return token_ids.gather(1, winners).squeeze(1)


def _tempered(logits: Tensor, samplings: list[Sampling]) -> Tensor:
    temperatures = _column([min(s.temperature, _MAX_TEMPERATURE) for s in samplings], torch.float32, logits)
    return (logits - logits.amax(dim=1, keepdim=True)) / temperatures


def _stream(seed: int, position: int) -> int:
    return xxhash.xxh3_64_intdigest(struct.pack("<QQ", seed, position)) - 2**63


def _gumbel_noise(streams: Tensor, token_ids: Tensor) -> Tensor:
    bits = streams + token_ids * _STRIDE
    for shift, multiplier in _MIX_ROUNDS:
        bits ^= _shift_right(bits, shift)
        bits *= multiplier
    # Winning noise comes from uniforms near 0, where float32 is finest, so rare tokens keep their true odds.
    uniform = (_shift_right(bits, 11).float() * 2.0**-53).clamp_(2.0**-54, 1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    """A logical shift: torch's own copies the sign bit."""
    return (bits >> shift).bitwise_and_((1 << (64 - shift)) - 1)


def _column(values: Sequence[float], dtype: torch.dtype, beside: Tensor) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=beside.device)[:, None]
