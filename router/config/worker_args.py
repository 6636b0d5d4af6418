"""Checks a local pool's `args` against the flags of `warmroute worker`."""

import argparse
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from worker.protocol.errors import SetupError

from ..cli.flags import Parser
from .problems import Spot, nearest
from .spellings import existing_path

ROUTER_SETS = ("--model", "--port", "--host", "--served-model-name")
MAX_ARGS = 200


class _WorkerFlags(Parser):
    def __init__(self) -> None:
        super().__init__(add_help=False)
        # By name: only the command's flags are used here, and never the engine that its `run` imports.
        import_module("router.cli.worker").configure(self)
        self.names = list(self._option_string_actions)

    def error(self, message: str) -> NoReturn:
        raise SetupError(message)


_worker_flags = cache(_WorkerFlags)


def check_worker_args(args: tuple[str, ...], spot: Spot) -> None:
    if len(args) > MAX_ARGS:
        spot.report(f"must have at most {MAX_ARGS} entries")
        return
    flags = _worker_flags()
    starts = [index for index, arg in enumerate(args) if index == 0 or arg.startswith("--")]
    for start, end in zip(starts, [*starts[1:], len(args)], strict=False):
        place, name = spot.at(start), args[start].partition("=")[0]
        hidden = any(spot.at(index).hidden for index in range(start, end))
        flag = "this flag" if place.hidden else name
        if name in ROUTER_SETS:
            place.report(f"the router sets {flag} itself")
        elif name.partition(" ")[0] in flags.names and " " in name:
            place.report("a flag and its value are two entries of the list, or one with = between them")
        elif not name.startswith("-"):
            place.report("must start with a flag, such as --cache-tokens")
        elif name not in flags.names:
            near = None if place.hidden else nearest(name, flags.names)
            hint = f"; did you mean {near}?" if near else ""
            place.report(f"{place.show(name.split()[0])} is not a flag of `warmroute worker`{hint}")
        else:
            try:
                # The base class's parser, since workers do not get this process's WARMROUTE_ variables.
                if argparse.ArgumentParser.parse_known_args(flags, args[start:end])[1]:
                    place.report(f"{flag} is followed by too many values")
            except SetupError as error:
                place.report(f"{flag} does not take the value given" if hidden else str(error)[:300])


def with_absolute_paths(args: tuple[str, ...], folder: Path | None) -> tuple[str, ...]:
    resolved = list(args)
    for index, arg in enumerate(args):
        if index and args[index - 1] == "--pin-file":
            resolved[index] = existing_path(arg, folder)
        elif arg.startswith("--pin-file="):
            resolved[index] = "--pin-file=" + existing_path(arg.partition("=")[2], folder)
    return tuple(resolved)
