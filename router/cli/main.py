"""The entry point: picks the subcommand, and turns users' mistakes into one line."""

import sys
from collections.abc import Sequence

from worker.protocol.errors import SetupError

from . import (
    apply,
    check,
    demo,
    doctor,
    drain,
    explain,
    generate,
    pin,
    plan,
    replay,
    rollback,
    router,
    sidecar,
    simulate,
    status,
    undrain,
    up,
    worker,
)
from .admin_client import RefusalError, printable
from .flags import Parser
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
    "drain": drain,
    "undrain": undrain,
    "status": status,
    "doctor": doctor,
    "explain": explain,
    "pin": pin,
    "simulate": simulate,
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
        module.configure(commands.add_parser(name, help=summary, description=summary, epilog=epilog))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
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
        cause: BaseException = error
        while isinstance(cause, ExceptionGroup) and len(cause.exceptions) == 1:
            cause = cause.exceptions[0]
        if not isinstance(cause, SetupError):
            raise
        print(f"warmroute {args.command}: {cause}", file=sys.stderr)
        return 2
