"""Addresses, ports and interfaces."""

import ipaddress
import re
import socket
import subprocess
from collections.abc import Iterable
from contextlib import suppress

import psutil


def is_loopback(host: str) -> bool:
    """Whether a name or address means "this machine" here, and so is of no use to any other."""
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback
    except (OSError, ValueError):
        return False


def is_own_outside_address(host: str) -> bool:
    """Not if it is loopback, does not resolve, or is no address of this machine."""
    with suppress(OSError):
        family, *_, address = socket.getaddrinfo(host, 0)[0]
        with socket.socket(family) as probe:
            probe.bind(address)
        return not is_loopback(host)
    return False


def address_towards(host: str) -> str:
    """This machine's own address on the route to `host`. Nothing is sent."""
    family, _, _, _, target = socket.getaddrinfo(host, 9, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def interface_towards(peers: Iterable[str]) -> str | None:
    """The interface that leads to the first of `peers` that is not a loopback address."""
    for peer in peers:
        with suppress(OSError):
            if not is_loopback(peer):
                own = address_towards(peer)
                for name, addresses in psutil.net_if_addrs().items():
                    if any(entry.address == own for entry in addresses):
                        return name
    return None


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("", 0))
        return int(listener.getsockname()[1])


def port_is_free(port: int) -> bool:
    with socket.socket() as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(("", port))
        except OSError:
            return False
    return True


def accepts_connections(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=2).close()
    except OSError:
        return False
    return True


def slurm_node_address(node: str) -> str:
    """The address that Slurm itself uses for a node, whose name need not be in DNS."""
    with suppress(OSError, subprocess.SubprocessError):
        shown = subprocess.run(
            ["scontrol", "show", "node", node],
            capture_output=True,
            text=True,
            timeout=20,
            check=True,
        )
        if found := re.search(r"\bNodeAddr=(\S+)", shown.stdout):
            return found[1]
    return node
