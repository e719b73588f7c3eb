"""From a shard's bytes to the values that a script sees. Nothing is ever unpickled."""

import io
import json
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.utils._pytree import tree_leaves

from common.data.shards.forms import STORED_FILE, Form
from common.text import decode_text

# Some of Pillow's other readers start external programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF", "PPM")
_SIGNATURES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"II*\0", b"MM\0*", b"BM")
_CANNOT_STACK = (TypeError, ValueError, RuntimeError, OverflowError, LookupError)


def _picture(raw: bytes) -> Image.Image:
    return ImageOps.exif_transpose(Image.open(io.BytesIO(raw), formats=_FORMATS))


_DECODERS: dict[str, Callable[[bytes], Any]] = {
    "jpg jpeg png webp tif tiff bmp gif ppm pgm pbm": _picture,
    "cls cls2 class index": int,
    "txt text caption": decode_text,
    "json": json.loads,
    "npy": lambda raw: np.load(io.BytesIO(raw), allow_pickle=False),
}
_BY_ENDING = {ending: read for endings, read in _DECODERS.items() for ending in endings.split()}


class _InAnyFormat(dict[str, Any]):
    """A sample whose picture answers to each ending that stands in for its own."""

    stand_ins: dict[str, list[str]]

    def __missing__(self, name: str) -> Any:
        for other in self.stand_ins.get(name, ()):
            if other in self:
                return self[other]
        raise KeyError(name)


def stand_ins_of(form: Form) -> dict[str, list[str]]:
    """The endings of pictures of which each sample has one, as in a set of jpg and png files."""
    partial = defaultdict(list)
    for name, inner in form.fields.items():
        middle, _, last = name.rpartition(".")
        if _BY_ENDING.get(last) is _picture and not form.always_has(inner):
            partial[middle].append(name)
    whole = (n for n in partial.values() if sum(form.fields[e].count for e in n) == form.count)
    return {name: names for names in whole for name in names}


def in_any_format(sample: dict[str, Any], stand_ins: dict[str, list[str]]) -> dict[str, Any]:
    """A copy."""
    if not stand_ins:
        return dict(sample)
    copy = _InAnyFormat(sample)
    copy.stand_ins = stand_ins
    return copy


def from_tar(sample: dict[str, Any]) -> dict[str, Any]:
    """By each file's last ending. Others stay bytes."""
    readers = ((name, _BY_ENDING.get(name.rpartition(".")[2])) for name in sample)
    return {name: read(sample[name]) if read else sample[name] for name, read in readers}


def from_parquet(value: Any) -> Any:
    """A copy, with the pictures that Hugging Face stores as bytes beside a path."""
    if isinstance(value, list):
        return list(map(from_parquet, value))
    if not isinstance(value, dict):
        return value
    raw = value["bytes"] if value.keys() == STORED_FILE else None
    if isinstance(raw, bytes) and (raw.startswith(_SIGNATURES) or raw[8:12] == b"WEBP"):
        return _picture(raw)
    return {name: from_parquet(inner) for name, inner in value.items()}


def collate_with_pictures(
    items: list[Any], stored: Form | None = None, as_stored: bool = False
) -> Any:
    """torch's usual way. A picture becomes [C, H, W], and a column's list of numbers a tensor.

    A column that torch cannot stack has a list with each item's value. `stored` is the form of the
    set that the items came from. It decides if they are `as_stored`, and else the items do.
    """
    stand_ins = next((item.stand_ins for item in items if type(item) is _InAnyFormat), {})
    items = [_under_each_ending(i) if type(i) is _InAnyFormat else i for i in items]
    if not items or any(type(item) is not dict for item in items):
        return torch.utils.data.default_collate(list(map(_prepared, items)))
    if not (stored and as_stored and stored.is_record):
        return _column(items, _with_ragged_lists_of(stored, Form().add(items)))
    filled = {name: Form(stored.count, stored.count, "other") for name in stand_ins}
    return _column(items, Form(stored.count, stored.places, fields=stored.fields | filled))


def _under_each_ending(sample: _InAnyFormat) -> dict[str, Any]:
    held = [name for name, others in sample.stand_ins.items() if sample.keys() & others]
    return dict(sample) | {name: sample[name] for name in held}


def _with_ragged_lists_of(stored: Form | None, form: Form) -> Form:
    """Or torch would turn lists of texts on their side whenever a batch's are equally long."""
    if stored and stored.items and form.items and not (form.number or stored.is_regular):
        form.lengths = [0, 1]
    for name, inner in form.fields.items():
        _with_ragged_lists_of(stored.fields.get(name) if stored else None, inner)
    return form


def _column(values: list[Any], form: Form, has_nulls: bool = False) -> Any:
    if not has_nulls and form.is_record:
        return {
            name: _column([value.get(name) for value in values], inner, not form.always_has(inner))
            for name, inner in form.fields.items()
        }
    # One row of numbers is never ragged.
    is_single = len(values) == 1 and form.number and form.has_regular_parts and values[0]
    if not has_nulls and (form.is_regular or is_single):
        if form.number == "float64":
            return torch.tensor(values, dtype=torch.float64)
        # Tensors are a transform's work, and it should hear if they do not fit.
        unfit = () if isinstance(values[0], torch.Tensor) else _CANNOT_STACK
        with suppress(*unfit):
            return torch.utils.data.default_collate([_prepared(v, True) for v in values])
    return [_by_itself(value, form) for value in values]


def _by_itself(value: Any, form: Form) -> Any:
    if type(value) is dict:
        return {name: _by_itself(v, form.fields.get(name, Form())) for name, v in value.items()}
    if type(value) is not list:
        return _prepared(value) if isinstance(value, Image.Image) else value
    if form.number and form.has_regular_parts:
        return torch.tensor(value, dtype=getattr(torch, form.number))
    return [_by_itself(inner, form.items or Form()) for inner in value]


def _prepared(value: Any, is_column: bool = False) -> Any:
    if isinstance(value, Image.Image):
        is_plain = value.mode in ("L", "LA", "RGB", "RGBA", "I", "I;16", "F")
        pixels = np.atleast_3d(np.array(value if is_plain else value.convert("RGB")))
        return torch.from_numpy(pixels).permute(2, 0, 1)
    if type(value) is _InAnyFormat:
        return _prepared(_under_each_ending(value))
    if type(value) is dict:
        stored = value | {"path": value["path"] or ""} if value.keys() == STORED_FILE else value
        return {name: _prepared(inner, is_column=True) for name, inner in stored.items()}
    if (
        is_column
        and type(value) is list
        and isinstance(next(iter(tree_leaves(value)), ""), int | float)
    ):
        return torch.tensor(value)
    return type(value)(map(_prepared, value)) if type(value) in (list, tuple) else value
