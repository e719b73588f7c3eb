"""The example scripts, in this process and for a few steps."""

import runpy
import shutil
import sys

import pytest
import torch

import anyrank
from tests.support.processes import REPOSITORY
from tests.support.runs import assert_identical, checkpoint, lines_of, status_of

pytestmark = pytest.mark.slow


@pytest.fixture
def example(monkeypatch, tmp_path):
    def run(path, folder, flags, *own):
        monkeypatch.setenv(
            "ANYRANK_FLAGS", f"--run-dir {tmp_path / folder} --batch 4 --micro-batch 2 {flags}"
        )
        monkeypatch.setattr(sys, "argv", [path, *own])
        variables = runpy.run_path(str(REPOSITORY / path), run_name="__main__")
        variables["run"].close()
        assert not status_of(tmp_path / folder)["omissions"]
        return variables

    def straight_and_resumed(path, *own):
        run(path, "straight", "--steps 3 --save-every 1 --set log_every=1", *own)
        shutil.copytree(tmp_path / "straight", tmp_path / "run")
        variables = run(path, "run", "--steps 3 --checkpoint 2", *own)
        assert_identical(tmp_path / "run", tmp_path / "straight")
        return variables

    return straight_and_resumed


def test_the_diffusers_unet_keeps_its_average_and_leaves_a_pipeline(example, run_dir):
    variables = example("examples/diffusers_unet.py")
    assert lines_of(run_dir)[-1]["ema_decay"] > lines_of(run_dir)[-2]["ema_decay"] > 0
    unet = variables["DDPMPipeline"].from_pretrained(run_dir / "pipeline").unet
    assert torch.equal(next(unet.parameters()), variables["ema"].shadow_params[0].cpu())


def test_lora_stores_only_its_adapter(example, run_dir):
    variables = example("examples/lora.py")
    assert sum(file.stat().st_size for file in checkpoint(run_dir).iterdir()) < 2e6
    assert not (run_dir / "frozen").exists()
    assert (run_dir / "adapter" / "adapter_model.safetensors").stat().st_size < 4e5
    model = variables["model"]
    name, trained = next((n, p.clone()) for n, p in model.named_parameters() if "lora_B" in n)
    assert trained.any()
    model.get_parameter(name).data.zero_()
    assert torch.equal(
        anyrank.find_model(run_dir, "best").load("model", model).get_parameter(name), trained
    )


def test_flow_matching_writes_samples_of_every_class(example, run_dir):
    example("examples/flow_matching.py", "--width=8", "--samples=10")
    assert len(list(run_dir.glob("generated/*/0.png"))) == 10


def test_the_loop_template_resumes(example, run_dir):
    example("launch/loop_template.py")
    assert [line["step"] for line in lines_of(run_dir)] == [1, 2, 3]
