"""The body of a client's request, as its worker gets it."""

from collections.abc import Container, Mapping

from worker.engines.transfers import Members, peer_tier_members

from ..dispatch.contract import Leg
from ..prompts.bodies import decoded
from ..prompts.edits import member_names, splice
from ..prompts.preprocessor import Prepared
from .http.headers import Headers


def plain_body(client_headers: Mapping[str, str], body: bytes, prepared: Prepared, limit_bytes: int) -> bytes:
    return prepared.edited_body or decoded(client_headers, body, limit_bytes)


def with_members(plain: bytes, names: Container[str], members: Members, leg: Leg, headers: Headers) -> bytes:
    """Also corrects `headers`, which are the worker's. A leg that has other transfer parameters names no peer."""
    headers.popall("Content-Encoding", None)
    return splice(plain, names, (peer_tier_members(*leg.peer) if leg.peer else {}) | members)


def worker_body(
    client_headers: Mapping[str, str], body: bytes, prepared: Prepared, leg: Leg, headers: Headers, limit_bytes: int
) -> bytes:
    """For an attempt with one leg."""
    if leg.peer is None:
        return prepared.edited_body or body
    plain = plain_body(client_headers, body, prepared, limit_bytes)
    return with_members(plain, member_names(plain), {}, leg, headers)
