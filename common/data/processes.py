"""Reading in forked processes, which outlast a job's signals but never their parent."""

import fcntl
import io
import multiprocessing
import os
import pickle
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch

from common.data.host import on_the_host
from common.distributed.signals import STOP_SIGNALS
from common.errors import ExplainedError, TransientFailure, is_transient


class Reader(Protocol):
    def read(self, wanted: Any, rng: Any, /) -> Any: ...


_AS_PLAIN = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
_AS_PLAIN |= dict.fromkeys([torch.float8_e4m3fn, torch.float8_e5m2], torch.int8)
_data: Reader


class ReadingProcesses:
    def __init__(self, data: Reader, count: int) -> None:
        forking = multiprocessing.get_context("fork")
        self._pool = ProcessPoolExecutor(count, forking, _begin, (data, os.getpid()))
        # The first task forks them all, which must not happen in the middle of a step.
        others = multiprocessing.active_children()
        self._pool.submit(int).result()
        self._readers = [p for p in multiprocessing.active_children() if p not in others]

    def read(self, wanted: Any, rng: np.random.Generator | None) -> Any:
        try:
            return pickle.loads(self._pool.submit(_read, wanted, rng).result())
        except BrokenProcessPool:
            # The others ignore the pool's TERM, and may wait for a lock that the dead one held.
            for reader in self._readers:
                reader.kill()
            raise TransientFailure(
                "A process that reads the data was killed, or crashed.",
                "If memory ran out, lower data.workers. The same command resumes.",
            ) from None

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)


def pickled(value: object) -> bytes:
    _Pickler(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """torch cannot unpickle its newer dtypes, such as the uint16 of 16-bit pictures."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and (plain := _AS_PLAIN.get(value.dtype)):
            return torch.Tensor.view, (value.view(plain), value.dtype)
        return NotImplemented


def _begin(data: Reader, parent: int) -> None:
    global _data
    _data = data
    torch.set_num_threads(1)
    _reopen_files()
    # Slurm warns every process of a job, but the last step still needs its data.
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_leave_after, args=(parent,), daemon=True).start()


def _reopen_files() -> None:
    """A fork shares each file's offset, so readers of one open zip would disturb each other."""
    for link in Path("/proc/self/fd").glob("*"):
        with suppress(OSError):
            number = int(link.name)
            if link.is_file() and fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                own = os.open(link, os.O_RDONLY)
                os.lseek(own, os.lseek(number, 0, os.SEEK_CUR), os.SEEK_SET)
                os.dup2(own, number)
                os.close(own)


def _leave_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(0)


def _read(wanted: Any, rng: np.random.Generator | None) -> bytes:
    """As bytes, since torch would send tensors through /dev/shm, which containers keep small."""
    try:
        with on_the_host():
            return pickled(_data.read(wanted, rng))
    except ExplainedError:
        raise
    except Exception as error:
        # Its own class may not survive pickling. The traceback travels as text.
        said = f"{type(error).__name__}: {error}"
        hint = "data.workers=0 reads it in the training process"
        if is_transient(error):
            raise TransientFailure(
                f"Reading the data raised {said}.", "Check the file system."
            ) from None
        raise RuntimeError(f"reading the data raised {said} ({hint})") from error
