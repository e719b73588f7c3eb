"""Settings as flat layers of dotted keys: reading them, and validating their sum."""

import difflib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from pydantic import ValidationError

from common.credentials import without_credentials
from common.errors import Refusal
from common.settings.documents import parse_value
from common.settings.schema import PATH_OR_WORD, Section, Words, settings_of
from common.urls import absolute_parts_of, address_of, require_local

Layer = dict[str, Any]
S = TypeVar("S", bound=Section)

LISTING_HINT = "--list-settings shows every setting with its meaning."


def flatten(schema: type[Section], values: Mapping[str, Any], source: str) -> Layer:
    """Nested or dotted keys as dotted ones. Unknown keys are refused with a suggestion."""
    known = [setting.key for setting in settings_of(schema)]
    layer: Layer = {}
    unknown = []
    for key, value in _leaves(values, "", known):
        if key in layer:
            raise Refusal(f"{source} sets '{key}' twice.", "Remove one of them.")
        layer[key] = value
        if key not in known:
            unknown.append(f"Unknown setting '{key}' in {source}.{suggestion(key, known)}")
    if unknown:
        raise Refusal("\n".join(unknown), LISTING_HINT)
    return layer


def parse(schema: type[S], values: Mapping[str, Any], source: str) -> S:
    return validate(schema, flatten(schema, values, source))


def changes_from(
    schema: type[Section], assignments: Iterable[str] | None, flags: Layer | None
) -> Layer:
    """From a command's --set options, and over them those of its flags that were given."""
    given = {key: value for key, value in (flags or {}).items() if value is not None}
    layer = from_assignments(schema, assignments or ()) | flatten(schema, given, "the flags")
    return with_absolute_paths(schema, layer)


def with_absolute_paths(schema: type[Section], layer: Layer) -> Layer:
    """So that a run can be resumed or scored from any folder."""
    resolved = dict(layer)
    for setting in settings_of(schema):
        if setting.names_path and (value := layer.get(setting.key)):
            if setting.key == "data.path" and (address_of(text := str(value)) or "::" in text):
                resolved[setting.key] = "::".join(absolute_parts_of(text))
                continue
            require_local(str(value), setting.key)
            path = os.path.abspath(os.path.expanduser(str(value)))
            marks = setting.info.metadata
            reserved = any(isinstance(mark, Words) and value in mark.words for mark in marks)
            is_word = PATH_OR_WORD in marks and (reserved or not os.path.exists(path))
            resolved[setting.key] = value if is_word else path
    return resolved


def from_assignments(schema: type[Section], assignments: Iterable[str]) -> Layer:
    layer: Layer = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise Refusal(f"--set {assignment} has no value.", "Write it as --set key=value.")
        layer |= flatten(schema, {key.strip(): parse_value(text)}, "--set")
    return layer


def as_layer(settings: Section) -> Layer:
    return flatten(type(settings), settings.model_dump(mode="json"), "the settings")


def validate(schema: type[S], layer: Layer) -> S:
    try:
        return schema.model_validate(_nested(schema, layer))
    except ValidationError as error:
        raise Refusal(describe_errors(error), f"Correct that. {LISTING_HINT}") from None


def describe_errors(error: ValidationError) -> str:
    lines = []
    for problem in error.errors():
        key = ".".join(part for part in problem["loc"] if isinstance(part, str))
        message = problem["msg"].removeprefix("Value error, ")
        message = message[0].lower() + message[1:]
        whole = isinstance(problem["input"], dict) and problem["type"] in ("value_error", "missing")
        subject = f"{key}: " if whole else f"{key} is {show(problem['input'])}: "
        lines.append(f"{subject if key else ''}{message}.")
    return "\n".join(dict.fromkeys(lines))


def show(value: object) -> str:
    return without_credentials(json.dumps(value, ensure_ascii=False, default=str))


def suggestion(word: str, known: Iterable[str]) -> str:
    known = list(known)
    members = [key for key in known if key.startswith(f"{word}.")]
    same_name = [key for key in known if key.rpartition(".")[2] == word.rpartition(".")[2]]
    close = difflib.get_close_matches(word.lower(), known, n=1)
    if "." not in word or not close:
        close = members or same_name or close
    return f" Did you mean {' or '.join(close[:3])}?" if close else ""


def _leaves(values: Mapping[Any, Any], prefix: str, known: list[str]) -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        key = prefix + str(name).replace("-", "_")
        is_section = any(other.startswith(f"{key}.") for other in known)
        if isinstance(value, Mapping) and key not in known and (value or is_section):
            yield from _leaves(value, f"{key}.", known)
        elif is_section and f"{key}.path" in known and isinstance(value, str):
            yield f"{key}.path", value
        elif not (is_section and value is None):
            yield key, value


def _nested(schema: type[Section], layer: Layer) -> dict[str, Any]:
    # A trainer may give a section defaults of its own, which setting one key must not reset.
    nested: dict[str, Any] = {
        name: info.default.model_dump(exclude_unset=True)
        for name, info in schema.model_fields.items()
        if isinstance(info.default, Section)
    }
    for key, value in layer.items():
        *sections, name = key.split(".")
        target = nested
        for section in sections:
            target = target.setdefault(section, {})
        target[name] = value
    return nested
