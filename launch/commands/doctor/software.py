"""The versions and variables that a bug report needs."""

import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import torch

from launch.commands.doctor.findings import Finding

_RELEVANT = ("NCCL_", "TORCH_NCCL_", "GLOO_", "CUBLAS_", "CUDA_LAUNCH", "PYTORCH_CUDA_")
_SECRET = re.compile("TOKEN|SECRET|PASS|KEY|AUTH|CRED")
_DRIVER_FILE = Path("/proc/driver/nvidia/version")


def findings() -> Iterator[Finding]:
    yield Finding("versions", of_python())
    yield Finding("versions", f"driver {_driver()}, NCCL {_nccl()}, Linux {platform.release()}")
    names = sorted(name for name in os.environ if name.startswith(_RELEVANT))
    for name in names:
        yield Finding("variables", f"{name}={'...' if _SECRET.search(name) else os.environ[name]}")
    if not names:
        yield Finding("variables", "none is set for NCCL or gloo")


def of_python() -> str:
    own = "from a checkout"
    with suppress(importlib.metadata.PackageNotFoundError):
        own = importlib.metadata.version("anyrank")
    cuda = f"CUDA {torch.version.cuda}" if torch.version.cuda else "CPU build"
    return f"anyrank {own}, Python {platform.python_version()}, torch {torch.__version__} ({cuda})"


def _driver() -> str:
    with suppress(OSError):
        if found := re.search(r"\b\d{3,}\.\d+(\.\d+)?", _DRIVER_FILE.read_text()):
            return found[0]
    # Containers and WSL may lack that file.
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with suppress(OSError, subprocess.SubprocessError, IndexError):
        return subprocess.check_output(query, text=True, timeout=10).split()[0]
    return "not found"


def _nccl() -> str:
    with suppress(AttributeError, RuntimeError):
        return ".".join(map(str, torch.cuda.nccl.version()))
    return "not found"
