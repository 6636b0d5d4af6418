"""The names by which tenants know workers. They hide a worker's address, and are the same on every router."""

import asyncio
import contextlib
import functools
import hmac
import secrets

from msgspec.structs import replace

from worker.net.redis_link import REDIS_FAULTS

from .revision_store import RolloutStore

INTERVAL_S = 1.0


class WorkerAliases:
    """Gives each worker an alias, an HMAC of its id. Once a router has tenants, it shares the key with the fleet."""

    def __init__(self, store: RolloutStore) -> None:
        self._store = store
        self._own_key = secrets.token_hex(16)  # until the fleet has one
        self._needed = False

    def of(self, worker_id: str) -> str:
        return _alias(worker_id, self._store.state.alias_key or self._own_key)

    def need(self) -> None:
        """Call it when the router has tenants. Until then, no key is stored."""
        self._needed = True

    async def share(self) -> None:
        """Stores this router's key with the revisions, unless the fleet has one already."""
        if self._needed and self._store.state.alias_key is None:
            with contextlib.suppress(*REDIS_FAULTS):
                await self._store.change(lambda state: replace(state, alias_key=state.alias_key or self._own_key))

    async def run(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_S)
            await self.share()


@functools.lru_cache(maxsize=16_384)
def _alias(worker_id: str, key: str) -> str:
    """Keyed, since a worker's id is often its address, and there are few enough of those to try them all."""
    return "w-" + hmac.digest(key.encode(), worker_id.encode(errors="surrogatepass"), "sha256")[:6].hex()
