"""Reads one worker's sets and changes from Redis."""

from typing import Any

from redis.asyncio import Redis

from worker.protocol.feed import Change, FeedError, decode_message
from worker.protocol.redis_layout import FeedKeys

from ..placement.index import BlockIndex, FeedGapError

SCAN_BLOCKS = 4096
READ_CHANGES = 64


async def load_index(redis: Redis, keys: FeedKeys, epoch: str) -> BlockIndex:
    """Notes the number, scans the sets while they change, then replays the changes from that number."""
    index = BlockIndex(epoch, (await _head(redis, keys, epoch))[0])
    for key in (keys.blocks, keys.host):
        cursor = None
        while cursor != 0:
            page: Any = await redis.sscan(key, cursor or 0, count=SCAN_BLOCKS)
            cursor, members = page
            packed = b"".join(members)
            if len(packed) != 8 * len(members):
                raise FeedError(f"{key} holds something other than block hashes")
            index.place(*((b"", packed) if key == keys.host else (packed, b"")))
    seq, blocks, host_blocks = await _head(redis, keys, epoch)
    while index.seq < seq:
        changes = await read_changes(redis, keys, index.seq, count=min(READ_CHANGES, seq - index.seq))
        if not changes or not all(index.apply(change) for change in changes):
            raise FeedGapError(f"the changes after {index.seq} are gone")
    if (index.seq, index.blocks, index.host_blocks) != (seq, blocks, host_blocks):
        raise FeedGapError("the sets were replaced while they were read")
    return index


async def read_changes(
    redis: Redis, keys: FeedKeys, after: int, *, count: int = READ_CHANGES, wait_ms: int | None = None
) -> list[Change]:
    streams: Any = await redis.xread({keys.changes: f"{after}-0"}, count=count, block=wait_ms)
    messages = [decode_message(fields.get(b"change", b"")) for _, entries in streams or () for _, fields in entries]
    return [message for message in messages if isinstance(message, Change)]


async def _head(redis: Redis, keys: FeedKeys, epoch: str) -> tuple[int, int, int]:
    async with redis.pipeline(transaction=True) as pipe:
        pipe.hmget(keys.lease, ["epoch", "seq"])
        pipe.scard(keys.blocks)
        pipe.scard(keys.host)
        (holder, seq), blocks, host_blocks = await pipe.execute()
    if holder != epoch.encode() or not seq or not seq.isdigit():
        raise FeedGapError("the lease has changed hands")
    return int(seq), blocks, host_blocks
