"""A placer over workers whose feeds a test writes by hand."""

from router.scheduling.index import BlockIndex
from router.scheduling.placer import Placer
from router.scheduling.request import TokenizedRequest, Traits
from router.scheduling.worker_view import WorkerView
from worker.protocol.feed import Change
from worker.protocol.hashing import block_hashes, chain_root, pack_hashes, pack_tokens
from worker.protocol.stream_events import Usage


def tokenized(*prompts, **options):
    return TokenizedRequest([pack_tokens(prompt) for prompt in prompts], chain_root(), Traits(**options))


class Placing:
    def __init__(self, names="AB", policy="cache_aware", capacity_tokens=1 << 20):
        self.placer = Placer(policy)
        self.workers = {}
        self.now_s = 0.0
        for name in names:
            self.add(name, capacity_tokens)

    def add(self, name, capacity_tokens=1 << 20, block_size=16):
        worker = self.workers[name] = WorkerView(name)
        worker.kv_cache.capacity_tokens, worker.kv_cache.block_size = capacity_tokens, block_size
        worker.kv_cache.install(BlockIndex("epoch", 0), self.now_s)
        self.placer.set_workers(list(self.workers.values()))

    def publish(self, name, prompt, place="device", start=0, reset=False):
        kv_cache = self.workers[name].kv_cache
        packed = pack_hashes(block_hashes(prompt, kv_cache.block_size)[start:])
        change = Change(epoch="epoch", seq=kv_cache.index.seq + 1, reset=reset, **{place: packed})
        self.placer.apply(self.workers[name], change, self.now_s)

    def decide(self, *prompts, only=None, **options):
        workers = [self.workers[name] for name in only or self.workers]
        return self.placer.decide(tokenized(*prompts, **options), workers, self.now_s)

    def send(self, prompt, only=None, **options):
        return self.placer.dispatch(self.decide(prompt, only=only, **options), self.now_s)

    def answer(self, active, after_s=0.0):
        self.now_s += after_s
        active.worker.first_token(active, self.now_s)

    def finish(self, active, *counts):
        self.placer.finish(active, Usage(*counts), self.now_s)

    def serve(self, prompt, **options):
        """One request from start to end, and the name of its worker."""
        active = self.send(prompt, **options)
        self.publish(active.worker.id, prompt)
        self.answer(active, active.match.work * active.worker.token_s)
        self.finish(active)
        return active.worker.id
