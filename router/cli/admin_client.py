"""Calls a router's admin port for the commands that report."""

import json
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from worker.files.text_files import TextError, decode_text
from worker.protocol.errors import SetupError

from ..config.flag_parser import Parser

TIMEOUT_S = 660.0  # a pin answers once its prefix is computed


class RefusalError(Exception):
    """The router understood the command, and said no. Commands exit 1."""


def add_admin_client_flags(parser: Parser) -> None:
    parser.flag("--admin-url", "the router's admin port", "http://127.0.0.1:29000", metavar="URL")
    parser.flag("--admin-token", "the router's admin token", metavar="TOKEN")
    parser.flag("--admin-token-file", "a file that holds it", metavar="FILE")
    parser.flag("--admin-ca", "the certificates that an https admin port is checked against", metavar="FILE")
    parser.switch("--json", "print JSON")


def given_token(flag: str, value: str | None, file: str | None) -> str | None:
    """A value wins over a file, so that a flag overrides the file that a pod's variables name."""
    from worker.net.secret_files import Secret

    if value and not (value.isascii() and value.strip().isprintable()):
        raise SetupError(f"{flag} must be printable ASCII, as a router's own token is; look for curly quotes")
    return value.strip() if value else Secret.from_flags(flag, None, file).value


def call(args: Namespace, method: str, path: str, body: object = None, timeout_s: float = TIMEOUT_S) -> Any:
    """Returns the reply's JSON. Raises RefusalError if the router says no, and SetupError for any other failure."""
    import httpx

    from ..tools.http_client import client_for, trusted

    url = args.admin_url if "://" in args.admin_url else f"http://{args.admin_url}"
    base = url.rstrip("/")
    token = given_token("--admin-token", args.admin_token, args.admin_token_file)
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    content = None if body is None else json.dumps(body)
    try:
        timeout = httpx.Timeout(timeout_s, connect=5.0)
        with client_for(base, trusted(args.admin_ca), timeout) as client:
            reply = client.request(method, base + path, content=content, headers=headers)
        document = reply.json()
        message = None if reply.is_success else document["error"]["message"]
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise SetupError(f"cannot reach a router at {base} ({error}): start one, or set --admin-url") from None
    except (ValueError, LookupError, TypeError):
        raise SetupError(f"{base} is not a router's admin port: set --admin-url") from None
    if reply.status_code in (400, 401, 403):
        raise SetupError(message)
    if message and message.startswith("Not Found: "):
        raise SetupError(f"{base} is not a router's admin port: set --admin-url")
    if message:
        raise RefusalError(message)
    return document


def read_text(source: str) -> str:
    """A file, or standard input for `-`."""
    try:
        return decode_text(sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes())
    except OSError as error:
        raise SetupError(f"cannot read {source}: {error.strerror}") from None
    except TextError as error:
        raise error.in_file(source) from None


def read_json(source: str) -> Any:
    """JSON given in place, in a file, or on standard input."""
    inline = source.lstrip().startswith(("{", "["))
    try:
        return json.loads(source if inline else read_text(source))
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{'the argument' if inline else source} is not valid JSON: {error}") from None


def printable(text: object) -> str:
    """Names come from users and workers, and must not drive the terminal."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in str(text))
