"""Pictures that are not square, or that have transparency."""

import pkgutil

import numpy as np
import pytest
import torch
from PIL import Image

from anyrank.pictures import diff_augment, save_picture
from common.pictures.channels import as_colour
from tests.support.commands import anyrank
from tests.support.pictures import load, pictures_in, write_classes
from trainers import TRAINERS
from trainers.biggan.trainer import BigGAN
from trainers.stylegan2.ada.pipeline import augment
from trainers.stylegan2.network_settings import Shapes
from trainers.stylegan2.trainer import StyleGAN2

SCORES = "scores={every: 2, extractor: pixels, size: 2, count: 8, reference_count: 8}"


@pytest.mark.parametrize(
    ("size", "resolution", "base"),
    [
        ((256, 256), 256, (4, 4)),
        ((256, 384), 256, (4, 6)),
        ((192, 256), 256, (3, 4)),
        ((144, 256), 64, (9, 16)),
    ],
)
def test_the_first_block_has_the_pictures_shape(size, resolution, base):
    shapes = Shapes.of(size, 3)
    assert (shapes.resolution, shapes.base, shapes.size_at(resolution)) == (resolution, base, size)


@pytest.mark.parametrize(
    ("name", "aspect", "width", "augmentation"),
    [
        ("stylegan2", "3:2", 48, "bgcfnc"),
        ("diffusion_insgen", "1:2", 16, "diffaugment"),
        ("icgan_stylegan2", "2:1", 64, "bg"),
    ],
)
def test_the_family_trains_samples_and_scores(
    name, aspect, width, augmentation, train, run_dir, tmp_path
):
    flags = [f"--set=data={{aspect: '{aspect}', channels: 4}}", f"--set=augment={augmentation}"]
    flags += ["--preset=smoke", "--steps=2", f"--set={SCORES}"]
    photos = write_classes(tmp_path / "photos", "abc")
    train(*flags, "--data", photos, trainer=pkgutil.resolve_name(TRAINERS[name]))
    anyrank(
        "sample",
        run_dir,
        "--count=2",
        "--out",
        tmp_path / "out",
        "--interpolation",
        tmp_path / "a.mp4",
    )
    assert {pixels.shape for pixels in pictures_in(tmp_path / "out").values()} == {(32, width, 4)}
    scoring = ["--images", tmp_path / "out", "--data", photos, "--extractor=pixels", flags[0]]
    assert "fd_pixels" in anyrank("evaluate", *scoring).output


@pytest.mark.parametrize(
    ("trainer", "change", "message"),
    [
        (BigGAN, "aspect: '2:1'", "for the StyleGAN2 family"),
        (BigGAN, "channels: 4", "for the StyleGAN2 family"),
        (StyleGAN2, "aspect: '4:3'", "no whole width"),
        (StyleGAN2, "aspect: '33:32'", "cannot be halved"),
    ],
)
def test_a_shape_that_cannot_be_built_is_refused(trainer, change, message, train):
    assert message in train("--preset=smoke", f"--set=data={{{change}}}", trainer=trainer, status=2)


@pytest.mark.parametrize(
    ("fit", "row"),
    [("crop", [9] * 8), ("pad", [255] * 2 + [9] * 4 + [255] * 2), ("stretch", [9] * 8)],
)
def test_a_square_is_fitted_to_a_wide_picture(fit, row, tmp_path):
    Image.new("L", (16, 16), 9).save(tmp_path / "a.png")
    assert load(tmp_path, resolution=4, aspect="2:1", fit=fit).pixels[0, 0].tolist() == [row] * 4


def test_invisible_colours_are_gone_and_visible_ones_come_back(tmp_path):
    rgba = np.array([[[255, 0, 0, 0], [0, 255, 0, 255]], [[0, 0, 255, 51], [9, 9, 9, 0]]], np.uint8)
    Image.fromarray(rgba).save(tmp_path / "a.png")
    pixels = torch.tensor(load(tmp_path, resolution=2, channels=4).take(np.array([0]))[0])
    assert pixels.flatten(1).T.tolist() == [[0] * 4, [0, 255, 0, 255], [0, 0, 51, 51], [0] * 4]
    assert np.array_equal(as_colour(pixels), load(tmp_path, resolution=2).pixels[0])
    save_picture(pixels, tmp_path / "b.png")
    assert np.array_equal(Image.open(tmp_path / "b.png"), rgba * (rgba[..., 3:] > 0))


def test_colour_steps_leave_alpha_alone():
    images = torch.rand(4, 4, 16, 24)
    for changed in (augment(images, "color", 1.0), diff_augment(images, ["color"])):
        assert changed[:, 3].equal(images[:, 3]) and not changed[:, :3].equal(images[:, :3])
