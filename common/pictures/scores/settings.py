"""The settings of scores for pictures."""

import importlib.util
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from typing_extensions import Self

from common.settings.run import ScoreSettings
from common.settings.schema import PATH, PATH_OR_WORD

ExtractorName = Literal[
    "auto", "inception", "torchvision-inception", "dinov2", "resnet50", "pixels"
]
Measure = Literal["fd", "kd", "is", "pr"]


def resolve_extractor(name: str, weights: str | None) -> str:
    if name != "auto":
        return name
    if weights:
        return "inception" if weights.endswith((".pth", ".pt")) else "dinov2"
    return "inception" if importlib.util.find_spec("torch_fidelity") else "dinov2"


class PictureScoreSettings(ScoreSettings):
    extractor: ExtractorName = "auto"
    """Whose features are compared. auto is inception with torch-fidelity, and dinov2 without."""
    weights: Annotated[str | None, PATH_OR_WORD] = None
    """A local file for either Inception; a folder or Hugging Face name for the others."""
    size: Annotated[int, Field(gt=0, le=1024)] | None = None
    """Side of the extractor's input; null for its usual one."""
    measures: tuple[Measure, ...] = ()
    """Of fd (Frechet), kd (kernel), is (Inception Score), pr (precision, recall); [] for all."""
    best_by: Literal["fd", "kd", "is"] = "fd"
    """The score that decides the best checkpoint and counts for patience."""
    count: Annotated[int, Field(ge=2)] = 50000
    """Generated pictures per evaluation."""
    reference: Annotated[str | None, PATH] = None
    """Real pictures, or an .npz of mu and sigma, to compare with; null for the training data."""
    reference_count: Annotated[int, Field(ge=2)] | None = None
    """Use a fixed random subset of this many real pictures; null for all."""
    by_shots: bool = False
    """Also give the distance for classes of at least 100, 21 to 99, and at most 20 pictures."""
    truncation: NonNegativeFloat = 1.0
    """Of the generated pictures."""
    seed: NonNegativeInt = 0
    """Of the generated pictures."""
    batch: PositiveInt = 32
    """Pictures per pass through the extractor."""

    @model_validator(mode="after")
    def _check_measures(self) -> Self:
        if self.measures and self.best_by not in self.measures and self.every:
            raise ValueError(f"best_by is {self.best_by}, which measures leaves out")
        if self.stop_on_divergence and self.measures and not {"fd", "is"} & {*self.measures}:
            raise ValueError("stop_on_divergence needs fd or is among the measures")
        return self
