"""The admin port, described in OpenAPI 3.1. A test holds it against the routes that are served, and their replies."""

import functools
import re
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec

from worker.protocol.pins import NamedPin

from ..warmup.pins import PinStatus
from . import bodies, replies
from .cache_routes import BlockPage, FleetCache, RequestBlocks
from .session_routes import SessionList, Unbound
from .usage_routes import UsageReply

JSON = "application/json"
_OBJECT = dict[str, Any]


class _Operation(NamedTuple):
    summary: str
    reply: Any  # a type, or the media type of a reply that is not JSON
    body: Any = None
    query: tuple[str, ...] = ()
    is_open: bool = False  # it needs no token


_PARAMETERS = {
    "id": "the id; for a worker, its URL works too",
    "name": "the pin's or the session's name",
    "worker": "a worker's id",
    "tenant": "a tenant's name",
    "model": "a model's name",
    "path": "the route that the body is for, where its fields do not tell",
    "revision": "an earlier revision's number",
    "cursor": "the `next` of the page before",
    "limit": "the most blocks in a page: 1,000 by default, and 10,000 at most",
}
_READY = "200 with a ready worker, and 503 without"
_OPERATIONS = {
    "GET /": _Operation("The status page", "text/html"),
    "GET /status": _Operation("All that the status page shows", _OBJECT),
    "GET /stats": _Operation("Hits, misses by cause, and the queue", _OBJECT),
    "GET /metrics": _Operation("Prometheus metrics", "text/plain", is_open=True),
    "GET /openapi.json": _Operation("This document", _OBJECT, is_open=True),
    "GET /liveness": _Operation("200 while the router runs", _OBJECT, is_open=True),
    "GET /readiness": _Operation(_READY, _OBJECT, is_open=True),
    "GET /health": _Operation(_READY, _OBJECT, is_open=True),
    "POST /explain": _Operation(
        "Where a request's body would go, and why", _OBJECT, _OBJECT, ("path", "worker", "tenant")
    ),
    "GET /requests/{id}": _Operation("Where a recent request went, and why", _OBJECT),
    "GET /usage": _Operation("Requests and tokens, over all routers", UsageReply, query=("tenant", "model")),
    "GET /workers": _Operation("Each worker's state, load and index", replies.Workers),
    "POST /workers": _Operation("Add a worker to a pool of URLs", replies.WorkerChange, bodies.NewWorker),
    "DELETE /workers/{id}": _Operation("Remove a worker from a pool of URLs", replies.WorkerChange),
    "POST /drain": _Operation("Send a worker nothing new", replies.Drained, bodies.NamedWorker),
    "POST /undrain": _Operation("Let a drained worker take requests again", replies.Drained, bodies.NamedWorker),
    "GET /adapters": _Operation("The fleet file's LoRA adapters, and where they are loaded", replies.Adapters),
    "GET /fleet": _Operation("The running spec, without secrets", replies.Spec, query=("revision",)),
    "GET /fleet/history": _Operation("The revisions, and what each changed", replies.History),
    "GET /rollout": _Operation("How far each rollout is", replies.Rollout),
    "POST /rollout": _Operation("Start a revision", replies.Revised, bodies.NewRevision),
    "POST /rollout/plan": _Operation("What a revision would change", replies.Plan, bodies.NewRevision),
    "POST /rollout/rollback": _Operation("Go back; safe to repeat", replies.Revised, bodies.Rollback),
    "POST /rollout/rollback/plan": _Operation("What a rollback would change", replies.Revised, bodies.Rollback),
    "POST /rollout/promote": _Operation("End a rollout's present step now", replies.Revised, bodies.Promotion),
    "POST /rollout/pause": _Operation("Take no further step", replies.Revised, bodies.OneRollout),
    "POST /rollout/resume": _Operation("Go on after a pause", replies.Revised, bodies.OneRollout),
    "GET /pins": _Operation("The fleet's pins, and those that requests have made", replies.Pins),
    "POST /pins": _Operation("Pin a prefix", PinStatus, NamedPin),
    "DELETE /pins/{name}": _Operation("Remove a pin; safe to repeat", replies.Unpinned),
    "GET /sessions": _Operation("The sticky sessions, and their workers", SessionList),
    "DELETE /sessions/{name}": _Operation("End a session; safe to repeat", Unbound, query=("tenant", "model")),
    "GET /weights": _Operation("Each model's version of weights, and any hold", replies.AllWeights),
    "POST /weights/hold": _Operation("Hold a model's requests for new weights", replies.ModelWeights, bodies.NewHold),
    "POST /weights/release": _Operation("Empty the caches, and end the hold", replies.ModelWeights, bodies.Release),
    "POST /weights/update": _Operation("Hold, call every engine, and release", replies.ModelWeights, bodies.Update),
    "POST /cache/reset": _Operation("Empty a model's caches", replies.Reset, bodies.OneModel),
    "GET /cache/stats": _Operation("Cached, pinned and evicted blocks", FleetCache),
    "GET /cache/blocks": _Operation("One page of a worker's blocks", BlockPage, query=("worker", "cursor", "limit")),
    "GET /cache/requests/{id}": _Operation("A recent request's block hashes", RequestBlocks),
}


@functools.cache
def openapi_document() -> dict[str, Any]:
    used = (kind for each in _OPERATIONS.values() for kind in (each.reply, each.body))
    kinds = list(dict.fromkeys(kind for kind in (replies.Error, *used) if not isinstance(kind, str | None)))
    schemas, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    content = {kind: {JSON: {"schema": schema}} for kind, schema in zip(kinds, schemas, strict=True)}
    paths: dict[str, dict[str, Any]] = {}
    for route, operation in _OPERATIONS.items():
        method, path = route.split()
        paths.setdefault(path, {})[method.lower()] = _described(route, operation, content)
    return {
        "openapi": "3.1.0",
        "info": {"title": "warmroute's admin port", "version": version("warmroute")},
        "paths": paths,
        "security": [{"adminToken": []}, {}],  # on loopback, a router may have no token
        "components": {"schemas": components, "securitySchemes": {"adminToken": {"type": "http", "scheme": "bearer"}}},
    }


def _described(route: str, operation: _Operation, content: dict[Any, Any]) -> dict[str, Any]:
    in_path = re.findall(r"{(\w+)}", route)
    described: dict[str, Any] = {
        "operationId": "_".join(re.findall(r"\w+", route.lower())),
        "summary": operation.summary,
        "parameters": [
            {
                "name": name,
                "in": "path" if name in in_path else "query",
                "required": name in in_path,
                "description": _PARAMETERS[name],
                "schema": {"type": "integer" if name in ("limit", "revision") else "string"},
            }
            for name in (*in_path, *operation.query)
        ],
        "responses": {
            "200": {"description": "Done", "content": content.get(operation.reply) or {operation.reply: {}}},
            "default": {"description": "Refused, with nothing changed", "content": content[replies.Error]},
        },
    }
    if operation.body:
        is_required = operation.body is _OBJECT or any(each.required for each in msgspec.structs.fields(operation.body))
        described["requestBody"] = {"required": is_required, "content": content[operation.body]}
    if operation.is_open:
        described["security"] = []
    return described
