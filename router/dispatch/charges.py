"""The tokens that one request is counted for, however many attempts it took."""

from collections.abc import Sequence

from ..telemetry.request_log import Charge, Outcome
from .attempt import Attempt

_FREE_ROUTES = ("tokenize", "count_tokens", "input_tokens", "render")  # how the paths end that run no model


def charge_of(attempts: Sequence[Attempt], outcome: Outcome) -> Charge:
    """An attempt that failed unseen costs nothing. Where the engine gave no count, the router's stands in."""
    if not attempts or outcome in ("refused", "failed"):
        return Charge()
    answered = [attempt for attempt in attempts if attempt.has_output] or attempts[-1:]
    first = answered[0]
    request, stored = first.active.request, first.tokenized.traits.stored
    runs_no_model = first.record.path.rstrip("/").endswith(_FREE_ROUTES) or stored.named or stored.lists
    if first.facts is None or (runs_no_model and not request.prompts):  # a stored response shows its usage again
        return Charge()
    usage, match = first.facts.usage, first.active.match
    cached_tokens = match.confirmed_tokens if usage.cached_tokens is None else usage.cached_tokens
    prompt_tokens = request.tokens if usage.prompt_tokens is None else usage.prompt_tokens
    is_exact = (
        outcome == "served"
        and len(answered) == 1
        and usage.prompt_tokens is not None
        and (usage.cached_tokens is not None or not cached_tokens)
    )
    output_tokens = sum(each.facts.usage.output_tokens or 0 for each in answered if each.facts)
    return Charge(prompt_tokens, min(cached_tokens, prompt_tokens), output_tokens, estimated=not is_exact)
