"""Checks a fleet file's text values by their declared `Format`, and gives each its one spelling."""

import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path

from worker.net.http import normalize_url
from worker.net.redis_url import parse_redis_url
from worker.net.secrets import check_secret
from worker.protocol.errors import SetupError

from .declaration import Format
from .policy_names import POLICY_NAME, spelled
from .problems import Location
from .session_sources import parse_sources
from .web_addresses import origin, route_path

_DNS_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")
_ZERO_WIDTH_JOINER = "\u200d"  # invisible, but a part of some emoji and scripts


def split_list(form: Format, text: str) -> list[str]:
    """The entries of a list that was written as one string. Raises SetupError."""
    if form is Format.SHELL_WORD:
        return _shell_words(text)
    separator = r"[,\s]" if form is Format.SERVER_URL else ","
    return [part.strip() for part in re.split(separator, text) if part.strip()]


def _shell_words(text: str) -> list[str]:
    if len(text) > 10_000:
        raise SetupError("is too long for one string; write it as a list")
    try:
        return shlex.split(text)
    except ValueError:
        raise SetupError("has a quote that is not closed, or ends in a backslash") from None


def existing_path(text: str, folder: Path | None) -> str:
    """The absolute path if there is such a file, and otherwise the text as it is.

    Links are not followed: the targets of a mounted ConfigMap's or Secret's change with each update.
    """
    if folder is None or not text.isprintable():
        return text
    path = os.path.abspath(folder / os.path.expanduser(text))
    return path if os.path.exists(path) else text


def normalize(form: Format, text: str, where: Location, folder: Path | None) -> str:
    """For a text field's value, or an entry of it. Relative paths start at `folder`. Raises SetupError."""
    if form is Format.TEMPLATE:
        return existing_path(text, folder)
    if not text.replace(_ZERO_WIDTH_JOINER, "").isprintable():
        raise SetupError("has a line break, a non-breaking space or another character that cannot be seen")
    if form is Format.MODEL_SOURCE:
        return existing_path(text, folder)
    if form is Format.FILE:
        return os.path.abspath(folder / os.path.expanduser(text)) if folder else text
    if form is Format.TOKEN:
        return check_secret(text)
    if form in (Format.TEXT, Format.SHELL_WORD):
        return text
    return _CHECKS[form](text, where)


def _fleet_name(text: str, where: Location) -> str:
    if not re.fullmatch(r"[\w.-]+", text, re.ASCII):
        raise SetupError("must be letters, digits, _, . and -")
    return text


def _url(text: str, where: Location) -> str:
    try:
        if not re.search(r"[\s,#]", text):
            return normalize_url(text)
    except SetupError:
        pass
    raise SetupError(f"{where.show(text)} is not a server's URL; write it like http://127.0.0.1:8000, with no password")


def _redis_url(text: str, where: Location) -> str:
    """The file may be checked on another machine than the router's, so a certificate that is not here only warns."""
    url = parse_redis_url(text)
    if url.warning:
        where.warn(url.warning)
    try:
        url.check_files()
    except SetupError as error:
        where.warn(f"a router would not start here: {error}")
    return text


def _session_source(text: str, where: Location) -> str:
    try:
        parse_sources([text])
    except SetupError:
        raise SetupError(f"must be header:NAME, body:NAME or cookie:NAME, not {where.show(text)}") from None
    kind, _, name = text.partition(":")
    return f"{kind.lower()}:{name.strip()}"


def _policy_name(text: str, where: Location) -> str:
    """A revision may come over the network, so it can name a policy but never code."""
    if not POLICY_NAME.fullmatch(text):
        raise SetupError(f"must be a policy's name, not {where.show(text)}; name a MODULE:CLASS under `policies`")
    return spelled(text)


def _host_name(text: str, where: Location) -> str:
    if not re.fullmatch(r"([\w-]{1,63}\.)*[\w-]{1,63}\.?", text):
        raise SetupError(f"must be a host name, with no scheme, port or path, not {where.show(text)}")
    return text.lower()


def _kubernetes_name(text: str, where: Location) -> str:
    if not _DNS_LABEL.fullmatch(text.lower()):
        raise SetupError(
            f"must be a Kubernetes name, of letters, digits and -, not {where.show(text)}; "
            "`service`, `namespace` and `port` are separate keys"
        )
    return text.lower()


_CHECKS: dict[Format, Callable[[str, Location], str]] = {
    Format.SERVER_URL: _url,
    Format.REDIS_URL: _redis_url,
    Format.HOST_NAME: _host_name,
    Format.KUBERNETES_NAME: _kubernetes_name,
    Format.FLEET_NAME: _fleet_name,
    Format.POLICY: _policy_name,
    Format.SESSION_SOURCE: _session_source,
    Format.ORIGIN: lambda text, _: origin(text),
    Format.ROUTE_PATH: lambda text, _: route_path(text),
}
