"""One line of a trace, in Mooncake's format, as a router records it and the simulator reads it."""

from typing import Annotated

from msgspec import Meta, Struct

TRACE_VERSION = 1
MAX_TOKENS = 1 << 24

Length = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Milliseconds = Annotated[float, Meta(ge=0, le=1e15)]


class TraceRecord(Struct, omit_defaults=True, kw_only=True):
    """One line. Equal ids at the start of two prompts mean an equal prefix; the last block may be partial."""

    timestamp: Milliseconds | None = None  # only a row with `delay` may lack it
    input_length: Annotated[int, Meta(ge=1, le=MAX_TOKENS)]
    output_length: Length
    hash_ids: list[int | str]
    block_size: Annotated[int, Meta(ge=1, le=MAX_TOKENS)] | None = None
    version: int | None = None
    session_id: int | str | None = None
    delay: Milliseconds | None = None  # after the end of the reply to its session's previous row
