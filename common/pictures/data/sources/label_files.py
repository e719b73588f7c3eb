"""Deciding where the classes of a folder or zip come from."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from common.errors import Refusal
from common.files import is_litter
from common.pictures.data.decoding import Unreadable
from common.pictures.data.sources import labels
from common.pictures.data.sources.base import PictureSource
from common.pictures.data.sources.labels import Labels, path_parts
from common.pictures.data.sources.matching import Matcher, match_labels
from common.pictures.data.sources.stacks import read_label_array
from common.pictures.data.sources.tables import parse_table

TABLE_SUFFIXES = (".csv", ".tsv")
_MEANT_AS_LABELS = ("dataset.json", "labels.csv", "labels.tsv")
_OTHER_TABLE = re.compile(r"(?!sample_submission).*\.[ct]sv|labels\.txt")
_SPREADSHEET = re.compile(r".*\.(xlsx?|ods|numbers)")


class LabelFiles:
    def __init__(
        self, source: PictureSource, names: Sequence[str], read: Callable[[str], bytes]
    ) -> None:
        self.source = source
        self.names = names
        self.read = read
        self.encoding = source.settings.encoding
        self.depth = labels.shared_depth(names)

    def labels(self) -> Labels:
        choice = self.source.settings.labels
        if choice not in ("auto", "folders"):
            return self._from_chosen(Path(choice).expanduser())
        listed = self._from_those_beside() if choice == "auto" else None
        return listed or labels.from_folders(self.names, str(self.source.path), choice == "folders")

    def _from_chosen(self, path: Path) -> Labels:
        if not path.is_file():
            raise Refusal(f"data.labels is {path}, which is no file.", "Check the path.")
        if path.suffix.lower() not in (*TABLE_SUFFIXES, ".txt", ".json"):
            values = read_label_array(path, self.source.settings)
            return labels.from_array(values, len(self.names), str(path), self.encoding)
        return self._parse(path.read_bytes(), str(path)) or self._refuse_unrelated(str(path))

    def _from_those_beside(self) -> Labels | None:
        source, beside = self.source, self._files_at_the_top()
        meant = [name for name, own in beside.items() if own in _MEANT_AS_LABELS]
        # A table of credits or captions must not take the place of class folders.
        wary = not meant and any(len(path_parts(name)) > self.depth + 1 for name in self.names)
        found = {}
        for name in meant or [n for n, own in beside.items() if _OTHER_TABLE.fullmatch(own)]:
            origin = f"{source.path}/{name}"
            try:
                listed = self._parse(self.read(name), origin, wary)
            except Unreadable as error:
                raise Refusal(f"Cannot read {origin}: {error}.", "Repair or remove it.") from None
            if listed or meant:
                found[name] = listed or self._refuse_unrelated(origin)
        if len(found) > 1:
            raise Refusal(
                f"{source.path} has several label files: {', '.join(found)}.",
                "Name one with data.labels.",
            )
        source.ignored = [name for name in source.ignored if name not in found]
        for name in [] if found else filter(_SPREADSHEET.fullmatch, beside):
            source.warnings.append(f"If {name} holds the classes, save it as labels.csv.")
        return next(iter(found.values()), None)

    def _files_at_the_top(self) -> dict[str, str]:
        """No deeper than the folder around all pictures; each with its own name in lower case."""
        parts = ((name, path_parts(name.lower())) for name in self.source.ignored)
        return {
            n: p[-1] for n, p in parts if len(p) <= self.depth + 1 and not any(map(is_litter, p))
        }

    def _parse(self, raw: bytes, origin: str, needs_heading: bool = False) -> Labels | None:
        matcher, order = Matcher(self.names), list[str]()
        if origin.lower().endswith(".json"):
            pairs, order = labels.parse_dataset_json(raw, origin, self.encoding)
            if not pairs:
                return Labels.absent(len(self.names))
        elif rows := parse_table(
            raw, matcher, origin, self.source.settings.label_column, needs_heading, self.encoding
        ):
            pairs = rows
        else:
            return None
        found = match_labels(pairs, matcher, origin, self.source.warnings)
        if order:
            found = Labels(
                order, np.array([order.index(name) for name in found.names])[found.numbers]
            )
        return dataclasses.replace(found, file=Path(origin).name)

    def _refuse_unrelated(self, origin: str) -> Labels:
        raise Refusal(
            f"{origin} has no column that names these pictures (such as {self.names[0]}) "
            "beside one of classes.",
            f"Give each row a file's name and its class; {labels.WITHOUT_CLASSES}",
        )
