"""Miss attribution: every prompt token is either served from a cache or missed for one cause."""

from msgspec import Struct

from worker.protocol.thrash import ThrashWindow

from ..scheduling.placer import Decision


class Prediction(Struct):
    """What the router knew when it placed a prompt. Each is a count of leading tokens."""

    prompt_tokens: int
    predicted_tokens: int  # on the chosen worker
    best_tokens: int  # on any worker
    once_cached_tokens: int  # had nothing been evicted
    hittable_tokens: int  # in whole blocks, the last token aside
    # With hybrid layers or speculation: the end of the prediction that may not hit, and what is held beyond it.
    unsure_tokens: int = 0
    unusable_tokens: int = 0
    copied_tokens: int = 0  # the end of the prediction, which a peer holds

    @classmethod
    def of(cls, decision: Decision, once_cached_tokens: int) -> "Prediction":
        match = decision.chosen.match
        kv_cache = decision.chosen.worker.kv_cache
        request = match.request
        size = kv_cache.block_size
        hittable_tokens = size * sum(chain.hittable for chain in request.chains(size))
        best_tokens = max(match.tokens, decision.best.match.tokens)
        prediction = cls(request.tokens, match.tokens, best_tokens, once_cached_tokens, hittable_tokens)
        prediction.copied_tokens = match.copied_tokens
        if kv_cache.usable.limited:
            sure_tokens = kv_cache.usable.sure_tokens(match.confirmed_tokens, size)
            prediction.unsure_tokens = match.tokens - sure_tokens
            prediction.unusable_tokens = match.unusable_tokens
        return prediction


class Misses(Struct):
    """Missed prompt tokens, by cause. docs/troubleshooting.md defines the causes."""

    new: int = 0
    evicted: int = 0
    elsewhere: int = 0
    stale: int = 0
    partial_block: int = 0
    unknown: int = 0


CAUSES = Misses.__struct_fields__


class Breakdown(Struct):
    """`cached_tokens` and the misses add up to `prompt_tokens`."""

    prompt_tokens: int
    cached_tokens: int
    missed_tokens: Misses


def break_down(prediction: Prediction, prompt_tokens: int | None, cached_tokens: int | None) -> Breakdown:
    """Splits a prompt by the worker's counts, where it gave any. Each cause covers one span after the hit."""
    total = prediction.prompt_tokens if prompt_tokens is None else prompt_tokens
    if cached_tokens is None:
        return Breakdown(total, 0, Misses(unknown=total))
    position = cached_tokens = min(cached_tokens, total)
    lengths = []
    predicted = prediction.predicted_tokens - prediction.copied_tokens
    sure = predicted - prediction.unsure_tokens
    held = predicted + prediction.unusable_tokens
    for end in (
        sure,
        predicted,
        prediction.best_tokens,
        held,
        prediction.once_cached_tokens,
        prediction.hittable_tokens,
    ):
        # The router's count differs from the worker's when it matched on text.
        scaled_end = max(position, end * total // max(1, prediction.prompt_tokens))
        lengths.append(scaled_end - position)
        position = scaled_end
    stale, unsure, elsewhere, unusable, evicted, new = lengths
    # Tokens cached past the engine's last checkpoint are lost to granularity, like those of a partial last block.
    partial_block = unsure + unusable + total - position
    return Breakdown(total, cached_tokens, Misses(new, evicted, elsewhere, stale, partial_block))


class MissAttribution:
    """The totals of all served prompts' tokens, by what became of them."""

    def __init__(self) -> None:
        self.total = Breakdown(0, 0, Misses())
        self.predicted_tokens = 0
        self.best_tokens = 0
        self._window = ThrashWindow()

    @property
    def hit_rate(self) -> float | None:
        """Over the prompts whose worker gave a count."""
        counted_tokens = self.total.prompt_tokens - self.total.missed_tokens.unknown
        return self.total.cached_tokens / counted_tokens if counted_tokens else None

    def thrashing(self, now_s: float) -> bool:
        return self._window.thrashing(now_s)

    def add(self, prediction: Prediction, breakdown: Breakdown, capacity_tokens: int, now_s: float) -> None:
        self.total.prompt_tokens += breakdown.prompt_tokens
        self.total.cached_tokens += breakdown.cached_tokens
        self.predicted_tokens += prediction.predicted_tokens
        self.best_tokens += prediction.best_tokens
        totals = self.total.missed_tokens
        misses = breakdown.missed_tokens
        for cause in CAUSES:
            setattr(totals, cause, getattr(totals, cause) + getattr(misses, cause))
        if not misses.unknown:
            self._window.record(breakdown.prompt_tokens, misses.evicted, capacity_tokens, now_s)
