"""Our worker beside vLLM's CPU build: the same model, dtype and threads, taking turns in one run.

vLLM comes from the environment in $VLLM_VENV, which tests/live/install_vllm.sh makes. Exits 1 if the worker is
slower at any of the four.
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


class Ours(Worker):
    def start(self):
        """In a session of its own, as vLLM is: on a busy machine Linux shares the cores out by session."""
        self._options["start_new_session"] = True
        super().start()


class Vllm(Process):
    def __init__(self, python, model, options):
        port = lasting_port()
        self.url = f"http://127.0.0.1:{port}"
        command = [python, "-P", "-m", "vllm.entrypoints.launchers.api_server.entry", "--model", model]
        command += ["--served-model-name", "m", "--host", "127.0.0.1", "--port", port, "--dtype", options.dtype]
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


def one_round(engine, seed, output_tokens):
    short = [tokens(f"{seed} {stream}", SHORT_TOKENS) for stream in range(STREAMS + 1)]
    long = [tokens(f"{seed} long", PROMPT_TOKENS)]
    return {
        f"one stream of {output_tokens} tokens": seconds(engine, short[:1], output_tokens),
        f"{STREAMS} streams of {output_tokens} tokens": seconds(engine, short[1:], output_tokens),
        f"a cold prefill of {PROMPT_TOKENS} tokens": seconds(engine, long, 1),
        "the same prompt, cached": statistics.median(seconds(engine, long, 1, CACHED_TOKENS) for _ in range(5)),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--eager", action="store_true", help="run vLLM without torch.compile, which starts sooner")
    options = parser.parse_args()
    python = Path(os.environ.get("VLLM_VENV", ".venv-vllm")).absolute() / "bin/python"
    if not python.exists():
        parser.error(f"there is no vLLM at {python}: run `make bench-cpu`, which installs it")
    model = fetch_model(DEFAULT_MODEL, weights=True)
    flags = ["--dtype", options.dtype, "--threads", options.threads]
    with Ours(model, *flags) as ours, Vllm(python, model, options) as theirs:
        rounds = {ours.ready(): [], theirs.ready(): []}
        for seed in range(options.rounds + 1):  # the first warms up
            for engine, other in ((ours, theirs), (theirs, ours))[:: 1 if seed % 2 else -1]:
                other.signal(signal.SIGSTOP)  # an idle engine may poll
                rounds[engine].append(one_round(engine, seed, options.output_tokens))
                other.signal(signal.SIGCONT)
    mode = "eager" if options.eager else "compiled"
    print(f"| {options.dtype}, {options.threads} threads | warmroute | vLLM, {mode} | Ratio (target: at most 1) |")
    print("|---|---|---|---|")
    ratios = []
    for name in rounds[ours][0]:
        ours_s, theirs_s = (statistics.median(each[name] for each in rounds[engine][1:]) for engine in (ours, theirs))
        ratios.append(ours_s / theirs_s)
        print(f"| {name} | {ours_s * 1e3:.0f} ms | {theirs_s * 1e3:.0f} ms | {ratios[-1]:.2f} |")
    return max(ratios) > 1


if __name__ == "__main__":
    raise SystemExit(main())
