"""The time from a block's release until it is wanted again or forgotten."""

from typing import NamedTuple

from msgspec import Struct


class Kind(NamedTuple):
    """What is known of a block at its release, each part as a level counted from 0."""

    generation: int = 0  # how often its conversation has come back
    novelty: int = 0  # how much of the prompt was new
    reply: int = 0  # 1 for a block that holds some of the reply


class Cohort(Struct, eq=False):
    """The blocks of one kind that were released in one epoch, with the weight of those that still wait."""

    kind: Kind
    epoch: int
    cached: float = 0.0
    evicted: float = 0.0


class Stay(Struct, frozen=True):
    """Shared by the blocks of one kind that were released together."""

    cohort: Cohort
    number: int  # in order of release
    generation: int
    weight: float  # of each block, as evidence


NEVER_RELEASED = Stay(Cohort(Kind(), 0), number=-1, generation=0, weight=0.0)
