"""What RFC 9110 and RFC 9112 ask of a request's head, beyond what the parser checks. Pure."""

import re

from worker.protocol.errors import RequestError

from ...config.limits import MAX_HEAD_BYTES
from .headers import Headers, has_other_coding

_SCHEME_AND_HOST = re.compile(r"https?://[^/?#]+", re.IGNORECASE)
_HOST = re.compile(r"[\w.~!$&'()*+,;=%:\[\]-]*", re.ASCII)


def origin_form(target: str) -> str:
    """The path and query. A host in the target is dropped, since only the fleet decides where a request goes."""
    found = _SCHEME_AND_HOST.match(target)
    if not found:
        return target
    rest = target[found.end() :]
    return rest if rest.startswith("/") else f"/{rest}"


def check_head(method: str, version: str, headers: Headers) -> None:
    """Raises RequestError."""
    if version not in ("1.1", "1.0"):
        raise RequestError(f"HTTP/{version} is not supported: use HTTP/1.1", status=505)
    if method == "CONNECT":
        raise RequestError("Not Found: CONNECT, since tunnels are not supported", status=404)
    hosts = headers.getall("host", ())
    if len(hosts) > 1 or not (_HOST.fullmatch(hosts[0]) if hosts else version == "1.0"):
        raise RequestError("the request is not valid HTTP/1.1: it needs one Host header, with a host's name")
    if "transfer-encoding" not in headers:
        return
    if version == "1.0":
        raise RequestError("HTTP/1.0 has no Transfer-Encoding: send Content-Length, or use HTTP/1.1")
    if has_other_coding(headers):
        message = "the only Transfer-Encoding supported is chunked: to compress a body, use Content-Encoding"
        raise RequestError(message, status=501, code="unsupported_transfer_encoding")


def asks_for_websocket(method: str, version: str, headers: Headers) -> bool:
    """For a request that offers an upgrade. A handshake has no body."""
    offer = headers.get("upgrade", "").lower()
    return (method, version, offer) == ("GET", "1.1", "websocket") and not has_body(headers)


def has_body(headers: Headers) -> bool:
    return "transfer-encoding" in headers or bool(headers.get("content-length", "0").strip("0"))


def head_too_large() -> RequestError:
    message = f"the request's URL and headers are over the limit of {MAX_HEAD_BYTES} bytes"
    return RequestError(message, status=431, code="headers_too_large")
