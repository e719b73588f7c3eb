"""Finding out whether this torch can use this GPU, and whether it still answers."""

import os
import re
import socket
from concurrent.futures import Future
from pathlib import Path

import torch

from common.errors import Refusal
from common.threads import in_a_thread

_OLD_DRIVER = re.compile(
    r"driver.* is (?:too old|insufficient)|forward compatibility|unsupported toolchain", re.I
)
_NO_KERNELS = re.compile(r"no kernel image|invalid device function", re.I)
# From PyTorch's support matrix: the last release for CUDA 12.6 and 12.8, and where each is.
_INSTALL = "`pip install --force-reinstall '{}' --index-url https://download.pytorch.org/whl/{}`"
_CUDA_12_6 = _INSTALL.format("torch<2.15", "cu126")
_CUDA_12_8 = _INSTALL.format("torch<2.12", "cu128")
_CUDA_13 = _INSTALL.format("torch", "cu130")


def has_unseen_card() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return Path("/dev/nvidia0").exists() and not hidden and not torch.cuda.device_count()


def require_driver() -> None:
    """torch may count no GPU where the driver is too old, and the run would take the CPU."""
    if torch.version.cuda and has_unseen_card():
        try:
            torch.cuda.init()
        except RuntimeError as error:
            if _OLD_DRIVER.search(str(error)):
                raise refusal_for(error, None) from None


def take(device: str) -> None:
    """Make this the process's card, and run one kernel on it."""
    capability = None
    try:
        # Before any other CUDA call, or this rank would also take memory on device 0.
        torch.cuda.set_device(device)
        capability = torch.cuda.get_device_capability(device)
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        raise refusal_for(error, capability) from None


def finishing(device: torch.device) -> Future[None]:
    """Done once the card has run all that is queued on it, which may be never."""
    return in_a_thread("waiting for the card", lambda: torch.cuda.synchronize(device))


def refusal_for(error: Exception, capability: tuple[int, int] | None) -> Refusal:
    said, host = str(error), socket.gethostname()
    build = f"torch {torch.__version__}, which is built for CUDA {torch.version.cuda}"
    if _OLD_DRIVER.search(said):
        cause, found = (
            f"The NVIDIA driver on {host} is too old for {build}.",
            re.search(r"found version (\d+)", said),
        )
        driver = int(found[1]) if found else 12000
        if driver < 12000 or str(torch.version.cuda).startswith("12."):
            return Refusal(cause, f"Have it updated to 525 or later, and use {_CUDA_12_6}.")
        wheel = _CUDA_12_8 if driver >= 12080 and (capability or (0, 0)) >= (10, 0) else _CUDA_12_6
        return Refusal(cause, f"Run {wheel}, or have the driver updated to 580 or later.")
    if _NO_KERNELS.search(said) and capability:
        cause = f"The GPU on {host} has compute capability {capability[0]}.{capability[1]}"
        remedy = f"Run {_CUDA_13}, or with a driver before 580, {_CUDA_12_8}."
        if capability < (10, 0):
            remedy = f"Run {_CUDA_12_6}." if capability >= (5, 0) else "Use a newer card."
        return Refusal(f"{cause}, for which there are no kernels in {build}.", remedy)
    return Refusal(
        f"The GPU on {host} cannot run a kernel: {said.partition(chr(10))[0]}",
        "Check it with nvidia-smi, or leave that node out.",
    )
