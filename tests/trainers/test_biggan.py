import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from common.settings.layers import validate
from tests.support.commands import anyrank
from tests.support.pictures import pictures_in, write_classes
from tests.support.runs import assert_identical, lines_of, tensors_of
from trainers.biggan.discriminator import Discriminator
from trainers.biggan.generator import Generator
from trainers.biggan.layers import Shapes
from trainers.biggan.trainer import BigGAN

# With 1,000 classes, which the original allocates even where it uses one.
PUBLISHED_COUNTS = {
    "imagenet-64": (31_969_540, 20_571_842),
    "imagenet-128": (70_433_988, 87_982_370),
    "imagenet-256": (37_240_580, 44_445_890),
    "imagenet-lt-64": (31_969_540, 20_571_842),
    "imagenet-lt-128": (31_978_628, 39_448_258),
    "imagenet-lt-256": (37_240_580, 44_445_890),
    "coco-128": (18_383_460, 22_383_698),
    "coco-256": (21_384_516, 25_195_154),
}


@pytest.fixture
def smoke(train):
    return lambda *flags, **options: train(
        "--preset", "smoke", "--steps", 2, *flags, trainer=BigGAN, **options
    )


def sample(*arguments, status=0):
    return anyrank("sample", *arguments, status=status).output


def parameter_counts(preset, classes):
    settings = validate(BigGAN.schema, BigGAN.presets().layer(preset))
    shapes = Shapes(settings.data.resolution, 3, classes)
    with torch.device("meta"):
        networks = (
            Generator(settings.generator, shapes),
            Discriminator(settings.discriminator, shapes),
        )
    return tuple(sum(p.numel() for p in network.parameters()) for network in networks)


@pytest.mark.parametrize("preset", PUBLISHED_COUNTS)
def test_published_parameter_counts(preset):
    assert parameter_counts(preset, 1000) == PUBLISHED_COUNTS[preset]


def test_the_bench_presets_parameter_counts():
    assert parameter_counts("bench", 10) == (1_246_211, 1_055_105)


@pytest.mark.parametrize(
    "settings",
    [
        "conditional=false",
        "generator.hierarchical=false generator.shared_embedding=false generator.init=N02",
        "generator.norm=instance generator.spectral_norm=false discriminator.wide=false",
        "generator.norm=group generator.norm_groups=2 discriminator.spectral_iterations=2",
        "generator.norm=none generator.init=xavier",
        "discriminator.attention=16 discriminator.width=8",
        "classes.fake=data classes.real=tempered",
        "d_optimizer.ortho=0.01 discriminator.pooling_blocks=4",
        "precision=bf16",
        "data.resolution=64 generator.multipliers=2,2,2,1,1 discriminator.multipliers=1,1,1,1,2",
    ],
)
def test_every_option_trains_all_weights_and_samples(smoke, run_dir, tmp_path, settings):
    smoke("--batch", 2, "--save-every", 1, *(f"--set={setting}" for setting in settings.split()))
    first, second = tensors_of(run_dir, 1), tensors_of(run_dir, 2)
    weights = [key for key in first if key.startswith(("G.", "D.")) and key.endswith(".weight")]
    assert not [key for key in weights if torch.equal(first[key], second[key])]
    assert lines_of(run_dir)[-1]["skipped_updates"] == 0
    sample(run_dir, "--out", tmp_path / "out", "--count", 2)
    assert all(pixels.std() > 0 for pixels in pictures_in(tmp_path / "out").values())


@pytest.mark.parametrize("preset", ["cifar10", "imagenet-64", "imagenet-128", "imagenet-256"])
def test_every_resolution_runs(preset):
    narrow = {"generator.width": 4, "discriminator.width": 8}
    settings = validate(BigGAN.schema, BigGAN.presets().layer(preset) | narrow)
    shapes, labels = Shapes(settings.data.resolution, 3, 2), torch.tensor([0, 1])
    generator = Generator(settings.generator, shapes)
    images = generator(torch.randn(2, generator.latent), labels)
    assert images.shape == (2, 3, shapes.resolution, shapes.resolution)
    assert Discriminator(settings.discriminator, shapes)(images, labels).shape == (2, 1)


def test_previews_change_nothing(smoke, run_dir, tmp_path):
    smoke("--set", "preview_every=1")
    smoke(run_dir=tmp_path / "quiet")
    assert [p.shape for p in pictures_in(run_dir / "samples").values()] == [(320, 320)] * 2
    assert_identical(run_dir, tmp_path / "quiet")


def test_fine_tuning_takes_what_fits_and_lists_the_rest(smoke, run_dir, tmp_path):
    three, five = (
        write_classes(tmp_path / "three", "abc"),
        write_classes(tmp_path / "five", "abcde"),
    )
    smoke("--data", three, run_dir=tmp_path / "source")
    still = ["--set", "g_optimizer.lr=1e-30", "--steps", 1]
    output = smoke("--data", five, "--init-from", tmp_path / "source", "--seed", 1, *still)
    assert "G.shared.weight ([3, 8] -> [5, 8])" in output
    assert "D.embed.weight" in output
    tuned = tensors_of(run_dir, 1)
    assert torch.equal(tuned["G.linear.weight"], tensors_of(tmp_path / "source")["G.linear.weight"])
    assert tuned["G_optimizer.G.linear.weight/step"] == 1
    shutil.rmtree(tmp_path / "source")
    assert "resuming from step 1" in smoke("--init-from", tmp_path / "source")


def test_resuming_needs_the_same_data_but_not_the_same_path(smoke, tmp_path):
    smoke("--data", write_classes(tmp_path / "old", "ab"), "--steps", 1)
    other = write_classes(tmp_path / "other", "ab", seed=1)
    assert "not the data that the run was trained on" in smoke("--data", other, status=2)
    assert "resuming from step 1" in smoke("--data", (tmp_path / "old").rename(tmp_path / "new"))


def test_samples_are_filed_by_class_and_follow_the_seed(smoke, run_dir, tmp_path):
    smoke()
    for name, flags in {
        "a": [],
        "again": [],
        "seed": ["--seed", 1],
        "mean": ["--truncation", 0],
    }.items():
        sample(run_dir, "--out", tmp_path / name, "--count", 20, *flags)
    a, again, seed, mean = (
        list(pictures_in(tmp_path / n).values()) for n in ("a", "again", "seed", "mean")
    )
    assert len(list((tmp_path / "a/3-dress").iterdir())) == 2
    assert np.array_equal(a, again)
    assert not np.array_equal(a, seed)
    assert not np.array_equal(a[0], a[1])
    assert np.array_equal(mean[0], mean[1])
    sample(
        run_dir,
        "--out",
        tmp_path / "bags",
        "--class",
        "bag",
        "--count",
        4,
        "--grid",
        tmp_path / "g.png",
    )
    assert [path.name for path in (tmp_path / "bags").iterdir()] == ["8-bag"]
    assert Image.open(tmp_path / "g.png").size == (64, 64)
    assert "Did you mean dress?" in sample(run_dir, "--class", "dres", status=2)
    assert "Saved steps: 2" in sample(run_dir, "--checkpoint", 1, status=2)
    assert "does not exist" in sample(tmp_path / "nothing", status=2)


def test_sampling_spares_ones_pictures_and_tells_numbered_classes_apart(smoke, run_dir, tmp_path):
    smoke("--data", data := write_classes(tmp_path / "data", "123"))
    assert "would change your pictures" in sample(run_dir, "--out", data / "new", status=2)
    flags = [run_dir, "--out", tmp_path / "out", "--count", 1, "--class"]
    assert "no class '0'" in sample(*flags, 0, status=2)
    assert "Warning" not in sample(*flags, 1)
    assert "holds samples already" in sample(*flags, 1)
    assert list(pictures_in(tmp_path / "out")) == ["0-1/seed0-000000.png"]


def test_tensorboard_gets_metrics_and_previews(smoke, run_dir):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    smoke("--set", "tensorboard=true")
    events = EventAccumulator(str(run_dir / "tensorboard")).Reload()
    expected = [line["G/loss"] for line in lines_of(run_dir)]
    assert [event.value for event in events.Scalars("G/loss")] == pytest.approx(expected)
    assert len(events.Images("preview")) == 1


def test_interpolations_run_from_one_sample_to_the_next(smoke, run_dir, tmp_path):
    smoke()
    flags = [run_dir, "--out", tmp_path / "out", "--count", 3, "--frames", 4, "--interpolation"]
    sample(*flags, tmp_path / "sheet.png")
    samples = list(pictures_in(tmp_path / "out").values())
    cells = np.array(Image.open(tmp_path / "sheet.png"), int).reshape(2, 32, 4, 32).swapaxes(1, 2)
    assert np.abs(cells[:, 0] - samples[:2]).max() <= 1
    assert np.abs(cells[:, 3] - samples[1:]).max() <= 1
    assert not np.array_equal(cells[0, 1], cells[0, 2])
    for name in ("film.gif", "film.webp"):
        sample(*flags, tmp_path / name)
        assert Image.open(tmp_path / name).n_frames == 12
    assert "End it in" in sample(*flags, tmp_path / "film.avi", status=2)
    assert "Only icgan" in sample(run_dir, "--like", tmp_path / "sheet.png", status=2)
