"""Reading pickled data without running anything that the pickle names."""

import codecs
import collections
import pickle
import pickletools
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from common.errors import Refusal

# Layers such as the ReLU in BigGAN's config, and what old releases of torch kept inside them.
_INERT_MODULES = re.compile(r"torch\.nn\.(modules|backends)\.[a-z_.]+")
_LEGACY_HEADERS = 3

# For a global's dotted name, the harmless thing to use in its place, or None to refuse it.
Substitutes = Callable[[str], Callable[..., Any] | None]


class Inert:
    """Stands in for an object, and keeps what it was to be built from."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _DType(Inert):
    def build(self) -> np.dtype[Any]:
        if not re.fullmatch(r"[biufO]\d+", str(self.arguments[0])):
            raise ValueError(f"it holds an array of type {self.arguments[0]}")
        return np.dtype(self.arguments[0]).newbyteorder(self.state[1])


class PickledArray(Inert):
    def build(self) -> Any:
        """An array of numbers, or the list of objects that an array held."""
        _, shape, dtype, by_columns, raw = self.state
        if isinstance(raw, list):
            return raw
        return np.frombuffer(raw, dtype.build()).reshape(shape, order="F" if by_columns else "C")


def _scalar(dtype: _DType, raw: bytes) -> Any:
    return np.frombuffer(raw, dtype.build())[0].item()


def _latin1(text: str, _encoding: str) -> bytes:
    return codecs.encode(text, "latin1")


_ALLOWED: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": collections.OrderedDict,
    "builtins.set": set,
    "__builtin__.set": set,
    "_codecs.encode": _latin1,
    "numpy.dtype": _DType,
    "numpy.ndarray": Inert,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.multiarray._reconstruct": PickledArray,
}


class Unpickler(pickle.Unpickler):
    def __init__(
        self,
        file: IO[bytes],
        substitutes: Substitutes,
        storages: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(file)
        self._file = file
        self._substitutes = substitutes
        self._storages = storages

    def load(self) -> Any:
        """A dry run first: Python allocates whatever a length or a memo's index asks for."""
        start = self._file.tell()
        for count, (opcode, argument, _) in enumerate(pickletools.genops(self._file)):
            if opcode.name.endswith("PUT") and int(argument or 0) > count + 256:
                raise pickle.UnpicklingError("it refers to more objects than it has")
        self._file.seek(start)
        return super().load()

    def find_class(self, module: str, name: str) -> Any:
        path = f"{module}.{name}".replace("numpy._core", "numpy.core")
        if _INERT_MODULES.fullmatch(module):
            return Inert
        if found := _ALLOWED.get(path) or self._substitutes(path):
            return found
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, which is not plain data")

    def persistent_load(self, identity: Any) -> Any:
        if self._storages:
            return self._storages(identity)
        # Before 1.6, torch stored each layer's class this way, together with its source.
        return Inert


def read_torch_pickle(path: Path) -> Any:
    """What torch.save wrote, in either of its formats, provided that it holds no tensors."""
    with _explaining(path):
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
                require_uncompressed(archive, path)
                return _load(archive.open(name))
        with path.open("rb") as file:
            return [_load(file) for _ in range(_LEGACY_HEADERS + 1)][-1]


def read_pickled_npy(path: Path) -> dict[str, np.ndarray]:
    """The arrays of a dictionary that was given to numpy.save."""
    with _explaining(path), path.open("rb") as file:
        np.lib.format.read_magic(file)
        np.lib.format.read_array_header_1_0(file)
        (fields,) = _load(file).build()
        return {key: v.build() for key, v in fields.items() if isinstance(v, PickledArray)}


def read_zipped_pickle(path: Path, substitutes: Substitutes) -> Any:
    """What torch.save wrote since 1.6. A storage's bytes go to the substitute for its type."""
    with _explaining(path), zipfile.ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("/data.pkl"))
        require_uncompressed(archive, path)

        def storage(identity: Any) -> Any:
            _, make, key, *_ = identity
            return make(archive.read(f"{name.removesuffix('.pkl')}/{key}"))

        return Unpickler(archive.open(name), substitutes, storage).load()


def require_uncompressed(archive: zipfile.ZipFile, path: Path, ratio: int = 1) -> None:
    if sum(entry.file_size for entry in archive.infolist()) > ratio * path.stat().st_size + 2**20:
        raise ValueError("it is compressed, unlike what torch writes")


def read_pickle(path: Path, substitutes: Substitutes) -> Any:
    """What pickle.dump wrote."""
    with _explaining(path), path.open("rb") as file:
        return _load(file, substitutes)


def _load(file: IO[bytes], substitutes: Substitutes = lambda _: None) -> Any:
    return Unpickler(file, substitutes).load()


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # A damaged pickle can raise anything.
        raise Refusal(
            f"Cannot read {path}: {str(error) or type(error).__name__}.",
            "Nothing in it was run. Check that it is whole, and is the file that you meant.",
        ) from None
