"""YAML as people type it.

Stock YAML reads `2e-4` as text, `no` as false, `010` as 8 and `12:00:00` as 43200, and lets a
repeated key replace the first. Here only the obvious spellings are numbers or switches.
"""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from common.errors import Refusal
from common.text import decode_text
from common.urls import require_local

_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    # Underscores only between thousands: 1114_2_05 is somebody's name for a file.
    "int": r"[-+]?(0|[1-9][0-9]*|[1-9][0-9]{0,2}(_[0-9]{3})+)",
    "float": r"[-+]?(([0-9]+\.[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}
_DEEPEST, _MOST_VALUES, _MOST_BYTES = 32, 100_000, 1 << 20


class _TooLarge(yaml.MarkedYAMLError):
    pass


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._depth = self._values = 0
        # Of each node so far: how many values it stands for, and how deep they go.
        self._extents: dict[int, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """An alias counts as all that it stands for, since validation would expand it."""
        mark, before = self.get_mark(), self._values
        is_alias = self.check_event(yaml.AliasEvent)
        self._depth, self._values = self._depth + 1, self._values + 1
        node = super().compose_node(parent, index) if self._depth <= _DEEPEST else None
        if node and not is_alias:
            inner = [] if isinstance(node, yaml.ScalarNode) else node.value
            children = [n for item in inner for n in (item if type(item) is tuple else [item])]
            height = 1 + max((self._extents[id(child)][1] for child in children), default=0)
            self._extents[id(node)] = self._values - before, height
        # One that is still unknown contains itself.
        count, height = self._extents.get(id(node), (0, _DEEPEST + 1))
        self._depth, self._values = self._depth - 1, before + count
        if self._depth + height > _DEEPEST or self._values > _MOST_VALUES:
            limits = f"{_DEEPEST} levels or {_MOST_VALUES:,} values, with aliases written out"
            raise _TooLarge(problem=f"this exceeds {limits}", problem_mark=mark)
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        # What PyYAML raises for a value that does not suit its tag.
        except (ValueError, LookupError, AttributeError, TypeError):
            problem = f"'{node.value!s:.30}' is no {node.tag.rpartition(':')[2]}"
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark) from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        lines: dict[str, int] = {}
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if not isinstance(key, yaml.ScalarNode):
                raise yaml.MarkedYAMLError(problem="a key is no word", problem_mark=key.start_mark)
            if str(key.value) in lines:
                problem = f"'{key.value}' was already set on line {lines[str(key.value)]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            lines[str(key.value)] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes whatever either stock YAML or our loader would not read back as text."""


for _tag, _pattern in _SCALARS.items():
    for _kind in (_Loader, _Dumper):
        _kind.add_implicit_resolver(
            f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None
        )


def parse_value(text: str) -> Any:
    """The right-hand side of `--set key=value`. What is not YAML, such as `a: b #1`, stays text."""
    if text.strip()[:1] not in "[{\"'" and re.search(r"[#:&*!|>]|^\s*[-?]\s", text):
        return text
    try:
        return yaml.load(text, _Loader)
    except _TooLarge as error:
        raise Refusal(f"In the value {text:.30}..., {error.problem}.", "Shorten it.") from None
    except (yaml.YAMLError, ValueError):
        return text


def read_document(path: Path) -> dict[str, Any]:
    require_local(path, "A file of settings")
    try:
        with path.open("rb") as file:
            if len(raw := file.read(_MOST_BYTES + 1)) > _MOST_BYTES:
                raise Refusal(f"{path} is larger than 1 MiB.", "Name a file of settings.")
        text = decode_text(raw)
        # JSON may be indented with tabs, which YAML forbids.
        text = text.replace("\t", " ") if text.lstrip().startswith("{") else text
        documents = [d for d in yaml.load_all(text, _Loader) if d is not None]
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.", "Check the path.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        tabs = "\\t" in str(error.problem)
        remedy = "Use spaces instead of tabs." if tabs else "Correct that line."
        raise Refusal(f"{path}{line}: {error.problem}.", remedy) from None
    except (yaml.YAMLError, ValueError):
        raise Refusal(f"{path} is not a text file.", "Name a YAML or JSON file.") from None
    if len(documents) > 1 or not all(isinstance(document, dict) for document in documents):
        raise Refusal(f"{path} is not one set of settings.", "Write one `key: value` per line.")
    return documents[0] if documents else {}


def dump_document(values: dict[str, Any]) -> str:
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
