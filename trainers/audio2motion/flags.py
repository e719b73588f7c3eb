"""The motion trainers' flags for `anyrank sample`."""

from pathlib import Path

from pydantic import NonNegativeFloat

from anyrank import Section


class SpeechFlags(Section):
    audio: Path | None = None
    """For motion: the speech, of any length."""
    video: bool = False
    """For motion: also an MP4 with the sound, of the skeleton or else of the channels."""


class MotionFlags(SpeechFlags):
    guidance: NonNegativeFloat | None = None
    """For motion: above 1, it follows the speech more strongly."""
    style: str | None = None
    """For motion: the training take to move like."""
    guide: Path | None = None
    """For a body model: the guide that proposes its keyframes."""
    keyframes: Path | None = None
    """Or motion to take them from, as .npy or CSV."""
