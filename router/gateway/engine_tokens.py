"""Asks an engine's `/tokenize` for a chat that cannot be rendered here."""

import logging
import time
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from worker.engines import STOCK_ENGINES
from worker.protocol.hashing import pack_tokens

from ..fleet.control import CONTROL_FAULTS, Control, RefusedError, describe
from ..fleet.member import Member

log = logging.getLogger("warmroute.gateway")

REST_S = 5.0  # after a missed budget, so that a slow engine does not delay every request
_FIELDS = (
    "model messages tools tool_choice chat_template chat_template_kwargs add_generation_prompt continue_final_message "
    "add_special_tokens"
).split()


class _Tokens(Struct):
    tokens: Annotated[list[Annotated[int, Meta(ge=0, lt=1 << 32)]], Meta(min_length=1)]


class EngineTokenizer:
    def __init__(self, control: Control, budget_s: float) -> None:
        self._control = control
        self._budget_s = budget_s
        self._rested_s = 0.0

    async def tokens(self, members: list[Member], headers: Mapping[str, str], fields: dict[str, Any]) -> bytes | None:
        able = [member for member in members if member.engine in STOCK_ENGINES]
        if not (able and self._budget_s) or time.monotonic() < self._rested_s or _has_media(fields):
            return None
        member = min(able, key=lambda each: each.view.requests)
        body = {name: fields[name] for name in _FIELDS if fields.get(name) is not None}
        credentials = {"Authorization": headers["Authorization"]} if "Authorization" in headers else None
        try:
            reply = await self._control.call(
                "POST", f"{member.url}/tokenize", timeout_s=self._budget_s, body=body, headers=credentials
            )
            return pack_tokens(msgspec.json.decode(reply, type=_Tokens).tokens)
        except CONTROL_FAULTS as error:
            log.warning("/tokenize on %s: %s; matching such requests on text for now", member.view.id, describe(error))
            self._rested_s = time.monotonic() + REST_S
        except (RefusedError, ValueError, RecursionError):
            pass
        return None


def _has_media(fields: dict[str, Any]) -> bool:
    """An engine would download it, only to count it."""
    messages = fields.get("messages")
    contents = [each.get("content") for each in messages if isinstance(each, dict)] if type(messages) is list else []
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, dict) and part.get("type") != "text" for part in parts)
