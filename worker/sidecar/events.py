"""Decodes a batch of KV events into one form, from any of vLLM's and SGLang's event formats. No I/O."""

import math
from array import array
from typing import Any

import msgspec
from msgspec import Struct

from ..protocol.hashing import TOKEN_BYTES, chain_root, pack_tokens

DEVICE_MEDIUM = "GPU"
MAX_BLOCK_TOKENS = 1 << 20
MAX_NAME_CHARS = 4096

_KEY_MASK = (1 << 64) - 1
_MAX_GROUP = 1 << 16
_MAX_WINDOW_TOKENS = 1 << 63
_ARRAY_FIELDS = {
    "BlockStored": "type block_hashes parent_block_hash token_ids block_size lora_id medium lora_name extra_keys "
    "group_idx kv_cache_spec_kind kv_cache_spec_sliding_window",
    "BlockRemoved": "type block_hashes medium group_idx",
    "AllBlocksCleared": "type",
}


class BatchError(Exception):
    """A batch that cannot be read. The message never quotes the batch, which holds prompts."""


class Stored(Struct, kw_only=True):
    """A `BlockStored` event: consecutive blocks of one chain.

    A key is the engine's own hash of a block, as an unsigned 64-bit number.
    """

    keys: "array[int]"
    parent: int | None
    tokens: bytes  # packed; empty unless they fill the blocks exactly
    block_size: int
    root: int
    adapter: str | None = None
    text_blocks: int | None = None  # the blocks after these depend on more than their tokens
    medium: str = DEVICE_MEDIUM
    group: int | None = None
    kind: str | None = None
    window_tokens: int | None = None


class Removed(Struct):
    """A `BlockRemoved` event: these blocks have left one medium."""

    keys: "array[int]"
    medium: str = DEVICE_MEDIUM
    group: int | None = None


class Cleared(Struct):
    """An `AllBlocksCleared` event."""


Event = Stored | Removed | Cleared


class Batch(Struct):
    """The events of one ZMQ message, with the engine's time of publishing."""

    time_s: float
    events: list[Event]
    unknown_events: int = 0  # of types that a later engine added


def decode_batch(payload: bytes) -> Batch:
    try:
        fields = msgspec.msgpack.decode(payload)
    except (ValueError, TypeError, OverflowError, RecursionError):
        raise BatchError("it is not msgpack") from None
    if not (type(fields) is list and len(fields) >= 2 and type(fields[1]) is list):
        raise BatchError("it is not a list of a time and events")
    if type(fields[0]) not in (int, float) or not math.isfinite(fields[0]):
        raise BatchError("its time is not a number")
    batch = Batch(float(fields[0]), [])
    for raw in fields[1]:
        event = _as_map(raw)
        if event["type"] not in _ARRAY_FIELDS:
            batch.unknown_events += 1
        elif event.get("ownership") is None:  # the others describe some storage backend's own blocks
            batch.events.append(_event(event))
    return batch


def _as_map(raw: object) -> dict[str, Any]:
    if type(raw) is dict and type(raw.get("type")) is str:
        return raw
    if not (type(raw) is list and raw and type(raw[0]) is str):
        raise BatchError("an event has no type")
    event = dict(zip(_ARRAY_FIELDS.get(raw[0], "type").split(), raw, strict=False))
    if type(event.get("lora_name")) is dict:  # one event format has a map with the salt in the adapter's place
        event["cache_salt"] = event.pop("lora_name").get("cache_salt")
    return event


def _event(event: dict[str, Any]) -> Event:
    if event["type"] == "AllBlocksCleared":
        return Cleared()
    keys = _keys(event.get("block_hashes"))
    medium = (_name(event, "medium") or DEVICE_MEDIUM).upper()
    group = _number(event, "group_idx", _MAX_GROUP)
    if event["type"] == "BlockRemoved":
        return Removed(keys, medium, group)
    block_size = _number(event, "block_size", MAX_BLOCK_TOKENS)
    if block_size is None:
        raise BatchError("a store has no `block_size`")
    parent = event.get("parent_block_hash")
    adapter = _name(event, "lora_name")
    salt, text_blocks = _read_extra_keys(event.get("extra_keys"), adapter, starts_chain=parent is None)
    if adapter is None and event.get("lora_id"):  # an adapter that no request could be matched to by name
        text_blocks = 0
    tokens = _tokens(event.get("token_ids"))
    return Stored(
        keys=keys,
        parent=None if parent is None else _key(parent),
        tokens=tokens if len(tokens) == len(keys) * block_size * TOKEN_BYTES else b"",
        block_size=block_size,
        root=chain_root(salt or _name(event, "cache_salt", 1 << 20), adapter),
        adapter=adapter,
        text_blocks=text_blocks,
        medium=medium,
        group=group,
        kind=_name(event, "kv_cache_spec_kind"),
        window_tokens=_number(event, "kv_cache_spec_sliding_window", _MAX_WINDOW_TOKENS),
    )


def _read_extra_keys(extra_keys: object, adapter: str | None, *, starts_chain: bool) -> tuple[str | None, int | None]:
    """The salt, and the number of blocks before the first with an image or an embedding, if there is one."""
    if extra_keys is None:
        return None, None
    if type(extra_keys) is not list:
        raise BatchError("`extra_keys` is not a list")
    salt = None
    for index, entry in enumerate(extra_keys):
        if entry is None:
            continue
        if type(entry) is not list:
            return salt, index
        rest = entry[1:] if adapter is not None and entry[:1] == [adapter] else entry
        if index == 0 and starts_chain and len(rest) == 1 and type(rest[0]) is str:
            salt = rest[0]
        elif rest:
            return salt, index
    return salt, None


def _keys(hashes: object) -> "array[int]":
    if type(hashes) is not list:
        raise BatchError("`block_hashes` is not a list")
    for code in "qQ":  # the fast path: all signed, or all unsigned
        try:
            return array("Q", array(code, hashes).tobytes())
        except (OverflowError, TypeError):
            continue
    return array("Q", map(_key, hashes))


def _key(engine_hash: object) -> int:
    if type(engine_hash) is int:
        return engine_hash & _KEY_MASK
    if type(engine_hash) is bytes and engine_hash:
        return int.from_bytes(engine_hash[-8:], "big")
    raise BatchError("a hash is neither a number nor bytes")


def _tokens(token_ids: Any) -> bytes:
    if type(token_ids) is not list:
        raise BatchError("`token_ids` is not a list")
    try:
        if token_ids and type(token_ids[0]) is list:  # EAGLE pairs each token with the next
            token_ids = [token for token, _ in token_ids]
        return pack_tokens(token_ids)
    except (OverflowError, TypeError, ValueError):
        raise BatchError("`token_ids` holds something other than token ids") from None


def _name(event: dict[str, Any], field: str, max_chars: int = MAX_NAME_CHARS) -> str | None:
    value = event.get(field)
    if value is None or (type(value) is str and len(value) <= max_chars):
        return value or None
    raise BatchError(f"`{field}` is not a name")


def _number(event: dict[str, Any], field: str, limit: int) -> int | None:
    value = event.get(field)
    if value is None or (type(value) is int and 0 <= value <= limit):
        return value
    raise BatchError(f"`{field}` is not a number from 0 to {limit}")
