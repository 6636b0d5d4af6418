"""The blocking HTTP client of the commands."""

import ssl

import httpx

from worker.net.proxies import proxy_for
from worker.net.tls import client_context
from worker.protocol.errors import SetupError


def client_for(url: str, trust: ssl.SSLContext, timeout: httpx.Timeout) -> httpx.Client:
    """Raises SetupError for a proxy that cannot be used."""
    try:
        return httpx.Client(proxy=proxy_for(url), trust_env=False, verify=trust, timeout=timeout)
    except (ValueError, ImportError, httpx.InvalidURL):
        raise SetupError(f"the proxy variables name no HTTP proxy for {url}: mend them, or set no_proxy") from None


def trusted(ca_file: str | None) -> ssl.SSLContext:
    """Without a file, it is httpx's default, which obeys SSL_CERT_FILE and SSL_CERT_DIR."""
    return client_context(ca_file) if ca_file else httpx.create_ssl_context()
