"""What lies between the processes: a Redis behind Sentinel, and HTTP. Both lose, delay, repeat and reorder."""

import asyncio
import contextlib
from collections import Counter, deque

import msgspec
from redis.exceptions import OutOfMemoryError, ResponseError

from tests.seeds.redis_model import RedisModel
from worker.net.redis_link import TIMEOUT_S, RedisLink
from worker.protocol.feed import Change, FeedPosition, Health, encode_message

MISHAPS = ("lost", "reply_lost", "cut", "late", "repeated", "slow")
READS = ("XREAD", "HGET", "HMGET", "HGETALL", "SMEMBERS", "SSCAN")


def _only_reads(command):
    return command[0] == "EVAL" and not any(word in command[1] for word in ("HSET", "PEXPIRE"))


class Network:
    """Carries every call, and gives a share of them, `mishap_rate`, one of the `MISHAPS`."""

    def __init__(self, rng):
        self.rng = rng
        self.mishap_rate = 0.0
        self.counts = Counter()
        self.workers = {}  # the running ones, by URL
        self.broken = {}  # the fault with which a worker answers every request, by URL
        self.http_down = False
        self.redis_state = "well"  # or down, frozen or full
        self.master = 1
        self.servers = {1: RedisModel()}  # by port
        self._replicas = deque([RedisModel()], maxlen=4)
        self._readers = []

    @property
    def redis(self):
        return self.servers[self.master]

    def mishap(self):
        if self.rng.random() >= self.mishap_rate:
            return None
        kind = self.rng.choice(MISHAPS)
        self.counts[kind] += 1
        return kind

    def replicate(self):
        self._replicas.append(self.redis.copy())

    def fail_over(self, empty=False):
        """To a replica that is behind. The old master may go on taking writes for a while."""
        old = self.master
        self.master += 1
        self.servers[self.master] = RedisModel() if empty else self.rng.choice(self._replicas).copy()
        asyncio.get_running_loop().call_later(self.rng.choice([0, 0, 1.5]), self.servers.pop, old)

    async def exchange(self, port, commands):
        mishap = self.mishap()
        loop = asyncio.get_running_loop()
        if self.redis_state == "down" or port not in self.servers:
            raise ConnectionRefusedError
        if mishap in ("late", "repeated"):
            loop.call_later(self.rng.uniform(0, 2.5), self._execute, port, commands)
        if mishap in ("lost", "late") or self.redis_state == "frozen":
            await asyncio.sleep(self.rng.choice([0.01, TIMEOUT_S]))
            raise TimeoutError
        await asyncio.sleep(self.rng.uniform(0, 0.3 if mishap == "slow" else 0.004))
        replies = self._execute(
            port, commands[: self.rng.randrange(len(commands) + 1)] if mishap == "cut" else commands
        )
        if replies == [None] and "BLOCK" in commands[0]:
            replies = await self._block(port, commands[0])
        if mishap in ("cut", "reply_lost") or port not in self.servers:
            raise ConnectionResetError
        return replies

    async def _block(self, port, command):
        reader = command, asyncio.get_running_loop().create_future()
        timer = asyncio.get_running_loop().call_later(command[4] / 1000, reader[1].set_result, None)
        self._readers.append((*reader, timer))
        try:
            await reader[1]
        finally:
            timer.cancel()
            self._readers.remove((*reader, timer))
        return self._execute(port, [command])

    def _execute(self, port, commands):
        if port not in self.servers:
            return []
        replies = []
        for command in commands:
            try:
                if self.redis_state == "full" and command[0] not in READS and not _only_reads(command):
                    raise OutOfMemoryError("command not allowed when used memory > 'maxmemory'")
                replies.append(self.servers[port].run(*command))
            except ResponseError as error:
                replies.append(error)
            if "XADD" in command[1:]:
                self._wake_readers(command[3])
        return replies

    def _wake_readers(self, key):
        for read, woken, timer in self._readers:
            if key in read and not woken.done():
                timer.cancel()
                woken.set_result(None)


class Link(RedisLink):
    """The shipped link, less its sockets."""

    def __init__(self, network, url, fleet=None):
        super().__init__(url, fleet)
        self.network = network
        self.killed = False

    async def _exchange(self, address, commands, sentinel=False):
        if self.killed:
            raise ConnectionResetError
        if sentinel:
            return [[b"redis", self.network.master]]
        return await self.network.exchange(address[1], commands)


class Control:
    """A router's calls to workers."""

    may_tokenize = False  # the workers are sent token ids

    def __init__(self, network):
        self._network = network

    async def call(self, _method, url, *, timeout_s):
        worker = self._reach(url)
        log = worker.feed.log
        health = Health(FeedPosition(worker.id, log.epoch, log.seq))
        if mishap := self._network.mishap():
            await asyncio.sleep(self._network.rng.uniform(0, timeout_s / 2))
        if mishap in ("lost", "cut"):
            raise TimeoutError
        return msgspec.json.encode(health if url.endswith("/health") else {"data": [{"id": "m"}]})

    async def lines(self, url, params):
        network = self._network
        feed = self._reach(url).feed
        held = []  # changes that come late, or again
        async with contextlib.aclosing(feed.messages(params.get("epoch"), int(params.get("after", -1)))) as batches:
            async for messages in batches:
                for message in messages:
                    mishap = network.mishap()
                    if mishap == "cut" or network.http_down:
                        raise ConnectionResetError
                    await asyncio.sleep(network.rng.uniform(0, 0.8) if mishap == "slow" else 0)
                    if isinstance(message, Change) and mishap in ("late", "repeated"):
                        held.append(message)
                    if not (isinstance(message, Change) and mishap in ("lost", "reply_lost", "late")):
                        yield encode_message(message)
                        while held and held[0] is not message:
                            yield encode_message(held.pop(0))

    def _reach(self, url):
        worker = self._network.workers.get("/".join(url.split("/")[:3]))
        if worker is None or self._network.http_down:
            raise ConnectionRefusedError
        return worker
