"""One line at the debug level for each finished request."""

import logging

from .request_log import Record

log = logging.getLogger("warmroute.requests")


def log_request(record: Record) -> None:
    placement = record.placement
    breakdown = record.breakdown
    fields: dict[str, object] = {"status": record.status, "model": record.model, "tenant": record.tenant or None}
    if placement:
        fields |= {"worker": placement.chosen, "reason": placement.reason}
    if breakdown:
        cached_tokens = None if breakdown.missed_tokens.unknown else breakdown.cached_tokens
        fields |= {"prompt_tokens": breakdown.prompt_tokens, "cached_tokens": cached_tokens}
    times_s = {"first_byte_s": record.first_byte_s, "duration_s": record.duration_s}
    fields |= {name: round(seconds, 4) for name, seconds in times_s.items() if seconds is not None}
    extra = {"request_id": record.id, "fields": {name: value for name, value in fields.items() if value is not None}}
    log.debug("request %s to %s: %s", record.id, record.path, record.outcome, extra=extra)
