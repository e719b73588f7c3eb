"""Two hosts of our own, joined by one cable and connected to nothing else."""

import secrets
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

ADDRESSES = ["192.0.2.1", "192.0.2.2"]


def ip(*words: str) -> None:
    subprocess.run(["ip", *words], check=True, capture_output=True)


def can_make_hosts() -> bool:
    return bool(shutil.which("ip")) and not subprocess.run(["unshare", "-n", "true"]).returncode


@contextmanager
def two_hosts() -> Iterator[list[str]]:
    """Their network namespaces."""
    first, second = names = [f"anyrank-{secrets.token_hex(4)}" for _ in ADDRESSES]
    try:
        for name in names:
            ip("netns", "add", name)
        ip("-n", first, "link", "add", "cable", "type", "veth", "peer", "cable", "netns", second)
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", "cable")
            ip("-n", name, "link", "set", "cable", "up")
            ip("-n", name, "link", "set", "lo", "up")
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])
