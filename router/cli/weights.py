"""Hold a model's requests while its engines take new weights."""

import json
from argparse import Namespace
from typing import Any

from ..config.flag_parser import Parser
from ..config.flag_types import keyword, number
from .admin_client import TIMEOUT_S, add_admin_client_flags, call, printable, read_json

_ACTIONS = {
    "show": "each model's version, and any hold",
    "hold": "make new requests wait, and return once no worker runs one",
    "release": "empty the caches, and let the requests go on",
    "update": "hold, POST to every engine, and release",
}


def configure(parser: Parser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    for name, text in _ACTIONS.items():
        action = actions.add_parser(name, help=text, description=text)
        if name != "show":
            action.add_argument("--model", help="needed where there are several")
        if name in ("release", "update"):
            text = "the name that replies will give the weights"
            action.add_argument(
                "--version", dest="weights_version", metavar="NAME", required=name == "update", help=text
            )
        if name == "release":
            text = "keep the caches: only for engines that have restarted, or whose weights have not changed"
            action.add_argument("--no-reset", action="store_true", help=text)
        if name == "update":
            action.add_argument("--path", required=True, help="the engines' route, such as /update_weights_from_disk")
            action.add_argument("--body", metavar="JSON", help="for that route: JSON, a file, or - for standard input")
        if name in ("hold", "update"):
            modes = ["wait", "abort"]
            action.flag("--mode", "what becomes of the requests that run", "wait", type=keyword, choices=modes)
            action.flag("--timeout-s", "the longest wait for them", 600.0, type=number(0.001, 86_400), metavar="S")
        add_admin_client_flags(action)


def run(args: Namespace) -> int:
    if args.action == "show":
        report = call(args, "GET", "/weights")
        lines = [line for weights in report["weights"] for line in _lines(weights)]
    else:
        report = call(
            args, "POST", f"/weights/{args.action}", _body(args), 2 * vars(args).get("timeout_s", 0) + TIMEOUT_S
        )
        lines = _lines(report)
    print(json.dumps(report) if args.json else "\n".join(map(printable, lines)))
    return 0


def _body(args: Namespace) -> dict[str, Any]:
    body = {"model": args.model}
    if args.action != "hold":
        body["version"] = args.weights_version
    if args.action == "release":
        body["reset"] = not args.no_reset
    else:
        body |= {"mode": args.mode, "timeout_s": args.timeout_s}
    if args.action == "update":
        body["call"] = {"path": args.path, "body": read_json(args.body) if args.body else None}
    return body


def _lines(weights: dict[str, Any]) -> list[str]:
    version = f"version {weights['version']}" if weights["version"] else "no version yet"
    lines = [f"{weights['model'] or 'The model'}: {version}, {'held' if weights['held'] else 'serving'}."]
    lines += [f"  {worker} gets no requests: {reason}" for worker, reason in weights["failed"].items()]
    return lines + [
        f"  {worker} runs unknown weights" for worker in weights["unknown"] if worker not in weights["failed"]
    ]
