"""Pictures as the rows of one array."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from common.data.cache.cache import remembered, stamp_of
from common.data.cache.rows import take_rows
from common.errors import Refusal
from common.pictures.data.decoding import Stored, to_eight_bits
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources import labels
from common.pictures.data.sources.base import PictureSource
from common.pictures.data.sources.labels import Labels
from common.pictures.data.sources.stacks import (
    Stack,
    Stream,
    explaining_damage,
    first_of,
    read_label_array,
)

_PICTURE_KEYS = "imgs images x x_train train_images train_x data arr_0"
_LABEL_KEYS = "labels label y y_train train_labels train_y targets target arr_1"
# From the name of a file of pictures to that of its labels.
_SIBLINGS = (
    (r"images(.)idx3", r"labels\1idx1"),
    (r"images|imgs", "labels"),
    (r"(?<![a-zA-Z])[xX](?![a-zA-Z])", "y"),
    (r"(?<![a-zA-Z])X(?![a-zA-Z])", "Y"),
)
_RANGES = ((0, 1), (-1, 1), (0, 255), (0, 65535))
_BLOCK_BYTES = 128 << 20


class Arrays(PictureSource):
    def __init__(self, path: Path, settings: PictureSettings, stacks: Mapping[str, Stack]) -> None:
        super().__init__(path, settings)
        pictures = first_of(stacks, _PICTURE_KEYS)
        deep = [stack for stack in stacks.values() if len(stack.shape) > 2]
        if pictures is None and len(deep) != 1:
            raise Refusal(
                f"Which array of {path} holds the pictures? It has: {', '.join(stacks)}.",
                "Call it `images`, and its classes `labels`.",
            )
        self._stack = stack = deep[0] if pictures is None else pictures
        self._labels = None if "" in stacks else first_of(stacks, _LABEL_KEYS)
        self._arrange = _arrangement(stack, path, settings)
        self.ignored = [n for n, s in stacks.items() if s is not stack and s is not self._labels]
        self.reads_in_any_order = not isinstance(stack, Stream)
        # The originals' HDF5 files are compressed 500 rows at a time.
        row_bytes = math.prod(stack.shape[1:]) * stack.dtype.itemsize
        self.block = max(1, min(500, _BLOCK_BYTES // row_bytes))

    def __len__(self) -> int:
        return int(self._stack.shape[0])

    def name(self, index: int) -> str:
        return f"row {index}"

    def read(self, index: int) -> Stored:
        return self.readers(range(index, index + 1))[0]()

    def readers(self, indices: Sequence[int]) -> Sequence[Callable[[], Stored]]:
        if not isinstance(indices, range):
            return super().readers(indices)
        rows = self._rows(indices.start, indices.stop)
        if rows.dtype != np.uint8:
            rows = to_eight_bits(rows, *self._range)
        return [partial(np.ascontiguousarray, self._arrange(row)) for row in rows]

    def labels(self) -> Labels:
        if self.settings.labels not in ("auto", "folders"):
            file: Path | None = Path(self.settings.labels).expanduser()
        elif self._labels is not None:
            with explaining_damage(self.path):
                return labels.from_array(
                    np.array(self._labels[:]), len(self), str(self.path), self.settings.encoding
                )
        else:
            file = next(label_files_beside(self.path), None)
        if file is None:
            return Labels.absent(len(self))
        return labels.from_array(
            read_label_array(file, self.settings), len(self), str(file), self.settings.encoding
        )

    @property
    def stamp(self) -> object:
        return stamp_of(self.path)

    def _rows(self, start: int, stop: int) -> np.ndarray:
        with explaining_damage(self.path):
            return take_rows(self._stack, slice(start, stop))

    @cached_property
    def _range(self) -> tuple[int, int]:
        """The values of black and white."""
        low, high = remembered(["range", self.stamp], self._extremes)
        for black, white in _RANGES:
            # Resampling overshoots a little.
            slack = (white - black) / 50 if self._stack.dtype.kind == "f" else 0
            if black - slack <= low and high <= white + slack and (white <= 1 or high > 8):
                return black, white
        raise Refusal(
            f"The values in {self.path} run from {low:g} to {high:g}, so what is white is unclear.",
            "Store them as uint8, or scale them to [0, 1] or [-1, 1].",
        )

    def _extremes(self) -> list[float]:
        blocks = (self._rows(n, n + self.block) for n in range(0, len(self), self.block))
        ends = np.array([[block.min(), block.max()] for block in blocks], np.float64)
        return [float(ends.min()), float(ends.max())]


def label_files_beside(path: Path) -> Iterator[Path]:
    for pattern, replacement in _SIBLINGS:
        sibling = path.with_name(re.sub(pattern, replacement, path.name))
        if sibling != path and sibling.is_file():
            yield sibling


def _arrangement(
    stack: Stack, path: Path, settings: PictureSettings
) -> Callable[[np.ndarray], np.ndarray]:
    """How one row becomes [H, W] or [H, W, C]."""
    shape = tuple(stack.shape[1:])
    if math.prod(shape) > 4e6 * settings.max_megapixels:
        raise Refusal(
            f"Each picture in {path} has the shape {list(shape)}.", "Raise data.max_megapixels."
        )
    if stack.dtype.kind in "biuf" and math.prod(stack.shape):
        side = math.isqrt(math.prod(shape))
        if len(shape) == 1 and side > 4 and side**2 == shape[0]:
            return lambda row: row.reshape(side, side)
        if len(shape) == 2 and min(shape) > 4:
            return lambda row: row
        if len(shape) == 3 and shape[2] <= 4 < shape[0]:
            return lambda row: row[..., 0] if shape[2] == 1 else row
        if len(shape) == 3 and shape[0] <= 4 < shape[2]:
            return lambda row: row[0] if shape[0] == 1 else row.transpose(1, 2, 0)
    raise Refusal(
        f"{path} holds {stack.dtype} of shape {list(stack.shape)}, which is no stack of pictures.",
        "Store numbers as [N, H, W], [N, H, W, C] or [N, C, H, W].",
    )
