"""Writing the pictures as training sees them, in StyleGAN's zip layout."""

import io
import json
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from PIL import Image

from common.files import replacing
from common.pictures.data.inventory import Inventory, read_labels
from common.pictures.data.sources.base import PictureSource
from common.pictures.data.survey import decode_all, identify


def as_image(pixels: np.ndarray) -> Image.Image:
    """From uint8 [C, H, W]. Of four channels, the colours have been multiplied by the alpha."""
    picture = Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
    return Image.merge("RGBa", picture.split()).convert("RGBA") if len(pixels) == 4 else picture


def encode_png(pixels: np.ndarray) -> bytes:
    as_image(pixels).save(encoded := io.BytesIO(), "PNG")
    return encoded.getvalue()


def write_zip(source: PictureSource, out: Path, approve: Callable[[Inventory], None]) -> Inventory:
    """`out` appears only if `approve` does not raise."""
    # A list may choose among the pictures, and the classes of shards come with them.
    labels = None if source.shards else read_labels(source)
    identity = identify(source)
    labels = labels or read_labels(source)
    with replacing(out) as aside, zipfile.ZipFile(aside, "w") as archive:

        def add(name: str, content: bytes | str) -> None:
            # Without a date, the same pictures give the same file.
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o644 << 16
            archive.writestr(entry, content)

        def add_picture(pixels: np.ndarray) -> None:
            index = len(archive.filelist)
            add(f"{index // 1000:05d}/img{index:08d}.png", encode_png(pixels))

        inventory = Inventory.of(source, labels, decode_all(source, identity, add_picture))
        approve(inventory)
        pairs = list(zip(archive.namelist(), inventory.labels.numbers.tolist(), strict=True))
        listing = {"labels": pairs, "class_names": labels.names}
        add("dataset.json", json.dumps(listing if labels.names else {"labels": None}))
    return inventory
