"""Takes the keys and tokens from a fleet file that has errors, so that no mistake keeps a revoked one working."""

import contextlib
from typing import Any

from msgspec.structs import replace

from worker.files.yaml_tree import Items, Members, Node
from worker.protocol.errors import SetupError

from .decoder import FIELDS, Decoder
from .expansion import Expander
from .problems import Findings, Spot, TooManyProblemsError
from .rules import check_access, check_tokens
from .schema import FleetFile, TenantSpec
from .spellings import split_list

_TOKENS = {"listen": ("admin_token",), "workers": ("api_key", "admin_token")}


def with_secrets_of(running: FleetFile, tree: Members, expander: Expander) -> FleetFile:
    """`running`, with the keys and tokens of each sound section of `tree`.

    A section that has errors keeps those that it still names. One that is missing may have been cut off, and stays.
    """
    sections: dict[str, Any] = {}
    for name in ("access", *_TOKENS):
        node = tree.values.get(name)
        if node is None:
            continue
        old, new = getattr(running, name), _sound_section(name, node, expander)
        if name == "access":
            named = _texts(node, expander)
            kept = tuple(_with_keys_among(tenant, named) for tenant in old.tenants or ())
            same_header = new is not None and new.tenant_header == old.tenant_header
            sections[name] = replace(old, tenants=new.tenants if same_header else kept or old.tenants)
        elif new is not None:
            sections[name] = replace(old, **{field: getattr(new, field) for field in _TOKENS[name]})
        elif name == "listen" and old.admin_token not in _texts(node, expander):
            sections[name] = replace(old, admin_token=None)
    return replace(running, **sections)


def _sound_section(name: str, node: Node, expander: Expander) -> Any:
    findings = Findings("")
    spot = Spot(findings, name, node.line)
    with contextlib.suppress(TooManyProblemsError):
        section = Decoder(expander).field(*FIELDS[name], node, spot)
        if section is not None and name == "access":
            check_access(section, spot)
        elif section is not None:
            check_tokens(section, _TOKENS[name], spot)
        return None if findings.errors else section
    return None


def _texts(node: Node, expander: Expander) -> set[str]:
    if isinstance(node, Members):
        return set().union(*(_texts(value, expander) for value in node.values.values()))
    if isinstance(node, Items):
        return set().union(*(_texts(item, expander) for item in node.items))
    try:
        text = expander.expand(node.text).strip()
    except SetupError:
        return set()
    return {text, *split_list("api_keys", text)}


def _with_keys_among(tenant: TenantSpec, named: set[str]) -> TenantSpec:
    api_keys = tuple(key for key in tenant.api_keys if key in named)
    return replace(tenant, api_keys=api_keys, pinning_keys=tuple(key for key in tenant.pinning_keys if key in named))
