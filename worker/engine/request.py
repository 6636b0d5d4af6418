"""One prompt on its way through the scheduler, and what comes out."""

from array import array
from collections.abc import Callable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from ..cache.blocks import BlockTable, TokenChain
from ..cache.pins import Pin, PinSpec
from ..cache.statistics import Hit
from ..protocol.errors import RequestError
from .plan import History, Logprobs, Sampling

_BAN = -1e30  # as a logit's bias


class PromptRecord(Struct, gc=False):
    """All that is kept of a request after its end."""

    prompt_tokens: int
    hashes: "array[int]"  # of the prompt's full blocks
    cached_tokens: int | None = None  # once it has been admitted


class Constraint(Struct):
    """Keeps an output within a grammar."""

    mask: bytes | None  # the tokens that may come next. None while `advance` works it out
    advance: Callable[[int], bytes]  # takes the sampled token, and gives the next mask. It may be slow, or raise


class Request:
    """One sequence in the scheduler: its tokens, its limits and its KV slots.

    `chain` holds the prompt and the output so far. The first `computed_tokens` of it have KV, or are planned to.
    """

    def __init__(
        self,
        chain: TokenChain,
        *,
        sampling: Sampling,
        max_tokens: int | None = None,
        default_max_tokens: int | None = None,
        min_tokens: int = 0,
        constraint: Constraint | None = None,
        stop_token_ids: frozenset[int] = frozenset(),
        pin: PinSpec | None = None,
        warming: bool = False,
        repeat: bool = False,
    ) -> None:
        self.chain = chain
        self.prompt_tokens = len(chain.tokens)
        self.record = PromptRecord(self.prompt_tokens, array("Q", chain.hashes))
        self.sampling = sampling
        self.max_tokens = max_tokens  # None: as many as fit, up to the default
        self.default_max_tokens = default_max_tokens
        self.constraint = constraint
        self.stop_token_ids = stop_token_ids
        self.min_tokens = min_tokens
        self.may_stop_from = self.prompt_tokens + min_tokens  # the position of the first token that may be a stop token
        self.early_sampling = sampling  # for those before it
        if min_tokens:
            bans = tuple((token, _BAN) for token in stop_token_ids)
            self.early_sampling = replace(sampling, logit_bias=sampling.logit_bias + bans)
        self.pin_spec = pin
        self.pin_hashes = chain.hashes[: pin.tokens // chain.block_size] if pin else []
        self.warming = warming  # made only to fill the cache, so left out of the hit rate
        self.repeat = repeat  # a further choice for another request's prompt, so left out of the hit rate too
        self.history = History(chain.tokens, self.prompt_tokens) if sampling.penalized else None
        self.row = -1  # its index among the sampled tokens of its latest step
        self.pin: Pin | None = None
        self.table: BlockTable | None = None
        self.computed_tokens = 0
        self.hit: Hit | None = None  # as of its first admission
        self.admitted_s = 0.0  # the time of its first admission
        self.arrival_s = 0.0
        self.end_tokens = 0  # the chain's length at which it stops
        self.finished = False

    @property
    def uncomputed_tokens(self) -> int:
        return len(self.chain.tokens) - self.computed_tokens


class Output(Struct, gc=False):
    """A request's next token, its end, or both."""

    request: Request
    token: int | None = None
    finish_reason: Literal["stop", "length"] | None = None
    error: RequestError | None = None
    logprobs: Logprobs | None = None
