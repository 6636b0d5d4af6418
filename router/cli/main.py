"""The entry point: picks the subcommand, and turns users' mistakes into one line."""

import os
import select
import signal
import sys
from collections.abc import Sequence

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from . import (
    apply,
    batch,
    cache,
    check,
    compare,
    demo,
    doctor,
    drain,
    explain,
    generate,
    history,
    pin,
    plan,
    replay,
    rollback,
    rollout,
    router,
    sessions,
    sidecar,
    simulate,
    size,
    status,
    undrain,
    up,
    usage,
    weights,
    worker,
    workers,
)
from .admin_client import RefusalError, printable
from .logs import start_logging

COMMANDS = {
    "demo": demo,
    "up": up,
    "router": router,
    "worker": worker,
    "sidecar": sidecar,
    "check": check,
    "plan": plan,
    "apply": apply,
    "rollback": rollback,
    "rollout": rollout,
    "history": history,
    "workers": workers,
    "drain": drain,
    "undrain": undrain,
    "weights": weights,
    "status": status,
    "usage": usage,
    "cache": cache,
    "doctor": doctor,
    "explain": explain,
    "pin": pin,
    "sessions": sessions,
    "batch": batch,
    "compare": compare,
    "simulate": simulate,
    "size": size,
    "replay": replay,
    "generate": generate,
}


def build_parser() -> Parser:
    parser = Parser(prog="warmroute", description="A cache-aware router for LLM fleets.")
    parser.add_argument("--version", action="store_true", help="print the version")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        epilog = "Each flag also reads the variable WARMROUTE_<FLAG>."
        commands.add_parser(name, help=summary, description=summary, epilog=epilog, add_flags=module.configure)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """A command that is cut short because its reader has left, as `head` does, ends quietly, as if by SIGPIPE."""
    try:
        return _run(argv)
    except (BrokenPipeError, ExceptionGroup) as error:
        if not (isinstance(_sole_cause(error), BrokenPipeError) and _reader_has_left()):
            raise
        return 128 + signal.SIGPIPE
    finally:
        _flush_outputs()


def _sole_cause(error: BaseException) -> BaseException:
    """A task group wraps even a single error."""
    while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def _reader_has_left() -> bool:
    """Whether standard output or standard error is a pipe that nothing reads any more."""
    poll = select.poll()
    for descriptor in (1, 2):
        poll.register(descriptor, select.POLLOUT)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))


def _flush_outputs() -> None:
    """What has no reader is discarded, or Python's own flush at exit would fail and report it."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except BrokenPipeError:
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())


def _run(argv: Sequence[str] | None) -> int:
    parser = build_parser()
    args = parser.parse_args(argv)
    if args.version:
        from importlib.metadata import version

        print(f"warmroute {version('warmroute')}")
        return 0
    if args.command is None:
        parser.print_help()
        return 2
    start_logging(getattr(args, "log_level", "warning"), getattr(args, "log_format", "text"))
    try:
        return int(COMMANDS[args.command].run(args))
    except KeyboardInterrupt:
        return 130
    except RefusalError as error:
        print(f"warmroute {args.command}: {printable(error)}", file=sys.stderr)
        return 1
    except (SetupError, ExceptionGroup) as error:
        cause = _sole_cause(error)
        if not isinstance(cause, SetupError):
            raise
        print(f"warmroute {args.command}: {cause}", file=sys.stderr)
        return 2
