import numpy as np
from PIL import Image

from common.distributed.world import World
from common.pictures.data.dataset import open_pictures
from common.pictures.data.settings import PictureSettings


def write_classes(folder, names, seed=0):
    """Three random colour pictures in a subfolder for each name."""
    rng = np.random.default_rng(seed)
    for name in names:
        (folder / name).mkdir(parents=True)
        for index in range(3):
            pixels = rng.integers(256, size=(32, 32, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(folder / name / f"{index}.png")
    return folder


def load(path, **settings):
    return open_pictures(PictureSettings(path=path and str(path), **settings), World())


def pictures_in(folder):
    return {
        str(f.relative_to(folder)): np.array(Image.open(f)) for f in sorted(folder.rglob("*.png"))
    }
