"""Checks a local pool's `args` against the flags of `warmroute worker`."""

import argparse
from functools import cache
from pathlib import Path
from typing import NoReturn

from worker.protocol.errors import SetupError

from .flag_parser import Parser
from .formats import existing_path
from .problems import Location, nearest
from .worker_flags import add_worker_flags

SET_BY_THE_ROUTER = ("--model", "--port", "--host", "--served-model-name")
MAX_ARGS = 200


class _WorkerParser(Parser):
    """Raises SetupError where the command would exit."""

    def __init__(self) -> None:
        super().__init__(add_help=False)
        add_worker_flags(self)
        self.names = list(self._option_string_actions)

    def unparsed(self, args: tuple[str, ...]) -> list[str]:
        """This goes around `Parser`, since local workers do not get this process's WARMROUTE_ variables."""
        return argparse.ArgumentParser.parse_known_args(self, args)[1]

    def error(self, message: str) -> NoReturn:
        raise SetupError(message)


_worker_parser = cache(_WorkerParser)


def check_worker_args(args: tuple[str, ...], where: Location) -> None:
    if len(args) > MAX_ARGS:
        where.report(f"must have at most {MAX_ARGS} entries")
        return
    starts = [index for index, arg in enumerate(args) if index == 0 or arg.startswith("--")]
    for start, end in zip(starts, [*starts[1:], len(args)], strict=False):
        redacted = any(where.at(index).redacted for index in range(start, end))
        _check_flag(args[start:end], where.at(start), redacted)


def _check_flag(words: tuple[str, ...], where: Location, redacted: bool) -> None:
    """`words` are one flag and its values. With `redacted`, one of them came from a variable or a file."""
    parser = _worker_parser()
    name = words[0].partition("=")[0]
    flag = "this flag" if where.redacted else name
    if name in SET_BY_THE_ROUTER:
        where.report(f"the router sets {flag} itself")
    elif " " in name and name.partition(" ")[0] in parser.names:
        where.report("a flag and its value are two entries of the list, or one with = between them")
    elif not name.startswith("-"):
        where.report("must start with a flag, such as --cache-tokens")
    elif name not in parser.names:
        near = None if where.redacted else nearest(name, parser.names)
        hint = f"; did you mean {near}?" if near else ""
        where.report(f"{where.show(name.split()[0])} is not a flag of `warmroute worker`{hint}")
    else:
        try:
            if parser.unparsed(words):
                where.report(f"{flag} is followed by too many values")
        except SetupError as error:
            where.report(f"{flag} does not take the value given" if redacted else str(error)[:300])


def with_absolute_paths(args: tuple[str, ...], folder: Path | None) -> tuple[str, ...]:
    """A relative --pin-file starts at the fleet file's folder, as every path in that file does."""
    resolved = list(args)
    for index, arg in enumerate(args):
        if index and args[index - 1] == "--pin-file":
            resolved[index] = existing_path(arg, folder)
        elif arg.startswith("--pin-file="):
            resolved[index] = "--pin-file=" + existing_path(arg.partition("=")[2], folder)
    return tuple(resolved)
