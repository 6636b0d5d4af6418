"""Our worker beside vLLM's CPU build: the same model and threads, taking turns in one run.

The targets compare the two in float32. vLLM in bfloat16 is shown too, since it also reads its weights in 16 bits. vLLM
comes from the environment in $VLLM_VENV, which tests/live/install_vllm.sh makes. Exits 1 on a miss.
"""

import argparse
import contextlib
import os
import signal
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.live.engines import lasting_port
from tests.support.processes import Process, Worker, http, wait_for
from tests.support.traffic import tokens
from worker.rendering.model_files import DEFAULT_MODEL, fetch_model

PROMPT_TOKENS, CACHED_TOKENS, SHORT_TOKENS, STREAMS = 900, 896, 32, 8
TARGETS = {
    "a token, for one stream": 0.6,
    f"a token, for {STREAMS} streams": 0.85,
    f"a cold prefill of {PROMPT_TOKENS} tokens": 1.05,
    "the same prompt, cached": 1,
}


class Ours(Worker):
    def start(self):
        """In a session of its own, as vLLM is: on a busy machine Linux shares the cores out by session."""
        self._options["start_new_session"] = True
        super().start()


class Vllm(Process):
    def __init__(self, python, model, dtype, options):
        port = lasting_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [python, "-P", "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", model]
        command += ["--served-model-name", "m", "--host", "127.0.0.1", "--port", port, "--dtype", dtype]
        command += ["--max-model-len", 2048, "--block-size", 32, "--kv-cache-memory-bytes", 1 << 30]
        command += ["--max-num-seqs", STREAMS, "--enable-prefix-caching", "--enable-prompt-tokens-details"]
        environment = {
            "VLLM_NO_USAGE_STATS": "1",
            "DO_NOT_TRACK": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "OMP_NUM_THREADS": str(options.threads),
        }
        command += ["--enforce-eager"] if options.eager else []
        super().__init__(command, env=os.environ | environment, start_new_session=True)

    def ready(self):
        wait_for(lambda: self._answers(f"{self.url}/health"), 900)
        return self

    def signal(self, number):
        """To its whole group: the engine's core and its worker are processes of their own."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def __exit__(self, *_):
        self.signal(signal.SIGKILL)
        self.process.wait()


def seconds(engine, prompts, output_tokens, cached_tokens=0):
    def complete(prompt):
        body = {"model": "m", "prompt": prompt, "max_tokens": output_tokens, "temperature": 0, "ignore_eos": True}
        usage = http.post(f"{engine.url}/v1/completions", json=body).raise_for_status().json()["usage"]
        hit = (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
        assert (usage["completion_tokens"], hit) == (output_tokens, cached_tokens), usage

    with ThreadPoolExecutor(len(prompts)) as threads:
        started_s = time.perf_counter()
        list(threads.map(complete, prompts))
        return time.perf_counter() - started_s


def token_seconds(engine, seed, streams, output_tokens):
    """From a stream's first token to its last: the same requests with one token each give the time before."""
    whole_s, first_s = (
        seconds(engine, [tokens(f"{seed} {streams} {count} {each}", SHORT_TOKENS) for each in range(streams)], count)
        for count in (output_tokens, 1)
    )
    return (whole_s - first_s) / (output_tokens - 1)


def one_round(engine, seed, output_tokens):
    long = [tokens(f"{seed} long", PROMPT_TOKENS)]
    return [
        token_seconds(engine, seed, 1, output_tokens),
        token_seconds(engine, seed, STREAMS, output_tokens),
        seconds(engine, long, 1),
        statistics.median(seconds(engine, long, 1, CACHED_TOKENS) for _ in range(5)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--eager", action="store_true", help="run vLLM without torch.compile, which starts sooner")
    options = parser.parse_args()
    python = Path(os.environ.get("VLLM_VENV", ".venv-vllm")).absolute() / "bin/python"
    if not python.exists():
        parser.error(f"there is no vLLM at {python}: run `make bench-cpu`, which installs it")
    model = fetch_model(DEFAULT_MODEL, weights=True)
    with contextlib.ExitStack() as stack:
        engines = [stack.enter_context(Ours(model, "--dtype", "float32", "--threads", options.threads))]
        engines += [stack.enter_context(Vllm(python, model, dtype, options)) for dtype in ("float32", "bfloat16")]
        rounds = {engine.ready(): [] for engine in engines}
        for engine in engines:
            stack.callback(engine.signal, signal.SIGCONT)
            engine.signal(signal.SIGSTOP)  # an idle engine may poll
        for seed in range(options.rounds + 1):  # the first warms up
            for engine in engines[:: 1 if seed % 2 else -1]:
                engine.signal(signal.SIGCONT)
                rounds[engine].append(one_round(engine, seed, options.output_tokens))
                engine.signal(signal.SIGSTOP)
    mode = "eager" if options.eager else "compiled"
    print(f"| {options.threads} threads | warmroute | vLLM, {mode} | Ratio | Target | vLLM in bfloat16 | Ratio |")
    print("|---|---|---|---|---|---|---|")
    missed = False
    for row, (name, target) in enumerate(TARGETS.items()):
        ours, theirs, halved = (1e3 * statistics.median(each[row] for each in own[1:]) for own in rounds.values())
        missed |= ours / theirs > target
        like = f"{ours:.1f} ms | {theirs:.1f} ms | {ours / theirs:.2f} | {target}"
        print(f"| {name} | {like} | {halved:.1f} ms | {ours / halved:.2f} |")
    return missed


if __name__ == "__main__":
    raise SystemExit(main())
