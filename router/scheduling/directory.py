"""Which workers hold a sample of the fleet's blocks, so that a large fleet need not be asked worker by worker."""

from collections.abc import Iterable
from typing import Generic, TypeVar

from preshed.maps import PreshMap

UNSAMPLED = 15  # a hash with any of these bits is left out, which keeps one in 16
_SHARD_SHIFT = 58  # 64 shards, so that none takes long to grow
_Owner = TypeVar("_Owner")


class Listing:
    """One set of blocks in the directory. Adding a block twice, or removing an absent one, changes nothing."""

    __slots__ = ("_firsts", "_others", "number")

    def __init__(self, number: int, firsts: list[PreshMap], others: list[dict[int, int]]) -> None:
        self.number = number
        self._firsts = firsts
        self._others = others

    def add(self, hashes: Iterable[int]) -> None:
        for block_hash in [each for each in hashes if not each & UNSAMPLED]:
            shard = block_hash >> _SHARD_SHIFT
            first = self._firsts[shard][block_hash]
            if first is None:
                self._firsts[shard][block_hash] = self.number
            elif first != self.number:
                others = self._others[shard]
                others[block_hash] = others.get(block_hash, 0) | 1 << self.number

    def remove(self, hashes: Iterable[int]) -> None:
        for block_hash in [each for each in hashes if not each & UNSAMPLED]:
            firsts, others = self._firsts[block_hash >> _SHARD_SHIFT], self._others[block_hash >> _SHARD_SHIFT]
            if firsts[block_hash] == self.number:
                firsts.pop(block_hash)
            if block_hash in others and (rest := others.pop(block_hash) & ~(1 << self.number)):
                others[block_hash] = rest


class Directory(Generic[_Owner]):
    """Most blocks are in one listing, whose number takes little memory. Any others are a mask of bits."""

    def __init__(self) -> None:
        shards = range(1 << (64 - _SHARD_SHIFT))
        self._firsts = [PreshMap() for _ in shards]
        self._others: list[dict[int, int]] = [{} for _ in shards]
        self._owners: dict[int, _Owner] = {}
        self._free_numbers: list[int] = []

    def open(self, owner: _Owner) -> Listing:
        number = self._free_numbers.pop() if self._free_numbers else len(self._owners) + 1
        self._owners[number] = owner
        return Listing(number, self._firsts, self._others)

    def close(self, emptied: Listing) -> None:
        del self._owners[emptied.number]
        self._free_numbers.append(emptied.number)

    def holders(self, sampled_hash: int) -> list[_Owner]:
        shard = sampled_hash >> _SHARD_SHIFT
        first = self._firsts[shard][sampled_hash]
        found = [self._owners[first]] if first else []
        mask = self._others[shard].get(sampled_hash, 0)
        while mask:
            number = mask.bit_length() - 1
            found.append(self._owners[number])
            mask ^= 1 << number
        return found
