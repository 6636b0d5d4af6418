"""The KV that requests in flight hold on one worker, counting a shared prefix once.

Only the hash of every few blocks is counted, 256 for a full cache. So a long prompt is cheap to count and to report.
"""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from .index import leading
from .request import Chain

SAMPLES_PER_CACHE = 256


class KvReservation(Struct):
    """Sampled block hashes for the part that others may share, and the rest in tokens."""

    sampled_hashes: Sequence[int]
    private_tokens: int


def blocks_per_sample(block_size: int, capacity_tokens: int) -> int:
    return capacity_tokens // block_size // SAMPLES_PER_CACHE or 1


def reservation_for(chains: list[Chain], block_size: int, capacity_tokens: int, output_tokens: int) -> KvReservation:
    stride = blocks_per_sample(block_size, capacity_tokens)
    sampled_hashes = chains[0].hashes[stride - 1 :: stride] if chains and capacity_tokens else []
    tokens = len(chains) * (output_tokens + block_size // 2)
    for chain in chains:
        tokens += chain.tokens
    return KvReservation(sampled_hashes, tokens - len(sampled_hashes) * stride * block_size)


class KvInUse:
    """The sum of several reservations."""

    def __init__(self) -> None:
        self.sampled_hashes: Counter[int] = Counter()
        self.private_tokens = 0

    def new_samples(self, reservation: KvReservation) -> int:
        return len(reservation.sampled_hashes) - leading(
            reservation.sampled_hashes, self.sampled_hashes, 0, len(reservation.sampled_hashes)
        )

    def add(self, reservation: KvReservation) -> None:
        self.sampled_hashes.update(reservation.sampled_hashes)
        self.private_tokens += reservation.private_tokens

    def remove(self, reservation: KvReservation) -> None:
        sampled_hashes = self.sampled_hashes
        for block_hash in reservation.sampled_hashes:
            if sampled_hashes[block_hash] == 1:
                sampled_hashes.pop(block_hash)
            else:
                sampled_hashes[block_hash] -= 1
        self.private_tokens -= reservation.private_tokens
