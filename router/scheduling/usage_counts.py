"""What is counted for each tenant and model."""

from msgspec import Struct
from msgspec.structs import astuple

UsageKey = tuple[str, str]  # a tenant and a model; either is empty where there is none


class Counts(Struct):
    """The order of the fields is that of the columns in the state folder. Their names are in Redis."""

    requests: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    estimated_requests: int = 0
    rate_limited_requests: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(int.__add__, astuple(self), astuple(other)))


UsageRows = dict[UsageKey, Counts]


def add_rows(total: UsageRows, more: UsageRows) -> UsageRows:
    for key, counts in more.items():
        total[key] = total[key] + counts if key in total else counts
    return total
