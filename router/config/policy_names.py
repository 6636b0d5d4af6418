"""The names of our policies, and how a user's is named. The command line reads this, and must start quickly."""

import re

DEFAULT_POLICY = "cache_aware"
OUR_POLICIES = (DEFAULT_POLICY, "longest_match", "least_load", "round_robin", "consistent_hash")
ENTRY_POINTS = "warmroute.policies"

POLICY_NAME = re.compile(r"\w[\w.-]{0,63}", re.ASCII)
CLASS_PATH = re.compile(r"[^\W\d][\w.]*:[^\W\d][\w.]*")


def spelled(name: str) -> str:
    """Ours may be written in any letter case, and with hyphens."""
    plain = name.strip().lower().replace("-", "_")
    return plain if plain in OUR_POLICIES else name.strip()
