"""Puts one rank's batches in order, each once, and tells one engine process from the next. No I/O.

Batches come live, where they may be lost, repeated or late, and from the engine's replay socket, which is the
authority on what the running process has published.
"""

from collections import Counter, deque
from enum import Enum

from msgspec import Struct
from xxhash import xxh3_64_intdigest

from .events import Batch, BatchError, decode_batch

MAX_SEQ = 1 << 56
MAX_HELD_BYTES = 16 << 20
UNREADABLE_BATCHES = 3  # in a row, before the format counts as unknown

_TIME_BYTES = 10  # a batch starts with an array marker and a float


class Signal(Enum):
    LOST = "lost"  # batches are missing for good
    RESTARTED = "restarted"


class Suspicion(Enum):
    """Why the batches so far may be of a process that has ended."""

    RESTORED = "restored"
    DISCONNECTED = "disconnected"


Step = Batch | Signal


class Position(Struct, frozen=True):
    """The number that comes next, and the time and digest of the batch before it."""

    next_seq: int = 0
    time_s: float = 0.0
    digest: int = 0


class _Numbered(Struct):
    seq: int
    digest: int
    size_bytes: int
    batch: Batch


class _Round(Struct):
    """One request to the replay socket."""

    start: int
    settles_held: bool  # it was made after the held batches came, so it must cover them
    replies: int = 0
    advanced: bool = False


class Sequencer:
    def __init__(self, has_replay: bool, restored: Position | None = None) -> None:
        self.position = restored or Position()
        self.suspicion = Suspicion.RESTORED if self.position.next_seq else None
        self.anchored = False  # whether anything has shown how far the engine has got
        self.wants_replay = has_replay
        self.counts: Counter[str] = Counter()
        self.decode_problem: str | None = None
        self._has_replay = has_replay
        self._restored_seq = self.position.next_seq
        self._held: deque[_Numbered] = deque()
        self._held_bytes = 0
        self._round: _Round | None = None
        self._retired: Position | None = None  # where the process before this one stopped
        self._restart_noticed = False
        self._damaged = False
        self._bad_run = 0
        self._understood = bool(self.position.next_seq)

    @property
    def behind(self) -> bool:
        """A batch is known to be missing, and may yet come."""
        return bool(self._held) or self._damaged

    @property
    def unreadable(self) -> bool:
        return self._bad_run >= (UNREADABLE_BATCHES if self._understood else 1)

    def live(self, frames: list[bytes]) -> list[Step]:
        self.counts["batches"] += 1
        seq = int.from_bytes(frames[-2], "big") if len(frames) >= 2 and len(frames[-2]) == 8 else MAX_SEQ
        if seq >= MAX_SEQ:
            self._note_corrupt("it has no sequence number")
            self.wants_replay = self._has_replay
            return []
        numbered = self._decode(seq, frames[-1])
        if numbered is None:
            self._damaged |= seq >= self.position.next_seq
            self.wants_replay = self._has_replay
            return []
        if self._held or (self.suspicion and self._has_replay):
            return self._hold(numbered)
        return self._offer(numbered, may_wait=self._has_replay)

    def begin_replay(self) -> int:
        """The number to ask from. Under suspicion it is the last one seen, which only the same process can repeat."""
        self.wants_replay = False
        self._round = _Round(self.position.next_seq - bool(self.suspicion), bool(self._held))
        return self._round.start

    @property
    def replaying(self) -> bool:
        """False once the replies to the current request are of no more use."""
        return self._round is not None

    def replayed(self, seq: int, payload: bytes) -> list[Step]:
        this_round, position = self._round, self.position
        if this_round is None or not this_round.start <= seq < MAX_SEQ:
            return []
        this_round.replies += 1
        if seq < position.next_seq and not self.suspicion:
            return []
        if seq > position.next_seq and this_round.replies > 1:  # the socket dropped replies that were read too slowly
            self._round, self.wants_replay = None, True
            return []
        numbered = self._decode(seq, payload)
        if seq < position.next_seq:
            time_s = numbered.batch.time_s if numbered else position.time_s
            if Position(seq + 1, time_s, _digest(payload)) != position:
                return self._restart()
            self.suspicion, self.anchored = None, True
            return []
        self.counts["replayed_batches"] += 1
        this_round.advanced = True
        return self._accept(numbered or _Numbered(seq, _digest(payload), 0, Batch(position.time_s, [])), not numbered)

    def end_replay(self, finished: bool) -> list[Step]:
        """`finished` is false if the engine fell silent before its end marker."""
        this_round, self._round = self._round, None
        if this_round is None:
            return []
        if finished and self.suspicion:  # it has published less than the process that we knew
            return self._restart()
        self.anchored |= finished
        if (this_round.advanced and not finished) or (self._held and not this_round.settles_held):
            self.wants_replay = True
            return self._release(may_wait=True) if not self.suspicion else []
        return self._give_up() if self._held else []

    def disconnected(self) -> list[Step]:
        if not self.position.next_seq:
            return []
        if not self._has_replay:
            return self._restart()
        self.suspicion, self.wants_replay, self._round = Suspicion.DISCONNECTED, True, None
        return []

    def process_changed(self, started_s: float | None) -> list[Step]:
        """The engine's metrics are those of a new process, which its batches may have shown already."""
        steps = [] if self._restart_noticed and not self.suspicion else self._restart()
        self._restart_noticed = False
        if self._retired and started_s and started_s > self._retired.time_s:
            self._retired = Position(self._retired.next_seq, started_s)
        return steps

    def process_idle(self) -> None:
        """The engine's metrics are as they were when the position was saved."""
        if self.suspicion is Suspicion.RESTORED:
            self.suspicion, self.anchored = None, True

    def _decode(self, seq: int, payload: bytes) -> _Numbered | None:
        try:
            batch = decode_batch(payload)
        except BatchError as error:
            self._note_corrupt(str(error))
            return None
        self.counts["unknown_events"] += batch.unknown_events
        if batch.events:
            self._understood, self._bad_run = True, 0
        elif batch.unknown_events and not self._understood:
            self._bad_run, self.decode_problem = self._bad_run + 1, "its events are of unknown types"
        return _Numbered(seq, _digest(payload), len(payload), batch)

    def _note_corrupt(self, problem: str) -> None:
        self.counts["corrupt_batches"] += 1
        self._bad_run, self.decode_problem = self._bad_run + 1, problem

    def _offer(self, numbered: _Numbered, *, may_wait: bool) -> list[Step]:
        if self._is_late(numbered):
            self.counts["late_batches"] += 1
            self.wants_replay = self._has_replay
            return []
        steps: list[Step] = []
        if numbered.seq < self.position.next_seq:
            if self._is_repeat(numbered):
                self.counts["repeated_batches"] += 1
                return []
            steps = self._restart()
        if numbered.seq > self.position.next_seq and may_wait:
            return steps + self._hold(numbered)
        return steps + self._accept(numbered)

    def _is_late(self, numbered: _Numbered) -> bool:
        if (retired := self._retired) is None:
            return False
        if numbered.seq == retired.next_seq > self.position.next_seq:
            return True
        time_s = numbered.batch.time_s
        return time_s < retired.time_s or (time_s, numbered.digest) == (retired.time_s, retired.digest)

    def _is_repeat(self, numbered: _Numbered) -> bool:
        position, time_s = self.position, numbered.batch.time_s
        if numbered.seq < self._restored_seq:  # published before this sidecar subscribed, had the process been the same
            return False
        if (numbered.seq + 1, numbered.digest) == (position.next_seq, position.digest):
            return True
        return time_s < position.time_s or (time_s == position.time_s and numbered.seq > 0)

    def _accept(self, numbered: _Numbered, corrupt: bool = False) -> list[Step]:
        lost = numbered.seq - self.position.next_seq + corrupt
        self.counts["lost_batches"] += lost
        self.position = Position(numbered.seq + 1, numbered.batch.time_s, numbered.digest)
        self.suspicion, self.anchored, self._damaged = None, True, False
        if self._retired and numbered.batch.time_s < self._retired.time_s:  # the engine's clock went back
            self._retired = None
        return [Signal.LOST, numbered.batch] if lost else [numbered.batch]

    def _hold(self, numbered: _Numbered) -> list[Step]:
        if not self._held:
            self.wants_replay = True
        self._held.append(numbered)
        self._held_bytes += numbered.size_bytes
        if self._held_bytes <= MAX_HELD_BYTES:
            return []
        if self._round and self._round.replies:  # the engine is answering, and can send these again
            while len(self._held) > 1:
                self._held_bytes -= self._held.popleft().size_bytes
            self._round.settles_held = False
            return []
        self._round = None
        return self._give_up()

    def _give_up(self) -> list[Step]:
        steps = self._restart() if self.suspicion is Suspicion.DISCONNECTED else []
        return steps + self._release(may_wait=False)

    def _release(self, *, may_wait: bool) -> list[Step]:
        held, self._held, self._held_bytes = self._held, deque(), 0
        steps: list[Step] = []
        for numbered in held:
            steps += self._hold(numbered) if self._held else self._offer(numbered, may_wait=may_wait)
        return steps

    def _restart(self) -> list[Step]:
        self.counts["restarts"] += 1
        if self.position.next_seq:
            # A process that ended before this sidecar began can have nothing on its way here.
            self._retired = None if self.suspicion is Suspicion.RESTORED else self.position
        self.position, self._restored_seq = Position(), 0
        self.suspicion, self.anchored, self._damaged = None, False, False
        self._round, self.wants_replay, self._restart_noticed = None, self._has_replay, True
        self._understood, self._bad_run = False, 0
        return [Signal.RESTARTED]


def _digest(payload: bytes) -> int:
    return xxh3_64_intdigest(memoryview(payload)[_TIME_BYTES:])
