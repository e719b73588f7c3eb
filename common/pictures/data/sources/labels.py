"""Classes, from folder names, StyleGAN's dataset.json or arrays."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from common.errors import Refusal
from common.text import WINDOWS, decode_text, printable, some_of

WITHOUT_CLASSES = "data.labels=none does without classes."
CLASS_HEADING = re.compile(r"(label|class|cls|category|target|y)(e?s)?([ _-]?(name|id|index))?")
TEXT_HEADING = re.compile(r".*(caption|prompt|description|comment|sentence).*|(alt[ _-]?)?text")
_SCORE = re.compile(r"-?\d*\.\d*[1-9]\d*")
_SPLIT = re.compile(r"(?<![a-z])(train(ing)?|val(id(ation)?)?|test(ing)?|pred)(?![a-z])")


@dataclass(frozen=True)
class Labels:
    """`numbers` holds each picture's position in `names`. Without classes, all are 0."""

    names: list[str]
    numbers: np.ndarray
    file: str | None = None
    column: str | None = None

    @classmethod
    def absent(cls, count: int) -> "Labels":
        return cls([], np.zeros(count, np.int64))

    @classmethod
    def named(cls, classes: Sequence[str]) -> "Labels":
        """Classes are numbered in the order of their names, which may themselves be numbers."""
        names = sorted(set(classes))
        if all(re.fullmatch(r"-?[0-9]+", name) for name in names):
            names.sort(key=int)
        positions = {name: position for position, name in enumerate(names)}
        numbers = np.fromiter(map(positions.__getitem__, classes), np.int64, len(classes))
        return cls(list(map(printable, names)), numbers)

    @property
    def counts(self) -> np.ndarray:
        return np.bincount(self.numbers, minlength=len(self.names))


def is_free_text(cells: Sequence[str], heading: str = "") -> bool:
    """Pictures share their classes, but hardly their captions or their scores."""
    counts = Counter(filter(None, cells))
    wordy = sum(n for cell, n in counts.items() if len(cell.split()) > 2 or _SCORE.fullmatch(cell))
    is_wordy, is_sparse = 2 * wordy > counts.total(), 3 * len(counts) > counts.total()
    if TEXT_HEADING.fullmatch(heading):
        return is_wordy or is_sparse
    if CLASS_HEADING.fullmatch(heading):
        return is_wordy and len(counts) == counts.total() >= 10
    return (is_wordy and is_sparse and (len(counts) >= 5 or len(counts) == counts.total())) or len(
        counts
    ) == counts.total() >= 10


def path_parts(name: str) -> list[str]:
    # macOS decomposes accents, and Windows tools write backslashes.
    parts = unicodedata.normalize("NFC", name).replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".")]


def shared_depth(names: Sequence[str]) -> int:
    """How many folders lie around all of the sorted `names`."""
    first, last = path_parts(names[0])[:-1], path_parts(names[-1])[:-1]
    differing = (n for n, (a, b) in enumerate(zip(first, last, strict=False)) if a != b)
    return next(differing, min(len(first), len(last)))


def from_folders(names: Sequence[str], origin: str, insist: bool) -> Labels:
    depth, known = shared_depth(names), dict[str, str]()
    owners = [
        known.setdefault(parts[depth], parts[depth]) if len(parts) > depth + 1 else ""
        for parts in map(path_parts, names)
    ]
    if not known:
        return Labels.absent(len(names))
    if loose := [name for name, owner in zip(names, owners, strict=True) if not owner]:
        raise Refusal(
            f"{origin} has class folders, but {some_of(loose)} is in none.",
            f"Move every picture into a class folder; {WITHOUT_CLASSES}",
        )
    if not insist and all(_SPLIT.search(name.lower()) for name in known):
        raise Refusal(
            f"The folders of {origin} ({some_of(sorted(known))}) look like splits, not classes.",
            "Point --data at one of them; data.labels=folders takes them as classes, "
            f"and {WITHOUT_CLASSES}",
        )
    return Labels.named(owners)


def from_array(values: np.ndarray, count: int, origin: str, encoding: str = WINDOWS) -> Labels:
    """Whole numbers, names, or one-hot rows."""
    if values.shape[:1] != (count,):
        raise Refusal(
            f"{origin} has labels of shape {list(values.shape)} for {count:,} pictures.",
            f"Give one label for each picture; {WITHOUT_CLASSES}",
        )
    values = values.reshape(count, -1)
    if values.dtype.kind in "SUO" and values.shape[1] == 1:
        decode = cache(partial(decode_text, encoding=encoding))
        texts = (decode(v) if isinstance(v, bytes) else str(v) for v in values[:, 0])
        try:
            return Labels.named([text.strip() for text in texts])
        except UnicodeError as error:
            raise Refusal(f"A label in {origin} is no text: {error}.", WITHOUT_CLASSES) from None
    if values.dtype.kind in "biuf":
        if values.shape[1] > 1 and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all():
            values = values.argmax(1)[:, None]
        if values.shape[1] == 1 and np.isfinite(values).all() and not (values % 1).any():
            classes, numbers = np.unique(values[:, 0], return_inverse=True)
            return Labels([str(int(value)) for value in classes], numbers.astype(np.int64))
    raise Refusal(
        f"The labels in {origin} are not classes.",
        f"Use whole numbers, names or one-hot rows; {WITHOUT_CLASSES}",
    )


def parse_dataset_json(
    raw: bytes, origin: str, encoding: str = WINDOWS
) -> tuple[list[tuple[str, str]], list[str]]:
    """Each file with its class, and the classes' names where `anyrank data convert` added them."""
    try:
        document = json.loads(decode_text(raw, encoding))
        entries = document["labels"] or []
        pairs: Iterable[Any] = entries.items() if isinstance(entries, dict) else entries
        files, values = [], []
        for file, value in pairs:
            files.append(str(file))
            values.append(value)
        if not files:
            return [], []
        labels = from_array(np.array(values), len(files), origin)
        titles = document.get("class_names")
        names = [printable(str(titles[int(name)])) for name in labels.names] if titles else []
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise Refusal(
            f"{origin} cannot be understood ({type(error).__name__}: {error}).",
            f'Write it as {{"labels": [["a.png", 0], ["b.png", 1]]}}; {WITHOUT_CLASSES}',
        ) from None
    classes = names or labels.names
    return [(file, classes[n]) for file, n in zip(files, labels.numbers, strict=True)], names
