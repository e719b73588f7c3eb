"""Frames as a looping GIF or WebP, or as an MP4."""

from fractions import Fraction
from pathlib import Path

from PIL import Image
from torch import Tensor

from common.extras import import_extra
from common.files import replacing

_MILLISECONDS_PER_FRAME = 60


def save_animation(frames: list[Tensor], path: Path) -> None:
    """Each frame is uint8 [1 or 3, H, W]."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as aside:
        if path.suffix.lower() == ".mp4":
            _write_video(frames, aside)
        else:
            first, *rest = (Image.fromarray(f.permute(1, 2, 0).squeeze(2).numpy()) for f in frames)
            options = {"duration": _MILLISECONDS_PER_FRAME, "loop": 0, "lossless": True}
            first.save(aside, path.suffix[1:], save_all=True, append_images=rest, **options)


def _write_video(frames: list[Tensor], path: Path) -> None:
    av = import_extra("av", "video", "MP4")
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream(
            "h264", Fraction(1000, _MILLISECONDS_PER_FRAME), {"crf": "15"}
        )
        stream.height, stream.width = frames[0].shape[1:]
        for frame in frames:
            pixels = frame.expand(3, -1, -1).permute(1, 2, 0).contiguous().numpy()
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, format="rgb24")))
        container.mux(stream.encode())
