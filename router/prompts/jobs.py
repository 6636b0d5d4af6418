"""One request as a job in each dialect of the workers that may take it."""

from typing import Any

from msgspec.structs import replace

from worker.protocol.hashing import TOKEN_BYTES, chain_root
from worker.rendering.renderer import Prompt
from worker.rendering.stable_text import stable_text

from ..fleet.catalog import Dialects
from ..fleet.pool import Dialect
from ..placement.job import Hasher, Job, Traits

MAX_MATCHED_TEXT_BYTES = 2 << 20
_PLAIN_ROOT = chain_root()


class Jobs:
    def __init__(self, fields: dict[str, Any], adapter: str | None, traits: Traits, dialects: Dialects) -> None:
        salt = fields.get("cache_salt")
        self.prompts: dict[Dialect, list[Prompt] | None] = {}  # None for a dialect whose tokens are unknown
        self._fields = fields
        self._salt = salt if isinstance(salt, str) else None
        self._adapter = adapter
        self._traits = traits
        self._dialects = dialects

    def build(self, hasher: Hasher) -> dict[Dialect, Job]:
        """Dialects that agree share one job. The first job has the others as its variants."""
        jobs: dict[Dialect, Job] = {}
        for dialect, block_sizes in self._dialects.items():
            job = self._job(dialect)
            for earlier in jobs.values():
                if earlier.prompts == job.prompts and earlier.traits == job.traits:
                    job = earlier
            jobs[dialect] = job
            for size in block_sizes:  # here, so that a long prompt is hashed off the event loop too
                job.chains(size, hasher)
        first = next(iter(jobs.values()))
        first.variants = {dialect: job for dialect, job in jobs.items() if job is not first}
        return jobs

    def _job(self, dialect: Dialect) -> Job:
        prompts, traits = self.prompts.get(dialect), self._traits
        if dialect.engine.skips_cache(self._fields):
            traits = replace(traits, skips_cache=True)
        if not prompts:
            return self._text_job(traits)
        root = chain_root(self._salt, self._adapter) if self._salt or self._adapter else _PLAIN_ROOT
        true_tokens = prompts[0].token_count if prompts[0].rest else None
        return Job([prompt.tokens + prompt.rest for prompt in prompts], root, traits, true_tokens)

    def _text_job(self, traits: Traits) -> Job:
        """Four bytes stand for a token."""
        text = stable_text(self._fields)[:MAX_MATCHED_TEXT_BYTES]
        pieces = text.ljust(-(-len(text) // TOKEN_BYTES) * TOKEN_BYTES)
        return Job([pieces], chain_root(self._salt, f"text:{self._adapter}"), traits, true_tokens=0)
