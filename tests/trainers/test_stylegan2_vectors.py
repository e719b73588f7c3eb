"""The StyleGAN2 family against numbers that the originals computed."""

import pkgutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from common.settings import layers
from tests.support.vectors import Vector
from trainers import TRAINERS
from trainers.diffusion_gan import chain
from trainers.diffusion_gan.settings import ChainSettings
from trainers.insgen.heads import Head, Queue
from trainers.stylegan2.ada import interpolation, pipeline
from trainers.stylegan2.ada.draws import draw, steps_of
from trainers.stylegan2.discriminator import Discriminator
from trainers.stylegan2.generator import Generator
from trainers.stylegan2.network_settings import DiscriminatorSettings, GeneratorSettings, Shapes
from trainers.stylegan2.path_length import PathLength

CASES = {
    "uncond32_resnet": (0, {"channel_base": 256, "channel_max": 24}, 8, {}),
    "cond32_cifar": (
        10,
        {"channel_base": 384, "channel_max": 20},
        2,
        {"architecture": "orig", "group": 32},
    ),
}


def networks(name, half=torch.float32):
    classes, widths, depth, of_d = CASES[name]
    vector, shapes = Vector(f"stylegan2/{name}"), Shapes(32, 3, classes, half)
    G = Generator(GeneratorSettings(latent=24, w_width=32, mapping_layers=depth, **widths), shapes)
    D = Discriminator(DiscriminatorSettings(**widths, **of_d), shapes)
    return vector, vector.load("G.", G).eval(), vector.load("D.", D), vector.get("in.c")


def r1_penalties(logits, images):
    (slopes,) = torch.autograd.grad(logits.sum(), images, create_graph=True)
    return slopes, slopes.square().sum((1, 2, 3))


@pytest.mark.parametrize("name", CASES)
def test_generator(name):
    v, G, _, c = networks(name)
    ws, other = G.styles(v["in.z"], c), G.styles(v["in.z2"], c)
    v.expect("out.ws", ws)
    v.expect("out.img", G(v["in.z"], c))
    v.expect("out.img_no_noise", G.synthesis(ws[:2], "none"))
    v.expect("out.img_truncated", G.synthesis(G.mapping.truncated(ws[:2], 0.7, 3)))
    v.expect("out.img_mixed", G.synthesis(torch.cat([ws[:2, :3], other[:2, 3:]], 1)))
    G.mapping.move_average(ws[:, 0].detach())
    v.expect("out.w_avg_after", G.mapping.w_avg)


@pytest.mark.parametrize("name", CASES)
def test_adversarial_losses_with_both_sets_in_one_pass(name):
    v, G, D, c = networks(name)
    features = D.features(torch.cat([G(v["in.z"], c), v["in.real"]]))
    fake, real = D.logits(features, c if c is None else c.repeat(2, 1), sets=2).chunk(2)
    v.expect("out.logits_fake", fake)
    v.expect("out.logits_real", real)
    of_g, of_d = F.softplus(-fake).mean(), (F.softplus(fake) + F.softplus(-real)).mean()
    v.expect("out.loss_G", of_g)
    v.expect("out.loss_D", of_d)
    v.expect_gradients("out.grad.loss_G.G.", of_g, G)
    v.expect_gradients("out.grad.loss_D.D.", of_d, D)


@pytest.mark.parametrize("name", CASES)
def test_penalties(name):
    v, G, D, c = networks(name)
    reals = v["in.real"].requires_grad_()
    slopes, penalties = r1_penalties(D(reals, c), reals)
    v.expect("out.r1_image_grad", slopes, 1e-3)
    v.expect("out.r1_penalty", penalties)
    v.expect_gradients("out.grad.r1.D.", penalties.mean(), D)

    path, ws = PathLength(), G.styles(v["in.z"], c)[:4]
    path.mean.copy_(v["in.pl_mean"])
    images = G.synthesis(ws)
    lengths = path.lengths(images, ws, v["in.pl_noise"])
    v.expect("out.pl_lengths", lengths)
    v.expect("out.pl_penalty", path(lengths))
    v.expect_gradients("out.grad.pl.G.", path(lengths).mean(), G)
    path.move_mean(lengths.detach())
    v.expect("out.pl_mean", path.mean)


@pytest.mark.parametrize(("half", "tolerance"), [(torch.float16, 0.01), (torch.bfloat16, 0.08)])
def test_half_precision_is_near_and_only_at_high_resolutions(half, tolerance):
    v, G, D, c = networks("uncond32_resnet", half)
    types = []
    for block in (*G.synthesis.blocks, *D.blocks):
        block.conv1.register_forward_hook(lambda _, __, y: types.append(y.dtype))
    images, logits = G(v["in.z"], c), D(v["in.real"], c)
    assert types == [torch.float32] + 6 * [half]
    assert images.dtype == logits.dtype == torch.float32
    v.expect("out.img", images, tolerance)
    v.expect("out.logits_real", logits, tolerance)


def at_percentile(images, steps, q):
    def erfinv(x):
        return torch.tensor(x, dtype=torch.float64).erfinv().item()

    fixed = SimpleNamespace(
        random=lambda shape: np.full(shape, q),
        standard_normal=lambda shape: np.full(shape, erfinv(2 * q - 1)),
    )
    draws = draw(steps, 1.0, len(images), fixed)
    for name, value in {"rotate_again": 0, "noise": 0.1 * erfinv(q)}.items():
        if name in draws:
            draws[name][:] = value
    return pipeline.apply(images, draws)


@pytest.fixture(params=["by matrices", "by convolutions", "by gathering"])
def ada(request, monkeypatch):
    vector = Vector("stylegan2/ada_percentiles")
    monkeypatch.setattr(torch, "randn_like", lambda _: vector["in.noise"])
    if request.param == "by convolutions":
        monkeypatch.setattr(interpolation, "LONGEST_FOR_MATRIX", 0)
        monkeypatch.setattr("trainers.stylegan2.ada.geometry.LONGEST_FOR_MATRIX", 0)
    if request.param == "by gathering":
        gathering = interpolation.bilinear_by_gathering
        monkeypatch.setattr("trainers.stylegan2.ada.geometry.bilinear", gathering)
    return vector


def test_ada_pipelines(ada):
    for q in (10, 35, 62, 90):
        for name in ("blit", "geom", "color", "filter", "noise", "cutout", "bgc", "bgcfnc"):
            ada.expect(f"out.{name}.q{q}", at_percentile(ada["in.images"], steps_of(name), q / 100))
        ada.expect(f"out.gray_bgc.q{q}", at_percentile(ada["in.gray"], steps_of("bgc"), q / 100))
    for key in ada.under("out.only_"):
        step = key.removesuffix(".q80")
        ada.expect(f"out.only_{key}", at_percentile(ada["in.images"][:1], [step], 0.8))
    ada.expect("out.bgc.p0", pipeline.augment(ada["in.images"], "bgc", 0))
    ada.expect("out.Hz_geom", torch.from_numpy(interpolation.LOW_PASS))
    ada.expect("out.Hz_fbank", torch.from_numpy(pipeline.band_filters()))


def test_ada_gradient(ada):
    images = ada["in.images"].requires_grad_()
    at_percentile(images, steps_of("bgc"), 0.35).backward(ada["in.cotangent"])
    ada.expect("out.grad_bgc.q35", images.grad, 1e-3)


def test_second_derivative_through_the_geometry_is_right(ada):
    draws = draw(steps_of("bgc"), 1.0, 2, np.random.default_rng(0))
    images = torch.randn(2, 1, 8, 8, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(
        lambda x: pipeline.apply(x, draws).tanh(), images, fast_mode=True
    )


def test_the_stock_samplers_derivatives_are_not_in_the_graph():
    images = torch.randn(2, 3, 16, 16, requires_grad=True)
    _, penalties = r1_penalties(pipeline.augment(images, "bg", 0.8).tanh(), images)
    pending, names = [penalties.grad_fn], set()
    while pending:
        names.add((node := pending.pop()).name())
        pending += [earlier for earlier, _ in node.next_functions if earlier]
    assert "_LinearMapBackward" in names
    assert not [name for name in names if "GridSampler" in name or "Reflection" in name]


@pytest.mark.parametrize("mode", ["on_g", "real", "fake"])
def test_insgen_head(mode):
    v = Vector("stylegan2/insgen_head")
    head, queue = v.load("Head.", Head(24), ("queue", "queue_ptr")), Queue(20)
    queue.load_state_dict({"keys": v["Head.queue"], "pointer": v["Head.queue_ptr"]})
    features = v["in.feat_q"].requires_grad_()
    head.catch_up(0.999)
    keys = head.key(v["in.feat_k"])
    loss = queue.loss(head.query(features), keys, 0.2)
    v.expect(f"out.{mode}.loss", loss)
    v.expect_gradients("out.grad.mlp.", loss, head.mlp)
    v.expect("out.grad.feat_q", features.grad, 1e-3)
    v.expect_all("out.momentum_mlp.", head.momentum_mlp.state_dict())
    if mode != "on_g":
        queue.push(keys if mode == "real" else head.key(features))
    v.expect(f"out.{mode}.queue", queue.keys)
    v.expect(f"out.{mode}.queue_ptr", queue.pointer)


def test_diffusion_schedules():
    v = Vector("stylegan2/diffusion_schedule")
    for most in (500, 1000):
        lengths = [chain.length_at(ChainSettings(t_max=most), p) for p in v["in.p"].tolist()]
        v.expect(f"out.T.tmax{most}", torch.tensor(lengths))
    tables = [key.split(".") for key in v.under("out.") if key.endswith(".betas")]
    assert len(tables) == 10
    for kind, tag, _ in tables:
        settings, length = ChainSettings(schedule=kind), int(tag[1:])
        signal, noise = chain.scales(settings, length)
        betas = torch.from_numpy(chain.betas(settings, length))
        v.expect_all(f"out.{kind}.{tag}.", {"betas": betas, "signal": signal, "noise": noise})
    weights = chain.timestep_weights(ChainSettings(), 10)
    v.expect("out.priority.T10", weights / weights.sum())


@pytest.mark.parametrize(
    ("name", "classes", "depth"), [("diffusion_D", 0, 8), ("diffusion_insgen_D", 4, 0)]
)
def test_discriminator_with_timesteps(name, classes, depth):
    v = Vector(f"stylegan2/{name}")
    settings = DiscriminatorSettings(channel_base=256, channel_max=24, label_layers=depth)
    D = v.load("D.", Discriminator(settings, Shapes(32, 3, classes + 1)))
    images = v["in.images"].requires_grad_()
    diffused = chain.Chain(ChainSettings(), 0.2).diffuse(images, v["in.t"].long(), v["in.eps"])
    labels = torch.cat([*([v["in.c"]] if classes else []), v["in.t"][:, None].float()], 1)
    logits = D(diffused, labels)
    v.expect("out.diffused", diffused)
    v.expect("out.cmap", D.mapping(None, labels))
    v.expect("out.logits", logits)
    v.expect("out.r1_penalty", r1_penalties(logits, images)[1])
    v.expect("out.loss_real", F.softplus(-logits).mean())
    v.expect_gradients("out.grad.loss_real.D.", F.softplus(-logits).mean(), D)
    if classes:
        v.expect("out.features", D.features(images))


# The generator's parameters, then the discriminator's for each of the four trainers.
COUNTS = {
    ("cifar", 0): (19_947_539, 20_720_641, 20_720_641, 23_085_056, 20_983_808),
    ("cifar", 10): (20_215_315, 23_089_664, 20_988_416, 23_090_176, 20_988_928),
    ("auto", 0): (23_191_522, 24_001_089, 24_001_089, 26_365_504, 24_264_256),
    ("paper256", 0): (24_767_458, 24_001_089, 24_001_089, 26_365_504, 24_264_256),
    ("paper512", 0): (30_276_583, 28_982_849, 28_982_849, 31_347_264, 29_246_016),
    ("stylegan2", 0): (30_370_060, 29_012_513, 29_012_513, 31_376_928, 29_275_680),
    ("paper1024", 0): (30_370_060, 29_012_513, 29_012_513, 31_376_928, 29_275_680),
}


def parameters_in(network):
    return sum(parameter.numel() for parameter in network.parameters())


@pytest.mark.parametrize(("preset", "classes"), COUNTS)
def test_published_parameter_counts(preset, classes):
    of_g, *of_ds = COUNTS[preset, classes]
    names = ("stylegan2", "insgen", "diffusion_gan", "diffusion_insgen")
    for name, of_d in zip(names, of_ds, strict=True):
        trainer = pkgutil.resolve_name(TRAINERS[name])
        settings = layers.validate(trainer.schema, trainer.presets().layer(preset))
        shapes = Shapes(settings.data.resolution, 3, classes)
        with torch.device("meta"):
            assert parameters_in(trainer.make_generator(settings, shapes)) == of_g
            assert parameters_in(trainer.make_discriminator(settings, shapes)) == of_d, name
    assert parameters_in(Head(512).mlp) == 328_320
