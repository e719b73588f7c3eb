"""Simulated CUDA cards for a CPU-only torch. See README.md."""

import ctypes
import importlib.machinery
import os
import sys
import traceback
import warnings
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent
SOURCES, BUILT = HERE / "device", HERE.parents[1] / "build" / "simulated-cuda"
CARDS_VARIABLE, RACES_VARIABLE = "SIMULATED_CARDS", "SIMULATED_RACES"


def is_on():
    return CARDS_VARIABLE in os.environ


def hang():
    """Queues a kernel that never ends, on the current stream."""
    library().sim_hang()


def fail(error):
    """The next wait for the card raises that CUDA error, and so does every call after it."""
    library().sim_fail(error.encode())


def set_memory(size):
    library().sim_set_memory(ctypes.c_size_t(int(size)))


def waits():
    """How often the host has waited for a card."""
    return library().sim_waits()


def launches():
    return library().sim_kernels()


@cache
def library():
    loaded = ctypes.CDLL(str(BUILT / "device.so"))
    for function in (loaded.sim_has_context, loaded.sim_is_forked, loaded.sim_reaches):
        function.restype = ctypes.c_bool
    return loaded


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_char_p)
def _tell(kind, what):
    stack = reversed(traceback.extract_stack())
    frames = [f for f in stack if "/torch/" not in f.filename and Path(f.filename).parent != HERE]
    if kind == b"wait":
        place = (frames[0].filename, frames[0].lineno) if frames else ("autograd", 0)
        message = f"called a synchronizing CUDA operation: {what.decode()}"
        warnings.warn_explicit(message, UserWarning, *place)
    elif kind == b"race":
        places = (f"{'/'.join(Path(f.filename).parts[-2:])}:{f.lineno}" for f in frames[:5])
        with open(os.environ.get(RACES_VARIABLE, "/dev/stderr"), "a") as file:
            print(f"race: {what.decode()}, at {' < '.join(places) or 'autograd'}", file=file)


class WithTorch(importlib.machinery.PathFinder):
    """The library must be loaded before torch looks for CUDA's hooks, which it does only once."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = super().find_spec(name, path, target) if name == "torch" else None
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: _import_torch(module, execute)
        return spec

    @classmethod
    def find_distributions(cls, *_):
        return ()


def _import_torch(torch, execute):
    # First, or torch would bind to this library's copies of its inline functions.
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libtorch_cpu.so"))
    device = library()
    execute(torch)
    device.sim_start(_tell)
    for line in (BUILT / "kernels.txt").read_text().splitlines():
        name, traits = line.split()
        device.sim_add_kernel(name.encode(), int(traits))
    from tests.simulated_cuda import nccl, runtime

    runtime.install()
    nccl.install()


def install_with_torch():
    sys.meta_path.insert(0, WithTorch)
