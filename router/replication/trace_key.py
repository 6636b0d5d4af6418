"""The key of a recorded trace's block ids. One trace has one key, or its prompts would not match each other."""

import contextlib
import os
import secrets
from hashlib import blake2b
from pathlib import Path

from worker.protocol.errors import SetupError

from .state_folder import make_private, path_digest, write_once

_GIVEN = "given:"


def trace_key(trace: Path, given: str | None, folder: Path) -> str:
    """A key that the router makes is kept in `folder`, apart from the trace, since it would confirm guessed prompts.

    Of a key that the operator gives, only a digest is kept.
    """
    path = folder / f"trace-{path_digest(Path(os.path.realpath(trace)))}.key"
    offered = _GIVEN + blake2b(os.fsencode(given)).hexdigest() if given else secrets.token_hex(32)
    has_records = os.path.isfile(trace) and os.path.getsize(trace) > 0
    kept = None
    with contextlib.suppress(OSError):
        kept = path.read_text()
    if not has_records and not (kept and _fits(kept, offered)):
        if kept is not None:  # the trace is empty, so its old key can be replaced
            with contextlib.suppress(OSError):
                path.unlink()
        kept = None
    if kept is None and (given or not has_records):
        kept = _keep(path, offered)
    if kept is None or not _fits(kept, offered):
        raise SetupError(
            f"{trace} was recorded with another key, so the same prompt would get other ids: "
            "record to a new file, or give the --record-key that it was recorded with"
        )
    return given or kept


def _fits(kept: str, offered: str) -> bool:
    """A given key must match exactly. If neither key was given, the stored one is used in place of the new one."""
    return kept == offered or not (kept.startswith(_GIVEN) or offered.startswith(_GIVEN))


def _keep(path: Path, key: str) -> str:
    """If the key cannot be stored, this run still records, and the next run on the same trace is refused."""
    try:
        make_private(path.parent)
        return write_once(path, key.encode()).decode()
    except OSError:
        return key
