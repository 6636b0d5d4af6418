"""Where the Kubernetes API is, and how the router proves who it is. All of it is read from files that may change."""

import os
import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from worker.files.text_files import TextError, read_text
from worker.net.http import is_loopback, join_host_port
from worker.protocol.errors import SetupError

from ...config.schema import KubernetesSource

SERVICE_ACCOUNT_DIR = "/var/run/secrets/kubernetes.io/serviceaccount"
MAX_TOKEN_BYTES = 1 << 20


@dataclass(frozen=True)
class Access:
    """All that it takes to call the Kubernetes API."""

    api_url: str
    namespace: str
    token_file: Path | None
    tls: ssl.SSLContext

    @property
    def family(self) -> str:
        """The router reaches the API by its cluster's first address family."""
        return "IPv6" if "[" in self.api_url else "IPv4"

    def headers(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {_read_word(self.token_file, 'token')}"} if self.token_file else {}


def find_access(spec: KubernetesSource) -> Access:
    """Fills in from the pod's service account what `spec` leaves out, or raises SetupError."""
    folder = Path(os.environ.get("WARMROUTE_SERVICE_ACCOUNT_DIR") or SERVICE_ACCOUNT_DIR)
    api_url = spec.api_url or _pod_api_url()
    token_file = Path(spec.token_file) if spec.token_file else None
    if token_file is None and (folder / "token").exists():
        url = urlsplit(api_url)
        if url.scheme == "https" or is_loopback(url.hostname or ""):  # it never crosses a network in the clear
            token_file = folder / "token"
    elif token_file is None and spec.api_url is None:
        raise SetupError(f"the pod has no service-account token in {folder}: set automountServiceAccountToken: true")
    if spec.namespace is None and not (folder / "namespace").exists():
        raise SetupError(f"set `kubernetes.namespace`: there is no {folder / 'namespace'} to name the router's own")
    ca_file: str | Path | None = spec.ca_file or None
    if ca_file is None and (folder / "ca.crt").exists():
        ca_file = folder / "ca.crt"
    try:
        tls = ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise SetupError(f"cannot read the certificates in {ca_file}: {error.strerror}") from None
    return Access(api_url, spec.namespace or _read_word(folder / "namespace", "namespace"), token_file, tls)


def _pod_api_url() -> str:
    host = os.environ.get("KUBERNETES_SERVICE_HOST")
    port = os.environ.get("KUBERNETES_SERVICE_PORT") or "443"
    if not host or not port.isdecimal():
        raise SetupError(
            "the router is not in a Kubernetes cluster (KUBERNETES_SERVICE_HOST and _PORT do not name one): "
            "set `api_url`, `namespace`, `token_file` and `ca_file` under `kubernetes`"
        )
    return f"https://{join_host_port(host, int(port))}"


def _read_word(path: Path, what: str) -> str:
    try:
        word = read_text(path, MAX_TOKEN_BYTES).strip()
    except OSError as error:
        raise SetupError(f"cannot read the {what} in {path}: {error.strerror}") from None
    except TextError as error:
        raise error.in_file(path) from None
    if not re.fullmatch(r"[!-~]+", word):
        raise SetupError(f"{path} must hold a {what} and nothing else")
    return word
