"""One rank's ZMQ sockets: the live events, the state of their connection, and the replay socket."""

import asyncio
import contextlib
import time

import zmq
import zmq.asyncio
from zmq.utils.monitor import parse_monitor_message

from ..protocol.errors import SetupError
from .rank import Rank
from .settings import SidecarSettings, rank_endpoint

SLICE_S = 0.01  # the longest that batches are applied before they are published and other tasks run
REPLAY_TIMEOUT_S = 1.5
PROBE_S = 2.0  # an idle engine is asked for a replay this often, since no later batch would reveal a lost last one
RETRY_S = 0.25
REPLAY_COOLDOWN_S = 0.02  # between replay requests, so that bad frames cannot keep the engine replaying
QUEUED_BATCHES = 256  # beyond these they wait in the engine's own, longer queue
MAX_FRAME_BYTES = 256 << 20

_END = b"\xff" * 8


class Subscriber:
    """Feeds one rank's sequencer from the engine's event socket, and asks the replay socket to fill gaps."""

    def __init__(self, context: zmq.asyncio.Context, settings: SidecarSettings, rank: Rank) -> None:
        self._context = context
        self._rank = rank
        self._replay = settings.replay and rank_endpoint(settings.replay, rank.number)
        self._replay_wanted = asyncio.Event()
        self._connections: set[int] = set()
        endpoint = rank_endpoint(settings.events, rank.number)
        self._events = self._socket(zmq.SUB, endpoint)
        self._events.subscribe(b"")
        # The same socket, to read what is queued without a future for each batch.
        self._ready: zmq.Socket[bytes] = zmq.Socket.shadow(self._events.underlying)
        self._monitor = self._events.get_monitor_socket(
            zmq.EVENT_CONNECTED | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED
        )
        try:
            if settings.events_bind:
                self._events.bind(endpoint)
            else:
                self._events.connect(endpoint)
        except zmq.ZMQError as error:
            self._close()
            remedy = "check --events"
            if error.errno == zmq.EADDRINUSE:
                remedy = "drop --events-bind if the engine binds it, and leave a port free for each rank"
            raise SetupError(f"cannot open {endpoint} ({zmq.strerror(error.errno or 0)}): {remedy}") from None

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._follow_events())
                tasks.create_task(self._follow_connections())
                if self._replay:
                    tasks.create_task(self._follow_replays(self._replay))
        finally:
            self._close()

    def _socket(self, kind: int, endpoint: str) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.linger = 0
        socket.rcvhwm = QUEUED_BATCHES
        socket.maxmsgsize = MAX_FRAME_BYTES
        socket.ipv6 = "[" in endpoint
        # So that the loss of an engine's host shows as a disconnection.
        socket.tcp_keepalive = 1
        socket.tcp_keepalive_idle = 5
        socket.tcp_keepalive_intvl = 1
        return socket

    def _close(self) -> None:
        self._events.disable_monitor()
        self._monitor.close(0)
        self._events.close()

    async def _follow_events(self) -> None:
        while True:
            await self._events.poll()
            self._read_queued()
            self._publish()
            await asyncio.sleep(0)

    def _read_queued(self) -> bool:
        """Applies queued batches for up to `SLICE_S`. Returns whether the queue is now empty."""
        rank = self._rank
        deadline_s = time.monotonic() + SLICE_S
        while time.monotonic() < deadline_s:
            try:
                frames = self._ready.recv_multipart(zmq.NOBLOCK)
            except zmq.Again:
                return True
            rank.apply(rank.sequencer.live(frames))
        return False

    async def _follow_connections(self) -> None:
        rank = self._rank
        while True:
            event = parse_monitor_message(await self._monitor.recv_multipart())
            if event["event"] != zmq.EVENT_DISCONNECTED:
                self._connections.add(int(event["value"]))
                self._replay_wanted.set()
            else:
                self._connections.discard(int(event["value"]))
                if not self._connections:
                    # Apply the old process's queued batches first, or they would be taken for the next process's.
                    while not self._read_queued():
                        pass
                    rank.apply(rank.sequencer.disconnected())
            rank.connected = bool(self._connections)
            self._publish()

    async def _follow_replays(self, endpoint: str) -> None:
        sequencer = self._rank.sequencer
        while True:
            self._replay_wanted.clear()
            await self._replay_once(endpoint)
            await asyncio.sleep(REPLAY_COOLDOWN_S)
            while not (sequencer.wants_replay or self._replay_wanted.is_set()):
                position = sequencer.position
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PROBE_S if self._rank.replay_answers else RETRY_S):
                        await self._replay_wanted.wait()
                if sequencer.position is position:
                    break

    async def _replay_once(self, endpoint: str) -> None:
        """Each request has a socket of its own, so that no reply to an earlier one is taken for its answer."""
        rank = self._rank
        sequencer = self._rank.sequencer
        with self._socket(zmq.DEALER, endpoint) as socket:
            try:
                socket.connect(endpoint)
            except zmq.ZMQError as error:
                raise SetupError(f"cannot open {endpoint} ({error.strerror}): check --replay") from None
            await socket.send_multipart([b"", sequencer.begin_replay().to_bytes(8, "big")])
            answered = False
            finished = False
            deadline_s = time.monotonic() + SLICE_S
            while sequencer.replaying and not finished and await socket.poll(int(REPLAY_TIMEOUT_S * 1000)):
                frames = await socket.recv_multipart()
                if len(frames) < 2 or len(frames[-2]) != len(_END):
                    break
                answered = True
                finished = frames[-2] == _END
                if not finished:
                    rank.apply(sequencer.replayed(int.from_bytes(frames[-2], "big"), frames[-1]))
                if time.monotonic() > deadline_s:
                    rank.publish()
                    await asyncio.sleep(0)
                    deadline_s = time.monotonic() + SLICE_S
        if answered or sequencer.replaying:  # a request that was abandoned unanswered shows nothing
            rank.replay_answers = answered
        rank.apply(sequencer.end_replay(finished))
        rank.publish()

    def _publish(self) -> None:
        self._rank.publish()
        if self._rank.sequencer.wants_replay:
            self._replay_wanted.set()
