"""Exports: a generator as plain safetensors, beside JSON that says how it is built."""

from collections.abc import Mapping
from pathlib import Path

from torch import nn

from common.files import building, sha256_of
from common.runs.stored import EXPORT_FILE, ExportDescription, StoredModel
from common.runs.tensor_files import write_parts
from common.settings import layers
from common.settings.run import RunSettings
from common.settings.schema import settings_of


def write_export(
    model: StoredModel, settings: RunSettings, parts: Mapping[str, nn.Module], target: Path
) -> None:
    with building(target) as folder:
        for name, part in parts.items():
            tensors = {key: t.cpu().contiguous() for key, t in part.state_dict().items()}
            write_parts(folder, {name: tensors})
        about = ExportDescription(
            trainer=model.trainer,
            step=model.step,
            config=_without_paths(settings).model_dump(mode="json"),
            data=model.facts,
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
