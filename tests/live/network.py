"""The network namespace that engines run in. SGLang's --nccl-port listens on every interface, whatever its --host."""

import subprocess

import psutil


def open_loopback():
    """Brings up the one interface of a new namespace, and refuses a network that has others."""
    others = sorted(psutil.net_if_addrs().keys() - {"lo"})
    assert not others, (
        f"engines start only in a network with nothing but loopback, and this one has {others}: run `make test-vllm` "
        "or `make test-sglang`, or start the command with `unshare --map-root-user --net`"
    )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True, timeout=30)
