"""Flags that also read the environment, their value types, and those that several commands share."""

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from worker.files.text_values import text_to_bool
from worker.net.secrets import check_secret
from worker.protocol.errors import SetupError
from worker.rendering.model_files import DEFAULT_MODEL

from ..config.policy_names import DEFAULT_POLICY, OUR_POLICIES, spelled


class Parser(argparse.ArgumentParser):
    """Each flag falls back to `WARMROUTE_<FLAG>`, and then to its default."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        self._flags: list[tuple[argparse.Action, bool, object]] = []
        self._guards: list[argparse.Action] = []

    def guard(self, name: str, text: str, default: object = None, **options: Any) -> None:
        """A flag that keeps something closed or apart. An empty value, as from an empty Secret, is an error."""
        self.flag(name, text, default, **options)
        self._guards.append(self._flags[-1][0])

    def flag(self, name: str, text: str, default: object = None, *, many: bool = False, **options: Any) -> None:
        """With `many`, values may follow one flag or each have their own; a variable separates them by commas."""
        if many:
            options |= {"action": "extend", "nargs": options.get("nargs", "+")}
        if default not in (None, []) and "action" not in options:
            text += f" (default: {default})"
        self._flags.append((self.add_argument(name, help=text, default=None, **options), many, default))

    def switch(self, name: str, text: str) -> None:
        self.flag(name, text, False, action="store_true")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        namespace, rest = super().parse_known_args(args, namespace)
        namespace.given = getattr(namespace, "given", set())  # those that are not at their defaults
        for action in self._guards:
            self._refuse_empty(action, getattr(namespace, action.dest))
        for action, many, default in self._flags:
            variable = f"WARMROUTE_{action.dest.upper()}"
            text = os.environ.get(variable, "").strip()
            if getattr(namespace, action.dest) is not None or text:
                namespace.given.add(action.dest)
            if getattr(namespace, action.dest) is None:
                setattr(namespace, action.dest, self._from_text(action, many, variable, text) if text else default)
        return namespace, rest

    def defaults(self) -> dict[str, Any]:
        return {action.dest: default for action, _, default in self._flags}

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")

    def _refuse_empty(self, action: argparse.Action, given: object) -> None:
        variable = f"WARMROUTE_{action.dest.upper()}"
        if isinstance(given, str) and not given.strip():
            self.error(f"{action.option_strings[0]} is empty: give it a value, or leave it out")
        if given is None and variable in os.environ and not os.environ[variable].replace(",", " ").strip():
            self.error(f"{variable} is set but empty: give it a value, or unset it")

    def _from_text(self, action: argparse.Action, many: bool, variable: str, text: str) -> object:
        if action.nargs == 0:
            switch = text_to_bool(text)
            if switch is None:
                self.error(f"{variable} must be true or false, not {text!r}")
            return switch
        convert = action.type if callable(action.type) else str
        try:
            values = [convert(part) for part in (text.replace(",", " ").split() if many else [text])]
        except argparse.ArgumentTypeError as error:
            self.error(f"{variable}: {error}")
        if action.choices and not set(values) <= set(action.choices):
            self.error(f"{variable} must be one of {', '.join(action.choices)}, not {text!r}")
        return values if many else values[0]


def whole(low: int, high: float = math.inf) -> Callable[[str], int]:
    def convert(text: str) -> int:
        digits = text.replace("_", "").replace(",", "")
        if not (digits.isascii() and digits.isdigit() and len(digits) < 19 and low <= int(digits) <= high):
            bounds = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number {bounds}")
        return int(digits)

    return convert


def number(low: float, high: float = 1e9) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if low <= float(text) <= high:
                return float(text)
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from {low:g} to {high:g}")

    return convert


def worker_id(text: str) -> str:
    if not (text.isprintable() and 0 < len(text) <= 128):
        raise argparse.ArgumentTypeError("must be 1 to 128 printable characters")
    return text


def fleet_name(text: str) -> str:
    if not re.fullmatch(r"[\w.-]{1,64}", text, re.ASCII):
        raise argparse.ArgumentTypeError("must be 1 to 64 letters, digits, _, . and -")
    return text


def secret(text: str) -> str:
    try:
        return check_secret(text)
    except SetupError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def keyword(text: str) -> str:
    return text.lower().replace("-", "_")


def add_listen_flags(parser: Parser, port: int) -> None:
    parser.flag("--host", "the address to listen on", "127.0.0.1")
    parser.flag("--port", "the port for inference", port, type=whole(0, 65535))
    text = "the bearer token of the admin routes; needed beyond loopback"
    parser.guard("--admin-token", text, type=secret, metavar="TOKEN")
    parser.flag("--redis-url", "the Redis that carries the feeds", metavar="URL")
    parser.guard(
        "--fleet", "a name that keeps this fleet apart from others on one Redis", type=fleet_name, metavar="NAME"
    )
    add_log_flags(parser)


def add_log_flags(parser: Parser) -> None:
    parser.flag("--log-level", "how much to log", "info", type=keyword, choices=["debug", "info", "warning", "error"])
    parser.flag("--log-format", "lines for people, or JSON", "text", type=keyword, choices=["text", "json"])


def add_router_flags(parser: Parser) -> None:
    add_listen_flags(parser, 30000)
    parser.flag("--admin-port", "the port for metrics and admin routes", 29000, type=whole(0, 65535))
    text = f"how to choose a worker: {', '.join(OUR_POLICIES)}, or yours as MODULE:CLASS (default: {DEFAULT_POLICY})"
    parser.flag("--policy", text, type=spelled)
    text = "who makes the tokens; auto checks the router's against each engine's (default: auto)"
    parser.flag("--tokenizer", text, type=keyword, choices=["auto", "local", "engine"])
    parser.switch("--no-reply-headers", "add no headers to replies")
    parser.flag("--queue-size", "the most requests held at the router", 4096, type=whole(0), metavar="N")
    parser.flag("--queue-timeout-s", "the longest that one is held", 600.0, type=number(0), metavar="S")
    parser.flag("--session-idle-s", "how long an unused session is kept", 1800.0, type=number(0.001), metavar="S")
    parser.flag("--session-limit", "the most sessions kept", 100_000, type=whole(1), metavar="N")
    parser.flag("--session-sources", "header:NAME, body:NAME or cookie:NAME, in order", many=True, metavar="SOURCE")
    parser.switch("--no-sessions", "ignore session names, so that the policy places every request")
    parser.switch("--strict-sessions", "move a session only when its worker is gone or draining")
    parser.switch("--session-cookie", "give a cookie to a request that names no session")
    parser.switch("--no-warming", "keep no shared prefixes in memory, and so warm new workers only with pins")
    parser.switch("--observe", "route by --policy (default: least_load), and report what cache_aware would add")
    text = "where revisions, pins and drains are kept (default: under $XDG_STATE_HOME/warmroute)"
    parser.flag("--state-dir", text, type=Path, metavar="DIR")
    parser.flag("--record-trace", "append the traffic to a trace, without its text", type=Path, metavar="FILE")
    parser.flag("--record-key", "a secret that makes ids agree across machines and files", metavar="KEY")
    parser.flag("--otlp-endpoint", "send OpenTelemetry traces to this collector, over HTTP", metavar="URL")
    parser.switch("--resume-streams", "continue a broken stream on another worker, where that is safe")
    _add_access_flags(parser)
    _add_limit_flags(parser)


def add_tls_flags(parser: Parser) -> None:
    parser.guard("--tls-cert", "serve inference over TLS, with this PEM certificate chain", metavar="FILE")
    parser.flag("--tls-key", "its private key, if that is not in the same file", metavar="FILE")


def _add_access_flags(parser: Parser) -> None:
    parser.guard("--api-keys", "require one of these keys: KEY, or TENANT:KEY", [], many=True, metavar="KEY")
    parser.guard("--tenant-header", "the header in which a trusted gateway names the tenant", metavar="NAME")
    parser.switch("--isolate-tenants", "insist on a cache salt and sessions for each tenant, which is the default")
    parser.switch("--no-isolate-tenants", "let tenants share caches and session names")
    add_tls_flags(parser)


def _add_limit_flags(parser: Parser) -> None:
    parser.flag("--max-body-bytes", "the largest body (default: 64 MiB)", type=whole(1), metavar="N")
    parser.flag("--max-held-bytes", "the total of the bodies in memory (default: 1 GiB)", type=whole(1), metavar="N")
    parser.flag("--max-requests", "the most requests at once (default: 16384)", type=whole(1), metavar="N")
    for name, text in (
        ("client", "for a client that pauses in sending or reading (default: 60)"),
        ("connect", "to connect to a worker (default: 3)"),
        ("first-token", "for a stream's first token (default: 300)"),
        ("reply", "for a reply that is not streamed (default: 3600)"),
        ("stall", "for a reply that pauses once it has begun (default: 120)"),
    ):
        parser.flag(f"--{name}-timeout-s", f"the longest wait {text}", type=number(0.001), metavar="S")


def add_model_flag(parser: Parser) -> None:
    parser.flag("--model", "a hub name or a folder", DEFAULT_MODEL)


def add_cache_flags(parser: Parser) -> None:
    parser.flag("--block-size", "tokens in a cache block", 16, type=whole(1, 4096))
    parser.flag("--cache-tokens", "a worker's cache (default: free GPU memory, or 32768 on a CPU)", type=whole(1))
    parser.flag("--host-cache-tokens", "a second tier in host memory", 0, type=whole(0))
    parser.flag("--pin-budget", "the share of the cache that pins may hold", 0.5, type=number(0, 1))
    parser.flag("--eviction", "which blocks leave first", "adaptive", type=keyword, choices=["adaptive", "lru"])
    parser.flag("--dtype", "auto, float32, bfloat16 or float16", "auto")


def add_admin_client_flags(parser: Parser) -> None:
    parser.flag("--admin-url", "the router's admin port", "http://127.0.0.1:29000", metavar="URL")
    parser.flag("--admin-token", "the router's admin token", metavar="TOKEN")
    parser.flag("--admin-token-file", "a file that holds it", metavar="FILE")
    parser.flag("--admin-ca", "the certificates that an https admin port is checked against", metavar="FILE")
    parser.switch("--json", "print JSON")
