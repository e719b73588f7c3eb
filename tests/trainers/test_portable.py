"""Generators that leave anyrank, and exports that come back as a start."""

import json
import pkgutil

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensor, FakeTensorMode

from anyrank import find_model, load_generator
from tests.support.biggan import CONFIGS, write_original
from tests.support.commands import anyrank
from tests.support.processes import REPOSITORY
from trainers import TRAINERS
from trainers.biggan.trainer import BigGAN
from trainers.stylegan2.resampling import _kernel


@pytest.fixture
def smoke(train, run_dir):
    def smoke(name, *flags, folder=run_dir):
        trainer = pkgutil.resolve_name(TRAINERS[name])
        return train("--preset=smoke", "--steps=1", *flags, trainer=trainer, run_dir=folder)

    return smoke


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form", "inputs"),
    [
        ("biggan", "onnx", ["z", "labels"]),
        ("stylegan2", "onnx", ["z", "labels"]),
        ("icgan", "pt2", ["z", "labels", "features"]),
        ("icgan_stylegan2", "pt2", ["z", "labels", "features"]),
        ("projected_gan", "pt2", ["z", "labels"]),
        ("stylenerf", "onnx", ["z", "background", "camera"]),
    ],
)
def test_a_portable_generator_takes_any_batch(name, form, inputs, smoke, run_dir, tmp_path):
    smoke(name)
    anyrank("export", run_dir, "--format", form, "--out", out := tmp_path / "out")
    signature = json.loads((out / "signature.json").read_text())["inputs"]
    assert list(signature) == inputs
    given = {
        n: torch.rand(5, *s["shape"][1:]).to(getattr(torch, s["type"]))
        for n, s in signature.items()
    }
    if form == "onnx":
        session = onnxruntime.InferenceSession(out / "generator.onnx")
        (images,) = session.run(None, {n: tensor.numpy() for n, tensor in given.items()})
        z, *others = given.values()
        keywords = dict(zip(("backgrounds", "cameras"), others, strict=False))
        G = load_generator(out)
        expected = G(z, **keywords) if name == "stylenerf" else G(z, *others)
        assert np.allclose(images, F.interpolate(expected, 32, mode="bilinear"), atol=2e-3)
    else:
        assert len(torch.export.load(out / "generator.pt2").module()(*given.values())) == 5
    assert str(REPOSITORY).encode() not in (out / f"generator.{form}").read_bytes()


def test_torch_export_leaves_no_fake_tensor_behind(smoke, run_dir):
    smoke("stylegan2")
    G, inputs = load_generator(run_dir), (torch.randn(7, 8), torch.arange(7))
    batch = {0: torch.export.Dim("batch")}
    program = torch.export.export(G, inputs, dynamic_shapes=(batch, batch)).module()
    assert torch.allclose(program(inputs[0][:3], inputs[1][:3]), G(*inputs)[:3], atol=1e-5)
    with FakeTensorMode():
        assert isinstance(_kernel(5, 3.0, torch.float32, torch.device("cpu")), FakeTensor)
    with torch.inference_mode():
        kernel = _kernel(5, 3.0, torch.float32, torch.device("cpu"))
    assert type(kernel) is torch.Tensor and not kernel.is_inference()


@pytest.mark.parametrize("name", ["biggan", "stylegan2", "projected_gan"])
def test_a_run_starts_from_an_export(name, smoke, run_dir, tmp_path):
    smoke(name, folder=tmp_path / "first")
    anyrank("export", tmp_path / "first", "--out", tmp_path / "model")
    smoke(name, "--seed=1", "--set=g_optimizer.lr=1e-12", "--init-from", tmp_path / "model")
    exported = dict(load_generator(tmp_path / "model").named_parameters())
    for part in ("G", "G_ema"):
        stored = find_model(run_dir).read(part)
        assert all(
            torch.allclose(stored[key], tensor, atol=1e-7) for key, tensor in exported.items()
        )


def test_a_run_starts_from_biggans_own_folder(train, run_dir, tmp_path):
    write_original(tmp_path / "theirs", "class32", ending="_best0")
    (tmp_path / "theirs.json").write_text(json.dumps(CONFIGS["class32"]))
    flags = ["--config", tmp_path / "theirs.json", "--steps=1", "--batch=2", "--micro-batch=2"]
    output = train(
        *flags, "--set=g_optimizer.lr=1e-12", "--init-from", tmp_path / "theirs", trainer=BigGAN
    )
    theirs = torch.load(tmp_path / "theirs/G_best0.pth")["linear.weight"]
    assert "Only" not in output
    assert torch.allclose(find_model(run_dir).read("G")["linear.weight"], theirs.float())


@pytest.mark.parametrize("name", ["biggan", "stylegan2", "projected_gan"])
def test_the_generator_itself_can_take_the_place_of_its_average(name, smoke, run_dir, tmp_path):
    smoke(name, "--steps=4", "--set=standing_batches=0" if name == "biggan" else "--seed=0")
    anyrank("export", run_dir, "--set=ema.use=false", "--out", tmp_path / "live")
    run, live = find_model(run_dir), find_model(tmp_path / "live").read("generator")
    assert all(tensor.equal(run.read("G")[key]) for key, tensor in live.items())
    assert not all(tensor.equal(run.read("G_ema")[key]) for key, tensor in live.items())
    flags = ["--set=ema.use=true", "--out", tmp_path / "out"]
    assert "only one generator" in anyrank("sample", tmp_path / "live", *flags, status=2).output


def test_latents_can_be_truncated_normal(smoke, run_dir):
    smoke("biggan", "--set=latent_limit=1")
    model = find_model(run_dir)
    sampler = BigGAN.stored_sampler(model.settings(BigGAN.schema), model, torch.device("cpu"), 1.0)
    z = sampler.stacked(sampler.examples(500))[0]
    assert z.abs().max() <= 1 and z.std() == pytest.approx(0.5396, abs=0.01)
