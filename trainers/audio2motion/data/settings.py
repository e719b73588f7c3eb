"""The data settings of every trainer that learns motion."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from typing_extensions import Self

from anyrank import FIXED, DataSettings, Section
from common.settings.schema import PATH_OR_WORD
from common.text import WINDOWS, Encoding
from trainers.audio2motion.data.cells import Decimal

AUTO = ("auto",)
# A stored run lists every setting that its release had. These have been there from the first.
_ALWAYS_STORED = {"part", "fps", "tolerance", "validation", "test", "held_out", "window", "workers"}


class TakeSettings(DataSettings):
    part: Annotated[Literal["face", "body"], FIXED] = "face"
    """Which motion to read, in audio2photoreal's layout and in the bundled set."""
    fps: Annotated[Annotated[float, Field(ge=1, le=1000)] | None, FIXED] = None
    """Frames per second; null takes it from channels.json, the files, or the lengths."""
    encoding: Encoding = WINDOWS
    """Of tables that are neither UTF-8 nor UTF-16, such as cp1251 or shift_jis."""
    decimal: Decimal = "auto"
    """The decimal sign of tables, point or comma, for where 1,234 could be read in two ways."""
    reader_version: Literal[1, 2] = 2
    """2 unwraps and resamples BVH angles, and reads cells like 1 000,0. 1 does neither; runs that
    were stored without this setting have 1."""
    tolerance: NonNegativeFloat = 0.25
    """Seconds by which a take's sound and motion may differ in length."""
    validation: Annotated[tuple[str, ...], FIXED] = AUTO
    """Names of the takes to validate on, or [] for none; auto takes the end of the data."""
    test: Annotated[tuple[str, ...], FIXED] = AUTO
    """Names of the takes for `anyrank evaluate`; auto is none, but in audio2photoreal's layout."""
    held_out: Annotated[float, Field(gt=0, le=0.5), FIXED] = 0.1
    """About this share of the frames is what auto validates on."""
    window: Annotated[int, Field(ge=2), FIXED] = 600
    """Frames that the model sees at once."""
    shortest: PositiveInt | None = None
    """Training clips have a random length from this up to the window; null always fills it."""
    keyframe_every: Annotated[PositiveInt, FIXED] = 30
    """Frames from one keyframe to the next."""
    std_floor: Annotated[NonNegativeFloat, FIXED] = 0.01
    """No channel is normalised by less than this share of a typical channel's deviation."""

    @model_validator(mode="before")
    @classmethod
    def _keep_stored_meaning(cls, given: Any) -> Any:
        is_stored = isinstance(given, dict) and given.keys() >= _ALWAYS_STORED
        return {"reader_version": 1} | given if is_stored else given

    @model_validator(mode="after")
    def _check_takes(self) -> Self:
        if (self.shortest or 0) > self.window:
            raise ValueError(f"shortest is {self.shortest}, but the window only {self.window}")
        if both := set(self.validation) & set(self.test) - set(AUTO):
            raise ValueError(f"{min(both)} is in both validation and test")
        return self


class FeatureSettings(Section):
    kind: Annotated[Literal["mel", "wav2vec2", "wav2vec2-context", "files"], FIXED] = "mel"
    """Log-mel bands; wav2vec2's convolutions; those and the first channel's transformer output;
    or your own, as [tokens, width] in NAME.features.npy beside each recording."""
    channels: Annotated[Literal[1, 2], FIXED] = 1
    """1 mixes a recording's channels. 2 keeps speaker and partner apart; mono has no partner."""
    bands: Annotated[PositiveInt, FIXED] = 80
    """For mel: bands per channel."""
    rate: Annotated[PositiveFloat, FIXED] = 100
    """For files: tokens per second."""
    weights: Annotated[str | None, PATH_OR_WORD] = None
    """For wav2vec2: a folder, or a name on Hugging Face; null is facebook/wav2vec2-base-960h."""

    @property
    def tokens_per_second(self) -> float:
        return {"mel": 100, "files": self.rate}.get(self.kind, 50)
