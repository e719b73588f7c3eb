"""Another project's checkpoint, on its way to becoming a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.credentials import without_credentials
from common.errors import Refusal
from common.files import building
from common.runs.folder import RunFolder, Status
from common.runs.manifest import Manifest
from common.runs.tensor_files import write_checkpoint
from common.settings.documents import dump_document
from common.settings.layers import Layer, changes_from, flatten, validate
from common.settings.run import RunSettings
from common.settings.schema import Section
from common.state.progress import Progress
from common.state.state import Tensors


@dataclass(frozen=True)
class ImportRequest:
    path: Path
    config: Path | None = None
    data: Path | None = None
    assignments: Sequence[str] = ()

    def changes(self, schema: type[Section]) -> Layer:
        return changes_from(schema, self.assignments, {"data.path": self.data and str(self.data)})

    def settings(self, schema: type[RunSettings], *found: Mapping[str, Any]) -> Any:
        """What was `found` in the files, later values over earlier ones, under the flags."""
        layer = {k: v for values in found for k, v in flatten(schema, values, "its config").items()}
        return validate(schema, layer | self.changes(schema))


@dataclass(frozen=True)
class Imported:
    """`facts` has what the weights tell of the data; a resume compares only those."""

    settings: RunSettings
    facts: dict[str, Any]
    tensors: Tensors
    step: int
    samples: int
    notices: list[str]

    def write_run(self, trainer: str, target: Path) -> None:
        config, step = self.settings.model_dump(mode="json"), self.step
        manifest = Manifest(
            trainer=trainer,
            preset=None,
            step=step,
            progress=Progress(step=step, samples=self.samples),
            config=config,
            data=self.facts,
            imported=True,
        )
        with building(target) as path:
            folder = RunFolder(path)
            write_checkpoint(folder.checkpoints.path(step), self.tensors, manifest, lambda: None)
            folder.config.write_text(dump_document(without_credentials(config)), encoding="utf-8")
            status = Status(state="stopped", reason="imported", trainer=trainer, step=step)
            folder.write_status(status.model_copy(update={"total_steps": step, "saved_step": step}))


def merged_facts(of_weights: dict[str, Any], of_data: dict[str, Any]) -> dict[str, Any]:
    for key in sorted(of_weights.keys() & of_data.keys()):
        if of_weights[key] != of_data[key]:
            raise Refusal(
                f"The {key} of the data is {of_data[key]}, but the model's is {of_weights[key]}.",
                "Import without --data; --init-from then fine-tunes on any data.",
            )
    return of_data | of_weights
