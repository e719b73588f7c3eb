"""Motion as a film with its sound: a skeleton from two sides, or a bar for each channel."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from anyrank.pictures import save_animation
from trainers.audio2motion.data.audio import RATE, Recording
from trainers.audio2motion.data.skeletons import bones_of

Draw = Callable[[ImageDraw.ImageDraw, int], None]

_WIDTH, _HEIGHT, _MARGIN = 720, 480, 20
_MOST_BARS, _BARS_IN_A_COLUMN, _LABEL = 48, 24, 150
_INK, _FAINT = "#1f5fbf", "#e8e8e8"


def write_video(
    path: Path,
    recording: Recording,
    motion: np.ndarray,
    names: list[str],
    fps: float,
    skeleton: str | None,
) -> None:
    draw = _bones(motion, skeleton) if skeleton else _bars(motion, names)

    def frame(number: int) -> torch.Tensor:
        sheet = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
        draw(ImageDraw.Draw(sheet), number)
        return torch.from_numpy(np.array(sheet)).permute(2, 0, 1)

    seconds = len(motion) / fps
    sound = recording.read(0, math.ceil(seconds), 1)[0, : round(seconds * RATE)]
    save_animation(map(frame, range(len(motion))), path, fps, (sound, RATE))


def _bones(motion: np.ndarray, skeleton: str) -> Draw:
    """Up is y, as BVH usually has it."""
    bones = bones_of(skeleton, motion)
    low, high = bones.min((0, 1, 2)), bones.max((0, 1, 2))
    room = np.array([_WIDTH / 2, _HEIGHT, _WIDTH / 2]) - 2 * _MARGIN
    points = (bones - (low + high) / 2) / (((high - low) / room).max() or 1)

    def draw(pen: ImageDraw.ImageDraw, number: int) -> None:
        for axis, centre in ((0, _WIDTH / 4), (2, 3 * _WIDTH / 4)):
            for bone in points[number]:
                pen.line([(centre + end[axis], _HEIGHT / 2 - end[1]) for end in bone], _INK, 3)

    return draw


def _bars(motion: np.ndarray, names: list[str]) -> Draw:
    """Of the liveliest channels, each between its own extremes."""
    shown = np.sort(np.argsort(-motion.std(0), kind="stable")[:_MOST_BARS])
    low, reach = motion.min(0), np.ptp(motion, axis=0)
    shares, font = (motion - low) / np.where(reach, reach, 1), ImageFont.load_default(12)
    width, height = _WIDTH / math.ceil(len(shown) / _BARS_IN_A_COLUMN), _HEIGHT / _BARS_IN_A_COLUMN

    def draw(pen: ImageDraw.ImageDraw, number: int) -> None:
        for place, channel in enumerate(shown):
            x, y = place // _BARS_IN_A_COLUMN * width, place % _BARS_IN_A_COLUMN * height + 3
            pen.text((x + 6, y), names[channel][:22], "black", font)
            for share, colour in ((1, _FAINT), (shares[number, channel], _INK)):
                end = x + _LABEL + share * (width - _LABEL - _MARGIN)
                pen.rectangle([x + _LABEL, y, end, y + height - 6], colour)

    return draw
