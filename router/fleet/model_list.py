"""What a worker says at `/v1/models`."""

import math
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from worker.engines import KNOWN_ENGINES

from .control import Control, RefusedError

ModelCards = dict[str, dict[str, Any]]  # by name


class ModelList(Struct, frozen=True):
    """One answer, with all that follows from it worked out once, since it may list thousands of adapters."""

    cards: ModelCards | None = None  # None if the worker will not say
    adapters: dict[str, object] = {}  # where the weights of each LoRA adapter came from
    base_model: str | None = None  # the first that is not an adapter
    engine: str | None = None
    context_tokens: float = math.inf  # the base model's `max_model_len`
    refusal: int | None = None  # the status with which the worker refused to list them


class _Reply(Struct):
    data: list[dict[str, Any]]


def list_of(entries: Iterable[dict[str, Any]], refusal: int | None = None) -> ModelList:
    cards = {card["id"]: card for card in entries if isinstance(card.get("id"), str)}
    adapters = {name: card.get("root") for name, card in cards.items() if card.get("parent")}
    base_model = next((name for name in cards if name not in adapters), None)
    owners = [card.get("owned_by") for card in cards.values()]
    engine = next((name for name in KNOWN_ENGINES if name in owners), None)
    length = cards[base_model].get("max_model_len") if base_model is not None else None
    context_tokens = length if type(length) is int and 0 < length < 1 << 53 else math.inf
    return ModelList(cards or None, adapters, base_model, engine, context_tokens, refusal)


async def ask_models(control: Control, url: str, announced: Iterable[str], timeout_s: float) -> ModelList:
    """A worker that refuses to list its models is taken to serve those `announced` in its feed.

    Raises what `Control.call` does, for a 5xx or no answer.
    """
    try:
        reply = await control.call("GET", f"{url}/v1/models", timeout_s=timeout_s)
        return list_of(msgspec.json.decode(reply, type=_Reply).data)
    except RefusedError as error:
        if error.status >= 500:
            raise
        return list_of(({"id": name, "object": "model"} for name in announced), error.status)
    except (ValueError, RecursionError):
        return ModelList()
