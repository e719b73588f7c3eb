"""ProjectedGAN and its diffusion variant: the original's numbers, sizes and snapshots."""

import pickle
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from anyrank import find_model, load_generator
from common.errors import Refusal
from common.nn.backbones import load_backbone, make_backbone
from common.settings import layers
from tests.support import snapshots
from tests.support.commands import anyrank
from tests.support.pictures import write_classes
from tests.support.runs import lines_of, tensors_of
from tests.support.vectors import Vector
from trainers.diffusion_gan.chain import scales
from trainers.diffusion_projected_gan.chain import FeatureChain
from trainers.diffusion_projected_gan.trainer import DiffusionProjectedGAN
from trainers.projected_gan.discriminator import Discriminator, Mixing
from trainers.projected_gan.generator import Generator
from trainers.projected_gan.importing import _STAGES
from trainers.projected_gan.settings import DiscriminatorSettings, GeneratorSettings
from trainers.projected_gan.trainer import ProjectedGAN
from trainers.stylegan2.network_settings import Shapes

VECTOR = Vector("projected/fastgan64")
CHAIN = DiffusionProjectedGAN.schema().chain


def given(name, count):
    return [VECTOR[f"in.{name}.{n}"].float() for n in range(count)]


def loaded(network, prefix):
    weights = VECTOR.under(prefix)
    network.load_state_dict({key: weights[key] for key in network.state_dict()})
    return network


def settings_of(preset, trainer=ProjectedGAN, **changes):
    return layers.validate(trainer.schema, trainer.presets().layer(preset) | changes)


def count(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_the_generator_gives_the_originals_numbers(mode):
    G = loaded(Generator(GeneratorSettings(latent=16, width=4), Shapes(64, 3)), "G.")
    planes = iter(given("noise", 8))
    images = G.train(mode == "train")(VECTOR["in.z"].float(), None, lambda _: next(planes))
    VECTOR.expect(f"out.{mode}.G", images)
    if mode == "train":
        VECTOR.expect_all("out.train.after.G.", G.state_dict())
        VECTOR.expect_gradients("out.train.grad.G.", images.square().mean(), G)


def test_the_mixing_the_diffusion_and_the_discriminators_give_the_originals_numbers():
    mixing = loaded(Mixing([3, 5, 6, 7], 4), "D.feature_network.scratch.")
    D = Discriminator(DiscriminatorSettings(widths=[8] * 4), mixing.widths, 0, 224)
    maps = [x.requires_grad_() for x in given("feat", 4)]
    for n, mixed in enumerate(mixing(maps)):
        VECTOR.expect(f"out.mixed.{n}", mixed[:1])
    VECTOR.expect("out.eval.D", loaded(D, "D.discriminator.").eval()(mixing(maps)))
    chain = FeatureChain(CHAIN, 0.4)
    VECTOR.expect("out.sqrt_alpha_bar", scales(CHAIN, int(chain.length))[0])
    steps = [VECTOR[f"in.t.{n}"] for n in range(4)]
    logits = D.train()(mixing(list(map(chain.diffuse, maps, steps, given("eps", 4)))))
    VECTOR.expect("out.train.D", logits)
    VECTOR.expect_all("out.train.after.D.discriminator.", D.state_dict())
    VECTOR.expect("out.loss_real", real := (1 - logits).relu().mean())
    VECTOR.expect_gradients("out.grad.loss_real.D.discriminator.", real, D)
    slopes = torch.autograd.grad(-logits.mean(), maps)
    VECTOR.expect_all("out.grad.loss_G.feat.", {str(n): s for n, s in enumerate(slopes)}, 1e-3)


@pytest.mark.parametrize(("p", "drawn"), [(0, 0), (0.4, 26), (1, 48)])
def test_the_pool_grows_with_p_and_each_channel_has_its_own_timestep(p, drawn):
    chain = FeatureChain(CHAIN, p)
    assert chain.pool.count_nonzero() == drawn
    untouched = (chain.disturbed(torch.ones(1, 4000, 1, 1)) == 1).float().mean()
    assert untouched == pytest.approx(1 - drawn / 64, abs=0.04)


@pytest.mark.parametrize(
    ("changes", "plain", "labelled"),
    [
        ({}, (105_684_175, 10_331_328), (110_527_689, 12_940_736)),
        (
            {"generator.lite": True, "discriminator.separable": True},
            (79_354_307, 696_512),
            (81_904_067, 3_305_920),
        ),
        # The original also holds blocks for 64 to 256 px, which it never uses.
        ({"data.resolution": 32}, (105_689_359 - 14_564_870, 10_331_328), None),
    ],
)
def test_the_published_parameter_counts(changes, plain, labelled):
    for conditional, expected in [(False, plain), (True, labelled)][: 1 + bool(labelled)]:
        settings = settings_of("fastgan", conditional=conditional, **changes)
        with torch.device("meta"):
            G, D, projector = ProjectedGAN.networks(settings, {"channels": 3, "class_count": 1000})
        assert (count(G), count(D)) == expected
        assert (count(projector.pretrained), count(projector.scratch)) == (2_958_848, 376_768)


def test_resnet_50_gives_the_maps_of_transformers_own(tmp_path):
    theirs = transformers.ResNetModel(transformers.ResNetConfig()).eval()
    save_file(theirs.state_dict(), path := tmp_path / "model.safetensors")
    load_backbone(ours := make_backbone("resnet50"), path, "weights")
    images = torch.rand(1, 3, 64, 64)
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = theirs((images - mean) / deviation, output_hidden_states=True).hidden_states
    for a, b in zip(ours.train()(2 * images - 1)[1:], expected[1:], strict=True):
        assert (a - b).abs().max() <= 1e-4 * b.abs().max()
    with pytest.raises(Refusal, match="does not hold this network's weights"):
        load_backbone(make_backbone("resnet18"), path, "weights")


def test_the_features_come_from_their_file_once_and_never_change(train, run_dir, tmp_path):
    weights = make_backbone("random").state_dict()
    save_file(weights, path := tmp_path / "features.safetensors")
    train("--preset=smoke", "--steps=1", f"--set=features.weights={path}", trainer=ProjectedGAN)
    path.unlink()
    train("--steps=2", trainer=ProjectedGAN)
    stored = find_model(run_dir).read("projector")
    assert all(stored[f"pretrained.{key}"].equal(tensor) for key, tensor in weights.items())


def test_without_strength_the_chain_changes_nothing(train, tmp_path):
    flags = ["--preset=smoke", "--steps=1", "--set=augment=[]", "--set=generator.lite=true"]
    train(*flags, trainer=ProjectedGAN, run_dir=tmp_path / "plain")
    flags += ["--set=strength={control: fixed, p: 0}"]
    train(*flags, trainer=DiffusionProjectedGAN, run_dir=tmp_path / "diffused")
    plain, diffused = (lines_of(tmp_path / name)[0] for name in ("plain", "diffused"))
    assert (plain["G/loss"], plain["D/real"]) == (diffused["G/loss"], diffused["D/real"])


Theirs = snapshots._named(type("", (nn.Module,), {}), "pg_modules.blocks.Anything")


def as_modules(weights, **attributes):
    """Ordinary pickled modules, as the original's are."""
    module = Theirs()
    vars(module).update(attributes)
    for name in {key.partition(".")[0] for key in weights}:
        if name in weights:
            module._buffers[name] = weights[name]
        else:
            module._modules[name] = as_modules(snapshots.under(f"{name}.", weights))
    return module


@pytest.mark.parametrize("trainer", [ProjectedGAN, DiffusionProjectedGAN])
def test_a_snapshot_is_imported_whole_and_trains_on(trainer, train, run_dir, tmp_path):
    settings = settings_of(
        "smoke", **{"features.network": "efficientnet_lite0", "features.size": 224}
    )
    G, D, projector = ProjectedGAN.networks(settings, {"channels": 3, "class_count": 1000})
    of_d = {f"discriminator.{key}": t for key, t in D.state_dict().items()}
    for key, tensor in projector.state_dict().items():
        for theirs, ours in _STAGES.items():
            key = key.replace(f"pretrained.{ours}.", f"pretrained.{theirs}.")
        of_d[f"feature_network.{key}"] = tensor
    of_g = G.state_dict() | {"synthesis.feat_64.conv1.weight_orig": torch.ones(1)}
    contents = {"G_ema": as_modules(of_g, img_resolution=32, c_dim=10), "D": as_modules(of_d)}
    if trainer is DiffusionProjectedGAN:
        features = contents["D"].feature_network
        features._modules["diffusion"] = snapshots.Persistent({}, {"t_max": 105, "noise_std": 0.25})
        features.d_pos = "last"
    with snapshots._importable(Theirs, snapshots.reconstruct, snapshots.EasyDict):
        raw = pickle.dumps(contents | {"progress": {"cur_nimg": torch.tensor([640]), "cur_p": 0.5}})
    (path := tmp_path / "network-snapshot.pkl").write_bytes(raw)
    with mock.patch("trainers.projected_gan.discriminator.find_backbone", None):
        flags = ["--set=batch=2", "--set=micro_batch=2", "--set=preview_every=0"]
        assert (
            f"step 320 as a {trainer.name}"
            in anyrank("import", path, "--out", run_dir, *flags).output
        )
        z, labels = torch.randn(2, 8), torch.tensor([0, 9])
        assert torch.allclose(load_generator(run_dir)(z, labels), G.eval()(z, labels))
        pictures = write_classes(tmp_path / "data", "abcdefghij")
        train("--steps=321", "--data", pictures, trainer=trainer)
    kept = find_model(run_dir).read("projector")
    assert all(kept[key].equal(tensor) for key, tensor in projector.state_dict().items())
    if trainer is DiffusionProjectedGAN:
        assert (lines_of(run_dir)[-1]["chain_length"], find_model(run_dir).config["diffuse"]) == (
            55,
            "last",
        )


def test_the_quickstart_begins_at_the_datas_mean_colour(train, run_dir):
    flags = ["--preset=smoke", "--steps=1", "--set=start_at_mean=true"]
    train(*flags, trainer=ProjectedGAN)
    for part in ("G", "G_ema"):
        # The clothes lie on black, and cover about a third of a picture.
        assert -0.7 < float(tensors_of(run_dir)[f"{part}.synthesis.to_big.bias"]) < -0.45
