"""A picture of motion: its liveliest channels, under the waveform."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFont

from anyrank.pictures import save_picture
from trainers.audio2motion.data.audio import Recording

_MOST_CHANNELS = 8
_LABELS, _ROW, _MARGIN = 170, 64, 6
_PIXELS_PER_SECOND, _WIDTHS = 80, (800, 6000)
_TRUE, _GENERATED, _SOUND, _TEXT, _RULE = "#b0b0b0", "#1f5fbf", "#404040", "black", "#e8e8e8"


def draw_curves(
    path: Path,
    recording: Recording | None,
    seconds: tuple[float, float],
    names: Sequence[str],
    generated: np.ndarray,
    true: np.ndarray | None = None,
) -> Path:
    """Both are [frames, channels] and span those seconds of the recording. The truth is grey."""
    start, stop = seconds
    width = int(np.clip((stop - start) * _PIXELS_PER_SECOND, *_WIDTHS))
    curves = [(generated, _GENERATED)] if true is None else [(true, _TRUE), (generated, _GENERATED)]
    liveliest = np.argsort(-np.nan_to_num(curves[0][0]).std(0), kind="stable")[:_MOST_CHANNELS]
    sheet = Image.new("RGB", (_LABELS + width, _ROW * (len(liveliest) + 1) + 18), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)

    every = int(np.ceil((stop - start) * 60 / width))
    for second in range(int(np.ceil(start)), int(stop) + 1, every):
        x = _LABELS + (second - start) / (stop - start) * width
        pen.line([x, 0, x, sheet.height - 18], _RULE)
        pen.text((x, sheet.height - 16), f"{second} s", _TEXT, font)
    if recording:
        peaks = recording.loudness(start, stop, width)
        for x, reach in enumerate(peaks / (peaks.max() or 1) * (_ROW / 2 - _MARGIN), _LABELS):
            pen.line([x, _ROW / 2 - reach, x, _ROW / 2 + reach], _SOUND)
    legend = "sound" if true is None else "sound\ngrey: true\nblue: generated"
    pen.text((_MARGIN, _MARGIN), legend, _TEXT, font)

    for row, channel in enumerate(liveliest, 1):
        values = np.concatenate([motion[:, channel] for motion, _ in curves])
        low, high = (end(values[np.isfinite(values)].tolist() or [0.0]) for end in (min, max))
        label = f"{names[channel][:24]}\n{low:.3g} to {high:.3g}"
        pen.text((_MARGIN, row * _ROW + 16), label, _TEXT, font)
        for motion, colour in curves:
            heights = (motion[:, channel] - low) / (high - low or 1) * (_ROW - 2 * _MARGIN)
            xs = _LABELS + (np.arange(len(motion)) + 0.5) / len(motion) * width
            points = zip(xs.tolist(), ((row + 1) * _ROW - _MARGIN - heights).tolist(), strict=True)
            for is_present, run in itertools.groupby(points, lambda point: np.isfinite(point[1])):
                if is_present:
                    pen.line(list(run), colour, 2)
    save_picture(torch.from_numpy(np.array(sheet)).permute(2, 0, 1), path)
    return path
