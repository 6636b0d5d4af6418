"""warmroute's own worker."""

from ..protocol.feed import OWN_ENGINE
from ..rendering.rules import OWN_RULES
from .profile import EngineProfile

OWN = EngineProfile(
    name=OWN_ENGINE,
    title="warmroute",
    chat=OWN_RULES,
    publishes_feed=True,
    holds_pins=True,
    counts_in_header=True,
    takes_stream_usage=True,
    opens_after_prefill=True,
    obeys_salt=True,
)
