"""A pool: workers that are found in one way, and that tokenize alike."""

from typing import NamedTuple

from worker.protocol.renderer import Renderer


class Pool:
    def __init__(self, name: str, renderer: Renderer | None, feed_port: int | None = None) -> None:
        self.name = name
        self.renderer = renderer
        self.feed_port = feed_port  # of a sidecar on each worker's host


class Dialect(NamedTuple):
    """Workers with equal dialects make the same tokens of a request."""

    renderer: Renderer | None
    engine: str
