"""Works out how a worker can exchange KV, from its pool and from what it says of itself."""

import msgspec
from msgspec import Struct

from worker.engines import EngineProfile
from worker.engines.transfers import PEER_COPY, TRANSFERS
from worker.protocol.feed import Announcement

from ..config.declaration import Port
from ..scheduling.peering import Peering
from .control import Control, RefusedError
from .model_list import ModelList
from .pool import Pool


class _ServerInfo(Struct):
    disaggregation_bootstrap_port: Port | None = None


def peering_of(
    pool: Pool,
    profile: EngineProfile,
    announced: Announcement | None,
    listed: ModelList,
    bootstrap_port: int | None,
    version: str | None,
) -> Peering:
    """A stock engine gives no digest of its weights, so its identity is where they are said to come from."""
    spec = pool.spec
    transfer = TRANSFERS[pool.kv_transfer] if pool.kv_transfer else profile.transfer
    has_host_tier = bool(announced and announced.host_capacity_tokens)
    if transfer is PEER_COPY:
        identity = announced.kv_identity if announced else None
        copies = bool(identity) and has_host_tier
        can_split = copies or (identity and spec.role == "prefill")
        return Peering(identity, PEER_COPY.name if can_split else None, copies=copies)
    if transfer and transfer.is_joint and spec.role == "both":
        transfer = None
    root = listed.cards[listed.base_model].get("root") if listed.cards and listed.base_model else None
    peer_port = spec.peer_port + announced.rank if spec.peer_port and announced else None
    return Peering(
        identity=(pool.model, spec.source, spec.revision, spec.chat_template, str(root), version),
        transfer=transfer.name if transfer else None,
        needs_partner=bool(transfer and transfer.is_joint),
        bootstrap_port=bootstrap_port,
        copies=peer_port is not None,
        peer_port=peer_port,
    )


async def ask_bootstrap_port(control: Control, info_url: str, timeout_s: float) -> int | None:
    """None if the engine will not say. Raises what `Control.call` does, for a 5xx or no answer."""
    try:
        reply = await control.call("GET", info_url, timeout_s=timeout_s)
        return msgspec.json.decode(reply, type=_ServerInfo).disaggregation_bootstrap_port
    except RefusedError as error:
        if error.status >= 500:
            raise
    except (ValueError, RecursionError):
        pass
    return None
