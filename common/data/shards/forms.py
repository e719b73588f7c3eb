"""What the values of a column look like in a whole set, so that all its batches look alike."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

# Each holds those before it. "huge" integers exceed int64, and stay Python's: torch can neither
# compute with uint64 nor unpickle it. "other" is anything but a number.
_DTYPES = ("", "bool", "int64", "float32", "float64", "other", "huge")
# JSON may use its keys as data, and may nest without end.
_MOST_FURTHER_FIELDS, _DEEPEST = 1000, 32
# How Hugging Face stores a file. It is one value.
STORED_FILE = {"bytes", "path"}


@dataclass
class Form:
    """`count` values are not null. They have `places` for each of their `fields`, or `items`."""

    count: int = 0
    places: int = 0
    dtype: str = ""
    # Of lists. Two are enough to tell that they differ.
    lengths: list[int] = field(default_factory=list)
    items: "Form | None" = None
    fields: "dict[Any, Form]" = field(default_factory=dict)

    def note(self, count: int, places: int, dtype: str = "", lengths: Iterable[int] = ()) -> None:
        self.count += count
        self.places += places
        self.dtype = max(self.dtype, dtype, key=_DTYPES.index)
        self.lengths = sorted({*self.lengths, *lengths})[:2]

    def of_items(self) -> "Form":
        self.items = self.items or Form()
        return self.items

    def of_fields(self, names: Iterable[Any]) -> "dict[Any, Form]":
        """Empty from the time that there are too many: the values then stay whole."""
        found = {name: self.fields.get(name) or Form() for name in names}
        self.fields.update(found)
        if len(self.lengths) > 1 or len(self.fields) > len(found) + _MOST_FURTHER_FIELDS:
            self.fields, self.lengths = {}, [0, 1]
        return found if self.fields else {}

    def add(self, values: list[Any], depth: int = 0) -> "Form":
        """Takes note of Python's values."""
        kinds = set(map(type, values)) - {type(None)}
        count = sum(value is not None for value in values)
        if kinds == {list} and depth < _DEEPEST:
            lists = [value for value in values if value is not None]
            self.note(count, sum(map(len, lists)), lengths=map(len, lists))
            self.of_items().add([item for value in lists for item in value], depth + 1)
        elif kinds == {dict} and depth < _DEEPEST and not any(map(_is_file, values)):
            self.note(count, count)
            for name, inner in self.of_fields({n: 0 for v in values for n in v or ()}).items():
                inner.add([value[name] for value in values if value and name in value], depth + 1)
        else:
            dtypes = (_dtype_of(kind, values) for kind in kinds)
            self.note(count, count, max(dtypes, key=_DTYPES.index, default=""))
        return self

    def merge(self, other: dict[str, Any]) -> None:
        """With another, as `dataclasses.asdict` gives it."""
        self.note(other["count"], other["places"], other["dtype"], other["lengths"])
        if other["items"]:
            self.of_items().merge(other["items"])
        if other["fields"]:
            for name, inner in self.of_fields(other["fields"]).items():
                inner.merge(other["fields"][name])

    def always_has(self, inner: "Form") -> bool:
        return inner.count == self.places

    @property
    def is_record(self) -> bool:
        return bool(self.fields) and not (self.dtype or self.lengths)

    @property
    def is_regular(self) -> bool:
        """Whether all values have one shape, with something in each place."""
        has_one_length = len(self.lengths) < 2 and self.lengths != [0]
        return has_one_length and self.dtype != "huge" and self.has_regular_parts

    @property
    def has_regular_parts(self) -> bool:
        parts = [*self.fields.values(), *filter(None, [self.items])]
        return all(self.always_has(part) and part.is_regular for part in parts)

    @property
    def number(self) -> str:
        """The dtype of its numbers, within any lists. Empty if it has other things."""
        if self.items:
            return "" if self.dtype or self.fields else self.items.number
        return "" if self.fields or self.dtype in ("other", "huge") else self.dtype


def _is_file(value: dict[Any, Any] | None) -> bool:
    return value is not None and value.keys() == STORED_FILE


def _dtype_of(kind: type, values: list[Any]) -> str:
    if issubclass(kind, int) and kind is not bool:
        whole = [value for value in values if type(value) is kind]
        return "int64" if -(2**63) <= min(whole) <= max(whole) < 2**63 else "huge"
    return "bool" if kind is bool else "float32" if issubclass(kind, float) else "other"
