"""The groups of `RouterSettings` that bound requests, the queue and sessions."""

from typing import Annotated

from msgspec import Meta, Struct

from .declaration import Limit, Seconds, Setting, Timeout

MAX_HEAD_BYTES = 64 << 10


class Limits(Struct, frozen=True):
    """The bounds on what a client may send, and on how long a client or a worker may take."""

    max_body_bytes: Annotated[
        Limit,
        Setting(
            "the [largest body](security.md#limits), also after decompression",
            "64 MiB",
            key="limits.max_body_bytes",
            flag="--max-body-bytes",
        ),
    ] = 64 << 20
    max_held_bytes: Annotated[
        Limit,
        Setting("the total of the bodies in memory", "1 GiB", key="limits.max_held_bytes", flag="--max-held-bytes"),
    ] = 1 << 30
    max_requests: Annotated[
        Limit, Setting("the most requests at once", key="limits.max_requests", flag="--max-requests")
    ] = 16_384
    client_timeout_s: Annotated[
        Timeout,
        Setting(
            "how long a client may pause, in sending or in reading",
            key="limits.client_timeout_s",
            flag="--client-timeout-s",
        ),
    ] = 60.0
    connect_timeout_s: Annotated[
        Timeout,
        Setting(
            "the [timeout](failures.md) for connecting to a worker",
            key="limits.connect_timeout_s",
            flag="--connect-timeout-s",
        ),
    ] = 3.0
    first_token_timeout_s: Annotated[
        Timeout,
        Setting(
            "the timeout for a stream's first token", key="limits.first_token_timeout_s", flag="--first-token-timeout-s"
        ),
    ] = 300.0
    reply_timeout_s: Annotated[
        Timeout,
        Setting("the timeout for a reply that is not streamed", key="limits.reply_timeout_s", flag="--reply-timeout-s"),
    ] = 3600.0
    stall_timeout_s: Annotated[
        Timeout,
        Setting("how long a reply may pause once it has begun", key="limits.stall_timeout_s", flag="--stall-timeout-s"),
    ] = 120.0


class QueueLimits(Struct, frozen=True):
    """How many requests may wait at the router for a worker, and for how long."""

    size: Annotated[
        int,
        Meta(ge=0),
        Setting(
            "the most requests in [the queue](how-it-works.md#the-queue)", key="limits.queue_size", flag="--queue-size"
        ),
    ] = 4096
    wait_s: Annotated[
        Seconds,
        Setting(
            "the longest that a request stays in the queue", key="limits.queue_timeout_s", flag="--queue-timeout-s"
        ),
    ] = 600.0
    max_pause_s: Annotated[
        Seconds,
        Setting(
            "the longest that [admission](how-it-works.md#admission) keeps a conversation waiting; 0 turns it off",
            key="limits.max_pause_s",
            flag="--max-pause-s",
        ),
    ] = 200.0


class SessionRules(Struct, frozen=True):
    """How long and how firmly a session stays with its worker."""

    idle_s: Annotated[
        Timeout, Setting("how long an unused session is kept", key="sessions.idle_s", flag="--session-idle-s")
    ] = 1800.0
    limit: Annotated[Limit, Setting("the most sessions kept", key="sessions.limit", flag="--session-limit")] = 100_000
    strict: Annotated[
        bool,
        Setting(
            "never move a session for load, only when its worker is gone or draining",
            key="sessions.strict",
            flag="--strict-sessions",
        ),
    ] = False
