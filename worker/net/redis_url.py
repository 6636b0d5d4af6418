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
    r"(?P<scheme>unix|(?:redis|valkey)s?(?:\+sentinel|\+cluster)?)://(?:(?P<login>[^/?#]*)@)?"
    r"(?P<hosts>[^/?#@]*)(?P<path>/[^?#@]*)?(?:\?(?P<query>[^#]*))?",
    re.IGNORECASE,
)
_HOST = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|([\w-]{1,63}(?:\.[\w-]{1,63})*\.?))?(?::([0-9]{1,5}))?", re.ASCII)
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile", "ssl_cert_reqs", "ssl_check_hostname")
_OPTIONS = ("username", "password", "db", "client_name", "sentinel_username", "sentinel_password", *_TLS_OPTIONS)
# A URL that other programs share may tune redis-py with these. `RedisLink` has its own timeouts, retries and pools.
_TUNING_OPTIONS = (
    "decode_responses",
    "encoding",
    "encoding_errors",
    "health_check_interval",
    "lib_name",
    "lib_version",
    "max_connections",
    "protocol",
    "retry_on_error",
    "retry_on_timeout",
    "socket_connect_timeout",
    "socket_keepalive",
    "socket_read_size",
    "socket_timeout",
    "timeout",
)
_SHAPES = (
    "must look like redis://HOST:PORT, redis+sentinel://HOST:PORT,HOST:PORT/NAME, redis+cluster://HOST:PORT or "
    "unix://PATH, with rediss for TLS; percent-encode any of /?#@%& in a password"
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
    warning: str | None  # names the options that have no effect

    def __repr__(self) -> str:
        return self.shown

    def check_files(self) -> None:
        """Raises SetupError unless the certificates that it names can be used on this machine."""
        options = self.server_options
        if "ssl_ca_certs" in options:
            client_context(options["ssl_ca_certs"])
        try:
            server_context(options.get("ssl_certfile"), options.get("ssl_keyfile"))
        except SetupError:
            remedy = "must name a PEM certificate as ssl_certfile, and its unencrypted key as ssl_keyfile"
            raise _mistake(remedy) from None

    def redact(self, text: str) -> str:
        """Removes passwords from an error message. A server that does not know a command quotes its arguments."""
        for options in (self.server_options, self.sentinel_options):
            if password := options["password"]:
                text = text.replace(password, "***")
        return re.sub(r", with args beginning with.*", "", text, flags=re.DOTALL)


def parse_redis_url(url: str) -> RedisUrl:
    """It opens no file. Its errors quote nothing, since a misplaced password could be in any part."""
    if not (parts := _URL.fullmatch(url.strip())):
        raise _mistake(_SHAPES)
    scheme = parts["scheme"].lower()
    path = unquote(parts["path"] or "")
    options = _options(parts["query"] or "")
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
    tls = scheme.startswith(("rediss", "valkeys"))
    shared = _tls_options(options, tls)
    username, _, password = map(unquote, (parts["login"] or "").partition(":"))
    login = {"username": username or options.get("username"), "password": password or options.get("password")}
    ignored = ", ".join(name for name in _TUNING_OPTIONS if name in options)
    return RedisUrl(
        shown=f"{scheme}://{parts['hosts']}{parts['path'] or ''}",
        topology=topology,
        addresses=addresses,
        service=service,
        server_options=shared | login | {"db": int(db), "client_name": options.get("client_name")},
        sentinel_options=shared | {name: options.get(f"sentinel_{name}") for name in ("username", "password")},
        tls=tls,
        warning=f"the Redis URL sets {ignored}, which warmroute ignores" if ignored else None,
    )


def _options(query: str) -> dict[str, str]:
    """A plus stays a plus: only in a web form is it a space, and base64 passwords have them."""
    options = dict(parse_qsl(query.replace("+", "%2B")))
    names = "".join(re.findall(r"(?:^|&)([^=&]*)", query))
    if options.keys() - {*_OPTIONS, *_TUNING_OPTIONS} or "@" in names:
        raise _mistake(f"takes only these options after ?: {', '.join(_OPTIONS)}")
    return options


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
    if "ssl_cert_reqs" in found:
        found["ssl_cert_reqs"] = found["ssl_cert_reqs"].lower().removeprefix("cert_")
    if found.get("ssl_cert_reqs", "none") not in ("none", "optional", "required"):
        raise _mistake("must have none, optional or required as ssl_cert_reqs")
    if "ssl_check_hostname" in found:
        found["ssl_check_hostname"] = found["ssl_check_hostname"].lower() not in ("0", "f", "false", "n", "no")
    return found


def _mistake(message: str) -> SetupError:
    return SetupError(f"the Redis URL {message}")
