"""Frames as a looping GIF or WebP, or as an MP4."""

import itertools
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import numpy as np
from torch import Tensor

from common.extras import import_extra
from common.files import replacing
from common.pictures.channels import as_colour
from common.pictures.data.conversion import as_image

# float32 samples of one channel, and how many there are in a second.
Sound = tuple[np.ndarray, int]


def save_animation(
    frames: Iterable[Tensor], path: Path, fps: float = 1000 / 60, sound: Sound | None = None
) -> None:
    """Each frame is uint8 [C, H, W]. Only an MP4 has `sound`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as aside:
        if path.suffix.lower() == ".mp4":
            _write_video(frames, aside, fps, sound)
        else:
            first, *rest = (as_image((as_colour(f) if len(f) == 4 else f).numpy()) for f in frames)
            options = {"duration": round(1000 / fps), "loop": 0, "lossless": True}
            first.save(aside, path.suffix[1:], save_all=True, append_images=rest, **options)


def _write_video(frames: Iterable[Tensor], path: Path, fps: float, sound: Sound | None) -> None:
    av, later = import_extra("av", "video", "MP4"), iter(frames)
    first = next(later)
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", Fraction(fps).limit_denominator(1001), {"crf": "15"})
        stream.height, stream.width = first.shape[1:]
        if sound:
            track = container.add_stream("aac", sound[1], layout="mono")
            samples = av.AudioFrame.from_ndarray(sound[0][None], format="fltp", layout="mono")
            samples.sample_rate, samples.pts = sound[1], 0
            container.mux([*track.encode(samples), *track.encode()])
        for frame in itertools.chain([first], later):
            pixels = as_colour(frame).permute(1, 2, 0).contiguous().numpy()
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
