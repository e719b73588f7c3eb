"""Writes reference.md from the settings' own declarations. Run it with `make docs`."""

import pkgutil
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, get_args, get_origin

from common.settings.layers import as_layer, show
from common.settings.run import RunSettings
from common.settings.schema import Section, Setting, settings_of
from common.training.library.settings import LibrarySettings
from trainers import TRAINERS

PAGE = Path(__file__).with_name("reference.md")
_HEAD = """# Settings reference

`make docs` writes this page from the code. The defaults are those without a preset, and
`python -m trainers.NAME --preset NAME --list-settings` shows a preset's. A resume cannot change a
setting that is marked *fixed*. [Settings](settings.md) says how to give them.
"""

Rows = dict[str, str]


def reference() -> str:
    tables = {"Every trainer": _rows(RunSettings)}
    tables |= {name: _rows(pkgutil.resolve_name(path).schema) for name, path in TRAINERS.items()}
    tables["Adapted scripts"] = tables["Every trainer"] | _rows(LibrarySettings)
    return "\n".join([_HEAD, *_sections(tables)])


def _sections(tables: dict[str, Rows]) -> Iterator[str]:
    """Each lists only what it adds to the most similar one above it, or changes there."""
    earlier: dict[str, Rows] = {}
    for name, rows in tables.items():
        yield f"## {name}\n"
        base = min(earlier, key=lambda other: _distance(rows, earlier[other]), default=None)
        inherited = earlier[base] if base else {}
        if base:
            lacking = ", ".join(f"`{key}`" for key in inherited if key not in rows)
            anchor = base.lower().replace(" ", "-").replace(".", "")
            without = f", without {lacking}," if lacking else ""
            label = base[0].lower() + base[1:]
            yield f"Those of [{label}](#{anchor}){without} and these:\n"
        yield "| Setting | Default | Meaning |\n|---|---|---|"
        yield "\n".join(row for key, row in rows.items() if inherited.get(key) != row) + "\n"
        earlier[name] = rows


def _distance(rows: Rows, base: Rows) -> int:
    return len(rows.items() - base.items()) + 4 * len(base.keys() - rows.keys())


def _rows(schema: type[Section]) -> Rows:
    defaults = as_layer(schema())
    return {
        s.key: f"| `{s.key}` | `{show(defaults[s.key])}` | {_meaning(s)} |"
        for s in settings_of(schema)
    }


def _meaning(setting: Setting) -> str:
    words = " ".join((setting.info.description or "").split()).replace("|", "\\|")
    kind = setting.info.annotation
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    if any(str(choice) not in words for choice in choices):
        words += f" One of {', '.join(f'`{choice}`' for choice in choices)}."
    return words + " *Fixed.*" * setting.fixed


if __name__ == "__main__":
    PAGE.write_text(reference())
