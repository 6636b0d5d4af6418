"""Runs the scheduler's plans on a model and its KV memory."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..engine.plan import Chunk, Compute, Logprobs, Plan, Sampled, Sampling
from ..kernels.paged import Backend, Batch, Draw, Paging, upload
from ..protocol.errors import SetupError
from ..protocol.feed import Tier
from .checkpoint import Checkpoint
from .config import read_config
from .devices import set_up_thread
from .graphs import StepGraphs
from .kv_memory import KVMemory, block_bytes, kv_identity
from .penalties import adjust
from .sampler import report_logprobs, sample
from .transformer import Transformer

# Sampling holds several arrays the size of the vocabulary for each row, so rows go through it this many at a time.
SAMPLE_ROWS = 256


class ModelRunner:
    """The `Runner` in torch. Any thread may launch, one at a time.

    On a GPU a launch only queues work. The one wait of a step is for its sampled tokens.
    """

    def __init__(
        self,
        model: Transformer,
        memory: KVMemory,
        backend: Backend,
        *,
        graphs: StepGraphs | None = None,
        draw: Draw | None = None,
        threads: int | None = None,
        path: str = "torch",
        fallbacks: tuple[str, ...] = (),
    ) -> None:
        self._model = model
        self._memory = memory
        self._backend = backend
        self._graphs = graphs
        self._draw = draw
        self._threads = threads
        self._streams: Any = torch.get_device_module(model.device)
        self._sampled_last = torch.zeros(1, dtype=torch.int32, device=model.device)
        self.device_blocks = len(memory.device)
        self.host_blocks = len(memory.host)
        self.max_context_tokens = model.config.max_context_tokens
        self.vocab_size = model.config.vocab_size
        self.eos_token_ids = model.config.eos_token_ids
        self.compute = Compute(str(model.device), str(model.dtype).removeprefix("torch."), path, fallbacks)
        self.block_bytes = block_bytes(model, memory.block_size)
        self.kv_identity = kv_identity(model, memory.block_size)
        self.overlaps = model.device.type == "cuda"

    def run(self, plan: Plan) -> list[int]:
        return self.launch(plan)().tokens

    def launch(self, plan: Plan) -> Callable[[], Sampled]:
        set_up_thread(self._model.device, self._threads)
        with torch.inference_mode():
            self._memory.move(plan.offloads, plan.restores)
            if not plan.chunks:
                return Sampled
            paging = Paging(plan.chunks, self._memory.block_size)
            samplings = [chunk.sampling for chunk in plan.chunks if chunk.sampling is not None]
            sampled: Sequence[int] = range(len(plan.chunks))
            if len(samplings) < len(sampled):
                sampled = [index for index, chunk in enumerate(plan.chunks) if chunk.sampling is not None]
            hidden, last_tokens = self._forward(paging, sampled or [0])
            self._memory.note_step(paging.tables)
            if not sampled:
                return Sampled
            chunks = plan.chunks if len(sampled) == len(plan.chunks) else [plan.chunks[index] for index in sampled]
            positions = paging.context_tokens if chunks is plan.chunks else paging.context_tokens[sampled]
            return self._sample(chunks, samplings, positions, hidden, last_tokens)

    def read_blocks(self, places: Sequence[tuple[Tier, int]]) -> list[bytes]:
        set_up_thread(self._model.device, self._threads)
        with torch.inference_mode():
            return self._memory.read(places)

    def write_host_blocks(self, slots: Sequence[int], blocks: Sequence[bytes]) -> None:
        set_up_thread(self._model.device, self._threads)
        with torch.inference_mode():
            self._memory.write_host(slots, blocks)

    def open_weights(self, folder: Path) -> Callable[[], None]:
        model = self._model
        theirs, ours = read_config(folder).arithmetic(), model.config.arithmetic()
        for name in ours.__struct_fields__:
            if getattr(theirs, name) != getattr(ours, name):
                raise SetupError(f"{folder} has {name} {getattr(theirs, name)}, and this model {getattr(ours, name)}")
        checkpoint = Checkpoint(folder, torch.device("meta"), model.dtype)
        Transformer(model.config, checkpoint)  # checks every tensor, and keeps none
        checkpoint.restart_on(model.device)
        return partial(self._load_weights, checkpoint)

    def _load_weights(self, checkpoint: Checkpoint) -> None:
        set_up_thread(self._model.device, self._threads)
        with torch.inference_mode():
            self._model.reload(checkpoint)
        self.kv_identity = kv_identity(self._model, self._memory.block_size)

    def _forward(self, paging: Paging, chunks: Sequence[int]) -> tuple[Tensor, Tensor]:
        """The final state and the id of the last token of each of these chunks."""
        model = self._model
        count = len(chunks)
        graph = self._graphs.find(paging) if self._graphs else None
        batch = graph.load(paging) if graph else Batch.upload(paging, model.device)
        if paging.sources.max() >= 0:
            batch.tokens.copy_(batch.tokens.where(batch.sources < 0, self._sampled_last[batch.sources]))
        wanted = None
        if count < len(paging.tokens):
            wanted = upload((paging.first_tokens + paging.query_tokens - 1)[chunks], model.device)
        rows = slice(count) if wanted is None else wanted
        if graph:
            return graph.replay()[rows], batch.tokens[rows]
        kernels = self._backend(self._memory.device, paging, batch, model.config.heads)
        return model.forward(batch, kernels, wanted), batch.tokens[rows]

    def _sample(
        self,
        chunks: list[Chunk],
        samplings: list[Sampling],
        positions: NDArray[np.int64],
        hidden: Tensor,
        last_tokens: Tensor,
    ) -> Callable[[], Sampled]:
        asked = [sampling.logprobs for sampling in samplings if sampling.logprobs is not None]
        top = min(max(asked, default=0), self.vocab_size)
        tokens = []
        reports = []
        for first in range(0, len(chunks), SAMPLE_ROWS):
            rows = slice(first, first + SAMPLE_ROWS)
            logits = self._model.logits(hidden[rows])
            adjusted = adjust(logits, chunks[rows], samplings[rows], last_tokens[rows])
            tokens.append(sample(adjusted, samplings[rows], positions[rows], self._draw))
            if asked:
                reports.append(report_logprobs(logits, tokens[-1], top))
        result = torch.cat(tokens) if len(tokens) > 1 else tokens[0]
        self._sampled_last = result.clamp(min=0).int()
        if asked:
            result = torch.cat([result[:, None].double(), torch.cat(reports)], dim=1)
        on_host = result.to("cpu", non_blocking=True)
        copied = self._streams.Event()
        copied.record()
        return partial(_read, copied, on_host, samplings)


def _read(copied: Any, result: Tensor, samplings: list[Sampling]) -> Sampled:
    copied.synchronize()
    if result.dim() == 1:
        return Sampled(result.tolist())
    sampled = Sampled()
    most = (result.shape[1] - 2) // 2
    for row, ((token, chosen, *top), sampling) in enumerate(zip(result.tolist(), samplings, strict=True)):
        sampled.tokens.append(int(token))
        if sampling.logprobs is not None:
            ranks = range(min(most, sampling.logprobs))
            sampled.logprobs[row] = Logprobs(chosen, [(int(top[most + rank]), top[rank]) for rank in ranks])
    return sampled
