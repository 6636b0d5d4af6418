"""What a Redis URL says: the kind of deployment, where it is, and how to log in."""

import re
from typing import Any, Literal
from urllib.parse import parse_qsl, unquote

from msgspec import Struct

from ..protocol.errors import SetupError
from .tls import client_context, server_context

Address = tuple[str, int]  # a Unix socket's is its path and 0
Topology = Literal["single", "sentinel", "cluster"]

_URL = re.compile(
    r"(?P<scheme>unix|rediss?(?:\+sentinel|\+cluster)?)://(?:(?P<login>[^/?#]*)@)?(?P<hosts>[^/?#@]*)"
    r"(?P<path>/[^?#@]*)?(?:\?(?P<query>[^#]*))?",
    re.IGNORECASE,
)
_HOST = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))?(?::([0-9]{1,5}))?", re.ASCII)
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname")
_OPTIONS = ("username", "password", "db", "client_name", "sentinel_username", "sentinel_password", *_TLS_OPTIONS)
_SHAPES = (
    "must look like redis://HOST:PORT, redis+sentinel://HOST:PORT,HOST:PORT/NAME, redis+cluster://HOST:PORT or "
    "unix://PATH, with rediss for TLS; percent-encode any of /?#@% in a password"
)


class RedisUrl(Struct, kw_only=True):
    """A parsed Redis URL. Its `repr` has no credentials, so it is safe to log."""

    shown: str  # without credentials
    topology: Topology
    addresses: list[Address]
    service: str  # the name by which Sentinels know the master
    server_options: dict[str, Any]  # of redis-py's connections
    sentinel_options: dict[str, Any]
    tls: bool

    def __repr__(self) -> str:
        return self.shown

    def redact(self, text: str) -> str:
        """Removes passwords from an error message. A server that does not know a command quotes its arguments."""
        for options in (self.server_options, self.sentinel_options):
            if password := options["password"]:
                text = text.replace(password, "***")
        return re.sub(r", with args beginning with.*", "", text, flags=re.DOTALL)


def parse_redis_url(url: str) -> RedisUrl:
    """Its errors quote nothing, since a misplaced password could be in any part."""
    if not (parts := _URL.fullmatch(url.strip())):
        raise _mistake(_SHAPES)
    scheme = parts["scheme"].lower()
    path = unquote(parts["path"] or "")
    options = dict(parse_qsl(parts["query"] or ""))
    if options.keys() - set(_OPTIONS) or "@" in "".join(re.findall(r"(?:^|&)([^=&]*)", parts["query"] or "")):
        raise _mistake(f"takes only these options after ?: {', '.join(_OPTIONS)}")
    topology = _topology(scheme)
    service = ""
    db = "" if scheme == "unix" else path.strip("/")
    if topology == "sentinel":
        service, _, db = db.partition("/")
        if not service:
            raise _mistake("needs the master's name, as in redis+sentinel://HOST:26379/mymaster")
    db = options.get("db") or db or "0"
    if not re.fullmatch("0" if topology == "cluster" else "[0-9]{1,9}", db):
        raise _mistake("must have a number as its database, and a cluster has only database 0")
    addresses = [(path, 0)] if scheme == "unix" else [_address(each, topology) for each in parts["hosts"].split(",")]
    if not addresses[0][0] or (topology == "single" and len(addresses) > 1):
        raise _mistake(_SHAPES)
    tls = scheme.startswith("rediss")
    shared = _tls_options(options, tls)
    username, _, password = map(unquote, (parts["login"] or "").partition(":"))
    login = {"username": username or options.get("username"), "password": password or options.get("password")}
    return RedisUrl(
        shown=f"{scheme}://{parts['hosts']}{parts['path'] or ''}",
        topology=topology,
        addresses=addresses,
        service=service,
        server_options=shared | login | {"db": int(db), "client_name": options.get("client_name")},
        sentinel_options=shared | {name: options.get(f"sentinel_{name}") for name in ("username", "password")},
        tls=tls,
    )


def _topology(scheme: str) -> Topology:
    if "sentinel" in scheme:
        return "sentinel"
    return "cluster" if "cluster" in scheme else "single"


def _address(text: str, topology: Topology) -> Address:
    found = _HOST.fullmatch(text)
    if not found or not 0 < int(found[3] or 1) < 65536:
        raise _mistake(_SHAPES)
    return found[1] or found[2] or "localhost", int(found[3] or (26379 if topology == "sentinel" else 6379))


def _tls_options(options: dict[str, str], tls: bool) -> dict[str, Any]:
    found: dict[str, Any] = {name: options[name] for name in _TLS_OPTIONS if name in options}
    if found and not tls:
        raise _mistake("has TLS options, so it must start with rediss")
    if found.get("ssl_cert_reqs", "none") not in ("none", "optional", "required"):
        raise _mistake("must have none, optional or required as ssl_cert_reqs")
    if "ssl_check_hostname" in found:
        found["ssl_check_hostname"] = found["ssl_check_hostname"].lower() not in ("0", "f", "false", "n", "no")
    if "ssl_ca_certs" in found:
        client_context(found["ssl_ca_certs"])
    try:
        server_context(found.get("ssl_certfile"), found.get("ssl_keyfile"))
    except SetupError:
        raise _mistake("must name a PEM certificate as ssl_certfile, and its unencrypted key as ssl_keyfile") from None
    return found


def _mistake(message: str) -> SetupError:
    return SetupError(f"the Redis URL {message}")
