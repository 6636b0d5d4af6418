"""The copies between the device and the host tier that the pool has decided on, and the model has yet to make.

A copy is made only when a step is about to use its device slot. So a long prompt offloads its victims chunk by chunk,
and a long host hit is restored over several steps, while other requests go on decoding.
"""

from ..protocol.feed import Tier

Copies = list[tuple[int, int]]


class TierCopies:
    """Knows where each slot's content really is, and which host slots are empty."""

    def __init__(self, host_blocks: int) -> None:
        self.empty_host_slots = list(range(host_blocks))[::-1]
        self._offloads: dict[int, int] = {}  # owed: the host slot of each device slot's former block
        self._offload_sources: dict[int, int] = {}  # the same, by host slot
        self._restores: set[int] = set()  # owed: device slots whose block is still only in its host copy
        self._host_copies: dict[int, int] = {}  # by device slot: where the block there was restored from
        self._spare: dict[int, None] = {}  # the device slots whose host copy may be given up, oldest first
        self._due_offloads: Copies = []
        self._due_restores: dict[int, int] = {}  # by host slot, which no offload may have before they are taken

    @property
    def are_owed(self) -> bool:
        return bool(self._offloads or self._restores)

    def owe_offload(self, device_slot: int, host_slot: int) -> None:
        self._offloads[device_slot] = host_slot
        self._offload_sources[host_slot] = device_slot

    def owe_restore(self, host_slot: int, device_slot: int) -> None:
        self._host_copies[device_slot] = host_slot
        self._restores.add(device_slot)

    def needs_restore(self, device_slot: int) -> bool:
        return device_slot in self._restores

    def make_due(self, device_slot: int) -> None:
        """The next step uses this slot."""
        self._make_offload_due(device_slot)
        if device_slot in self._restores:
            self._restores.remove(device_slot)
            host_slot = self._host_copies[device_slot]
            if host_slot in self._offload_sources:
                self._make_offload_due(self._offload_sources[host_slot])
            self._due_restores[host_slot] = device_slot

    def take_due(self) -> tuple[Copies, Copies]:
        """The (device, host) offloads and the (host, device) restores to run, in that order, before the next step."""
        offloads, restores = self._due_offloads, list(self._due_restores.items())
        self._due_offloads = []
        self._due_restores = {}
        for host_slot, device_slot in restores:
            if self._host_copies.get(device_slot) == host_slot:
                self._spare[device_slot] = None
        return offloads, restores

    def locate(self, tier: Tier, slot: int) -> tuple[Tier, int]:
        """Where a block's KV is between two steps."""
        if tier is Tier.DEVICE:
            if slot not in self._restores:
                return tier, slot
            slot = self._host_copies[slot]
        return (Tier.DEVICE, self._offload_sources[slot]) if slot in self._offload_sources else (Tier.HOST, slot)

    def take_host_copy(self, device_slot: int) -> int | None:
        """The block is leaving this slot. If the host tier still has it, it needs no offload."""
        host_slot = self._host_copies.pop(device_slot, None)
        if host_slot is not None:
            self._restores.discard(device_slot)
            self._spare.pop(device_slot, None)
            self._due_restores.pop(host_slot, None)
        return host_slot

    def take_host_slot(self) -> int | None:
        """One that costs no block: an empty one, or the second copy of a block that is on the device."""
        if self.empty_host_slots:
            return self.empty_host_slots.pop()
        return self.take_host_copy(next(iter(self._spare))) if self._spare else None

    def forget_content(self, host_slot: int) -> None:
        if host_slot in self._offload_sources:
            del self._offloads[self._offload_sources.pop(host_slot)]

    def free_host_slot(self, host_slot: int) -> None:
        self.forget_content(host_slot)
        self.empty_host_slots.append(host_slot)

    def _make_offload_due(self, device_slot: int) -> None:
        if device_slot in self._offloads:
            host_slot = self._offloads.pop(device_slot)
            del self._offload_sources[host_slot]
            self._due_offloads.append((device_slot, host_slot))
