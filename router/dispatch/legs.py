"""Describes one worker's part of an attempt to the caller that sends it."""

from collections.abc import Mapping
from typing import Literal

from yarl import URL

from worker.protocol.copies import COPY_ORDER, CopyOrder, signed

from ..scheduling.placer import Decision
from ..scheduling.prefill import prefill_work
from ..scheduling.worker_view import WorkerView
from .contract import Leg

MIN_COPY_WAIT_S = 1.0
MAX_COPY_WAIT_S = 120.0


def leg_of(
    decision: Decision,
    shown_id: str,
    admin_token: str | None,
    limit_headers: Mapping[str, str] | None,
    is_prefill: bool,
) -> Leg:
    """A decode leg has the reason and the predicted hit of its prefill leg, since its reply counts that one's hits."""
    worker, match = decision.chosen.worker, decision.chosen.match
    computing = decision.prefill or decision
    role: Literal["prefill", "decode", "both"] = "prefill" if is_prefill else "decode" if decision.prefill else "both"
    predicted_tokens = computing.chosen.match.tokens
    leg = Leg(
        role,
        worker.id,
        shown_id,
        worker.url,
        worker.headers,
        computing.reason,
        predicted_tokens,
        worker.tokenization,
        limit_headers,
    )
    leg.weights_version = worker.weights_version
    if role != "both":
        leg.transfer = worker.peering.transfer
        leg.bootstrap_port = worker.peering.bootstrap_port
    if match.source and match.source.peering.peer_port:
        leg.peer = URL(match.source.url).host or "", match.source.peering.peer_port
    elif match.source:
        leg.headers = _with_order(worker, match.source, match.own_tokens, match.tokens, admin_token)
    elif role == "decode" and worker.peering.copies and not worker.peering.peer_port:
        leg.headers = _with_order(worker, computing.chosen.worker, match.tokens, match.request.tokens, admin_token)
    return leg


def copy_wait_s(worker: WorkerView, start: int, end: int) -> float:
    """A copy may take as long as computing its tokens would."""
    return min(max(worker.token_s * prefill_work(start, end), MIN_COPY_WAIT_S), MAX_COPY_WAIT_S)


def _with_order(worker: WorkerView, source: WorkerView, start: int, end: int, token: str | None) -> dict[str, str]:
    order = CopyOrder(source.url, end, copy_wait_s(worker, start, end))
    return worker.headers | {COPY_ORDER: signed(order, token)}
