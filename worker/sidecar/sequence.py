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
MAX_BUFFERED_BYTES = 16 << 20
UNREADABLE_BATCHES = 3  # in a row, before the format counts as unknown

_TIME_BYTES = 10  # a batch starts with an array marker and a float


class Signal(Enum):
    """What the sequencer tells its rank between batches."""

    LOST = "lost"  # batches are missing for good
    RESTARTED = "restarted"


class PossibleRestart(Enum):
    """Why the batches applied so far may be those of an engine process that has ended."""

    RESTORED = "restored"  # they come from the state file
    DISCONNECTED = "disconnected"  # the event socket lost its connection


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


class _ReplayRequest(Struct):
    """One request to the replay socket."""

    start: int
    covers_buffered: bool  # it was made after the buffered batches came, so it must cover them
    replies: int = 0
    advanced: bool = False


class Sequencer:
    """Takes raw ZMQ frames, and returns the steps to apply: batches in order, and signals of loss or restart.

    After a gap it buffers live batches and sets `wants_replay`. The subscriber then calls `begin_replay`, `replayed`
    for each reply, and `end_replay`.
    """

    def __init__(self, has_replay: bool, restored: Position | None = None) -> None:
        self.position = restored or Position()
        self.possible_restart = PossibleRestart.RESTORED if self.position.next_seq else None
        self.synced = False  # whether anything has shown how far the engine has got
        self.wants_replay = has_replay
        self.counts: Counter[str] = Counter()
        self.decode_problem: str | None = None
        self._has_replay = has_replay
        self._restored_seq = self.position.next_seq
        self._buffered: deque[_Numbered] = deque()
        self._buffered_bytes = 0
        self._replay: _ReplayRequest | None = None
        self._previous_end: Position | None = None  # where the process before this one stopped
        self._restart_noticed = False
        self._corrupt_pending = False
        self._unreadable_in_a_row = 0
        self._format_known = bool(self.position.next_seq)

    @property
    def behind(self) -> bool:
        """A batch is known to be missing, and may yet come."""
        return bool(self._buffered) or self._corrupt_pending

    @property
    def unreadable(self) -> bool:
        return self._unreadable_in_a_row >= (UNREADABLE_BATCHES if self._format_known else 1)

    def live(self, frames: list[bytes]) -> list[Step]:
        """Takes one message from the event socket."""
        self.counts["batches"] += 1
        has_seq = len(frames) >= 2 and len(frames[-2]) == 8
        seq = int.from_bytes(frames[-2], "big") if has_seq else MAX_SEQ
        if seq >= MAX_SEQ:
            self._note_corrupt("it has no sequence number")
            self.wants_replay = self._has_replay
            return []
        numbered = self._decode(seq, frames[-1])
        if numbered is None:
            if seq >= self.position.next_seq:
                self._corrupt_pending = True
            self.wants_replay = self._has_replay
            return []
        if self._buffered or (self.possible_restart and self._has_replay):
            return self._buffer(numbered)
        return self._receive(numbered, may_wait=self._has_replay)

    def begin_replay(self) -> int:
        """Returns the sequence number to ask the replay socket for.

        After a possible restart it asks for the last batch again, since only the same process can repeat that one.
        """
        self.wants_replay = False
        start = self.position.next_seq
        if self.possible_restart:
            start -= 1
        self._replay = _ReplayRequest(start, covers_buffered=bool(self._buffered))
        return start

    @property
    def replaying(self) -> bool:
        """False once the replies to the current request are of no more use."""
        return self._replay is not None

    def replayed(self, seq: int, payload: bytes) -> list[Step]:
        """Takes one reply from the replay socket."""
        replay = self._replay
        position = self.position
        if replay is None or not replay.start <= seq < MAX_SEQ:
            return []
        replay.replies += 1
        if seq < position.next_seq and not self.possible_restart:
            return []
        if seq > position.next_seq and replay.replies > 1:  # the socket dropped replies that were read too slowly
            self._replay = None
            self.wants_replay = True
            return []
        numbered = self._decode(seq, payload)
        if seq < position.next_seq:
            time_s = numbered.batch.time_s if numbered else position.time_s
            if Position(seq + 1, time_s, _digest(payload)) != position:
                return self._restart()
            self.possible_restart = None
            self.synced = True
            return []
        self.counts["replayed_batches"] += 1
        replay.advanced = True
        if numbered is None:  # corrupt in the engine's own buffer too, so it is lost
            empty = _Numbered(seq, _digest(payload), 0, Batch(position.time_s, []))
            return self._accept(empty, corrupt=True)
        return self._accept(numbered)

    def end_replay(self, finished: bool) -> list[Step]:
        """`finished` is false if the engine fell silent before its end marker."""
        replay = self._replay
        self._replay = None
        if replay is None:
            return []
        if finished and self.possible_restart:  # it has published less than the process that we knew
            return self._restart()
        if finished:
            self.synced = True
        cut_short = replay.advanced and not finished
        if cut_short or (self._buffered and not replay.covers_buffered):
            self.wants_replay = True
            return [] if self.possible_restart else self._drain_buffer(may_wait=True)
        return self._give_up() if self._buffered else []

    def disconnected(self) -> list[Step]:
        if not self.position.next_seq:
            return []
        if not self._has_replay:
            return self._restart()
        self.possible_restart = PossibleRestart.DISCONNECTED
        self.wants_replay = True
        self._replay = None
        return []

    def process_changed(self, started_s: float | None) -> list[Step]:
        """The engine's metrics are those of a new process, which its batches may have shown already."""
        steps = [] if self._restart_noticed and not self.possible_restart else self._restart()
        self._restart_noticed = False
        if self._previous_end and started_s and started_s > self._previous_end.time_s:
            self._previous_end = Position(self._previous_end.next_seq, started_s)
        return steps

    def process_idle(self) -> None:
        """The engine's metrics are as they were when the position was saved."""
        if self.possible_restart is PossibleRestart.RESTORED:
            self.possible_restart = None
            self.synced = True

    def _decode(self, seq: int, payload: bytes) -> _Numbered | None:
        try:
            batch = decode_batch(payload)
        except BatchError as error:
            self._note_corrupt(str(error))
            return None
        self.counts["unknown_events"] += batch.unknown_events
        if batch.events:
            self._format_known = True
            self._unreadable_in_a_row = 0
        elif batch.unknown_events and not self._format_known:
            self._unreadable_in_a_row += 1
            self.decode_problem = "its events are of unknown types"
        return _Numbered(seq, _digest(payload), len(payload), batch)

    def _note_corrupt(self, problem: str) -> None:
        self.counts["corrupt_batches"] += 1
        self._unreadable_in_a_row += 1
        self.decode_problem = problem

    def _receive(self, numbered: _Numbered, *, may_wait: bool) -> list[Step]:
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
            return steps + self._buffer(numbered)
        return steps + self._accept(numbered)

    def _is_late(self, numbered: _Numbered) -> bool:
        """Whether the batch is from the previous engine process."""
        previous_end = self._previous_end
        if previous_end is None:
            return False
        if numbered.seq == previous_end.next_seq > self.position.next_seq:
            return True
        time_s = numbered.batch.time_s
        return time_s < previous_end.time_s or (time_s, numbered.digest) == (previous_end.time_s, previous_end.digest)

    def _is_repeat(self, numbered: _Numbered) -> bool:
        position = self.position
        time_s = numbered.batch.time_s
        if numbered.seq < self._restored_seq:  # published before this sidecar subscribed, had the process been the same
            return False
        if (numbered.seq + 1, numbered.digest) == (position.next_seq, position.digest):
            return True
        return time_s < position.time_s or (time_s == position.time_s and numbered.seq > 0)

    def _accept(self, numbered: _Numbered, corrupt: bool = False) -> list[Step]:
        lost = numbered.seq - self.position.next_seq
        if corrupt:
            lost += 1
        self.counts["lost_batches"] += lost
        self.position = Position(numbered.seq + 1, numbered.batch.time_s, numbered.digest)
        self.possible_restart = None
        self.synced = True
        self._corrupt_pending = False
        if self._previous_end and numbered.batch.time_s < self._previous_end.time_s:  # the engine's clock went back
            self._previous_end = None
        return [Signal.LOST, numbered.batch] if lost else [numbered.batch]

    def _buffer(self, numbered: _Numbered) -> list[Step]:
        if not self._buffered:
            self.wants_replay = True
        self._buffered.append(numbered)
        self._buffered_bytes += numbered.size_bytes
        if self._buffered_bytes <= MAX_BUFFERED_BYTES:
            return []
        if self._replay and self._replay.replies:  # the engine is answering, and can send these again
            while len(self._buffered) > 1:
                self._buffered_bytes -= self._buffered.popleft().size_bytes
            self._replay.covers_buffered = False
            return []
        self._replay = None
        return self._give_up()

    def _give_up(self) -> list[Step]:
        """Stops waiting for the missing batches, and applies the buffered ones."""
        steps = self._restart() if self.possible_restart is PossibleRestart.DISCONNECTED else []
        return steps + self._drain_buffer(may_wait=False)

    def _drain_buffer(self, *, may_wait: bool) -> list[Step]:
        buffered = self._buffered
        self._buffered = deque()
        self._buffered_bytes = 0
        steps: list[Step] = []
        for numbered in buffered:
            if self._buffered:  # an earlier one has run into another gap
                steps += self._buffer(numbered)
            else:
                steps += self._receive(numbered, may_wait=may_wait)
        return steps

    def _restart(self) -> list[Step]:
        self.counts["restarts"] += 1
        if self.position.next_seq:
            # A process that ended before this sidecar began can have nothing on its way here.
            self._previous_end = None if self.possible_restart is PossibleRestart.RESTORED else self.position
        self.position = Position()
        self._restored_seq = 0
        self.possible_restart = None
        self.synced = False
        self._corrupt_pending = False
        self._replay = None
        self.wants_replay = self._has_replay
        self._restart_noticed = True
        self._format_known = False
        self._unreadable_in_a_row = 0
        return [Signal.RESTARTED]


def _digest(payload: bytes) -> int:
    return xxh3_64_intdigest(memoryview(payload)[_TIME_BYTES:])
