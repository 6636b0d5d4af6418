"""One rank's cache as its events describe it: block size, cache groups, and whether all of it is known. No I/O."""

from collections.abc import Iterator

from msgspec import Struct, field
from msgspec.structs import replace

from .block_map import BlockMap, MapLayout
from .checkpoints import Checkpoints, SavedGroup
from .events import DEVICE_MEDIUM, Removed, Stored
from .pages import Regrouper

# Groups of these kinds keep only the end of a prompt, so a block in one says nothing of the blocks before it.
_WINDOWED_KINDS = ("sliding", "local", "mamba", "linear", "cross", "encoder")


class MirrorRules(Struct, frozen=True):
    """How to read one engine's events: whether each stored copy gets its own removal, and the least block size."""

    counts_copies: bool = True
    min_block_size: int = 1  # smaller pages are regrouped

    def block_pages(self, page_tokens: int) -> int:
        return max(1, -(-self.min_block_size // page_tokens))

    def block_size(self, page_tokens: int) -> int:
        """The block size to publish for an engine's page size. 0 while that is unknown."""
        return page_tokens * self.block_pages(page_tokens) if page_tokens else 0


class MirrorFacts(Struct):
    """What the events have shown about the cache beside its blocks. It is saved in the state file."""

    page_tokens: int = 0  # the engine's own block size
    full_groups: dict[int, bool] = {}  # whether each group holds whole prefixes
    offloads: bool = False  # whether blocks have been stored off the device
    complete: bool = True  # false while the engine may hold blocks that the mirror lacks
    # Blocks evicted since the last sign of an unknown block, and since blocks were invalidated.
    evicted_since_unknown: int = 0
    evicted_since_invalidation: int | None = field(default=None, name="evicted_since_doubt")  # its released name


class SavedMirror(Struct):
    """A `Mirror` in the state file's header. Its blocks follow as binary records."""

    facts: MirrorFacts
    layout: MapLayout
    block_pages: int
    page_media: list[str]
    windowed_groups: list[SavedGroup] = []


class Mirror:
    """A copy of one rank's KV cache state, built from its events.

    `blocks` has the full-attention groups, and `checkpoints` a hybrid model's sliding-window and state-space groups.
    """

    def __init__(self, rules: MirrorRules) -> None:
        self.rules = rules
        self.facts = MirrorFacts()
        self.blocks = BlockMap(rules.counts_copies)
        self.checkpoints = Checkpoints()
        self.capacity_tokens = 0
        self.pool_pages = 0  # that all groups share; a hybrid model's capacity sets some aside for windows
        self._pages: Regrouper | None = None

    @property
    def block_size(self) -> int:
        return self.rules.block_size(self.facts.page_tokens)

    @property
    def only_windows(self) -> bool:
        return bool(self.facts.full_groups) and not any(self.facts.full_groups.values())

    @property
    def hybrid(self) -> bool:
        return not all(self.facts.full_groups.values())

    @property
    def knows_checkpoints(self) -> bool:
        """An offload tier has rules of its own for windows and states."""
        if not self.hybrid or self.only_windows or self.facts.offloads:
            return False
        groups = self.facts.full_groups
        return all(full or self.checkpoints.follows(group, self.block_size) for group, full in groups.items())

    def set_capacity(self, capacity_tokens: int, pool_pages: int) -> None:
        self.capacity_tokens = capacity_tokens
        self.pool_pages = pool_pages

    def store(self, event: Stored) -> int:
        """Returns how many blocks could not be placed."""
        group = self._group(event.group)
        if event.kind or group not in self.facts.full_groups:
            self.facts.full_groups[group] = not any(word in (event.kind or "").lower() for word in _WINDOWED_KINDS)
        if event.medium != DEVICE_MEDIUM:
            self.facts.offloads = True
        if not self.facts.full_groups[group]:
            if event.medium == DEVICE_MEDIUM:
                self.checkpoints.store(event, group, self.blocks.counts_copies)
            return 0
        if not event.keys:
            return 0
        if self.checkpoints.groups:
            self.checkpoints.review(event.keys)
        if event.tokens and event.block_size > self.facts.page_tokens:
            if self.facts.page_tokens and event.medium != DEVICE_MEDIUM:
                return self._note_unplaced(
                    len(event.keys)
                )  # an offload's larger chunks, which requests do not hit alone
            self._resize(event.block_size)
        if event.tokens and event.block_size < self.facts.page_tokens:
            return 0  # part of a block
        if self._pages:
            regrouped = self._pages.store(event)
            if regrouped is None:
                return self._note_unplaced(len(event.keys))
            event = regrouped
        return self._note_unplaced(self.blocks.store(event, group))

    def remove(self, event: Removed) -> None:
        if event.group in self.checkpoints.groups and event.medium == DEVICE_MEDIUM:
            self.checkpoints.remove(event.keys, event.group)
            return
        if self._pages:
            self._pages.remove(event)
        evicted = self.blocks.remove(event.keys, (event.medium, self._group(event.group)))
        if event.medium == DEVICE_MEDIUM and evicted:
            self._note_evictions(evicted)

    def check_counts(self) -> bool:
        """Stops counting copies if there are more than the cache can hold, and returns True if it did.

        Such an engine announces every store of a block, but only its last removal.
        """
        if not (self.blocks.counts_copies and self.capacity_tokens):
            return False
        copies = self.blocks.device_copies
        over_capacity = copies * self.block_size > self.capacity_tokens * self._full_group_count
        overfull = over_capacity and copies > self.pool_pages
        if overfull:
            self.blocks.stop_counting()
            self._forget_windows()
        return overfull

    def clear(self) -> list[int]:
        """The cache is empty, and so wholly known. Returns the hashes that were reachable."""
        withdrawn = list(self.blocks)
        self.checkpoints.keep_only(lambda _: False)
        self.facts = MirrorFacts(self.facts.page_tokens, self.facts.full_groups, self.facts.offloads)
        self._resize(self.facts.page_tokens)
        return withdrawn

    def invalidate(self, adapter: str | None = None) -> None:
        """Withdraws every block after lost events, or only the blocks of an `adapter` whose weights have changed."""
        if adapter is None:
            self.blocks.invalidate_all()
            self._mark_incomplete()
        else:
            self.blocks.invalidate_adapter(adapter)
        self.checkpoints.keep_only(self.blocks.holds)
        self.facts.evicted_since_invalidation = self.facts.evicted_since_invalidation or 0

    def export(self) -> tuple[SavedMirror, list[bytes]]:
        """A copy, which later events do not change."""
        facts = replace(self.facts, full_groups=dict(self.facts.full_groups))
        layout, records = self.blocks.export()
        if self._pages is None:
            return SavedMirror(facts, layout, 1, [], self.checkpoints.export()), records
        saved = SavedMirror(facts, layout, self._pages.block_pages, list(self._pages.media))
        return saved, records + self._pages.export()

    @classmethod
    def restore(cls, rules: MirrorRules, saved: SavedMirror, records: Iterator[bytes]) -> "Mirror":
        mirror = cls(rules)
        mirror.facts = saved.facts
        if saved.facts.page_tokens and saved.block_pages != rules.block_pages(saved.facts.page_tokens):
            raise ValueError("it was written with another --min-block-size")
        mirror.blocks = BlockMap.restore(saved.layout, records)
        mirror.checkpoints = Checkpoints(saved.windowed_groups)
        if saved.layout.counts_copies and not rules.counts_copies:
            mirror.blocks.stop_counting()
            mirror._forget_windows()
        if not saved.windowed_groups:
            mirror._forget_windows()
        if saved.block_pages > 1:
            mirror._pages = Regrouper(saved.facts.page_tokens, saved.block_pages, saved.page_media)
            for run in records:
                mirror._pages.add_run(run)
        return mirror

    @property
    def _full_group_count(self) -> int:
        return max(1, sum(self.facts.full_groups.values()))

    def _group(self, group: int | None) -> int:
        if group is not None:
            return group
        return next((group for group, full in self.facts.full_groups.items() if full), 0)

    def _resize(self, page_tokens: int) -> None:
        """The largest size seen is the engine's: smaller stores are parts of blocks."""
        self.facts.page_tokens = page_tokens
        self.blocks = BlockMap(self.blocks.counts_copies)
        self.checkpoints.review_all()
        block_pages = self.rules.block_pages(page_tokens) if page_tokens else 1
        self._pages = Regrouper(page_tokens, block_pages) if block_pages > 1 else None

    def _forget_windows(self) -> None:
        if self.hybrid:
            self.checkpoints.keep_only(lambda _: False)
            self._mark_incomplete()

    def _note_unplaced(self, blocks: int) -> int:
        """Notes that the engine holds this many blocks that could not be placed, and returns the number."""
        if blocks:
            self._mark_incomplete()
        return blocks

    def _mark_incomplete(self) -> None:
        self.facts.complete = False
        self.facts.evicted_since_unknown = 0

    def _note_evictions(self, blocks: int) -> None:
        """After two caches' worth of evictions, the mirror counts as complete again and drops invalidated blocks.

        A block that outlasts that many evictions is in use, and its use would have shown in a store.
        """
        facts = self.facts
        cache_blocks = max(self.capacity_tokens // max(1, self.block_size), len(self.blocks)) * self._full_group_count
        if not facts.complete and self.capacity_tokens:
            facts.evicted_since_unknown += blocks
            facts.complete = facts.evicted_since_unknown >= 2 * cache_blocks
        if facts.evicted_since_invalidation is not None:
            facts.evicted_since_invalidation += blocks
            if facts.evicted_since_invalidation >= max(2 * cache_blocks, self.blocks.rows // 2):
                facts.evicted_since_invalidation = None
                self.blocks.forget_invalidated()
                if self._pages:
                    self._pages.prune(self.blocks.knows)
