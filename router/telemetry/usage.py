"""Usage by tenant and model: the counts that are added up over replicas, and this router's own for its metrics."""

from collections.abc import Callable

from ..scheduling.usage_counts import Counts, UsageRows, add_rows
from .request_log import SECONDS_BUCKETS, Histogram, Record

OTHER_LABEL = "(other)"
UNLISTED_TENANT_LABELS = 100
MODEL_LABELS = 200


class ModelTimes:
    def __init__(self) -> None:
        self.first_token = Histogram(SECONDS_BUCKETS)
        self.duration = Histogram(SECONDS_BUCKETS)


class UsageMeter:
    """Watches the request log. `is_listed` says whether a tenant has an entry, and so a label of its own."""

    def __init__(self, is_listed: Callable[[str], bool]) -> None:
        self.by_label: UsageRows = {}  # since this router started
        self.times: dict[str, ModelTimes] = {}  # by the model's label
        self._is_listed = is_listed
        self._unlisted: set[str] = set()
        self._unstored: UsageRows = {}

    def note(self, record: Record) -> None:
        counts = _counts_of(record)
        if counts is None:
            return
        model = record.known_model or ""
        add_rows(self._unstored, {(record.tenant, model): counts})
        if model not in self.times:
            model = model if len(self.times) < MODEL_LABELS else OTHER_LABEL
            self.times.setdefault(model, ModelTimes())
        add_rows(self.by_label, {(self._label(record.tenant), model): counts})
        if record.placement and record.duration_s is not None:
            self.times[model].duration.observe(record.duration_s)
            if record.streamed and record.first_byte_s is not None:
                self.times[model].first_token.observe(record.first_byte_s)

    def take_unstored(self) -> UsageRows:
        rows, self._unstored = self._unstored, {}
        return rows

    def _label(self, tenant: str) -> str:
        if not tenant or tenant in self._unlisted or self._is_listed(tenant):
            return tenant
        if len(self._unlisted) >= UNLISTED_TENANT_LABELS:
            return OTHER_LABEL
        self._unlisted.add(tenant)
        return tenant


def _counts_of(record: Record) -> Counts | None:
    """None for a request that the router refused for anything but a limit."""
    if record.rate_limited:
        return Counts(rate_limited_requests=1)
    if record.placement is None and record.outcome != "cancelled":
        return None
    charge = record.charge
    return Counts(1, charge.prompt_tokens, charge.cached_tokens, charge.output_tokens, int(charge.estimated))
