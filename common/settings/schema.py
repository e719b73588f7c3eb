"""The building blocks of a trainer's settings."""

import re
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    PlainValidator,
    PydanticUserError,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
)
from pydantic.fields import FieldInfo

FIXED = "fixed"
"""`Annotated[int, FIXED]` marks a setting, or a whole section, that a resume cannot change."""
PATH = "path"
"""Marks a setting that names a file or folder. It is stored as an absolute path."""
PATH_OR_WORD = "path or word"
"""Likewise, but a value that names nothing on disk stays as it is."""


@dataclass(frozen=True)
class Words:
    """Beside PATH_OR_WORD: values that stay as they are even if a file has that name."""

    words: tuple[str, ...]


class Section(BaseModel):
    """A group of settings. The string under each field is its documentation."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_people_mean_it(cls, value: Any, info: ValidationInfo) -> Any:
        annotation = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("this is not a switch, so it cannot be true or false")
        if get_origin(annotation) is tuple and not isinstance(value, list | tuple):
            return re.findall(r"[^,\s]+", "" if value is None else str(value))
        return value

    def model_post_init(self, _context: Any) -> None:
        """A default is converted as a given value is, so that a float is never the int 0."""
        unset = _converted_defaults(type(self)).items()
        vars(self).update((k, v) for k, v in unset if k not in self.model_fields_set)


@cache
def _converted_defaults(section: type[Section]) -> dict[str, Any]:
    """By their types alone. One of another type stays as it is, and no validator sees any."""
    converted = {}
    for name, info in section.model_fields.items():
        is_plain = type(info.default) in (int, float, str, tuple)
        if is_plain and type(info.default) is not info.annotation:
            with suppress(ValidationError, PydanticUserError):
                converted[name] = TypeAdapter(info.annotation or Any).validate_python(info.default)
    return {name: value for name, value in converted.items() if isinstance(value, Hashable)}


@dataclass(frozen=True)
class Setting:
    key: str
    info: FieldInfo
    fixed: bool

    @property
    def names_path(self) -> bool:
        return PATH in self.info.metadata or PATH_OR_WORD in self.info.metadata


def settings_of(section: type[Section], prefix: str = "", fixed: bool = False) -> Iterator[Setting]:
    """Every single setting, under its dotted key."""
    for name, info in section.model_fields.items():
        is_fixed = fixed or FIXED in info.metadata
        if isinstance(info.annotation, type) and issubclass(info.annotation, Section):
            yield from settings_of(info.annotation, f"{prefix}{name}.", is_fixed)
        else:
            yield Setting(prefix + name, info, is_fixed)


def parse_span(value: object) -> tuple[float, Literal["steps", "epochs", "kimg"]]:
    match = re.fullmatch(
        r"(\d[\d_]*(?:\.\d+)?(?:e\+?\d\d?)?)\s*(?:steps?|(epoch)s?|(kimg))?", str(value).strip()
    )
    if not match or not (match[2] or match[3] or float(match[1]).is_integer()):
        raise ValueError(
            "expected a whole number of steps, or a length like '5 epochs' or '8 kimg'"
        )
    return float(match[1]), "epochs" if match[2] else "kimg" if match[3] else "steps"


def samples_in(span: object, per_step: int, per_epoch: int) -> float:
    amount, unit = parse_span(span)
    return amount * {"steps": per_step, "epochs": per_epoch, "kimg": 1000}[unit]


def _normalized_span(value: object) -> int | str:
    amount, unit = parse_span(value)
    return int(amount) if unit == "steps" else f"{amount:.12g} {unit}"


Span = Annotated[int | str, PlainValidator(_normalized_span)]
"""A length of training: steps, `N epochs`, or `N kimg` (thousands of real samples)."""
