"""The origins and paths that settings name, each in its one spelling."""

import re

from worker.protocol.errors import SetupError

ANY_ORIGIN = "*"
ANY_REST = "/*"
PLAIN_SEGMENT = r"[\w:@-][\w.:@-]*"
_ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([\w.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?/?", re.ASCII)
_PATH = re.compile(rf"((?:/{PLAIN_SEGMENT})+)(/\*|/)?", re.ASCII)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def origin(text: str) -> str:
    """As a browser writes it in `Origin`. Raises SetupError."""
    if text == ANY_ORIGIN:
        return text
    found = _ORIGIN.fullmatch(text.lower())
    if not found:
        raise SetupError("must be an origin like https://app.example.com, with no path, or else * for every origin")
    scheme, host, port = found.groups("")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"


def route_path(text: str) -> str:
    """Raises SetupError."""
    found = _PATH.fullmatch(text)
    if not found:
        raise SetupError("must be a path like /v1/ocr, or like /v1/threads/* for that and all beneath it")
    return text.removesuffix("/")
