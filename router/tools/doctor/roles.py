"""Checks that a prefill or a decode worker can take its part in a split request."""

from worker.engines.transfers import TRANSFERS, HandoffError, PrefillSide
from worker.rendering.chat import COMPLETIONS

from .calls import Calls, Worker
from .findings import Finding


def check_role(calls: Calls, worker: Worker, model: str | None) -> list[Finding]:
    """The prefill that it asks for is never read, so that worker keeps one block until its lease ends."""
    if worker.role == "both":
        return []
    transfer = TRANSFERS.get(worker.kv_transfer or "")
    if worker.pairing_problem or transfer is None:
        remedy = "start both roles with one engine and one model, as docs/moving-kv.md shows"
        return [Finding("fault", "role", worker.pairing_problem or "its protocol is unknown", remedy)]
    if worker.role == "prefill" and not transfer.is_joint:
        body = {"prompt": "Hello"} | ({"model": model} if model else {})
        body |= transfer.prefill_members(COMPLETIONS, body, PrefillSide("", None, None))
        try:
            transfer.decode_edits(calls.ask(worker, COMPLETIONS, body), None)
        except HandoffError as error:
            detail, _, remedy = str(error).partition(": ")
            return [Finding("fault", "role", detail, remedy)]
    return [Finding("ok", "role", f"it is a {worker.role} worker, by the protocol {transfer.name}")]
