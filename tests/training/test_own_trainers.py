"""Trainers that are written as an outsider would: plain torch, and the public API."""

import re

import pytest
import torch
from torch import nn

import anyrank as api
from common.training.discovery import trainer_in
from examples.diffusion import Diffusion
from launch.template import MyTrainer
from tests.support.commands import anyrank
from tests.support.runs import lines_of, tensors_of


def changed(build=lambda self: None, after_step=lambda self: None):
    class Own(MyTrainer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            build(self)

        def step(self, step):
            super().step(step)
            after_step(self)

    return Own


@pytest.mark.parametrize(
    ("layer", "remedy"),
    [
        (lambda: nn.LazyLinear(2), "Run one forward pass"),
        (lambda: nn.Embedding(2, 2, sparse=True), "Use sparse=False"),
        (lambda: nn.Linear(2, 2, dtype=torch.cfloat), "view_as_complex"),
    ],
)
def test_a_layer_that_cannot_be_summed_is_refused(layer, remedy, train):
    assert remedy in train(trainer=changed(lambda self: setattr(self, "odd", layer())), status=2)


def test_a_tensor_attribute_is_saved_after_being_replaced(train, run_dir):
    trainer = changed(
        lambda self: setattr(self, "heat", torch.ones(())),
        lambda self: setattr(self, "heat", self.heat / 2),
    )
    for steps in (2, 3):
        assert "Warning" not in train("--steps", steps, trainer=trainer)
    assert tensors_of(run_dir)["heat.value"] == 1 / 8


def test_state_that_a_resume_would_lose_is_named_once(train):
    def build(self):
        self.schedules = [torch.optim.lr_scheduler.StepLR(self.optimizer, 1000)]
        self.copies, self.harmless = [api.frozen_copy(self.model)], [self.model[1]]

    trainer = changed(build, lambda self: setattr(self, "late", torch.ones(1)))
    output = train("--steps", 3, "--save-every", 1, trainer=trainer)
    assert re.findall(r"Warning: self\.(\w+)", output) == ["copies", "schedules", "late"]


def test_new_writes_a_trainer_and_overwrites_nothing(own_folder, train):
    assert "anyrank verify my_vae" in anyrank("new", "my_vae").output
    trainer = trainer_in("my_vae")
    assert (trainer.name, trainer.__name__) == ("my_vae", "MyVaeTrainer")
    assert "anyrank report runs/my_vae-" in train("--steps", 100, trainer=trainer, run_dir=None)
    (run,) = (own_folder / "runs").iterdir()
    first, last = (line["denoise/loss"] for line in lines_of(run))
    assert last < first / 2
    for name in ("my_vae", "my-vae", "class", "common", "random", "biggan", "../up"):
        assert "Refused" in anyrank("new", name, status=2).output
    assert [path.name for path in own_folder.glob("*.py")] == ["my_vae.py"]


def test_a_module_that_calls_main_unguarded_is_found_but_not_run(own_folder):
    (own_folder / "kit").mkdir()
    (own_folder / "kit" / "__init__.py").touch()
    (own_folder / "kit" / "__main__.py").write_text(
        "import anyrank\nanyrank.main('examples.diffusion:Diffusion')"
    )
    assert trainer_in("kit") is Diffusion
    assert not (own_folder / "runs").exists()
    (own_folder / "two.py").write_text(
        "from examples.diffusion import Diffusion\nfrom launch.template import MyTrainer"
    )
    with pytest.raises(api.Refusal, match="several trainers"):
        trainer_in("two")
    assert trainer_in("two:Diffusion") is trainer_in("two", called="diffusion") is Diffusion


def test_an_own_model_is_sampled_and_exported_once_its_module_is_named(own_folder, train, run_dir):
    own = ["--trainer", "examples.diffusion"]
    output = train("--steps", 2, "--set", "width=4", trainer=Diffusion)
    assert f"anyrank sample {run_dir} {' '.join(own)}" in output
    assert "name its module with --trainer" in anyrank("sample", run_dir, status=2).output
    assert "holds 'biggan'" in anyrank("sample", run_dir, "--trainer", "biggan", status=2).output
    anyrank("export", run_dir, "--out", "model", *own)
    for model, out in ((run_dir, "a"), ("model", "b")):
        anyrank("sample", model, "--count", 4, "--out", out, *own)
    assert (own_folder / "a/samples.png").read_bytes() == (
        own_folder / "b/samples.png"
    ).read_bytes()
    generator = api.load_generator("model", trainer=Diffusion)
    assert torch.equal(generator.first.weight, tensors_of(run_dir)["average.first.weight"])


def test_a_trainer_keeps_its_own_settings_that_are_named_like_ours(train, run_dir):
    class Settings(MyTrainer.schema):
        cuda: bool = True
        compile: str = "never"
        profile: str = "side"
        trackers: int = 1

    class Own(MyTrainer):
        schema = Settings

        def step(self, step):
            super().step(step)
            step.log("trackers", self.settings.trackers)

    train("--steps", 1, "--deterministic", "--set", "trackers=3", trainer=Own)
    train("--steps", 2, trainer=Own)
    assert [line["trackers"] for line in lines_of(run_dir)] == [3, 3]
