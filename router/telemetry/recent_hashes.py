"""The block hashes of the latest requests, within a bound on their number."""

from collections import OrderedDict
from collections.abc import Sequence

from ..scheduling.request import TokenizedRequest
from .request_log import KEPT_REQUESTS

KEPT_HASHES = 1 << 20


class RecentHashes:
    def __init__(self) -> None:
        self._by_id: OrderedDict[str, list[Sequence[int]]] = OrderedDict()
        self._hashes = 0

    def keep(self, request_id: str, request: TokenizedRequest, block_size: int) -> None:
        """Only the blocks of the engine's own tokens, since no other hash is in a feed."""
        self._forget(request_id)
        chains = [chain.hashes for chain in request.chains(block_size)]
        if not request.exact:
            chains = [hashes[: request.true_tokens // block_size] for hashes in chains[:1]]
        self._by_id[request_id] = chains
        self._hashes += sum(map(len, chains))
        while len(self._by_id) > KEPT_REQUESTS or (self._hashes > KEPT_HASHES and len(self._by_id) > 1):
            self._forget(next(iter(self._by_id)))

    def get(self, request_id: str) -> list[int] | None:
        chains = self._by_id.get(request_id)
        return None if chains is None else [block_hash for hashes in chains for block_hash in hashes]

    def _forget(self, request_id: str) -> None:
        self._hashes -= sum(map(len, self._by_id.pop(request_id, ())))
