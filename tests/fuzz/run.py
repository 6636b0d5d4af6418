"""Fuzzes one parser, guided by coverage: `python -m tests.fuzz.run TARGET [SECONDS | FILE]`.

The corpus is kept in `.fuzz/TARGET`. An input that fails is written beside it, and giving that FILE runs it again.
"""

import random
import sys
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["router", "worker"]):
    from tests.fuzz.targets import TARGETS

MAX_INPUT_BYTES = 4096
MAX_INPUT_S = 5
MAX_MEMORY_MB = 1024


def main(name, extent="600"):
    check, mutate, seeds = TARGETS[name]
    if not extent.isdigit():
        check(Path(extent).read_bytes())
        return
    corpus = Path(".fuzz", name)
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)

    def mutator(data, max_size, seed):
        rng = random.Random(seed)
        try:
            return (mutate(data, rng) if seed % 2 else atheris.Mutate(data, max_size))[:max_size]
        except Exception:  # the input is no document
            return atheris.Mutate(data, max_size)

    flags = {"max_total_time": extent, "max_len": MAX_INPUT_BYTES, "timeout": MAX_INPUT_S, "len_control": 0}
    flags |= {"rss_limit_mb": MAX_MEMORY_MB}
    flags |= {"artifact_prefix": f"{corpus}-", "print_final_stats": 1, "verbosity": 0}
    arguments = [sys.argv[0], str(corpus), *(f"-{flag}={value}" for flag, value in flags.items())]
    atheris.Setup(arguments, check, custom_mutator=mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])
