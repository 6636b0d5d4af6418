"""Keep a prefix cached on the fleet's workers."""

import json
from argparse import Namespace
from typing import Any
from urllib.parse import quote

from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser
from ..config.flag_types import number, whole
from .admin_client import add_admin_client_flags, call, printable, read_json, read_text
from .tables import table

_BODY_FIELDS = "model messages prompt tools chat_template_kwargs cache_salt replicas ttl_s tenants".split()


def configure(parser: Parser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    add = actions.add_parser("add", help="pin a prefix, or replace the pin of that name")
    add.add_argument("name", metavar="NAME")
    prefix = add.add_mutually_exclusive_group(required=True)
    prefix.add_argument("--system", metavar="TEXT", help="a system prompt")
    prefix.add_argument("--system-file", metavar="FILE", help="a system prompt, in a text file")
    prefix.add_argument("--prompt", metavar="TEXT", help="the start of a completion prompt")
    prefix.add_argument("--file", metavar="FILE", help="JSON: a request body or a list of messages; - for stdin")
    add.flag("--replicas", "how many workers hold it (default: 1)", type=whole(1))
    add.flag("--ttl-s", "seconds until it lapses (default: never)", type=number(0))
    add.add_argument("--model", help="a served model's name; needed if the fleet serves several")
    text = "whom it is kept for (default: each tenant that has lately sent the prefix)"
    add.add_argument("--tenants", nargs="+", metavar="NAME", help=text)
    listing = actions.add_parser("list", help="show the pins, wanted beside actual")
    remove = actions.add_parser("remove", help="remove a pin; safe to repeat")
    remove.add_argument("name", metavar="NAME")
    for each in (add, listing, remove):
        add_admin_client_flags(each)


def run(args: Namespace) -> int:
    if args.action == "remove":
        report = call(args, "DELETE", f"/pins/{quote(args.name, safe='')}")
        text = f"Removed {args.name}." if report["removed"] else f"There is no pin named {args.name}."
    elif args.action == "add":
        report = call(args, "POST", "/pins", _pin_body(args))
        text = _table([report])
    else:
        report = call(args, "GET", "/pins")
        text = _table(report["pins"]) if report["pins"] else "There are no pins."
    print(json.dumps(report) if args.json else text)
    return 0


def _pin_body(args: Namespace) -> dict[str, Any]:
    if args.file is not None:
        document = read_json(args.file)
        if not isinstance(document, dict | list):
            raise SetupError(f"{args.file} must hold a request body or a list of messages")
        document = {"messages": document} if isinstance(document, list) else document
        body = {field: document[field] for field in _BODY_FIELDS if field in document}
    elif args.prompt is not None:
        body = {"prompt": args.prompt}
    else:
        system = args.system if args.system_file is None else read_text(args.system_file).removesuffix("\n")
        body = {"messages": [{"role": "system", "content": system}]}
    given = {name: getattr(args, name) for name in ("name", "model", "replicas", "ttl_s", "tenants")}
    return body | {field: value for field, value in given.items() if value is not None}


def _table(pins: list[dict[str, Any]]) -> str:
    rows = [
        [pin["name"], pin["replicas"], pin["actual"], pin["tokens"] or None, _lapses(pin), " ".join(pin["workers"])]
        for pin in pins
    ]
    lines = table(["NAME", "WANTED", "ACTUAL", "TOKENS", "LAPSES", "WORKERS"], rows)
    for pin in pins:
        if pin.get("best_effort"):
            residency = "not measured yet" if pin["residency"] is None else f"{pin['residency']:.0%}"
            lines.append(printable(f"{pin['name']}: best effort, kept warm by requests; residency {residency}"))
        if pin.get("tenants") is not None:
            tenants = ", ".join(pin["tenants"]) or "each tenant that sends its prefix, and none has lately"
            lines.append(printable(f"{pin['name']}: kept for {tenants}"))
        if pin["problem"]:
            lines.append(printable(f"{pin['name']}: {pin['problem']}"))
    return "\n".join(lines)


def _lapses(pin: dict[str, Any]) -> str:
    return "never" if pin["expires_in_s"] is None else f"in {pin['expires_in_s']:.0f} s"
