"""How a router tells one of our workers to copy a prefix from a peer, and how the blocks travel.

The order is a header of the request. It is signed with the workers' admin token, so no client can name a host.
"""

import base64
import hmac
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from xxhash import xxh3_128_digest

from .feed import Count

COPY_ORDER = "x-warmroute-copy"
PREFILL_HIT = "x-warmroute-prefill-hit"  # if the peer computed the prompt for this request: what it had cached
COPIED_TOKENS = "x-warmroute-copied-tokens"
EXPORT_PATH = "/cache/export"
CHECKSUM_BYTES = 16


class CopyOrder(Struct, frozen=True):
    url: str  # the peer's
    tokens: Count  # how much of the prompt it holds
    within_s: Annotated[float, Meta(gt=0, le=3600)]  # after which the rest is computed


class ExportRequest(Struct):
    """The body of `POST /cache/export`. The reply has each block from `first_block` on, behind its `checksum`."""

    kv_identity: str
    tokens: bytes  # packed
    first_block: Count
    cache_salt: str | None = None


def signed(order: CopyOrder, admin_token: str | None) -> str:
    text = base64.urlsafe_b64encode(msgspec.json.encode(order)).decode()
    return f"{text}.{_signature(text, admin_token)}"


def verified(header: str, admin_token: str | None) -> CopyOrder:
    """Raises ValueError. Without a token, anyone can make the signature."""
    text, _, signature = header.partition(".")
    if not (header.isascii() and hmac.compare_digest(signature, _signature(text, admin_token))):
        raise ValueError("the order is not signed with this worker's admin token")
    return msgspec.json.decode(base64.urlsafe_b64decode(text), type=CopyOrder)


def checksum(block_hash: int, kv: bytes) -> bytes:
    """It covers the block's hash, and so its tokens, its salt and all that is before it."""
    return xxh3_128_digest(kv, block_hash)


def _signature(text: str, admin_token: str | None) -> str:
    return hmac.new((admin_token or "").encode(), f"{COPY_ORDER} {text}".encode(), "sha256").hexdigest()
