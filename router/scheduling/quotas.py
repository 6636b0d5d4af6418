"""Tenants' token quotas. Each router has a copy of every bucket, and the routers tell each other what they spend."""

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping

from worker.protocol.errors import RequestError

OTHERS = "*"  # the entry that gives the limits of tenants that have none of their own
MINUTE_S = 60.0
MAX_BUCKETS = 65_536
MAX_REPORTED_BUCKETS = 1024


class TokenQuotas:
    """A bucket holds a minute's tokens and refills steadily. It is kept as what it lacks, so a full one has no entry.

    A request takes its prompt when it starts, and its output when it ends, which may leave the bucket in debt.
    """

    def __init__(self, on_change: Callable[[], None] = lambda: None) -> None:
        self._on_change = on_change
        self._limits: Mapping[str, int | None] = {}
        self._used: OrderedDict[str, tuple[float, float]] = OrderedDict()  # tokens, and as of when
        self._unreported: dict[str, int] = {}
        self.is_shared = False  # whether another router listens

    def configure(self, limits: Mapping[str, int | None]) -> None:
        """Tokens a minute, for every tenant that has an entry."""
        self._limits = limits

    def limit_of(self, tenant: str) -> int | None:
        return self._limits.get(tenant if tenant in self._limits else OTHERS)

    def take(self, tenant: str, tokens: int, now_s: float) -> None:
        """Raises RequestError unless the bucket holds that many, and at least one."""
        limit = self.limit_of(tenant)
        if limit is None:
            return
        lacking = self._used_at(tenant, now_s) + max(1, tokens) - limit
        if lacking <= 0:
            self.spend(tenant, tokens, now_s)
            return
        headers = self.headers(tenant, now_s)
        if tokens > limit:
            message = f"this prompt's {tokens} tokens are more than this tenant's quota of {limit} a minute"
            headers["x-should-retry"] = "false"
        else:
            message = f"this tenant is over its quota of {limit} tokens a minute"
            headers["Retry-After"] = str(math.ceil(MINUTE_S * lacking / limit))
        raise RequestError(message, status=429, code="rate_limit_exceeded", headers=headers)

    def spend(self, tenant: str, tokens: int, now_s: float) -> None:
        """A negative number gives tokens back."""
        if tokens and self.limit_of(tenant):
            self._set(tenant, self._used_at(tenant, now_s) + tokens, now_s)
            if self.is_shared:
                self._unreported[tenant] = self._unreported.get(tenant, 0) + tokens
                self._on_change()

    def headers(self, tenant: str, now_s: float) -> dict[str, str]:
        limit = self.limit_of(tenant)
        if limit is None:
            return {}
        used = self._used_at(tenant, now_s)
        return limit_headers("tokens", limit, limit - used, MINUTE_S * used / limit)

    def take_spent(self) -> dict[str, int]:
        """Since the last call."""
        spent, self._unreported = self._unreported, {}
        return spent

    def levels(self, now_s: float) -> dict[str, int]:
        """What the emptiest buckets lack, for a router that has just started or has missed reports."""
        used = {tenant: int(self._used_at(tenant, now_s)) for tenant in self._used}
        for tenant in [tenant for tenant, tokens in used.items() if not tokens]:
            del self._used[tenant], used[tenant]
        return {tenant: used[tenant] for tenant in heapq.nlargest(MAX_REPORTED_BUCKETS, used, key=used.__getitem__)}

    def apply(self, spent: Mapping[str, int], levels: Mapping[str, int], now_s: float) -> None:
        """Takes another router's report."""
        for tenant in spent.keys() | levels.keys():
            if self.limit_of(tenant):
                self._set(
                    tenant, max(self._used_at(tenant, now_s) + spent.get(tenant, 0), levels.get(tenant, 0)), now_s
                )

    def _used_at(self, tenant: str, now_s: float) -> float:
        used, at_s = self._used.get(tenant, (0.0, now_s))
        limit = self.limit_of(tenant)
        return max(0.0, used - limit * (now_s - at_s) / MINUTE_S) if limit else 0.0

    def _set(self, tenant: str, used: float, now_s: float) -> None:
        self._used.pop(tenant, None)
        self._used[tenant] = max(0.0, used), now_s
        if len(self._used) > MAX_BUCKETS:
            self._used.popitem(last=False)


def limit_headers(unit: str, limit: float, remaining: float, full_in_s: float) -> dict[str, str]:
    """As OpenAI's API has them."""
    return {
        f"x-ratelimit-limit-{unit}": str(int(limit)),
        f"x-ratelimit-remaining-{unit}": str(max(0, int(remaining))),
        f"x-ratelimit-reset-{unit}": f"{math.ceil(full_in_s)}s",
    }
