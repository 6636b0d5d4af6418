"""`POST /cache/export`: streams a prefix's KV to a peer."""

import asyncio
import contextlib

import msgspec
from aiohttp import web

from ..engine.engine import Engine
from ..engine.peer_blocks import BlockExport
from ..net.http import read_body
from ..protocol.copies import ExportRequest, checksum
from ..protocol.errors import RequestError
from ..protocol.hashing import TOKEN_BYTES, unpack_tokens


async def export_blocks(engine: Engine, http: web.Request) -> web.StreamResponse:
    """The reply ends early at the first block that is not cached."""
    asked = _parse(await read_body(http), engine)
    chain = await asyncio.to_thread(engine.chain, unpack_tokens(asked.tokens), asked.cache_salt)
    export = await asyncio.to_thread(BlockExport, engine, chain, asked.first_block, asked.kv_identity)
    response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
    hashes = iter(chain.hashes[asked.first_block :])
    with contextlib.suppress(ConnectionError, RequestError):
        await response.prepare(http)
        while blocks := await asyncio.wrap_future(export.next_batch()):
            for block in blocks:
                await response.write(checksum(next(hashes), block))
                await response.write(block)
        await response.write_eof()
    return response


def _parse(body: bytes, engine: Engine) -> ExportRequest:
    try:
        asked = msgspec.json.decode(body, type=ExportRequest)
    except (ValueError, RecursionError) as error:
        raise RequestError(f"invalid request: {error}") from None
    if asked.kv_identity != engine.runner.kv_identity:
        message = "this worker has other weights, or another dtype or block size"
        raise RequestError(message, status=409, code="other_kv_identity", param="kv_identity")
    count, rest = divmod(len(asked.tokens), TOKEN_BYTES)
    if rest or count > engine.runner.max_context_tokens:
        raise RequestError(f"`tokens` must have {TOKEN_BYTES} bytes for each, and fit the context", param="tokens")
    return asked
