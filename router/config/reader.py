"""Reads a fleet file, or the models that were posted from one, and gives all its mistakes at once."""

import json
import os
from pathlib import Path

from msgspec import inspect
from msgspec.structs import replace

from worker.files.text_files import TextError, read_text
from worker.files.yaml_tree import Members, Node, Scalar, parse_tree
from worker.protocol.errors import RequestError

from .decoder import FIELDS, Decoder
from .expansion import Expander, OnRead
from .problems import MAX_PROBLEMS, Findings, FleetFileError, Problem, Spot, TooManyProblemsError, UnreadableFileError
from .rules import check_models, check_settings
from .schema import FILE_VERSION, FleetFile, ModelSpec, PoolSpec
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
    """`on_read` is told of each further file that a value comes from."""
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
    findings, file, last = Findings(str(path)), None, []
    try:
        tree, faults = parse_tree(read_text(path, MAX_FILE_BYTES), MAX_FILE_BYTES)
        for fault in faults:
            findings.add(fault.line, fault.message)
        file = _decode_file(tree, expander_of(path, on_read), Spot(findings, "", tree.line))
    except OSError as error:
        raise UnreadableFileError([Problem(str(path), 0, f"cannot read the file: {error.strerror}")]) from None
    except TextError as error:
        last = [Problem(str(path), error.line, error.message)]
    except TooManyProblemsError:
        last = [Problem(str(path), 0, f"stopped after {MAX_PROBLEMS} errors")]
    if file is None or findings.errors:
        raise FleetFileError(sorted(findings.errors, key=lambda problem: problem.line) + last)
    return file, findings.warnings


def parse_models(document: object) -> tuple[ModelSpec, ...]:
    """Nothing is expanded and no path is looked up: the sender must not read the router's variables or files."""
    findings = Findings("")
    spot = Spot(findings, "models", 0)
    try:
        text = json.dumps(document, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
        too_large = len(text.encode()) > 4 * MAX_FILE_BYTES  # what a file may be with its aliases written out
    except (ValueError, TypeError, RecursionError):
        raise RequestError("`models` must be JSON of valid text and finite numbers", param="models") from None
    if too_large:
        raise RequestError(f"`models` is over the limit of {4 * MAX_FILE_BYTES >> 20} MiB", param="models")
    try:
        tree, _ = parse_tree(text, MAX_FILE_BYTES)
        models: tuple[ModelSpec, ...] = Decoder(None).field(*FIELDS["models"], tree, spot) or ()
        check_models(models, spot)
    except TextError as error:
        raise RequestError(f"models: {error.message}", param="models") from None
    except TooManyProblemsError:
        pass
    if findings.errors:
        messages = [problem.message.replace(" (line 1)", "") for problem in findings.errors]
        raise RequestError("\n".join(messages), param="models")
    return models


def _decode_file(tree: Node, expander: Expander, spot: Spot) -> FleetFile:
    if not isinstance(tree, Members):
        found = "is empty" if isinstance(tree, Scalar) and tree.null else "is not a mapping"
        raise TextError(tree.line, f"the file {found}; it needs `version: {FILE_VERSION}` and the list `models`")
    decoder, folder = Decoder(expander), expander.folder
    if "version" in tree.values:  # first and alone, since another version's keys would all look like mistakes
        version_spot = Spot(Findings(""), "version", tree.key_lines["version"])
        version = decoder.field(*FIELDS["version"], tree.values["version"], version_spot)
        if version not in (None, FILE_VERSION):
            named = "another version" if version_spot.hidden else f"version {version}"
            raise TextError(version_spot.line, f"the file has {named}; this release reads version {FILE_VERSION}")
    kind = inspect.type_info(FleetFile)
    assert isinstance(kind, inspect.StructType)
    file: FleetFile = decoder.section(kind, tree, spot)
    check_models(file.models, spot.at("models"))
    check_settings(file, spot)
    models = (replace(model, pools=tuple(_placed(pool, folder) for pool in model.pools)) for model in file.models)
    return replace(file, models=tuple(models))


def _placed(pool: PoolSpec, folder: Path) -> PoolSpec:
    if pool.local is None:
        return pool
    return replace(pool, local=replace(pool.local, args=with_absolute_paths(pool.local.args, folder)))
