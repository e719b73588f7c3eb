"""The codebook's settings."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, PositiveInt

from anyrank import FIXED, Section
from trainers.audio2motion.optimizing import OptimizerSettings
from trainers.audio2motion.settings import MotionRunSettings, Share


class QuantizerSettings(Section):
    width: Annotated[PositiveInt, FIXED] = 64
    """Length of a code's vector."""
    codes: Annotated[int, Field(ge=2), FIXED] = 1024
    """Codes in each stage."""
    stages: Annotated[PositiveInt, FIXED] = 4
    """Each stage quantises what the earlier ones left."""
    decay: Share = 0.99
    """Of the moving averages that the codes are."""
    revive_below: Share = 0.1
    """A code used less than this share of the average moves to a pose of the batch; 0 never."""
    commitment: NonNegativeFloat = 0.02
    """Weight of pulling the encoder's output towards its code."""
    velocity_weight: NonNegativeFloat = 0
    """Weight of the error in the differences between keyframes."""


class CodebookSettings(MotionRunSettings):
    vq: QuantizerSettings = QuantizerSettings()
    optimizer: OptimizerSettings = OptimizerSettings(lr=1e-3, beta2=0.99)
