"""BigGAN-deep: the original's numbers, sizes and checkpoints."""

import pytest
import torch

from anyrank import load_generator
from common.settings import layers
from tests.support.commands import anyrank
from tests.support.steps import Stepper
from tests.support.vectors import Vector
from trainers.biggan.discriminator import Discriminator
from trainers.biggan.generator import Generator
from trainers.biggan.layers import Shapes
from trainers.biggan.trainer import BigGAN

VECTOR = Vector("biggan_deep/deep64_attn", 2e-4)
Z, REAL, OF_FAKES, OF_REALS = (
    VECTOR["in.z"].float(),
    VECTOR["in.x"].float(),
    VECTOR["in.y_fake"],
    VECTOR["in.y_real"],
)
CONFIG = {"model": "BigGANdeep", "resolution": 64, "G_ch": 4, "D_ch": 4, "G_depth": 2, "D_depth": 2}
CONFIG |= {"G_attn": "32", "D_attn": "16", "dim_z": 12, "shared_dim": 8, "G_shared": True}
CONFIG |= {"hier": True, "class_cond": True, "batch_size": 4}


def translated(config):
    return layers.parse(BigGAN.schema, BigGAN.translate_config(config)[0], "it")


@pytest.fixture
def networks():
    settings, shapes = translated(CONFIG), Shapes(64, 3, 7)
    G = VECTOR.load("G.", Generator(settings.generator, shapes))
    D = VECTOR.load("D.", Discriminator(settings.discriminator, shapes))
    return G, D, Stepper(settings, {"G": G, "D": D})


def test_both_modes_and_the_buffers_afterwards(networks):
    def forward(micro):
        VECTOR.expect("out.train.G", G.train()(Z, OF_FAKES))
        VECTOR.expect("out.train.D_real", D.train()(REAL, OF_REALS))

    G, D, stepper = networks
    VECTOR.expect("out.eval.G", G.eval()(Z, OF_FAKES))
    VECTOR.expect("out.eval.D_real", D.eval()(REAL, OF_REALS))
    stepper.step().gather("forward", forward)
    VECTOR.expect_all("out.train.after.G.", G.state_dict())
    VECTOR.expect_all("out.train.after.D.", D.state_dict())


@pytest.mark.parametrize("name", ["G", "D"])
def test_gradients(name, networks):
    def loss(micro):
        fake, real = D(G(Z, OF_FAKES), OF_FAKES), D(REAL, OF_REALS)
        return -fake.mean() if name == "G" else (1 + fake).relu().mean() + (1 - real).relu().mean()

    G, D, stepper = networks
    gradients = stepper.gradients(loss, G if name == "G" else D)
    VECTOR.expect_all(f"out.{name.lower()}loss.grad.{name}.", gradients, 5e-3)


@pytest.mark.parametrize(
    ("side", "counts"),
    [
        (32, [7_561_987, 3_088_129]),
        (64, [49_501_955, 20_869_633]),
        (128, [50_244_484, 34_590_210]),
        (256, [55_736_708, 38_247_426]),
    ],
)
def test_the_published_parameter_counts(side, counts):
    changes = {f"{net}.attention": [64] * (side > 64) for net in ("generator", "discriminator")}
    layer = BigGAN.presets().layer("deep-imagenet-128") | changes | {"data.resolution": side}
    settings, shapes = layers.validate(BigGAN.schema, layer), Shapes(side, 3, 1000)
    with torch.device("meta"):
        networks = (
            Generator(settings.generator, shapes),
            Discriminator(settings.discriminator, shapes),
        )
    assert [sum(p.numel() for p in network.parameters()) for network in networks] == counts


def test_its_checkpoint_is_imported(tmp_path, run_dir):
    for name in "GD":
        torch.save(VECTOR.under(f"{name}."), tmp_path / f"{name}.pth")
    torch.save({"itr": 3, "config": CONFIG}, tmp_path / "state_dict.pth")
    anyrank("import", tmp_path / "G.pth", "--out", run_dir)
    VECTOR.expect("out.eval.G", load_generator(run_dir)(Z, OF_FAKES))


@pytest.mark.parametrize("stored", [{"batch_size": 16}, {"batch_size": 64, "G_batch_size": 16}])
def test_ic_gans_stored_batch_size_has_been_multiplied_already(stored):
    layout = {"num_D_accumulations": 4, "num_D_steps": 1, "n_nodes": 4, "n_gpus_per_node": 8}
    settings = translated(CONFIG | layout | stored)
    assert (settings.batch, settings.micro_batch) == (2048, 16)
