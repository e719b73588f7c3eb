"""`anyrank project`, and the perceptual path length."""

import json
import math

import av
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

from anyrank import World, find_model
from common.nn.backbones import make_backbone
from common.pictures.scores.perceptual import PerceptualDistance, PerceptualSettings
from common.training.command import run
from tests.support.commands import anyrank
from tests.support.pictures import pictures_in
from trainers.biggan.trainer import BigGAN
from trainers.stylegan2 import ppl
from trainers.stylegan2.projection import correlation_in, learning_rate
from trainers.stylegan2.settings import PPLSettings
from trainers.stylegan2.trainer import StyleGAN2
from trainers.stylenerf.trainer import StyleNeRF

TINY = "--set=perceptual.network=random"


def trained(trainer, folder):
    assert run(trainer, ["--preset=smoke", "--steps=1", f"--run-dir={folder}"]) == 0
    return folder


@pytest.fixture(scope="module")
def styled(tmp_path_factory):
    return trained(StyleGAN2, tmp_path_factory.mktemp("styled") / "run")


def pixels(path):
    return np.array(Image.open(path), int)


def own_sample(model, tmp_path):
    anyrank("sample", model, "--count=1", "--seed=7", "--out", tmp_path / "own")
    (photo,) = (tmp_path / "own").rglob("seed*.png")
    return photo


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stylegan2", "stylenerf"])
def test_a_models_own_sample_is_recovered_and_sample_takes_the_result(
    kind, styled, tmp_path, monkeypatch
):
    # The tiny random network's distance is so rugged that rounding decides where a search ends.
    monkeypatch.setattr(PerceptualDistance, "embed", lambda _, images: images.flatten(1) / 32)
    model = styled if kind == "stylegan2" else trained(StyleNeRF, tmp_path / "run")
    photo, out = own_sample(model, tmp_path), tmp_path / "found"
    anyrank("project", model, photo, TINY, "--steps=1", "--no-video", "--out", tmp_path / "mean")
    anyrank("project", model, photo, TINY, "--steps=150", "--out", out)
    assert np.array_equal(pixels(out / "target.png"), pixels(photo))
    before, after = (
        np.abs(pixels(f / "proj.png") - pixels(photo)).mean() for f in (tmp_path / "mean", out)
    )
    assert after < before / 2
    with av.open(out / "proj.mp4") as film:
        assert (film.streams.video[0].frames, film.streams.video[0].average_rate) == (150, 10)
    flight = ["--orbit", tmp_path / "orbit.gif", "--frames=2"] * (kind == "stylenerf")
    anyrank("sample", model, "--projected", out, "--out", tmp_path / "again", *flight)
    assert list(pictures_in(tmp_path / "again")) == ["proj00.png"]
    assert np.abs(pixels(tmp_path / "again/proj00.png") - pixels(out / "proj.png")).max() <= 1


@pytest.mark.parametrize("seed", range(5))
def test_the_perceptual_distance_falls_along_its_gradient(seed):
    distance = PerceptualDistance(PerceptualSettings(network="random"), "cpu")
    target, images = torch.rand(2, 1, 1, 32, 32, generator=torch.Generator().manual_seed(seed))

    def gap(images):
        return (distance.embed(images) - distance.embed(target)).square().sum()

    (slope,) = torch.autograd.grad(gap(images.requires_grad_()), images)
    assert gap(images - 1e-3 * slope / slope.norm()) < gap(images)
    assert gap(target) == 0


def test_several_photos_get_folders_and_can_be_blended(styled, tmp_path):
    (tmp_path / "photos").mkdir()
    for name in ("a.png", "a.jpg", "b.png"):
        Image.effect_noise((50, 40), 60).save(tmp_path / "photos" / name)
    flags = [TINY, "--steps=2", "--no-video", "--class=bag", "--out", tmp_path / "found"]
    anyrank("project", styled, tmp_path / "photos", *flags)
    assert sorted(path.name for path in (tmp_path / "found").iterdir()) == ["a-0", "a-1", "b"]
    assert "already" in anyrank("project", styled, tmp_path / "photos", *flags, status=2).output
    assert np.load(tmp_path / "found/b/projected_w.npz")["w"].shape == (1, 8, 8)
    more = ["--interpolation", tmp_path / "walk.png", "--mixing", tmp_path / "mix.png"]
    anyrank("sample", styled, "--projected", tmp_path / "found", "--out", tmp_path / "out", *more)
    assert (
        np.abs(
            pixels(tmp_path / "walk.png")[-32:, -32:] - pixels(tmp_path / "found/b/proj.png")
        ).max()
        <= 1
    )


def test_no_photo_takes_the_folder_of_another(styled, tmp_path):
    photos = [tmp_path / name for name in ("a.jpg", "a.png", "a-1.png")]
    for photo in photos:
        Image.effect_noise((32, 32), 60).save(photo)
    anyrank(
        "project", styled, *photos, TINY, "--steps=1", "--no-video", "--out", tmp_path / "found"
    )
    assert sorted(path.name for path in (tmp_path / "found").iterdir()) == ["a-0", "a-1", "a-1-2"]


def test_what_cannot_be_projected_is_refused(styled, tmp_path):
    (tmp_path / "a.png").write_text("no picture")
    out = ["--out", tmp_path / "out"]
    assert "Cannot read" in anyrank("project", styled, tmp_path / "a.png", *out, status=2).output
    biggan = trained(BigGAN, tmp_path / "biggan")
    assert "cannot project" in anyrank("project", biggan, tmp_path / "a.png", *out, status=2).output
    np.savez(path := tmp_path / "w.npz", w=np.zeros((1, 3, 8)))
    assert "[3, 8], but" in anyrank("sample", styled, "--projected", path, *out, status=2).output
    assert "means nothing" in anyrank("sample", biggan, "--projected", path, *out, status=2).output


def test_the_projectors_schedule_and_its_penalty_on_smooth_noise():
    assert [learning_rate(t) for t in (0, 0.025, 0.5, 0.875)] == pytest.approx([0, 0.05, 0.1, 0.05])
    assert correlation_in(torch.ones(32, 32)) == 2 * 3


def test_lpips_weights_scale_each_channel(tmp_path):
    save_file(make_backbone("vgg16").state_dict(), weights := tmp_path / "vgg.safetensors")
    widths = enumerate((64, 128, 256, 512, 512))
    torch.save(
        {f"lin{n}.model.1.weight": torch.full((1, w, 1, 1), 0.25) for n, w in widths},
        tmp_path / "vgg.pth",
    )
    images = torch.rand(1, 1, 32, 32)
    plain, weighted = (
        PerceptualDistance(PerceptualSettings(weights=str(weights), lpips=file), "cpu")
        for file in (None, str(tmp_path / "vgg.pth"))
    )
    assert (plain.name, weighted.name) == ("vgg16", "lpips")
    assert plain.embed(images).square().sum() == pytest.approx(5, rel=1e-3)
    assert weighted.embed(images).square().sum() == pytest.approx(1.25, rel=1e-3)


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({}, "ppl2_wend_random"),
        ({"space": "z", "points": "full", "crop": True}, "ppl_zfull_random"),
    ],
)
def test_path_length_is_named_for_its_network(changes, name, styled):
    scores = "scores={extractor: pixels, size: 2, count: 8, reference_count: 8}"
    flags = [TINY, f"--set=ppl={changes | {'count': 6}}", f"--set={scores}", "--json"]
    assert 0 < json.loads(anyrank("evaluate", styled, *flags).stdout)["scores"][name] < math.inf


def test_the_path_length_of_a_linear_generator_is_its_squared_slope(styled, monkeypatch):
    model = find_model(styled)
    settings = model.settings(StyleGAN2.schema)
    settings = settings.model_copy(
        update={"ppl": PPLSettings(count=5), "perceptual": PerceptualSettings(network="random")}
    )
    sampler = StyleGAN2.stored_sampler(settings, model, torch.device("cpu"), 1.0)
    monkeypatch.setattr(sampler.generator, "styles", lambda z, _: z.double()[:, None])
    monkeypatch.setattr(sampler, "from_styles", lambda ws, noise: 3 * ws[:, 0] + torch.randn(8))
    monkeypatch.setattr(PerceptualDistance, "embed", lambda _, images: images)
    monkeypatch.setattr(torch.Tensor, "lerp", lambda a, b, share: a + (b - a) * share)
    z = np.array([np.random.RandomState(n).randn(8) for n in range(10)])
    found = ppl.perceptual_path_length(settings, sampler, World()).scores["ppl2_wend_random"]
    assert found == pytest.approx(9 * np.square(z[0::2] - z[1::2]).sum(1).mean(), rel=1e-3)
    assert ppl.mean_without_extremes(np.array([*[1.0] * 199, 1e9])) == 1
