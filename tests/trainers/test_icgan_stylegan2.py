"""IC-GAN on StyleGAN2: the original's numbers, sizes, configs and snapshots."""

import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from anyrank import find_model, load_generator
from common.settings import layers
from tests.support.commands import anyrank
from tests.support.pictures import pictures_in, write_classes
from tests.support.snapshots import EasyDict, Persistent, write_snapshot
from tests.support.vectors import Vector
from trainers.biggan.trainer import BigGAN
from trainers.icgan.trainer import ICGAN
from trainers.icgan_stylegan2.trainer import ICGANStyleGAN2
from trainers.stylegan2.discriminator import Discriminator
from trainers.stylegan2.generator import Generator
from trainers.stylegan2.network_settings import DiscriminatorSettings, GeneratorSettings, Shapes
from trainers.stylegan2.trainer import StyleGAN2

VECTOR = Vector("icgan_stylegan2/icgan_instance32")
WIDTHS = {"channel_base": 256, "channel_max": 16}
Z, REAL, OF_FAKES, OF_REALS = (VECTOR[f"in.{k}"].float() for k in ("z", "real", "h_fake", "h_real"))
COCO = {"exp_name": "coco", "gpus": 2, "aug": "noaug", "lrate": 0.003, "gamma": 0.5, "kimg": 100000}
COCO |= {"mirror": True, "resolution": 256, "instance_cond": True, "k_nn": 5, "slurm": True}
COCO |= {
    "feature_extractor": "selfsupervised",
    "feature_augmentation": True,
    "es_patience": 3738850,
}


def preset(name):
    return layers.validate(ICGANStyleGAN2.schema, ICGANStyleGAN2.presets().layer(name))


def test_the_networks_give_the_originals_numbers():
    shapes = Shapes(32, 3, features=40)
    G = VECTOR.load(
        "G.",
        Generator(GeneratorSettings(**WIDTHS, latent=16, w_width=24, mapping_layers=2), shapes),
    )
    D = VECTOR.load("D.", Discriminator(DiscriminatorSettings(**WIDTHS, group=2), shapes))
    VECTOR.expect("out.ws", G.styles(Z, OF_FAKES))
    VECTOR.expect("out.img", images := G(Z, features=OF_FAKES, noise="const"))
    VECTOR.expect("out.img_truncated", G(Z, OF_FAKES, 0.6, noise="const")[:2])
    VECTOR.expect("out.cmap_real", D.mapping(None, OF_REALS))
    reals = REAL.clone().requires_grad_()
    VECTOR.expect("out.logits_fake", fake := D(images, OF_FAKES))
    VECTOR.expect("out.logits_real", real := D(reals, OF_REALS))
    VECTOR.expect_gradients("out.grad.loss_G.G.", F.softplus(-fake).mean(), G)
    VECTOR.expect_gradients("out.grad.loss_D.D.", (F.softplus(fake) + F.softplus(-real)).mean(), D)
    (slopes,) = torch.autograd.grad(real.sum(), reals, create_graph=True)
    VECTOR.expect("out.r1_penalty", penalty := slopes.square().sum((1, 2, 3)))
    VECTOR.expect_gradients("out.grad.r1.D.", penalty.mean(), D)


@pytest.mark.parametrize(
    ("name", "counts"),
    [("coco-128", [24_260_509, 27_294_848]), ("coco-256", [24_502_754, 27_413_568])],
)
def test_the_published_parameter_counts(name, counts):
    settings, trainer = preset(name), ICGANStyleGAN2
    shapes = trainer.shapes_of(settings, {"channels": 3, "feature_size": 2048})
    with torch.device("meta"):
        networks = (
            trainer.make_generator(settings, shapes),
            trainer.make_discriminator(settings, shapes),
        )
    assert [sum(p.numel() for p in network.parameters()) for network in networks] == counts


def test_the_originals_config_is_the_preset():
    values, notices = ICGANStyleGAN2.translate_config(COCO)
    theirs, ours = layers.parse(ICGANStyleGAN2.schema, values, "it"), preset("coco-256")
    differing = {k for k, v in layers.as_layer(theirs).items() if layers.as_layer(ours)[k] != v}
    assert differing <= {"data.channels", "save_every", "preview_every", "log_every"}
    assert any("slurm has no meaning" in notice for notice in notices)
    baseline, _ = StyleGAN2.translate_config(COCO | {"instance_cond": False, "resolution": 128})
    assert layers.parse(StyleGAN2.schema, baseline, "it").batch == 64


@pytest.mark.parametrize("trainer", [BigGAN, ICGAN, StyleGAN2])
def test_other_trainers_say_whose_config_it_is(trainer, train, tmp_path):
    (tmp_path / "theirs.json").write_text(json.dumps(COCO))
    output = train("--config", tmp_path / "theirs.json", trainer=trainer, status=2)
    assert "Use trainers.icgan_stylegan2" in output


def test_a_biggans_config_is_refused(train, tmp_path):
    (tmp_path / "theirs.json").write_text('{"G_ch": 64, "instance_cond": true}')
    assert "G_ch" in train("--config", tmp_path / "theirs.json", trainer=ICGANStyleGAN2, status=2)


def test_its_folder_is_imported_and_follows_features(run_dir, tmp_path):
    shapes = {"c_dim": 0, "h_dim": 40, "img_resolution": 32, "img_channels": 3}
    widths = WIDTHS | {"conv_clamp": 256}
    of_g = {"z_dim": 16, "w_dim": 24, "synthesis_kwargs": EasyDict(widths)}
    networks = {"G_ema": Persistent(VECTOR.under("G."), shapes | of_g)}
    networks["D"] = Persistent(VECTOR.under("D."), shapes | widths)
    write_snapshot(tmp_path / "coco/last_net.pkl", networks)
    np.save(tmp_path / "coco/last_netlast_itr.npy", [3, 6400])
    assert (
        "step 100 as a icgan_stylegan2"
        in anyrank("import", tmp_path / "coco", "--out", run_dir).output
    )
    VECTOR.expect("out.img", load_generator(run_dir)(Z, features=OF_FAKES))
    np.save(tmp_path / "like.npy", OF_FAKES[:2])
    anyrank(
        "sample", run_dir, "--like", tmp_path / "like.npy", "--count=2", "--out", tmp_path / "out"
    )
    assert len(pictures_in(tmp_path / "out")) == 2


def test_a_run_samples_like_a_photo_and_keeps_its_instances_in_an_export(train, run_dir, tmp_path):
    photos = write_classes(tmp_path / "photos", "abc")
    train(
        "--preset=smoke",
        "--steps=1",
        "--set=discriminator.label_layers=0",
        "--data",
        photos,
        trainer=ICGANStyleGAN2,
    )
    anyrank("export", run_dir, "--out", tmp_path / "model")
    assert set(find_model(tmp_path / "model").parts) == {"generator", "instances"}
    for name in ("a", "b"):
        flags = [
            "--like",
            photos / name / "0.png",
            "--class=a",
            "--count=1",
            "--out",
            tmp_path / name,
        ]
        anyrank("sample", tmp_path / "model", *flags)
    (first,), (second,) = (pictures_in(tmp_path / name).values() for name in "ab")
    assert (first != second).any()
