"""The JSON bodies that the admin routes take. Each is declared once, for checking it and for the OpenAPI document."""

import difflib
from typing import Annotated, Any, Literal, TypeVar

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from worker.net.http import read_body, read_object
from worker.protocol.errors import RequestError

Text = Annotated[str, Meta(min_length=1, max_length=2048)]
RevisionNumber = Annotated[int, Meta(ge=0, le=1 << 53)]
Body = TypeVar("Body", bound=Struct)


class NewWorker(Struct):
    """`model` and `pool` may be left out where there is one."""

    url: Text
    model: Text | None = None
    pool: Text | None = None


class NewRevision(Struct):
    """`models` is as in the fleet file. A model that it leaves out is no longer served."""

    models: list[Any]
    if_revision: RevisionNumber | None = None
    setting_digests: dict[str, Any] = {}
    # So that a fleet file, or the reply of GET /fleet, can be sent as it is. Neither is a precondition.
    version: int | None = None
    revision: int | None = None


class Rollback(Struct):
    """With neither `to` nor `model`, it undoes the rollouts that run, or else the latest revision."""

    to: RevisionNumber | None = None
    model: Text | None = None


class OneRollout(Struct):
    """`model` may be left out while only one is rolling out."""

    model: Text | None = None


class Promotion(OneRollout):
    """`full` skips all the remaining steps, and not just the present one."""

    full: bool = False


class NamedWorker(Struct):
    """`worker` is an id or a URL. A `local` change holds in this router's memory only, and needs no Redis."""

    worker: str
    local: bool = False


class OneModel(Struct):
    """`model` may be left out where there is one."""

    model: Text | None = None


class NewHold(OneModel):
    """`abort` ends the requests that run or wait. `timeout_s` is the longest wait for those that run."""

    mode: Literal["wait", "abort"] = "wait"
    timeout_s: Annotated[float, Meta(gt=0, le=86_400)] = 600.0


class Release(OneModel):
    """Without `version`, the weights are taken to be the same as before."""

    version: Text | None = None
    reset: bool = True  # false if the engines have restarted, or their weights have not changed


class EngineCall(Struct, forbid_unknown_fields=True):
    """A POST to every engine."""

    path: Annotated[str, Meta(pattern="^/[!-~]*$", max_length=2048)]
    body: Any = None


class Update(NewHold, kw_only=True):
    """`timeout_s` also bounds each engine's call."""

    version: Text
    call: EngineCall


async def read_as(request: web.Request, kind: type[Body]) -> Body:
    """No body is the same as `{}`."""
    return checked(await read_object(request) if (await read_body(request)).strip() else {}, kind)


def checked(fields: dict[str, Any], kind: type[Body]) -> Body:
    """A field that is misspelt is refused, since the change without it may be another one."""
    for name in fields:
        if name not in kind.__struct_fields__:
            near = difflib.get_close_matches(name.lower()[:100], kind.__struct_fields__, n=1)
            hint = f"did you mean `{near[0]}`?" if near else f"it takes {', '.join(kind.__struct_fields__)}"
            raise RequestError(f"this route has no field `{name[:100]}`; {hint}", param=name[:100])
    values = {}
    for field in msgspec.structs.fields(kind):
        if field.name not in fields and field.required:
            raise RequestError(f"`{field.name}` is missing", param=field.name)
        try:
            if field.name in fields:
                values[field.name] = msgspec.convert(fields[field.name], field.type)
        except msgspec.ValidationError as error:
            raise RequestError(f"`{field.name}` is wrong: {error}", param=field.name) from None
    return kind(**values)
