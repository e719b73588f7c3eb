"""Named layers of settings, kept as YAML files beside a trainer."""

from dataclasses import dataclass
from pathlib import Path

from common.errors import Refusal
from common.settings.documents import read_document
from common.settings.layers import Layer, flatten, suggestion
from common.settings.schema import Section

DEFAULT_PRESET = "quickstart"


@dataclass(frozen=True)
class Presets:
    """A preset's first line is a comment that describes it; `extends` names one to build on.

    Files of the same name in the `inherited` folders lie under it, the first of them lowest.
    """

    folder: Path
    schema: type[Section]
    inherited: tuple[Path, ...] = ()

    @property
    def descriptions(self) -> dict[str, str]:
        return {
            path.stem: path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")
            for path in self._files()
        }

    @property
    def default(self) -> str | None:
        return DEFAULT_PRESET if DEFAULT_PRESET in self.descriptions else None

    def layer(self, name: str | None) -> Layer:
        if name is None:
            return {}
        if name not in (names := list(self.descriptions)):
            raise Refusal(
                f"There is no preset '{name}'.{suggestion(name, names)}",
                f"Choose from: {', '.join(names)}. For a file of your own, use --config.",
            )
        layer: Layer = {}
        for values in (read_document(path) for path in self._files() if path.stem == name):
            layer |= self.layer(values.pop("extends", None))
            layer |= flatten(self.schema, values, f"preset {name}")
        return layer

    def _files(self) -> list[Path]:
        folders = dict.fromkeys([*self.inherited, self.folder])
        return sorted((path for f in folders for path in f.glob("*.yaml")), key=lambda p: p.name)
