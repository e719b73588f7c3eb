"""How StyleGAN2-ADA trains and samples."""

import json
import logging
import math

import numpy as np
import pytest
import torch
from PIL import Image

from common.distributed.world import World
from common.errors import Refusal
from common.settings import layers
from common.state.state import State
from common.training.fine_tuning import take_from, weights_to_start_from
from tests.support.commands import anyrank
from tests.support.pictures import load, pictures_in
from tests.support.runs import lines_of, tensors_of
from trainers.stylegan2.ada import geometry
from trainers.stylegan2.ada.draws import draw, steps_of
from trainers.stylegan2.ada.pipeline import augment
from trainers.stylegan2.ada.strength import Strength
from trainers.stylegan2.settings import StrengthSettings
from trainers.stylegan2.trainer import StyleGAN2

CPU = torch.device("cpu")


@pytest.fixture
def smoke(train):
    def smoke(steps, *assignments, flags=(), **options):
        sets = [f"--set={assignment}" for assignment in assignments]
        return train(
            "--preset=smoke", "--steps", steps, *sets, *flags, trainer=StyleGAN2, **options
        )

    return smoke


def settings_of(preset, **changes):
    changes = layers.flatten(StyleGAN2.schema, changes, "the test")
    return layers.validate(StyleGAN2.schema, StyleGAN2.presets().layer(preset) | changes)


def test_lazy_phases_keep_their_intervals_with_nothing_to_compile(smoke, run_dir, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "0.1 kimg" in smoke(8)
    lines = lines_of(run_dir)
    assert [line["step"] for line in lines if "path_length/loss" in line] == [1, 5]
    assert [line["step"] for line in lines if "R1/loss" in line] == [1, 7]
    state = tensors_of(run_dir)
    assert state["G_optimizer.G.synthesis.b4.const/step"] == 8 + 2
    assert state["path_length.mean"] > 0
    assert state["G.mapping.w_avg"].any()
    assert torch.equal(state["G_ema.mapping.w_avg"], state["G.mapping.w_avg"])


def test_adam_makes_up_for_the_lazy_phases():
    trainer = StyleGAN2(settings_of("smoke", r1={"interval": 16}), load(None), CPU)
    for optimizer, share in ((trainer.G_optimizer, 4 / 5), (trainer.D_optimizer, 16 / 17)):
        assert optimizer.defaults["lr"] == pytest.approx(0.002 * share)
        assert optimizer.defaults["betas"] == pytest.approx((0, 0.99**share))


@pytest.mark.parametrize(("ramp", "half_life"), [(0, 20), (0.5, 4)])
def test_the_average_has_its_half_life_and_ramp(smoke, run_dir, ramp, half_life):
    smoke(2, f"ema.ramp={ramp}", "save_every=1")
    before, after, key = tensors_of(run_dir, 1), tensors_of(run_dir, 2), "synthesis.b4.const"
    expected = after[f"G.{key}"].lerp(before[f"G_ema.{key}"], 0.5 ** (8 / half_life))
    assert torch.allclose(after[f"G_ema.{key}"], expected, atol=1e-6)
    assert not torch.allclose(after[f"G_ema.{key}"], after[f"G.{key}"], atol=1e-5)


def test_freeze_d_counts_layers_from_the_input(smoke, run_dir):
    smoke(2, "discriminator.freeze=5", "save_every=1")
    before, after = tensors_of(run_dir, 1), tensors_of(run_dir, 2)
    weights = [key for key in after if key.startswith("D.") and key.endswith(".weight")]
    frozen = {key[2:-7] for key in weights if torch.equal(before[key], after[key])}
    assert frozen == {"b32.fromrgb", "b32.conv0", "b32.conv1", "b32.skip", "b16.conv0"}


def test_style_mixing_cuts_once_and_as_often_as_asked():
    trainer = StyleGAN2(settings_of("smoke"), load(None), CPU)
    torch.manual_seed(0)
    cuts = []
    for _ in range(400):
        ws = trainer.styles(*trainer.draw(2))
        changes = (ws[:, 1:] != ws[:, :-1]).any(2)
        assert torch.equal(*changes)
        assert changes[0].sum() <= 1
        cuts += (changes[0].nonzero().flatten() + 1).tolist()
    assert set(cuts) == set(range(1, 8))
    assert len(cuts) / 400 == pytest.approx(0.9, abs=0.05)


def test_each_augmentation_fires_with_its_probability():
    draws = draw(steps_of("bgcfnc"), 0.3, 20_000, np.random.default_rng(0))
    fired = {name: values.any(1) for name, values in draws.items()}
    fired["rotate"] |= fired.pop("rotate_again")
    # These may also draw the identity.
    chances = dict.fromkeys(fired, 0.3) | {"xflip": 0.15, "lumaflip": 0.15, "rotate90": 0.225}
    assert {name: rows.mean() for name, rows in fired.items()} == pytest.approx(chances, abs=0.015)


def test_the_controller_follows_the_signs_since_its_last_update():
    strength, history = Strength(StrengthSettings(), CPU), []
    for batches in ([[1, 1], [1, 1]], [[1, 1, 1, 1], [1, 1, 1, -1]], [[1, -1]], [[-1]], [[-1]]):
        for signs in batches:
            strength.count(torch.tensor(signs).float())
        strength.update(0.125, 0)
        history.append(float(strength))
    assert history == [0.125, 0.25, 0.125, 0, 0]


def test_the_strength_is_capped_with_one_warning(caplog):
    strength = Strength(StrengthSettings(limit=0.8), CPU)
    with caplog.at_level(logging.WARNING, "anyrank"):
        for _ in range(200):
            strength.count(torch.ones(4))
            strength.update(0.1, 0)
    assert float(strength) == strength.p == 0.8
    assert caplog.text.count("may leak into the samples") == 1
    with pytest.raises(Refusal, match=r"strength\.limit"):
        settings_of("smoke", strength={"limit": 1.5})


@pytest.mark.parametrize(
    ("strength", "expected"),
    [
        ("{control: fixed}", [0.4] * 6),
        ("{control: linear, ramp: 0 kimg}", [0, 0, 0.2, 0.2, 0.4, 0.4]),
        ("{control: linear, ramp: 2}", [0, 0, 0.6, 0.6, 0.6, 0.6]),
        ("{target: 1}", [0.4, 0.4, 0.32, 0.32, 0.24, 0.24]),
    ],
)
def test_ways_to_control_the_strength(smoke, run_dir, strength, expected):
    smoke(6, f"strength={strength}", "micro_batch=8")
    assert [line["p"] for line in lines_of(run_dir)] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("side", "expected"),
    [
        (32, (64, 8, 16384, 0.0025, 0.0032, 20)),
        (256, (64, 8, 16384, 0.0025, 0.2048, 20)),
        (1024, (32, 4, 32768, 0.002, 6.5536, 10)),
    ],
)
def test_auto_follows_the_resolution(side, expected):
    s = settings_of("auto", data={"resolution": side})
    found = s.batch, s.micro_batch, s.generator.channel_base, s.d_optimizer.lr, s.r1.gamma
    assert (*found, s.ema.kimg) == pytest.approx(expected)
    assert settings_of("auto", data={"resolution": side}, batch=12).batch == 12


def test_auto_does_not_depend_on_the_number_of_processes(train, monkeypatch):
    def config():
        return json.loads(train("--preset=auto", "--dry-run", trainer=StyleGAN2))["config"]

    alone = config()
    launcher = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": 16, "MASTER_ADDR": "127.0.0.1"}
    for name, value in {**launcher, "MASTER_PORT": 29500}.items():
        monkeypatch.setenv(name, str(value))
    assert config() == alone


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("data.resolution=48", "power of two"),
        ("data.resolution=256", "generator.channel_base must be at least 256"),
        ("discriminator.group=3 micro_batch=4", "does not divide"),
        ("augment=bgcf data.resolution=16", "needs 32 px"),
        ("discriminator.freeze=11", "Only 10 layers"),
        ("subset=5001", "has only 5,000"),
    ],
)
def test_what_cannot_work_is_refused(smoke, assignment, message):
    assert message in smoke(1, *assignment.split(), status=2)


@pytest.mark.parametrize(
    "assignments",
    ["precision=bf16", "augment=bgcfnc data.channels=3", "augment=diffaugment data.resolution=8"],
)
def test_other_configurations_train(smoke, run_dir, assignments):
    smoke(1, "conditional=false", *assignments.split())
    (line,) = lines_of(run_dir)
    assert line["skipped_updates"] == 0
    assert all(math.isfinite(line[key]) for key in ("G/loss", "R1/loss", "path_length/loss"))


def test_a_subset_is_the_originals_and_counts_as_the_epoch(smoke, run_dir):
    whole, order = load(None), np.arange(5000)
    np.random.RandomState(3).shuffle(order)
    kept, subset = np.sort(order[:20]), whole.subset(20, 3)
    batch = subset.read(np.arange(20), np.random.default_rng(0))
    assert np.array_equal(batch.pixels, whole.take(kept))
    assert np.array_equal(batch.labels, whole.labels[kept])
    scores = "scores={every: 3, extractor: pixels, count: 20, reference_count: 50}"
    assert "training on 24 of them" in smoke("1 epoch", "subset=24", scores)
    afterwards = json.loads(anyrank("evaluate", run_dir, "--json").stdout)
    assert lines_of(run_dir, "scores.jsonl")[0]["scores"] == afterwards["scores"]


def test_truncation_mixing_and_interpolation(smoke, run_dir, tmp_path):
    smoke(2, "conditional=false")

    def sample(name, *flags, status=0):
        result = anyrank("sample", run_dir, "--out", tmp_path / name, *flags, status=status)
        return result.output if status else list(pictures_in(tmp_path / name).values())

    def cells(file, columns):
        sheet = np.array(Image.open(tmp_path / file), int)
        return sheet.reshape(-1, 32, columns, 32).swapaxes(1, 2)

    assert np.array_equal(*sample("flat", "--count=2", "--truncation=0"))
    walk = ["--interpolation", tmp_path / "walk.png", "--frames=3"]
    plain = sample("plain", "--count=10", "--mixing", tmp_path / "coarse.png", *walk)
    sample("all", "--count=1", "--mixing", tmp_path / "all.png", "--mixing-rows=0-6,7")
    coarse, swapped, steps = cells("coarse.png", 6), cells("all.png", 6), cells("walk.png", 3)
    for ours, theirs in [
        (coarse[2, 0], 1),
        (coarse[0, 3], 7),
        (swapped[2, 3], 7),
        (steps[0, 2], 1),
    ]:
        assert np.abs(ours - plain[theirs]).max() <= 1
    for blend, parents in [(coarse[2, 3], (1, 7)), (steps[0, 1], (0, 1))]:
        assert all(np.abs(blend - plain[parent]).max() > 4 for parent in parents)
    mixing = ["--mixing", tmp_path / "bad.png", "--mixing-rows"]
    assert "rows from 0 to 7" in sample("bad", *mixing, "8", status=2)
    assert "rising ranges" in sample("bad", *mixing, "3-1", status=2)

    noisy = [sample(name, "--count=2", "--set=sampling.noise=random") for name in "ab"]
    assert np.array_equal(*noisy)


def test_fine_tuning_takes_weights_but_not_what_follows_from_the_data(smoke, run_dir):
    smoke(1)
    trainer = StyleGAN2(settings_of("smoke"), load(None), CPU)
    take_from(
        State(trainer, trainer.state()),
        *weights_to_start_from(StyleGAN2.original_weights, run_dir, World()),
    )
    assert torch.equal(trainer.D.b4.out.weight, tensors_of(run_dir)["D.b4.out.weight"])
    assert trainer.path_length.mean == 0


def test_large_pictures_are_augmented_under_autocast_too():
    images = torch.randn(1, 3, 132, 132, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        augmented = augment(images, "geom", 1.0)
    assert torch.autograd.grad(augmented.float().sum(), images)[0].abs().sum() > 0


@pytest.mark.parametrize("size", [(256, 256), (160, 512)])
def test_large_pictures_get_few_shapes_that_cover_what_is_read(size, monkeypatch):
    chance = np.random.default_rng(0)
    transforms = [
        geometry._rotation(chance.normal(0, spread, 2))
        @ geometry._shift(*chance.normal(0, 80 * spread, (2, 2)))
        for spread in chance.uniform(0, 1, 300)
    ]
    wide = np.array([geometry._margins(t, *size) for t in transforms])
    monkeypatch.setattr(geometry, "LONGEST_FOR_MATRIX", 512)
    exact = np.array([geometry._margins(t, *size) for t in transforms])
    assert (exact <= wide).all()
    assert (wide < np.tile(size[::-1], 2)).all()
    assert len(np.unique(wide[:, :2] + wide[:, 2:], axis=0)) <= 8
