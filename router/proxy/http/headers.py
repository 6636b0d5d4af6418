"""Which headers a proxy passes on, and how they are written. Latin-1 keeps every byte as it came."""

from collections.abc import Mapping

from multidict import CIMultiDict

Headers = CIMultiDict[str]

_HOP_BY_HOP = (
    "keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    "upgrade host content-length expect connection"
).split()


def end_to_end(headers: Headers) -> Headers:
    passed = headers.copy()
    for name in _HOP_BY_HOP:
        passed.popall(name, None)
    if named := headers.get("connection"):
        for name in named.split(","):
            passed.popall(name.strip(), None)
    return passed


def head_bytes(first_line: str, headers: Mapping[str, str]) -> bytes:
    return "\r\n".join([first_line, *map(": ".join, headers.items()), "\r\n"]).encode("latin-1")
