"""A placer over workers whose feeds a test writes by hand."""

from router.placement.index import BlockIndex
from router.placement.job import Job, Traits
from router.placement.placer import Counts, Placer
from router.placement.view import WorkerView
from worker.protocol.feed import Change
from worker.protocol.hashing import block_hashes, chain_root, pack_hashes, pack_tokens


def job(*prompts, **options):
    return Job([pack_tokens(prompt) for prompt in prompts], chain_root(), Traits(**options))


class Placing:
    def __init__(self, names="AB", policy="cache_aware", capacity_tokens=1 << 20):
        self.placer = Placer(policy)
        self.workers = {}
        self.now_s = 0.0
        for name in names:
            self.add(name, capacity_tokens)

    def add(self, name, capacity_tokens=1 << 20, block_size=16):
        worker = self.workers[name] = WorkerView(name)
        worker.holdings.capacity_tokens, worker.holdings.block_size = capacity_tokens, block_size
        worker.holdings.install(BlockIndex("epoch", 0), self.now_s)
        self.placer.set_workers(list(self.workers.values()))

    def publish(self, name, prompt, place="device", start=0, reset=False):
        holdings = self.workers[name].holdings
        packed = pack_hashes(block_hashes(prompt, holdings.block_size)[start:])
        change = Change(epoch="epoch", seq=holdings.index.seq + 1, reset=reset, **{place: packed})
        self.placer.apply(self.workers[name], change, self.now_s)

    def decide(self, *prompts, only=None, **options):
        workers = [self.workers[name] for name in only or self.workers]
        return self.placer.decide(job(*prompts, **options), workers, self.now_s)

    def send(self, prompt, only=None, **options):
        return self.placer.dispatch(self.decide(prompt, only=only, **options), self.now_s)

    def answer(self, flight, after_s=0.0):
        self.now_s += after_s
        flight.worker.first_token(flight, self.now_s)

    def finish(self, flight, *counts):
        self.placer.finish(flight, Counts(*counts), self.now_s)

    def serve(self, prompt, **options):
        """One request from start to end, and the name of its worker."""
        flight = self.send(prompt, **options)
        self.publish(flight.worker.id, prompt)
        self.answer(flight, flight.match.work * flight.worker.token_s)
        self.finish(flight)
        return flight.worker.id
