"""An idle interval: the time from a block's release until it is hit again, or leaves the eviction history."""

from typing import NamedTuple

from msgspec import Struct


class BlockClass(NamedTuple):
    """What is known of a block when it is released. Blocks of one class are expected to be reused alike.

    Each feature is a bucket number from 0. The buckets' edges are in `forecast.py`.
    """

    reuse_count: int = 0  # how often its conversation has come back
    new_tokens: int = 0  # how much of the prompt was new
    holds_reply: int = 0  # 1 for a block that holds generated tokens


class Cohort(Struct, eq=False):
    """The blocks of one class that were released in one epoch. They share a hit density."""

    block_class: BlockClass
    epoch: int
    cached: float = 0.0  # the summed weight of those that are still idle in the cache
    evicted: float = 0.0  # and of those that are in the eviction history


class IdleInterval(Struct, frozen=True):
    """The start of an idle interval. Blocks of one class that are released together share one."""

    cohort: Cohort
    number: int  # in order of release
    reuse_count: int
    weight: float  # how much each block counts in the reuse statistics


NEVER_RELEASED = IdleInterval(Cohort(BlockClass(), 0), number=-1, reuse_count=0, weight=0.0)
