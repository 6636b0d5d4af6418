"""The protocols by which one engine computes a prompt and another decodes it."""

import secrets
from collections.abc import Container
from typing import Any, Protocol

import msgspec
from msgspec import Struct

from ..protocol.copies import PREFILL_HIT
from ..rendering.chat import CHAT, COMPLETIONS, GENERATE, MESSAGES, RESPONSES

Members = dict[str, Any]  # to set at the top level of a request's body

# With these a client would name a host for an engine to dial, or blocks for it to read.
TRANSFER_FIELDS = ("kv_transfer_params", "ec_transfer_params", "kv_hints", "disagg_prefill_dp_rank")
TRANSFER_FIELD_PREFIX = "bootstrap_"
TRANSFER_HEADER_PREFIX = "x-override-"
_API_PATHS = CHAT, COMPLETIONS, MESSAGES, RESPONSES


class HandoffError(Exception):
    """The prefill worker's reply gives the decode worker nothing to go on."""


class PrefillSide(Struct, frozen=True):
    host: str
    bootstrap_port: int | None
    rank: int | None  # if it has several


class LegEdits(Struct):
    members: Members = {}
    headers: dict[str, str] = {}


class KvTransfer(Protocol):
    name: str
    paths: tuple[str, ...]  # the routes that can be split
    is_joint: bool  # both legs are sent at once, with the same body, and neither engine can serve a request alone
    probe_members: Members  # with which either engine answers the router's own requests alone
    lease_s: float | None  # for how long the prefill worker is sure to keep the KV, if reading it later is wrong

    def prefill_members(self, path: str, given: Container[str], prefill: PrefillSide) -> Members:
        """`given` has the names of the body's members."""

    def decode_edits(self, prefill_reply: bytes, cached_tokens: int | None) -> LegEdits:
        """Raises HandoffError."""


class _NixlReply(Struct):
    kv_transfer_params: dict[str, Any] | None = None


class Nixl:
    """vLLM's NixlConnector: the prefill worker's reply says where the blocks are, and the decode worker reads them."""

    name = "nixl"
    paths: tuple[str, ...] = _API_PATHS
    is_joint = False
    lease_s: float | None = 30.0  # vLLM's default `kv_lease_duration`

    def __init__(self) -> None:
        self.probe_members: Members = {}

    def prefill_members(self, path: str, given: Container[str], prefill: PrefillSide) -> Members:
        unset = dict.fromkeys(("remote_engine_id", "remote_block_ids", "remote_host", "remote_port"))
        params = {"do_remote_decode": True, "do_remote_prefill": False, **unset}
        return _one_token(path, given) | {"kv_transfer_params": params}

    def decode_edits(self, prefill_reply: bytes, cached_tokens: int | None) -> LegEdits:
        try:
            params = msgspec.json.decode(prefill_reply, type=_NixlReply).kv_transfer_params
        except (ValueError, RecursionError):
            params = None
        if not params:
            raise HandoffError("its reply has no kv_transfer_params: start it with a NixlConnector as kv_producer")
        return LegEdits({"kv_transfer_params": params})


class Bootstrap:
    """SGLang's: the two engines meet in a room on the prefill worker's bootstrap server."""

    name = "sglang"
    paths: tuple[str, ...] = (*_API_PATHS, GENERATE)
    is_joint = True
    lease_s: float | None = None
    default_port = 8998

    def __init__(self) -> None:
        self.probe_members: Members = {"bootstrap_host": "2.2.2.2", "bootstrap_room": 0}  # its sign for no transfer

    def prefill_members(self, path: str, given: Container[str], prefill: PrefillSide) -> Members:
        members: Members = {
            "bootstrap_host": prefill.host,
            "bootstrap_port": prefill.bootstrap_port or self.default_port,
            "bootstrap_room": 1 + secrets.randbits(62),  # a batch takes the rooms after it too
        }
        return members if prefill.rank is None else members | {"disagg_prefill_dp_rank": prefill.rank}

    def decode_edits(self, prefill_reply: bytes, cached_tokens: int | None) -> LegEdits:
        return LegEdits()


class PeerCopy:
    """Our worker's: the decode worker copies the prompt's blocks, as it would from any peer."""

    name = "warmroute"
    paths: tuple[str, ...] = _API_PATHS
    is_joint = False
    lease_s: float | None = None

    def __init__(self) -> None:
        self.probe_members: Members = {}

    def prefill_members(self, path: str, given: Container[str], prefill: PrefillSide) -> Members:
        return _one_token(path, given)

    def decode_edits(self, prefill_reply: bytes, cached_tokens: int | None) -> LegEdits:
        return LegEdits(headers={PREFILL_HIT: str(cached_tokens or 0)})


NIXL, BOOTSTRAP, PEER_COPY = Nixl(), Bootstrap(), PeerCopy()
TRANSFERS: dict[str, KvTransfer] = {each.name: each for each in (NIXL, BOOTSTRAP, PEER_COPY)}


def peer_tier_members(host: str, port: int) -> Members:
    """Has vLLM look in a peer's host tier before it computes."""
    source = {"kv_request_id": secrets.token_hex(16), "remote_host": host, "remote_port": port}
    return {"kv_transfer_params": {"remote_kv_source": source}}


def _one_token(path: str, given: Container[str]) -> Members:
    members: Members = {"stream": False}
    members |= {"max_output_tokens": 1, "store": False} if path == RESPONSES else {"max_tokens": 1}
    if_given = {"max_completion_tokens": 1, "min_tokens": 0, "stream_options": None}
    return members | {name: value for name, value in if_given.items() if name in given}
