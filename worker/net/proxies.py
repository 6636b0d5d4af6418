"""Which proxy, if any, a command uses for a URL. httpx would send loopback through one, and fails on IPv6 ranges."""

import ipaddress
import urllib.request
from urllib.parse import urlsplit

from .http import join_host_port


def proxy_for(url: str) -> str | None:
    """By `http_proxy`, `https_proxy`, `all_proxy` and `no_proxy`, in either case. Never one for this machine."""
    proxies = urllib.request.getproxies()
    try:
        parts = urlsplit(url)
        port = parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:
        return None  # the client will say what is wrong with it
    host = (parts.hostname or "").rstrip(".")
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    exceptions = proxies.get("no", "").lower().replace(",", " ").split()
    if not proxy or _is_this_machine(host) or any(_covers(entry, host, port) for entry in exceptions):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_this_machine(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost" or host.endswith(".localhost")
    return address.is_loopback or address.is_unspecified


def _covers(entry: str, host: str, port: int) -> bool:
    """An entry is `*`, an address, a range of addresses, or a domain with its subdomains. It may name a port."""
    if entry in ("*", join_host_port(host, port)):
        return True
    try:
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.replace("[", "").replace("]", ""), strict=False)
    except ValueError:
        domain = "." + entry.rpartition("://")[2].lstrip("*.").rstrip("./")
        return f".{host}".endswith(domain) or f".{join_host_port(host, port)}".endswith(domain)
