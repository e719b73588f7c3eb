"""The pictures that come with anyrank: 5,000 of Fashion-MNIST."""

import hashlib
from pathlib import Path

import numpy as np

from common.pictures.data.decoding import decode
from common.pictures.data.inventory import Inventory
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources.labels import Labels
from common.pictures.data.survey import Survey

ORIGIN = "bundled Fashion-MNIST"
_FILE = Path(__file__).parent / "bundled" / "fashion-mnist-5k.npz"
_CLASSES = "t-shirt trouser pullover dress coat sandal shirt sneaker bag ankle-boot"


def load(settings: PictureSettings) -> tuple[np.ndarray, Inventory]:
    with np.load(_FILE) as arrays:
        images, numbers = arrays["images"], arrays["labels"].astype(np.int64)
    pixels = np.pad(images, ((0, 0), (2, 2), (2, 2)))[:, None]
    channels = 1 if settings.channels == "auto" else settings.channels
    if settings.height_and_width != pixels.shape[2:] or channels == 4:
        own = 4 if channels == 4 else 1
        pixels = np.stack([decode(picture[0], settings, own).pixels for picture in pixels])
    contents = hashlib.sha256(images.tobytes()).hexdigest()
    survey = Survey(contents=contents, channels=channels, conversions={}, unreadable={})
    labelled = settings.labels != "none"
    labels = Labels(_CLASSES.split(), numbers) if labelled else Labels.absent(len(pixels))
    shape = (len(pixels), channels, *pixels.shape[2:])
    return np.broadcast_to(pixels, shape), Inventory(labels, survey, [], [], [])
