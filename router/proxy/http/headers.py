"""Which headers a proxy passes on, and how they are written. Latin-1 keeps every byte as it came."""

from collections.abc import Mapping

from multidict import CIMultiDict

Headers = CIMultiDict[str]

_HOP_BY_HOP = (
    "keep-alive proxy-authenticate proxy-authorization proxy-connection te trailer transfer-encoding "
    "upgrade host expect connection"
).split()


def end_to_end(headers: Headers) -> Headers:
    """`Content-Length` stays, for the reply to a HEAD. Whoever sends a body sets it anew."""
    passed = headers.copy()
    for name in _HOP_BY_HOP:
        passed.popall(name, None)
    for named in headers.getall("connection", ()):
        for name in named.split(","):
            passed.popall(name.strip(), None)
    return passed


def has_other_coding(headers: Headers) -> bool:
    """Whether a body would still be encoded once its chunks are joined. The next hop would not be told."""
    return [coding.strip().lower() for coding in headers.getall("transfer-encoding", ())] not in ([], ["chunked"])


def head_bytes(first_line: str, headers: Mapping[str, str]) -> bytes:
    return "\r\n".join([first_line, *map(": ".join, headers.items()), "\r\n"]).encode("latin-1")
