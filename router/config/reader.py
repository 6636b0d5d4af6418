"""Reads a fleet file, or the models that were posted from one, and gives all its mistakes at once."""

import json
import os
from pathlib import Path

from msgspec.structs import replace

from worker.files.text_files import TextError, read_text
from worker.files.yaml_tree import Members, Node, Scalar, parse_tree
from worker.protocol.errors import RequestError

from .declaration import fields_of
from .decoder import Decoder
from .expansion import Expander, OnRead
from .fleet_file import FILE_KEYS, FILE_VERSION, FleetFile
from .problems import (
    MAX_PROBLEMS,
    Diagnostics,
    FleetFileError,
    Location,
    Problem,
    TooManyProblemsError,
    UnreadableFileError,
)
from .rules import check_models, check_settings
from .schema import FleetSpec, ModelSpec
from .worker_args import with_absolute_paths

__all__ = [
    "FleetFileError",
    "Problem",
    "expander_of",
    "parse_models",
    "read_fleet_file",
    "read_tree",
    "read_with_warnings",
]

MAX_FILE_BYTES = 4 << 20


def read_fleet_file(path: Path, on_read: OnRead | None = None) -> FleetFile:
    """`on_read` is called with each further file that a value comes from."""
    return read_with_warnings(path, on_read)[0]


def read_tree(path: Path) -> Members | None:
    """The file's sections, undecoded. None if it cannot be read even as YAML."""
    try:
        tree, _ = parse_tree(read_text(path, MAX_FILE_BYTES), MAX_FILE_BYTES)
    except (OSError, TextError):
        return None
    return tree if isinstance(tree, Members) else None


def expander_of(path: Path, on_read: OnRead | None) -> Expander:
    return Expander(Path(os.path.abspath(path)).parent, on_read)


def read_with_warnings(path: Path, on_read: OnRead | None = None) -> tuple[FleetFile, list[Problem]]:
    """Raises FleetFileError."""
    diagnostics = Diagnostics(str(path))
    file = None
    fatal = []  # the error that ended the reading, which is listed last
    try:
        tree, faults = parse_tree(read_text(path, MAX_FILE_BYTES), MAX_FILE_BYTES)
        for fault in faults:
            diagnostics.add(fault.line, fault.message)
        file = _decode_file(tree, expander_of(path, on_read), Location(diagnostics, "", tree.line))
    except OSError as error:
        raise UnreadableFileError([Problem(str(path), 0, f"cannot read the file: {error.strerror}")]) from None
    except TextError as error:
        fatal = [Problem(str(path), error.line, error.message)]
    except TooManyProblemsError:
        fatal = [Problem(str(path), 0, f"stopped after {MAX_PROBLEMS} errors")]
    if file is None or diagnostics.errors:
        raise FleetFileError(sorted(diagnostics.errors, key=lambda problem: problem.line) + fatal)
    return file, diagnostics.warnings


def parse_models(document: object) -> tuple[ModelSpec, ...]:
    """Nothing is expanded and no path is looked up: the sender must not read the router's variables or files."""
    diagnostics = Diagnostics("")
    where = Location(diagnostics, "models", 0)
    try:
        text = json.dumps(document, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
        too_large = len(text.encode()) > 4 * MAX_FILE_BYTES  # what a file may be with its aliases written out
    except (ValueError, TypeError, RecursionError):
        raise RequestError("`models` must be JSON of valid text and finite numbers", param="models") from None
    if too_large:
        raise RequestError(f"`models` is over the limit of {4 * MAX_FILE_BYTES >> 20} MiB", param="models")
    try:
        tree, _ = parse_tree(text, MAX_FILE_BYTES)
        models: tuple[ModelSpec, ...] = Decoder(None).field(fields_of(FleetSpec)["models"], tree, where) or ()
        check_models(models, where)
    except TextError as error:
        raise RequestError(f"models: {error.message}", param="models") from None
    except TooManyProblemsError:
        pass
    if diagnostics.errors:
        messages = [problem.message.replace(" (line 1)", "") for problem in diagnostics.errors]
        raise RequestError("\n".join(messages), param="models")
    return models


def _decode_file(tree: Node, expander: Expander, where: Location) -> FleetFile:
    if not isinstance(tree, Members):
        found = "is empty" if isinstance(tree, Scalar) and tree.null else "is not a mapping"
        raise TextError(tree.line, f"the file {found}; it needs `version: {FILE_VERSION}` and the list `models`")
    decoder = Decoder(expander)
    if "version" in tree.values:
        _check_version(decoder, tree)
    file: FleetFile = decoder.section(FleetFile, tree, where)
    check_models(file.models, where.at("models"))
    check_settings(file, where)
    return replace(file, models=tuple(_with_absolute_args(model, expander.folder) for model in file.models))


def _check_version(decoder: Decoder, tree: Members) -> None:
    """This comes first and alone, since another version's keys would all look like mistakes."""
    where = Location(Diagnostics(""), "version", tree.key_lines["version"])
    version = decoder.field(FILE_KEYS["version"], tree.values["version"], where)
    if version not in (None, FILE_VERSION):
        named = "another version" if where.redacted else f"version {version}"
        raise TextError(where.line, f"the file has {named}; this release reads version {FILE_VERSION}")


def _with_absolute_args(model: ModelSpec, folder: Path) -> ModelSpec:
    pools = []
    for pool in model.pools:
        if pool.local is not None:
            local = replace(pool.local, args=with_absolute_paths(pool.local.args, folder))
            pool = replace(pool, local=local)
        pools.append(pool)
    return replace(model, pools=tuple(pools))
