"""The settings that the three trainers share, and those of the diffusion model."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator
from typing_extensions import Self

from anyrank import FIXED, PATH, RunSettings, ScoreSettings, Section
from trainers.audio2motion.data.settings import FeatureSettings, TakeSettings
from trainers.audio2motion.diffusion import kept_steps
from trainers.audio2motion.optimizing import OptimizerSettings

Share = Annotated[float, Field(ge=0, lt=1)]


class MotionScoreSettings(ScoreSettings):
    count: PositiveInt = 256
    """At most this many held-out windows give the validation loss."""
    repetitions: PositiveInt = 5
    """Samples of each take, in `anyrank evaluate`."""
    seed: NonNegativeInt = 0
    """Of their noise."""
    reference: Annotated[str | None, PATH] = None
    """For `anyrank evaluate`: a folder of takes to use in place of the held-out ones."""
    guide: Annotated[str | None, PATH] = None
    """For `anyrank evaluate`: a guide whose keyframes replace the true ones."""


class MotionRunSettings(RunSettings):
    data: TakeSettings = TakeSettings()
    scores: MotionScoreSettings = MotionScoreSettings()
    optimizer: OptimizerSettings = OptimizerSettings()

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        end = self.optimizer.anneal
        if end and not (isinstance(self.steps, int) and self.steps <= end):
            raise ValueError(
                f"the rate is 0 from optimizer.anneal on, so steps must be a number up to {end}"
            )
        return self


class TransformerSettings(Section):
    width: Annotated[PositiveInt, FIXED] = 512
    """Channels of every token."""
    layers: Annotated[PositiveInt, FIXED] = 8
    """Decoder layers."""
    heads: Annotated[PositiveInt, FIXED] = 8
    """Attention heads."""
    feed_forward: Annotated[PositiveInt, FIXED] = 1024
    """Hidden channels of each feed-forward branch."""
    null_tokens: Annotated[NonNegativeInt, FIXED] = 0
    """Learned tokens that stand for dropped audio, if more than a window's are wanted."""
    dropout: Share = 0.1
    """Within the layers; convolutions have twice as much."""
    audio_dropout: Share = 0.2
    """How often a sample is trained without its audio, which guidance needs."""

    @model_validator(mode="after")
    def _check_width(self) -> Self:
        if self.width % self.heads or self.width % 2 or self.width < 4:
            raise ValueError(f"width {self.width} must be even, 4 or more, and a multiple of heads")
        if self.dropout >= 0.5:
            raise ValueError("dropout must be below 0.5")
        return self


class DenoiserSettings(TransformerSettings):
    audio_layers: Annotated[NonNegativeInt, FIXED] = 2
    """Self-attention layers over the audio tokens."""
    aligned_audio: Annotated[bool, FIXED] = False
    """Convolve the audio into a token for each frame, and add it to that frame as well."""
    take_styles: Annotated[bool, FIXED] = False
    """Learn a vector for each take, for data in which takes differ by speaker or by animator."""
    keyframes: Annotated[bool, FIXED] = False
    """Also condition on the poses at every data.keyframe_every frames."""
    keyframe_dropout: Share = 0.2
    """How often a sample is trained without them."""
    smoothing: Annotated[bool, FIXED] = False
    """End with six convolutions over time."""


class AverageSettings(Section):
    enabled: Annotated[bool, FIXED] = False
    """Keep a moving average of the weights, and sample from that."""
    decay: Share = 0.999
    """Its decay per step, which is lower at first."""


class SamplingSettings(Section):
    respacing: str = "ddim100"
    """The timesteps to visit: ddimN, N evenly spaced, counts for sections (10,15,20), or all."""
    guidance: NonNegativeFloat = 2.5
    """1 samples as trained. Higher follows the conditions more strongly, at twice the cost."""
    temperature: NonNegativeFloat = 1
    """Deviation of the starting noise. Below 1, samples are nearer the likeliest one."""
    style: str | None = None
    """With model.take_styles: the training take to move like, or average; null is the last."""
    clamp: bool = False
    """Keep every channel within the range that it has in the training frames."""

    @model_validator(mode="after")
    def _check_respacing(self) -> Self:
        kept_steps(self.respacing)
        return self


class DiffusionSettings(MotionRunSettings):
    features: FeatureSettings = FeatureSettings()
    model: DenoiserSettings = DenoiserSettings()
    schedule: Annotated[Literal["cosine", "linear"], FIXED] = "cosine"
    """How the noise grows over the 1,000 timesteps."""
    velocity_weight: NonNegativeFloat = 0
    """Weight of the error in the differences between frames."""
    audio_jitter: NonNegativeFloat = 0
    """Deviation of a random offset to each clip's features. For mel, that is loudness and tone."""
    ema: AverageSettings = AverageSettings()
    sampling: SamplingSettings = SamplingSettings()
