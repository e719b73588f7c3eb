"""Building a model in temporary files, so that it need not fit in memory.

Its own code runs unchanged, on real tensors, and so gives the weights that it always gives.
"""

import mmap
import os
import tempfile
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from common.errors import refusing_os_errors

_SMALLEST_BYTES, _FILE_BYTES, _RESIDENT_BYTES = 1 << 16, 1 << 28, 1 << 25


class OnDisk(TorchDispatchMode):
    """Large tensors that are made on the CPU lie in mapped files, which go when they do."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._files: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._last: mmap.mmap | None = None
        self._used = self._touched = 0

    def release(self) -> None:
        """Give the pages back. They are read again when they are needed."""
        self._touched = 0
        for file in self._files:
            file.madvise(mmap.MADV_DONTNEED)

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = operation(*args, **(kwargs or {}))
        given = [t for t in tree_leaves((args, kwargs)) if isinstance(t, Tensor) and _is_large(t)]
        storages = {tensor.untyped_storage() for tensor in given}

        def moved(tensor: Tensor) -> Tensor:
            if not _is_large(tensor) or tensor.untyped_storage() in storages:
                return tensor
            copy = self._like(tensor)
            given.append(copy)
            return copy if "empty" in operation.__name__ else copy.copy_(tensor)

        result = tree_map_only(Tensor, moved, result)
        self._touched += sum(tensor.nbytes for tensor in given)
        if self._touched > _RESIDENT_BYTES:
            self.release()
        return result

    def _like(self, tensor: Tensor) -> Tensor:
        size = tensor.untyped_storage().nbytes()
        if not self._last or self._used + size > len(self._last):
            self._last, self._used = _new_file(max(size, _FILE_BYTES)), 0
            self._files.add(self._last)
        raw = torch.frombuffer(self._last, dtype=torch.uint8, count=size, offset=self._used)
        self._used += size + -size % mmap.PAGESIZE
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        return tensor.new_empty(0).set_(raw.untyped_storage(), *place)


def _is_large(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return is_plain and tensor.is_cpu and tensor.untyped_storage().nbytes() >= _SMALLEST_BYTES


def _new_file(size: int) -> mmap.mmap:
    action = f"build the model in {tempfile.gettempdir()}"
    remedy = "Set TMPDIR to a disk with room for one copy of it for each rank of the node."
    with refusing_os_errors(action, remedy), tempfile.TemporaryFile() as file:
        # Without this, a full disk would kill the process when it writes to a page.
        os.posix_fallocate(file.fileno(), 0, size)
        return mmap.mmap(file.fileno(), size)
