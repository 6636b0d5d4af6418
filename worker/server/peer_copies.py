"""Copies a prompt's prefix from the peer that a router names, before the request enters the scheduler.

The scheduler then finds an ordinary host hit. Whatever fails, the blocks that came whole are kept and the rest is
computed.
"""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Mapping

import aiohttp
import msgspec
from msgspec.structs import replace
from yarl import URL

from ..cache.blocks import TokenChain
from ..engine.engine import Engine
from ..engine.peer_blocks import BlockImport, batch_blocks
from ..net.http import is_loopback
from ..net.secret_files import Secret
from ..protocol.copies import CHECKSUM_BYTES, COPY_ORDER, EXPORT_PATH, CopyOrder, ExportRequest, checksum, verified
from ..protocol.errors import RequestError
from ..protocol.feed import Load
from ..protocol.hashing import pack_tokens

log = logging.getLogger("warmroute.worker")

OUTCOMES = ("whole", "partial", "late", "failed", "refused")
LOG_INTERVAL_S = 10.0
READ_BUFFER_BYTES = 4 << 20


class CopyError(Exception):
    """The peer's reply cannot be used."""


class PeerCopies:
    """One worker's copies. `host` is the address that it listens on."""

    def __init__(self, engine: Engine, host: str, admin_token: Secret) -> None:
        self.outcomes: Counter[str] = Counter()
        self.copied_tokens = 0
        self._engine = engine
        self._is_local = is_loopback(host)
        self._admin_token = admin_token
        self._totals = Load()
        self._running: dict[asyncio.Event, tuple[int, int]] = {}  # each with its first block's position and hash
        self._logged_s = -LOG_INTERVAL_S

    def with_totals(self, load: Load) -> Load:
        totals = self._totals
        failed = self.outcomes["failed"] + self.outcomes["refused"]
        return replace(
            load, copies=totals.copies, copy_tokens=totals.copy_tokens, copy_s=totals.copy_s, failed_copies=failed
        )

    def order_in(self, headers: Mapping[str, str]) -> CopyOrder | None:
        """As with the admin routes, a worker without a token obeys only on loopback."""
        if COPY_ORDER not in headers:
            return None
        token = self._admin_token.value
        try:
            order = verified(headers[COPY_ORDER], token)
            is_local = self._is_local and is_loopback(URL(order.url).host or "")
            if not token and (self._admin_token.is_required or not is_local):
                raise ValueError("beyond loopback, copies need --admin-token")
        except ValueError as error:
            self._note_failure("refused", str(error))
            return None
        return order

    async def fetch(self, chain: TokenChain, order: CopyOrder | None) -> int:
        """Returns the tokens that it copied. A prefix that is on its way for another request is waited for."""
        for done, (index, block_hash) in list(self._running.items()):
            if chain.hashes[index : index + 1] == [block_hash]:
                await done.wait()
        if order is None or len(chain.tokens) > self._engine.runner.max_context_tokens:
            return 0
        with BlockImport(self._engine, chain).reserve(order.tokens) as blocks:
            if blocks.wanted_blocks:
                await self._copy(chain, order, blocks)
        self.copied_tokens += blocks.entered_blocks * chain.block_size
        return blocks.entered_blocks * chain.block_size

    async def _copy(self, chain: TokenChain, order: CopyOrder, blocks: BlockImport) -> None:
        done = asyncio.Event()
        self._running[done] = blocks.first_block, chain.hashes[blocks.first_block]
        started_s = time.monotonic()
        try:
            async with asyncio.timeout(order.within_s):
                await self._receive(chain, order, blocks)
            self.outcomes["whole" if blocks.filled_blocks == blocks.wanted_blocks else "partial"] += 1
        except TimeoutError:
            self._note_failure("late", f"{order.url} took over {order.within_s:.2f} s")
        except (aiohttp.ClientError, OSError, ValueError, CopyError, RequestError) as error:
            self._note_failure("failed", f"{order.url}: {error or type(error).__name__}")
            return
        finally:
            del self._running[done]
            done.set()
        totals = self._totals
        self._totals = Load(
            copies=totals.copies + 1,
            copy_tokens=totals.copy_tokens + blocks.filled_blocks * chain.block_size,
            copy_s=totals.copy_s + time.monotonic() - started_s,
        )

    async def _receive(self, chain: TokenChain, order: CopyOrder, blocks: BlockImport) -> None:
        end = blocks.first_block + blocks.wanted_blocks
        tokens = pack_tokens(chain.tokens[: end * chain.block_size])
        asked = ExportRequest(blocks.kv_identity, tokens, blocks.first_block, chain.salt or None)
        headers = {"Content-Type": "application/json"}
        if token := self._admin_token.value:
            headers["Authorization"] = f"Bearer {token}"
        async with (
            aiohttp.ClientSession(read_bufsize=READ_BUFFER_BYTES, auto_decompress=False) as session,
            session.post(
                order.url + EXPORT_PATH, data=msgspec.json.encode(asked), headers=headers, allow_redirects=False
            ) as reply,
        ):
            if reply.status != 200:
                raise CopyError(f"HTTP {reply.status}" + (", so its weights differ" if reply.status == 409 else ""))
            size = batch_blocks(self._engine)
            for start in range(blocks.first_block, end, size):
                hashes = chain.hashes[start : min(end, start + size)]
                batch = await self._read_batch(reply.content, hashes)
                await asyncio.wrap_future(blocks.write(batch))
                if len(batch) < len(hashes):
                    return

    async def _read_batch(self, content: aiohttp.StreamReader, hashes: list[int]) -> list[bytes]:
        batch: list[bytes] = []
        for block_hash in hashes:
            expected = b""
            try:
                expected = await content.readexactly(CHECKSUM_BYTES)
                block = await content.readexactly(self._engine.runner.block_bytes)
            except asyncio.IncompleteReadError as error:
                if expected or error.partial:
                    raise CopyError("its reply stops inside a block") from None
                break
            if checksum(block_hash, block) != expected:
                raise CopyError("a block's checksum is wrong")
            batch.append(block)
        return batch

    def _note_failure(self, outcome: str, problem: str) -> None:
        self.outcomes[outcome] += 1
        if time.monotonic() - self._logged_s >= LOG_INTERVAL_S:
            self._logged_s = time.monotonic()
            log.warning("a prefix is computed instead of copied: %s", problem)
