"""The bundled takes. They are synthetic: sung vowels and hisses, and a mouth that follows them.

Runs know this set by its fingerprint, so nothing here may change what it generates.
"""

from functools import cache
from pathlib import Path
from typing import Literal

import numpy as np

from common.extras import import_extra
from trainers.audio2motion.data.audio import RATE, Recording
from trainers.audio2motion.data.survey import Survey, Take
from trainers.audio2motion.data.tables import format_motion

_FPS, _TAKES, _SECONDS, _BODY_CHANNELS = 30, 8, 20, 104
_FACE = ["jaw_open", "lips_round", "lips_wide", "teeth_shown", "brow_up", "head_nod", "ear_wiggle"]
# Two formants in Hz, then the first four channels. The last two are a hiss and a pause.
_SOUNDS = np.array(
    [
        [750, 1250, 0.9, 0.1, 0.4, 0.2],
        [450, 1950, 0.5, 0.0, 0.7, 0.4],
        [300, 2400, 0.2, 0.0, 1.0, 0.6],
        [480, 850, 0.6, 0.8, 0.1, 0.0],
        [320, 700, 0.2, 1.0, 0.0, 0.0],
        [0, 0, 0.1, 0.0, 0.6, 1.0],
        [0, 0, 0.0, 0.0, 0.0, 0.0],
    ]
)
_HISS, _PAUSE = 5, 6


class _Synthetic(Recording):
    def __init__(self, number: int) -> None:
        self.number = number
        self.identity = f"synthetic take {number}"
        self.rate, self.channels, self.samples = RATE, 1, RATE * _SECONDS

    def stored(self, start: int, stop: int) -> np.ndarray:
        return _sound(self.number)[start:stop, None]


def survey_synthetic(part: Literal["face", "body"]) -> tuple[Survey, list[np.ndarray]]:
    takes = [Take(f"take{n + 1}", _Synthetic(n), _FPS * _SECONDS) for n in range(_TAKES)]
    names = _FACE if part == "face" else [f"joint_{n}" for n in range(_BODY_CHANNELS)]
    motions = [(_face if part == "face" else _body)(n).astype(np.float32) for n in range(_TAKES)]
    origin = "bundled synthetic vowels"
    return Survey(origin, takes, _FPS, names, f"synthetic {part}", fps_source="generated"), motions


def write_example(folder: Path) -> None:
    soundfile = import_extra("soundfile", "audio", "Writing sound")
    survey, motions = survey_synthetic("face")
    for number, (take, motion) in enumerate(zip(survey.takes, motions, strict=True)):
        with (folder / f"{take.name}.wav").open("wb") as file:
            soundfile.write(file, _sound(number), RATE, format="WAV")
        (folder / f"{take.name}.csv").write_text(format_motion(motion, _FACE, _FPS))


def _script(number: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each frame: the sound, how loud it is, and its pitch from 0 to 1."""
    rng, frames = np.random.RandomState(number), _FPS * _SECONDS
    sounds = rng.choice(len(_SOUNDS), frames, p=[0.14] * 5 + [0.1, 0.2])
    syllable = np.repeat(np.arange(frames), rng.randint(4, 11, frames))[:frames]
    loudness, pitch = rng.uniform([[0.4], [0.0]], 1, (2, frames))[:, syllable]
    return sounds[syllable], loudness * (sounds[syllable] != _PAUSE), pitch


def _smooth(values: np.ndarray, frames: int) -> np.ndarray:
    window = np.hanning(frames + 2)[1:-1]
    return np.apply_along_axis(np.convolve, 0, values, window / window.sum(), "same")


def _face(number: int) -> np.ndarray:
    """The brow follows the pitch, the head mostly its own whim, and the ears never move."""
    sounds, loudness, pitch = _script(number)
    whim = np.random.RandomState([number, 1]).randn(len(sounds))
    mouth = _smooth(_SOUNDS[sounds, 2:] * loudness[:, None], 5)
    head = _smooth(0.3 * loudness + 0.3 * whim, 21)
    return np.column_stack([mouth, _smooth(pitch * (sounds < _HISS), 9), head, 0 * head])


def _body(number: int) -> np.ndarray:
    """Every joint mixes two gestures that follow the sound with two that do not."""
    _, loudness, pitch = _script(number)
    whims = np.random.RandomState([number, 2]).randn(len(pitch), 2)
    gestures = _smooth(np.column_stack([loudness - 0.5, (pitch - 0.5) * loudness, 0.5 * whims]), 45)
    return gestures @ np.random.RandomState(0).randn(4, _BODY_CHANNELS)


@cache
def _sound(number: int) -> np.ndarray:
    sounds, loudness, pitch = _script(number)
    moments = (np.arange(RATE * _SECONDS) + 0.5) * _FPS / RATE - 0.5

    def per_sample(values: np.ndarray) -> np.ndarray:
        return np.interp(moments, np.arange(len(values)), values)

    fundamental = 150 + 100 * pitch
    phase = (2 * np.pi * np.cumsum(per_sample(fundamental)) / RATE % (2 * np.pi)).astype(np.float32)
    noise = np.random.RandomState([number, 3]).randn(len(moments) + 1)
    sound = 0.001 * noise[1:] + 0.05 * np.diff(noise) * per_sample(loudness * (sounds == _HISS))
    for harmonic in range(1, 17):
        gaps = harmonic * fundamental[:, None] - _SOUNDS[sounds, :2]
        strength = np.exp(-((gaps / 150) ** 2)).sum(1) * loudness * (sounds < _HISS)
        sound += 0.15 * per_sample(strength) * np.sin(harmonic * phase)
    return sound.astype(np.float32)
