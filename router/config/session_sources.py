"""Where a request may name its session: header:NAME, body:NAME or cookie:NAME."""

import re
from collections.abc import Sequence

from worker.protocol.errors import SetupError

COOKIE = "warmroute_session"
DEFAULT_SOURCES = (
    "header:x-session-id",
    "header:x-claude-code-session-id",
    "header:session-id",
    "header:x-session-affinity",
    "header:x-smg-routing-key",
    "body:session_id",
    "body:prompt_cache_key",
    f"cookie:{COOKIE}",
)


def parse_sources(sources: Sequence[str]) -> list[tuple[str, str]]:
    """Each as its kind and its name. Raises SetupError."""
    parsed = []
    for source in sources:
        kind, _, name = source.partition(":")
        if kind.lower() not in ("header", "body", "cookie") or not name:
            raise SetupError(f"{source!r} names no session source; write header:NAME, body:NAME or cookie:NAME")
        parsed.append((kind.lower(), name))
    return parsed


def cookie_to_set(sources: Sequence[str]) -> str:
    """The first cookie among them. Raises SetupError."""
    name = next((name for kind, name in parse_sources(sources) if kind == "cookie"), "")
    if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
        raise SetupError("to set a cookie, the session sources need a cookie:NAME of letters, digits, _ . and -")
    return name
