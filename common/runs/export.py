"""Exports: a generator as plain safetensors, beside JSON that says how it is built."""

from collections.abc import Callable, Mapping
from pathlib import Path

from torch import Tensor, nn

from common.credentials import without_credentials
from common.files import building, sha256_of
from common.runs.frozen import CHECKSUM
from common.runs.sliced_files import Sliced
from common.runs.stored import EXPORT_FILE, ExportDescription, StoredModel
from common.runs.tensor_files import (
    read_part,
    read_records,
    write_part_lazily,
    write_parts,
    write_records,
)
from common.settings import layers
from common.settings.run import RunSettings
from common.settings.schema import settings_of
from common.state.state import Tensors
from common.state.values import Record


def write_export(
    model: StoredModel,
    settings: RunSettings,
    parts: Mapping[str, nn.Module],
    target: Path,
    add: Callable[[Path], None] | None = None,
) -> None:
    """`add` puts further files into the folder, before it appears."""
    tensors = {name: dict(part.state_dict()) for name, part in parts.items()}
    _write(model, _without_paths(settings), tensors, {}, target, add)


def write_script_export(model: StoredModel, settings: RunSettings, target: Path) -> list[str]:
    """All that a script tracked but its optimisers. Returns the names."""
    stored = read_records(model.path)
    tensors = {
        name: read_part(model.path, name, lazily=True)
        for name in model.parts
        if "kind" not in stored[name]
    }
    records = {
        name: {key: value for key, value in stored[name].items() if key not in (CHECKSUM, "tied")}
        for name in tensors
    }
    _write(model, _without_paths(settings), tensors, records, target)
    return list(tensors)


def _write(
    model: StoredModel,
    settings: RunSettings,
    parts: Tensors,
    records: dict[str, Record],
    target: Path,
    add: Callable[[Path], None] | None = None,
) -> None:
    with building(target) as folder:
        for name, tensors in parts.items():
            if any(isinstance(tensor, Sliced) for tensor in tensors.values()):
                write_part_lazily(folder, name, tensors)
                continue
            # Copies, since safetensors refuses tied weights, and an export's files stand alone.
            plain = {
                k: t.to("cpu", copy=True).contiguous()
                for k, t in tensors.items()
                if isinstance(t, Tensor)
            }
            write_parts(folder, {name: plain})
        if records:
            write_records(folder, without_credentials(records))
        if add:
            add(folder)
        about = ExportDescription(
            trainer=model.trainer,
            step=model.step,
            config=without_credentials(settings.model_dump(mode="json")),
            data=without_credentials(model.facts),
            checksums={path.name: sha256_of(path) for path in sorted(folder.iterdir())},
        )
        (folder / EXPORT_FILE).write_text(about.model_dump_json(indent=1) + "\n", encoding="utf-8")


def _without_paths(settings: RunSettings) -> RunSettings:
    """An export is for passing on, and its author's folders are nobody's business."""
    schema, layer = type(settings), layers.as_layer(settings)
    private = {"init_from", "data.stage_to"} | {
        setting.key
        for setting in settings_of(schema)
        if setting.names_path and Path(str(layer[setting.key])).is_absolute()
    }
    return layers.validate(schema, {key: v for key, v in layer.items() if key not in private})
