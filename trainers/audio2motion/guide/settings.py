"""The guide's settings."""

from typing import Annotated

from pydantic import Field, NonNegativeInt, PositiveInt

from anyrank import FIXED, PATH, Section
from trainers.audio2motion.data.settings import FeatureSettings
from trainers.audio2motion.optimizing import OptimizerSettings
from trainers.audio2motion.settings import MotionRunSettings, Share, TransformerSettings
from trainers.audio2motion.vq.settings import QuantizerSettings


class GuideNetworkSettings(TransformerSettings):
    audio_blocks: Annotated[NonNegativeInt, FIXED] = 2
    """Blocks of six convolutions over the audio tokens, each of which uses up 24 of them."""


class SourceSettings(Section):
    run: Annotated[str | None, PATH, FIXED] = None
    """A run of audio2motion.vq, or the original's net_*.pth, to copy. It decides `vq`."""
    own_steps: Annotated[PositiveInt, FIXED] = 300_000
    """Without such a run, the guide's first steps train a codebook of its own."""


class GuideSettings(MotionRunSettings):
    features: FeatureSettings = FeatureSettings()
    model: GuideNetworkSettings = GuideNetworkSettings(width=64, layers=6, heads=4)
    codebook: SourceSettings = SourceSettings()
    vq: QuantizerSettings = QuantizerSettings()
    vq_optimizer: OptimizerSettings = OptimizerSettings(lr=1e-3, beta2=0.99)
    optimizer: OptimizerSettings = OptimizerSettings(lr=2e-4, beta2=0.99, weight_decay=0.1, clip=1)
    label_smoothing: Share = 0.1
    """Of the cross-entropy."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 0.94
    """Sampling draws from the fewest codes that together are this probable."""
    unused_parameters: tuple[str, ...] = ("guide.*",)
    """The guide gets no gradient until the codebook is trained."""

    @property
    def first_guide_step(self) -> int:
        return 0 if self.codebook.run else self.codebook.own_steps
