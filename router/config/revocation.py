"""Takes the keys and tokens from a fleet file that has errors, so that no mistake keeps a revoked one working."""

import contextlib
from typing import Any

from msgspec.structs import replace

from worker.files.yaml_tree import Items, Members, Node
from worker.protocol.errors import SetupError

from .access import TenantSpec
from .declaration import Format, fields_of
from .decoder import Decoder
from .expansion import Expander
from .fleet_file import FILE_KEYS, FleetFile
from .formats import split_list
from .own_settings import ACCESS
from .problems import Diagnostics, Location, TooManyProblemsError
from .router_settings import FILE_SECTIONS
from .rules import check_access


def with_secrets_of(running: FleetFile, tree: Members, expander: Expander) -> FleetFile:
    """`running`, with the keys and tokens of each valid section of `tree`.

    A section that has errors keeps only the clients' keys and the admin token that it still names. A section that is
    missing may have been cut off by a partial write, and stays as it is.
    """
    sections = {}
    for name in FILE_SECTIONS:
        if name in tree.values:
            update = _with_tenants_of if name == ACCESS else _with_tokens_of
            node = tree.values[name]
            sections[name] = update(getattr(running, name), _valid_section(name, node, expander), node, expander)
    return replace(running, **sections)


def _with_tenants_of(old: Any, new: Any, node: Node, expander: Expander) -> Any:
    if new is not None and new.tenant_header == old.tenant_header:
        return replace(old, tenants=new.tenants)
    if not old.tenants:
        return old
    named = _texts(node, expander)
    return replace(old, tenants=tuple(_with_keys_among(tenant, named) for tenant in old.tenants))


def _with_tokens_of(old: Any, new: Any, node: Node, expander: Expander) -> Any:
    tokens = {}
    for name, field in fields_of(old.__class__).items():
        if field.setting.format is not Format.TOKEN:
            continue
        if new is not None:
            tokens[name] = getattr(new, name)
        elif field.setting.guard and getattr(old, name) not in _texts(node, expander):
            tokens[name] = None
    return replace(old, **tokens)


def _valid_section(name: str, node: Node, expander: Expander) -> Any:
    """None if it has an error."""
    diagnostics = Diagnostics("")
    where = Location(diagnostics, name, node.line)
    with contextlib.suppress(TooManyProblemsError):
        section = Decoder(expander).field(FILE_KEYS[name], node, where)
        if section is not None and name == ACCESS:
            check_access(section, where)
        return None if diagnostics.errors else section
    return None


def _texts(node: Node, expander: Expander) -> set[str]:
    """Every scalar beneath the node, with its references filled in."""
    if isinstance(node, Members):
        return set().union(*(_texts(value, expander) for value in node.values.values()))
    if isinstance(node, Items):
        return set().union(*(_texts(item, expander) for item in node.items))
    try:
        text = expander.expand(node.text).strip()
    except SetupError:
        return set()
    return {text, *split_list(Format.TOKEN, text)}


def _with_keys_among(tenant: TenantSpec, named: set[str]) -> TenantSpec:
    api_keys = tuple(key for key in tenant.api_keys if key in named)
    pinning_keys = tuple(key for key in tenant.pinning_keys if key in named)
    return replace(tenant, api_keys=api_keys, pinning_keys=pinning_keys)
