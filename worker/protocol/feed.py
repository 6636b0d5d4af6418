"""The feed: the messages in which a worker publishes its KV cache state to routers.

Messages are JSON, the same in Redis and over HTTP. Readers skip unknown fields and unknown message types, so
either may be added within a version. Every set of block hashes is closed under prefixes.
"""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

FEED_VERSION = 1
OWN_ENGINE = "warmroute"
MAX_RANKS = 256
MAX_COUNT = 1 << 53
MAX_BLOCK_SIZE = 1 << 20

# Decoding holds every number that another process sends to a range, so no arithmetic on it can overflow.
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Seconds = Annotated[float, Meta(ge=-1e12, le=1e12)]
Name = Annotated[str, Meta(min_length=1, max_length=4096)]

_CHECKPOINT_BITS = int.from_bytes(b"chkpoint")


class FeedError(Exception):
    """A feed that cannot be read."""


class Tier(StrEnum):
    """Where a cached block's KV is: in the accelerator's memory, or offloaded to the host's."""

    DEVICE = "device"
    HOST = "host"


class Coverage(StrEnum):
    """How much of an engine's cache its feed lists."""

    EXACT = "exact"
    PARTIAL = "partial"  # what it lists is cached, and more may be
    NONE = "none"  # the engine's events cannot be read


# The new place of each block that moved; None for a block that is gone.
Moves = dict[int, Tier | None]


def checkpoint_hash(block_hash: int) -> int:
    """The feed entry that says a hybrid model's hit can end at this block.

    It is listed like a block hash, and equals no prompt's hash.
    """
    return block_hash ^ _CHECKPOINT_BITS


class HitLimits(Struct, frozen=True):
    """Why an engine may hit less than the blocks that its feed lists. A change needs a new epoch."""

    hybrid: bool = False  # it has sliding-window or state-space layers, so a hit must end at a checkpoint
    checkpoints: bool = False  # the feed lists those, by `checkpoint_hash`
    speculative: bool = False  # a draft model may need a hit's last block computed again


class Announcement(Struct, frozen=True):
    """Who a worker is, and what a router needs to compute its block hashes. A new block size needs a new epoch."""

    id: Name
    url: str  # where it serves inference
    models: tuple[str, ...]
    block_size: Annotated[int, Meta(ge=0, le=MAX_BLOCK_SIZE)]  # 0 while a sidecar does not know it
    capacity_tokens: Count  # likewise
    host_capacity_tokens: Count = 0
    fingerprint: str | None = None  # of tokenizer and chat template
    rank: Count = 0  # each data-parallel rank has a cache and a feed of its own
    ranks: Annotated[int, Meta(ge=1, le=MAX_COUNT)] = 1
    engine: str = OWN_ENGINE  # or "vllm" or "sglang"; a reader takes any other name for a plain OpenAI server
    feed_url: str | None = None  # a sidecar's own address
    hit_limits: HitLimits = HitLimits()
    kv_identity: Name | None = None  # workers with the same one can take each other's blocks


class Load(Struct, frozen=True):
    """A worker's queue and free KV, sent with every status."""

    waiting: Count = 0
    running: Count = 0
    free_tokens: Count = 0  # KV that no running request or pin holds
    waiting_tokens: Count = 0  # prompt tokens of the waiting requests
    pinned_tokens: Count = 0
    # Totals since the engine started, by its own clock: prompts prefilled, their tokens that it computed, and the time.
    prefills: Count = 0
    prefill_tokens: Count = 0
    prefill_s: Seconds = 0.0
    checkpoints: Count = 0  # how many of the listed hashes are checkpoints, and not blocks
    # Totals of its copies from peers: those that ran to their end or their deadline, their tokens and their time.
    copies: Count = 0
    copy_tokens: Count = 0
    copy_s: Seconds = 0.0
    failed_copies: Count = 0


class Message(Struct, tag_field="type", kw_only=True):
    """The fields that every feed message has."""

    version: int = FEED_VERSION
    epoch: Name  # new at each start of the worker
    seq: Count  # the number of the latest change


class Status(Message, tag="status"):
    """The lease in Redis, and the heartbeat over HTTP."""

    worker: Announcement
    load: Load
    coverage: Coverage = Coverage.EXACT
    problem: str | None = None  # why the coverage is less, and what to do


class FeedPosition(Struct):
    """How far a feed has got."""

    id: Name
    epoch: Name
    seq: Count
    rank: Count = 0


class Health(Struct):
    """What routers read in `GET /health` of a worker or a sidecar."""

    feed: FeedPosition | None = None
    feeds: list[FeedPosition] = []  # a sidecar's, by rank
    engine_url: str | None = None  # a sidecar's: where its engine serves inference


class Snapshot(Message, tag="snapshot"):
    """One page of all that a worker holds as of change `seq`. Hashes are packed, 8 little-endian bytes each."""

    device: bytes
    host: bytes
    first: bool
    last: bool


class Change(Message, tag="change"):
    """Change number `seq`. It states where blocks now are, so applying it to a later state does no harm."""

    device: bytes = b""
    host: bytes = b""
    gone: bytes = b""
    reset: bool = False  # the blocks were dropped on request, not evicted


class _Envelope(Struct):
    version: int
    type: object = "status"  # only the version is sure to be there in another version


_KNOWN_TYPES = ("status", "snapshot", "change")
_decoder = msgspec.json.Decoder(Status | Snapshot | Change)


def parse_count(text: bytes | None) -> int | None:
    """A number that Redis holds as text. None unless it is a `Count`."""
    if not text or len(text) > len(str(MAX_COUNT)) or not text.isdigit():
        return None
    return int(text) if int(text) <= MAX_COUNT else None


def encode_message(message: Message) -> bytes:
    return msgspec.json.encode(message)


def decode_message(data: bytes) -> Status | Snapshot | Change | None:
    """The message, or None for a type that a later release added."""
    try:
        envelope = msgspec.json.decode(data, type=_Envelope)
        if envelope.version != FEED_VERSION:
            raise FeedError(f"the feed has format version {envelope.version}; this release reads {FEED_VERSION}")
        if envelope.type not in _KNOWN_TYPES:
            return None
        message: Status | Snapshot | Change = _decoder.decode(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise FeedError(f"malformed feed message: {error}") from None
    if isinstance(message, Status):
        return message
    gone = message.gone if isinstance(message, Change) else b""
    if len(message.device) % 8 or len(message.host) % 8 or len(gone) % 8:
        raise FeedError("malformed feed message: hashes must be 8 bytes each")
    return message
