"""A stock engine's side of the KV events: how each release spells them, and the sockets that carry them."""

import hashlib
import threading
import time
from collections import deque

import msgspec
import zmq

DIALECTS = ("vllm", "vllm-bytes", "vllm-arrays", "sglang", "sglang-arrays")
END = b"\xff" * 8


class Dialect:
    """How one release of one engine names blocks and spells events."""

    def __init__(self, name):
        assert name in DIALECTS, name
        self.name = name
        self.engine = name.partition("-")[0]
        self.arrays = name.endswith("arrays")

    def wire_hash(self, digest):
        if digest is None or self.name == "vllm-bytes":
            return digest
        return int.from_bytes(digest[:8], signed=True) if self.engine == "sglang" else int.from_bytes(digest[-8:])

    def stored(self, digests, parent, tokens, block_size, *, salt=None, adapter=None, medium="GPU", **more):
        event = {
            "type": "BlockStored",
            "block_hashes": [self.wire_hash(digest) for digest in digests],
            "parent_block_hash": self.wire_hash(parent),
            "token_ids": list(tokens),
            "block_size": block_size,
            "lora_id": 1 if adapter and self.engine == "vllm" else None,
            "medium": medium,
        }
        if self.engine == "vllm":
            extra = [[adapter] if adapter else [] for _ in digests]
            extra[0] += [salt] if salt and parent is None else []
            event |= {"lora_name": adapter, "extra_keys": [keys or None for keys in extra]}
            event |= {"group_idx": 0, "kv_cache_spec_kind": "full_attention"}
        elif self.arrays:
            event |= {"metadata": {"cache_salt": salt}} if salt else {}
        else:
            event |= {name: value for name, value in (("cache_salt", salt), ("lora_name", adapter)) if value}
        return self._spell(event | more)

    def removed(self, digests, medium="GPU", **more):
        event = {"type": "BlockRemoved", "block_hashes": [self.wire_hash(each) for each in digests], "medium": medium}
        return self._spell(event | ({"group_idx": 0} if self.engine == "vllm" else {}) | more)

    def cleared(self):
        return self._spell({"type": "AllBlocksCleared"})

    def _spell(self, event):
        return list(event.values()) if self.arrays else event


def chain_digests(tokens, block_size, *scope):
    digest, digests = repr(scope).encode(), []
    for start in range(0, len(tokens) - block_size + 1, block_size):
        digest = hashlib.sha256(digest + repr(list(tokens[start : start + block_size])).encode()).digest()
        digests.append(digest)
    return digests


def pack_batch(events, time_s=None, rank=0):
    return msgspec.msgpack.encode([time.time() if time_s is None else time_s, events, rank])


class Publisher:
    """One rank's PUB and replay sockets. `lose` batches are kept for replay, and not sent live."""

    def __init__(self, events, replay=None, *, binds=True, buffer_steps=10_000, topic_in_replay=True):
        self.seq = 0
        self.lose = 0
        self.buffer = deque(maxlen=buffer_steps)
        self._topic = [b"kv"] if topic_in_replay else []
        self._context = zmq.Context()
        self._lock = threading.Lock()
        self._live = self._context.socket(zmq.XPUB)  # a PUB that shows its subscribers
        self._live.xpub_verboser = True
        self._live.sndhwm = 100_000
        (self._live.bind if binds else self._live.connect)(events)
        self._subscribers = 0
        self._closing = threading.Event()
        self._replay = self._context.socket(zmq.ROUTER)
        if replay:
            self._replay.bind(replay)
        self._thread = threading.Thread(target=self._serve_replays, daemon=True)
        self._thread.start()

    def subscribed(self):
        with self._lock:
            while self._live.poll(0):
                self._subscribers += 1 if self._live.recv()[0] else -1
            return self._subscribers > 0

    def publish(self, payload):
        with self._lock:
            number, self.seq = self.seq.to_bytes(8), self.seq + 1
            self.buffer.append((number, payload))
            if self.lose:
                self.lose -= 1
            else:
                self._live.send_multipart([b"kv", number, payload])

    def send(self, frames):
        """Any frames, live only."""
        with self._lock:
            self._live.send_multipart(frames)

    def close(self):
        self._closing.set()
        self._thread.join()
        self._context.destroy(linger=100)

    def _serve_replays(self):
        while not self._closing.is_set():
            if self._replay.poll(20):
                client, _, start = self._replay.recv_multipart()
                with self._lock:
                    kept = [batch for batch in self.buffer if batch[0] >= start]
                for batch in kept:
                    self._replay.send_multipart([client, b"", *self._topic, *batch])
                self._replay.send_multipart([client, b"", *(b"" for _ in self._topic), END, b""])
