"""The fields that are read in a way of their own: shorthands, secrets, paths and addresses."""

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path

from worker.net.http import normalize_url
from worker.protocol.errors import SetupError

from .policy_names import POLICY_NAME, spelled
from .problems import Spot
from .schema import DnsSource, KubernetesSource, LeaseSource, LocalSource, RedisSection
from .session_sources import parse_sources

# A scalar in place of one of these sections gives these fields; two are separated by a colon.
SHORTHANDS: dict[type, tuple[str, ...]] = {
    LocalSource: ("workers",),
    DnsSource: ("name", "port"),
    KubernetesSource: ("service",),
    RedisSection: ("url",),
}
SWITCHES = (LeaseSource, LocalSource)  # `true`, or the key alone, gives the section with its defaults
VERBATIM = ("chat_template",)
_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def is_secret(section: type, field: str) -> bool:
    return section is RedisSection or field.endswith(("token", "key", "keys", "password", "secret"))


def split_list(field: str, text: str) -> list[str]:
    """The entries of a list that was written as one string."""
    if field != "args":
        return [part.strip() for part in re.split(r"[,\s]" if field == "urls" else ",", text) if part.strip()]
    if len(text) > 10_000:
        raise SetupError("is too long for one string; write it as a list")
    try:
        return shlex.split(text)
    except ValueError:
        raise SetupError("has a quote that is not closed, or ends in a backslash") from None


def existing_path(text: str, folder: Path | None) -> str:
    """Links are not followed: the targets of a mounted ConfigMap's or Secret's change with each update."""
    if folder is None or not text.isprintable():
        return text
    path = os.path.abspath(folder / os.path.expanduser(text))
    return path if os.path.exists(path) else text


def refine(section: type, field: str, text: str, spot: Spot, folder: Path | None) -> str:
    """A text field's value, or an entry of it, in its one spelling. Raises SetupError."""
    if field in VERBATIM:
        return existing_path(text, folder)
    if not text.replace("\u200d", "").isprintable():
        raise SetupError("has a line break, a non-breaking space or another character that cannot be seen")
    if field == "source":
        return existing_path(text, folder)
    if field.endswith("_file") and folder is not None:
        return os.path.abspath(folder / os.path.expanduser(text))
    form = _FORMS.get((section.__name__, field))
    return form(text, spot) if form else text


def _url(text: str, spot: Spot) -> str:
    try:
        if not re.search(r"[\s,#]", text):
            return normalize_url(text)
    except SetupError:
        pass
    raise SetupError(f"{spot.show(text)} is not a server's URL; write it like http://127.0.0.1:8000, with no password")


def _redis_url(text: str, spot: Spot) -> str:
    if not re.match(r"(redis[a-z+-]*|unix)://", text, re.IGNORECASE):
        raise SetupError("must be a Redis URL, like redis://127.0.0.1:6379/0")
    return text


def _session_source(text: str, spot: Spot) -> str:
    try:
        parse_sources([text])
    except SetupError:
        raise SetupError(f"must be header:NAME, body:NAME or cookie:NAME, not {spot.show(text)}") from None
    kind, _, name = text.partition(":")
    return f"{kind.lower()}:{name.strip()}"


def _policy_name(text: str, spot: Spot) -> str:
    """A revision may come over the network, so it can name a policy but never code."""
    if not POLICY_NAME.fullmatch(text):
        raise SetupError(f"must be a policy's name, not {spot.show(text)}; name a MODULE:CLASS under `policies`")
    return spelled(text)


def _host_name(text: str, spot: Spot) -> str:
    if not re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", text):
        raise SetupError(f"must be a host name, with no scheme, port or path, not {spot.show(text)}")
    return text.lower()


def _kubernetes_name(text: str, spot: Spot) -> str:
    if not _LABEL.fullmatch(text.lower()):
        raise SetupError(
            f"must be a Kubernetes name, of letters, digits and -, not {spot.show(text)}; "
            "`service`, `namespace` and `port` are separate keys"
        )
    return text.lower()


_FORMS: dict[tuple[str, str], Callable[[str, Spot], str]] = {
    ("PoolSpec", "urls"): _url,
    ("KubernetesSource", "api_url"): _url,
    ("KubernetesSource", "service"): _kubernetes_name,
    ("KubernetesSource", "namespace"): _kubernetes_name,
    ("KubernetesSource", "port"): _kubernetes_name,
    ("ModelSpec", "policy"): _policy_name,
    ("DnsSource", "name"): _host_name,
    ("RedisSection", "url"): _redis_url,
    ("SessionsSection", "sources"): _session_source,
}
