"""Applies `logit_bias`, the penalties and a grammar's mask, on the device and without waiting for it."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..engine.plan import Chunk, History, Sampling
from ..kernels.paged import upload


def adjust(logits: Tensor, chunks: Sequence[Chunk], samplings: Sequence[Sampling], last_tokens: Tensor) -> Tensor:
    """Leaves `logits` as they are. `last_tokens` has each chunk's last token, which the host may not know yet."""
    biases = [(row, *bias) for row, sampling in enumerate(samplings) for bias in sampling.logit_bias]
    if biases:
        rows, tokens, amounts = np.array(biases).T
        places = upload((rows * logits.shape[1] + tokens).astype(np.int64), logits.device)
        logits = logits.flatten().index_add(0, places, upload(amounts.astype(np.float32), logits.device))
        logits = logits.view(len(samplings), -1)
    if penalized := [row for row, chunk in enumerate(chunks) if chunk.history is not None]:
        index = upload(np.array(penalized), logits.device)
        lowered = _penalize(logits[index], [chunks[row] for row in penalized], last_tokens[index])
        logits = logits.index_copy(0, index, lowered)
    if masks := {row: chunk.mask for row, chunk in enumerate(chunks) if chunk.mask is not None}:
        index = upload(np.array(list(masks)), logits.device)
        logits = logits.index_copy(0, index, _within(logits[index], list(masks.values())))
    return logits


def _within(logits: Tensor, masks: list[bytes]) -> Tensor:
    packed = upload(np.frombuffer(bytearray().join(masks), np.uint8), logits.device).view(len(masks), -1, 1)
    bits = packed >> torch.arange(8, dtype=torch.uint8, device=logits.device) & 1
    return logits.masked_fill_(bits.flatten(1)[:, : logits.shape[1]] == 0, -torch.inf)


def _prompt_mask(history: History, logits: Tensor) -> Tensor:
    """Made at a request's first token, so that no later step reads its prompt."""
    if history.prompt_mask is None:
        mask = np.zeros(logits.shape[1], np.bool_)
        mask[np.asarray(history.tokens[: history.prompt_tokens])] = True
        history.prompt_mask = upload(mask, logits.device)
    kept: Tensor = history.prompt_mask
    return kept


def _penalize(logits: Tensor, chunks: list[Chunk], last_tokens: Tensor) -> Tensor:
    """Repetition looks at the prompt and the output; presence and frequency, at the output alone."""
    device = logits.device
    vocab_size = logits.shape[1]
    in_prompt = []
    in_output = []
    settings = []
    for row, chunk in enumerate(chunks):
        history = chunk.history
        sampling = chunk.sampling
        assert history is not None and sampling is not None
        last = chunk.start + len(chunk.tokens) - 1
        in_prompt.append(_prompt_mask(history, logits))
        in_output.append(np.array(history.tokens[history.prompt_tokens : last], dtype=np.int64) + row * vocab_size)
        penalties = (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty)
        settings.append((*penalties, last >= history.prompt_tokens))
    repetition, frequency, presence, last_is_output = upload(np.array(settings, np.float32), device).chunk(4, dim=1)

    outputs = upload(np.concatenate(in_output), device)
    counts = torch.zeros_like(logits).scatter_(1, last_tokens[:, None].long(), last_is_output)
    counts.view(-1).index_add_(0, outputs, logits.new_ones(len(outputs)))
    present = counts > 0
    seen = present | torch.stack(in_prompt)
    logits = torch.where(seen, torch.where(logits > 0, logits / repetition, logits * repetition), logits)
    return logits.sub_(frequency * counts).sub_(presence * present)
