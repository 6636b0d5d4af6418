"""The headers of a client's request, as its worker gets them."""

from worker.net.http import REQUEST_ID
from worker.protocol.copies import COPY_ORDER, PREFILL_HIT

from ..dispatch.contract import Arrival, Leg
from ..prompts.preprocessor import Prepared
from ..prompts.tenant_edits import scoped_id
from .http.headers import Headers, end_to_end

# The last is how SGLang lets a client choose its request's id.
_NOT_FROM_TENANTS = ("Authorization", "x-api-key", "x-override-rid")


def worker_headers(
    client_headers: Headers, arrival: Arrival, prepared: Prepared, leg: Leg, worker_api_key: str | None
) -> Headers:
    headers, stored = end_to_end(client_headers), prepared.request.traits.stored
    for name in ("Content-Length", COPY_ORDER, PREFILL_HIT):
        headers.popall(name, None)
    headers[REQUEST_ID] = arrival.id
    headers.update(leg.headers)
    if arrival.trace and arrival.trace.is_root:
        headers["traceparent"] = arrival.trace.traceparent
        headers.popall("tracestate", None)
    if prepared.edited_body:
        headers.popall("Content-Encoding", None)
    if prepared.hides_usage or stored.collection:  # the router must be able to read the reply
        headers.popall("Accept-Encoding", None)
    if arrival.caller.tenant:
        for name in _NOT_FROM_TENANTS:
            headers.popall(name, None)
        if worker_api_key:
            headers["Authorization"] = f"Bearer {worker_api_key}"
        if stored.creates:  # an engine may make the stored id of it
            headers[REQUEST_ID] = scoped_id(arrival.id, arrival.caller)
    return headers
