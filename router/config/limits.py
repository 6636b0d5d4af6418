"""The bounds on what a client may send, and on how long either side may take."""

from msgspec import Struct

from worker.net.http import MAX_BODY_BYTES

MAX_HEAD_BYTES = 64 << 10


class Limits(Struct, frozen=True):
    max_body_bytes: int = MAX_BODY_BYTES
    max_held_bytes: int = 1 << 30
    max_requests: int = 16_384
    client_timeout_s: float = 60.0
    connect_timeout_s: float = 3.0
    first_token_timeout_s: float = 300.0
    reply_timeout_s: float = 3600.0
    stall_timeout_s: float = 120.0
