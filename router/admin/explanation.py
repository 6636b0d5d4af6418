"""A placement and its outcome, as the JSON of `/explain` and `/requests/{id}`, and in words."""

import math
from typing import Any

from ..telemetry.divergence import UNSTABLE_PROMPTS
from ..telemetry.miss_attribution import CAUSES, Breakdown, Prediction, break_down
from ..telemetry.request_log import UNSERVED, Placement, Record

REASONS = {
    "cache_match": "it holds the longest cached prefix",
    "pending_match": "the same prefix was just sent there, though its feed has not confirmed that yet",
    "approximate_match": "the same prefix was sent there before; no feed confirms that it is still cached",
    "cold": "no worker holds any of it, and this one costs least",
    "load": "another worker holds more of it, but going there costs more than it saves",
    "copy": "it copies the prefix from another worker, which is quicker than computing it",
    "pool_share": "another pool holds more of it, but this one is due the traffic",
    "cache_room": "the caches have been thrashing, and this one has room for its conversation",
    "gateway": "the gateway sent it there, in place of the worker that was picked",
    "session": "its session lives there",
    "least_load": "it has the fewest requests in flight",
    "round_robin": "it is its turn",
    "consistent_hash": "the session or first message hashes to it",
}
_CAUSES = {
    "new": "new: no worker has held them lately",
    "evicted": "evicted: they were cached, and pushed out before they were wanted again; more cache would keep them",
    "elsewhere": "elsewhere: another worker held them",
    "stale": "stale: the index predicted them, and the worker did not find them",
    "partial_block": "partial block: only whole blocks of {size} tokens hit, and the last token is always computed",
    "unknown": "unknown: the worker gave no count of cached tokens",
}
_OUTCOMES = {
    "served": "was served",
    "refused": "was refused",
    "failed": "failed",
    "broken": "broke off in mid-reply",
    "cancelled": "was given up by its client",
}
_WHY_PAUSED = "the caches have been thrashing, and none has room for its conversation"


def explain_placement(
    placement: Placement, *, paused: bool, max_tokens: float, room_tokens: float, apart: str | None = None
) -> dict[str, Any]:
    """`room_tokens` is the longest request that any of the scored workers can hold.

    `apart` is the sender, where several tenants have caches of their own; it is empty if none was named.
    """
    prediction = placement.prediction
    expected = break_down(prediction, None, prediction.predicted_tokens)
    lines = _placement_lines(placement, "would go") + _breakdown_lines(placement, expected, "would be", apart)
    lines += _score_lines(placement)
    if apart == "":
        lines.insert(0, "This is for no tenant. Each has a cache of its own, so name the sender, as with --tenant.")
    if paused:
        lines.insert(0, f"It would first be paused: {_WHY_PAUSED}.")
    overflow = _overflow_lines(placement, max_tokens, room_tokens)
    lines = overflow + lines
    fields = {"paused": paused, "fits": not overflow, "missed_tokens": expected.missed_tokens, "explanation": lines}
    return _placement_fields(placement) | fields


def explain_record(record: Record, paused_for_s: float | None, room_tokens: float, apart: str | None) -> dict[str, Any]:
    """`paused_for_s` is None unless the request is paused now. The last two are as for `explain_placement`."""
    fields: dict[str, Any] = {
        name: getattr(record, name)
        for name in "id path model tenant outcome status error failed_on resumed held_s first_byte_s duration_s".split()
    }
    lines = [_outcome_line(record), *(f"It failed on {worker}." for worker in record.failed_on)]
    if record.placement and record.outcome in UNSERVED:
        lines += _overflow_lines(record.placement, record.max_tokens, room_tokens)
    fields["paused"] = paused_for_s is not None
    fields["paused_s"] = paused_for_s or record.paused_s
    if paused_for_s is not None:
        lines.append(f"It has been paused for {paused_for_s:.2f} s: {_WHY_PAUSED}.")
    elif record.paused_s:
        lines.append(f"It was paused for {record.paused_s:.2f} s, while no cache had room for its conversation.")
    if (queued_s := record.held_s - record.paused_s) >= 0.01:
        lines.append(f"The router held it for {queued_s:.2f} s, for want of a worker with room.")
    if record.split == "fallback":
        lines.append("Its prefill worker's KV could not be handed over, so it was sent again, unsplit.")
    if record.placement:
        fields |= _placement_fields(record.placement)
        lines += _placement_lines(record.placement, "went")
        if breakdown := record.breakdown:
            fields["prompt_tokens"] = breakdown.prompt_tokens
            fields["missed_tokens"] = breakdown.missed_tokens
            fields["cached_tokens"] = breakdown.cached_tokens
            lines += _breakdown_lines(record.placement, breakdown, "were", apart)
        lines += _score_lines(record.placement)
    return fields | {"explanation": lines}


def _outcome_line(record: Record) -> str:
    """With the times that a clock showed."""
    subject = f"The request for {record.model}" if record.model else "The request"
    if record.outcome == "running":
        return f"{subject} is still running."
    line = f"{subject} {_OUTCOMES[record.outcome]}"
    if record.outcome != "served" and record.status and record.status >= 400:
        line += f" with HTTP {record.status}"
    line += f" {'in' if record.outcome == 'served' else 'after'} {record.duration_s:.2f} s"
    if record.streamed and record.first_byte_s is not None:
        line += f", and its first token took {record.first_byte_s:.2f} s"
    return f"{line}: {record.error.rstrip('.')}." if record.error else f"{line}."


def _overflow_lines(placement: Placement, max_tokens: float, room_tokens: float) -> list[str]:
    tokens = placement.prediction.prompt_tokens
    output_tokens = 1 if max_tokens == math.inf else int(max_tokens)
    if not placement.rendered or placement.prompts != 1 or tokens + output_tokens <= room_tokens:
        return []
    return [
        f"No worker can hold it: its {tokens:,} tokens and {output_tokens:,} of output exceed the largest context or "
        f"cache, of {room_tokens:,.0f}. Expect a worker to refuse it."
    ]


def _placement_fields(placement: Placement) -> dict[str, Any]:
    return {
        "prompt_tokens": placement.prediction.prompt_tokens,
        "chosen": placement.chosen,
        "prefill_worker": placement.prefill_worker,
        "copied_from": placement.copied_from,
        "reason": placement.reason,
        "predicted_tokens": placement.prediction.predicted_tokens,
        "best_tokens": placement.prediction.best_tokens,
        "rendered": placement.rendered,
        "prefill_weight": placement.prefill_weight,
        "workers": placement.workers,
        "divergence": placement.divergence,
    }


def _placement_lines(placement: Placement, verb: str) -> list[str]:
    tokens = placement.prediction.prompt_tokens
    why = REASONS.get(placement.reason) or f"the policy {placement.reason} chose it"
    lines = [f"The prompt of {tokens} tokens {verb} to {placement.prefill_worker or placement.chosen}: {why}."]
    if placement.copied_from:
        lines.append(f"The copy is of {placement.prediction.copied_tokens} tokens, from {placement.copied_from}.")
    if placement.prefill_worker:
        lines.append(f"That worker only computes the prompt, and {placement.chosen} decodes the reply.")
    if not placement.rendered:
        lines.append("The router could not tokenize it, so it matched on text and its counts are estimates.")
    return lines


def _score_lines(placement: Placement) -> list[str]:
    lines = [
        "Each worker's score is a weighted cost, and not a time. The lowest is best. Prefill delays other requests "
        f"too, so its seconds are multiplied by {placement.prefill_weight:.3g}."
    ]
    for candidate in sorted(placement.workers, key=lambda candidate: candidate.cost_s):
        held = f"{candidate.cached_tokens} tokens cached"
        if candidate.copied_tokens:
            held += f", {candidate.copied_tokens} of them after a copy"
        if host_tokens := candidate.host_tokens - candidate.copied_tokens:
            held += f", {host_tokens} of them in host memory"
        if unconfirmed := candidate.cached_tokens - candidate.confirmed_tokens:
            held += f", {unconfirmed} of them unconfirmed"
        terms = ", ".join(f"{name} {term:.3f}" for name, term in candidate.terms_s.items())
        lines.append(
            f"  {candidate.id}: {held}; {candidate.in_flight} in flight; score {candidate.cost_s:.3f} ({terms})"
        )
    return lines


def _breakdown_lines(placement: Placement, breakdown: Breakdown, verb: str, apart: str | None) -> list[str]:
    missed_tokens = breakdown.prompt_tokens - breakdown.cached_tokens
    if breakdown.missed_tokens.unknown:
        lines = ["Its hit was not reported:"]
    else:
        lines = [f"{breakdown.cached_tokens} tokens {verb} served from the cache, and {missed_tokens} missed:"]
    for cause in CAUSES:
        if tokens := getattr(breakdown.missed_tokens, cause):
            whose = f" for the tenant {apart}, and tenants share no cache" if apart and cause == "new" else ""
            lines.append(f"  {tokens} {_CAUSES[cause].format(size=placement.block_size)}{whose}")
    is_guessed = any(each.id == placement.chosen and each.index == "approximate" for each in placement.workers)
    if is_guessed and breakdown.missed_tokens.stale:
        lines.append(
            f"The router only guesses this worker's cache, in blocks of {placement.block_size}. The engine may have "
            "evicted them, or have larger blocks, of which a short prompt fills none. A sidecar would tell."
        )
    if unusable_tokens := _unusable_tokens(placement.prediction, breakdown):
        lines.append(
            f"The worker held {unusable_tokens} of the missed tokens and could not use them. A hybrid model resumes "
            "only where it kept a window or a state, and speculative decoding may compute a hit's last block again."
        )
    return lines + _advice(placement)


def _unusable_tokens(prediction: Prediction, breakdown: Breakdown) -> int:
    if breakdown.missed_tokens.unknown or not (prediction.unsure_tokens or prediction.unusable_tokens):
        return 0
    held_tokens = prediction.predicted_tokens + prediction.unusable_tokens
    return max(0, held_tokens - breakdown.cached_tokens - breakdown.missed_tokens.stale)


def _advice(placement: Placement) -> list[str]:
    divergence = placement.divergence
    size = placement.block_size
    if placement.prediction.prompt_tokens and placement.skips_cache:
        return ["It asks for the prompt's logprobs, for which the engine computes the whole prompt and uses no cache."]
    if divergence and divergence.prompts >= UNSTABLE_PROMPTS:
        return [
            f"{divergence.prompts} recent prompts diverge near token {divergence.position} and then agree again for "
            f"about {divergence.rejoined_tokens} tokens, which no cache can reuse. If a timestamp, a counter or an id "
            "stands there, move it to the end of the prompt."
        ]
    if divergence and 0 < divergence.position < size:
        return [
            f"It shares its first {divergence.position} tokens with a recent prompt. That is less than one block of "
            f"{size}, so none of them can hit."
        ]
    if divergence and divergence.position % size:
        return [
            f"It shares its first {divergence.position} tokens with a recent prompt. The last "
            f"{divergence.position % size} of those are less than one block of {size}, so they cannot hit."
        ]
    if placement.rendered and 0 < placement.prediction.prompt_tokens <= size:
        return [f"Its last token aside, the prompt is shorter than one block of {size}, so it can never hit."]
    return []
