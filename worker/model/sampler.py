"""Chooses a token from each row of logits, on their device and without waiting for it.

A draw is a race (the Gumbel-max trick): each token gets noise that is a hash of the seed, the position and its own
id, and the highest sum of logit and noise wins. There is no generator whose state a batch could disturb. Rounding
differences between batch shapes change the winner only in a near tie, whereas a search of the cumulative
distribution would feel the error of every token before it.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from ..engine.plan import NO_TOKEN, Sampling
from ..kernels.paged import Draw, upload

RECORD = np.dtype([("seed", "u8"), ("top_k", "i8"), ("temperature", "f8"), ("top_p", "f8"), ("min_p", "f8")])

# SplitMix64's constants.
_STRIDE = 0x9E3779B97F4A7C15
_MIX_ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB))


def sample(logits: Tensor, samplings: Sequence[Sampling], positions: ArrayLike, draw: Draw | None = None) -> Tensor:
    """One token for each row of float32 `logits`. `positions` are those that the new tokens will have."""
    settings = np.frombuffer(b"".join([sampling.record for sampling in samplings]), dtype=RECORD)
    streams = _mixed(_mixed(settings["seed"]) + np.asarray(positions, dtype=np.uint64) * np.uint64(_STRIDE))
    return (draw or _draw_in_torch)(logits, settings, streams)


def _draw_in_torch(logits: Tensor, settings: NDArray[np.void], streams: NDArray[np.uint64]) -> Tensor:
    peaks, tokens = logits.max(dim=1)
    drawn = settings["temperature"] > 0
    if drawn.any():
        # A row's route depends on its own settings alone, and only the truncated ones pay for a sort.
        truncated = (settings["top_p"] < 1) | (settings["top_k"] < logits.shape[1])
        for chosen, truncate in ((drawn & ~truncated, False), (drawn & truncated, True)):
            rows = np.flatnonzero(chosen)
            if len(rows):
                own = settings[rows]
                integers = upload(np.stack([rows, streams[rows].view(np.int64), own["top_k"]]), logits.device)
                tokens.index_copy_(0, integers[0], _draw(logits, peaks, integers, own, truncate))
    return tokens.masked_fill_((peaks - peaks).isnan(), NO_TOKEN)  # true for a NaN peak and for an infinite one


def report_logprobs(logits: Tensor, tokens: Tensor, top: int) -> Tensor:
    """A float64 row for each token: its logprob, the `top` highest logprobs, and their tokens."""
    logprobs = logits.log_softmax(dim=1)
    highest, likeliest = logprobs.topk(top, dim=1)
    chosen = logprobs.gather(1, tokens.clamp(min=0)[:, None])
    return torch.cat([chosen.double(), highest.double(), likeliest.double()], dim=1)


def _draw(logits: Tensor, peaks: Tensor, integers: Tensor, settings: NDArray[np.void], truncate: bool) -> Tensor:
    """Temperature, min-p, top-k and top-p, each over what the one before leaves. The likeliest token always stays."""
    rows = integers[0]
    streams = integers[1, :, None]
    top_k = integers[2, :, None]
    top_p = np.where(settings["top_p"] < 1, settings["top_p"], np.inf)
    reals = np.stack([settings["temperature"], settings["min_p"], top_p]).astype(np.float32)
    temperature, min_p, most_mass = upload(reals, logits.device)[:, :, None].unbind()
    scores = logits.index_select(0, rows).sub_(peaks.index_select(0, rows)[:, None]).div_(temperature)
    if settings["min_p"].any():
        scores.masked_fill_(scores < min_p.log(), -torch.inf)
    ranks = torch.arange(logits.shape[1], device=logits.device)
    if not truncate:
        return scores.add_(_gumbel_noise(streams, ranks)).argmax(dim=1)
    scores, token_ids = scores.sort(dim=1, descending=True, stable=True)
    scores.masked_fill_(ranks >= top_k, -torch.inf)
    scores[:, 1:].masked_fill_(scores.softmax(dim=1).cumsum(dim=1)[:, :-1] >= most_mass, -torch.inf)
    winners = scores.add_(_gumbel_noise(streams, token_ids)).argmax(dim=1, keepdim=True)
    return token_ids.gather(1, winners).squeeze(1)


def _mixed(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    for shift, multiplier in _MIX_ROUNDS:
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(multiplier)
    return bits ^ (bits >> np.uint64(31))


def _gumbel_noise(streams: Tensor, token_ids: Tensor) -> Tensor:
    bits = streams + token_ids * (_STRIDE - 2**64)  # torch's integers are signed
    for shift, multiplier in _MIX_ROUNDS:
        bits ^= _shift_right(bits, shift)
        bits *= multiplier - 2**64
    # Winning noise comes from uniforms near 0, where float32 is finest, so rare tokens keep their true odds.
    uniform = (_shift_right(bits, 11).float() * 2.0**-53).clamp_(2.0**-54, 1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _shift_right(bits: Tensor, shift: int) -> Tensor:
    """A logical shift: torch's own copies the sign bit."""
    return (bits >> shift).bitwise_and_((1 << (64 - shift)) - 1)
