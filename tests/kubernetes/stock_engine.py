"""The stand-in for vLLM or SGLang as a program. It insists on the flags without which they report nothing."""

import argparse
import json
import signal
import socket
import sys
import threading
from pathlib import Path

from tests.support.zmq_engine import Publisher, ZmqEngine


class Engine(ZmqEngine):
    def __init__(self, kind, flags):
        self._flags, self._publishing = flags, threading.Event()
        super().__init__(kind, block_size=flags.block_size, model=flags.model, name=flags.served_model_name)

    def start(self):
        super().start()
        events = self._flags.kv_events_config
        if events.get("enable_kv_cache_events") if self.dialect.engine == "vllm" else events.get("publisher") == "zmq":
            self.publishers[0].close()
            self.publishers[0] = Publisher(
                events["endpoint"], events["replay_endpoint"], binds="*" in events["endpoint"]
            )
        self._publishing.set()

    async def _serve(self, sock):
        sock.close()
        self._publishing.wait()  # an earlier request's events would go to the default publisher
        await super()._serve(socket.create_server((self._flags.host, self._flags.port)))


def parse(kind, words):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--served-model-name")
    parser.add_argument("--kv-events-config", type=json.loads, default={})
    if kind == "vllm":
        parser.add_argument("model", type=Path)
        parser.add_argument("--port", type=int, default=8000)
        parser.add_argument("--block-size", type=int, default=64)
        parser.add_argument("--shutdown-timeout", type=int)
        switches = ["--enable-prefix-caching", "--enable-prompt-tokens-details"]
    else:
        parser.add_argument("--model-path", dest="model", type=Path)
        parser.add_argument("--port", type=int, default=30000)
        parser.add_argument("--page-size", dest="block_size", type=int, default=1)
        switches = ["--enable-cache-report", "--enable-metrics"]
    for switch in switches:
        parser.add_argument(switch, action="store_true", required=True)
    return parser.parse_args(words)


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    with Engine(sys.argv[1], parse(sys.argv[1], sys.argv[2:])):
        signal.sigwait([signal.SIGTERM])
