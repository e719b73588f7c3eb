"""Trainers that are written as an outsider would: plain torch, and the public API."""

import os
import random
import re
import shutil
import signal
import sys

import numpy as np
import pytest
import torch
from torch import nn

import anyrank as api
from common.distributed.environment import Placement
from common.step.model_checks import require_usable_layers
from common.training.discovery import trainer_in
from examples.diffusion import Diffusion
from launch.template import MyTrainer
from tests.support.commands import anyrank
from tests.support.processes import ANYRANK, PYTHON, REPOSITORY, wait_for
from tests.support.runs import assert_identical, is_training, lines_of, status_of, tensors_of
from tests.support.steps import Stepper
from tests.support.threads import on_ranks

X = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))
EXAMPLES = REPOSITORY / "examples"


def test_every_public_name_is_there_and_documented():
    page = (REPOSITORY / "docs" / "api.md").read_text()
    assert sorted(api.__all__) == sorted(name for names in api._HOMES.values() for name in names)
    for name in api.__all__:
        assert getattr(api, name)
        assert f"`{name}" in page
    with pytest.raises(AttributeError):
        api.bootstrapp  # noqa: B018


def stock_network():
    return nn.Sequential(
        nn.utils.spectral_norm(nn.Linear(4, 4)),
        nn.BatchNorm1d(4),
        nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)),
    )


def after_one_phase(start, micro_batch, world=None):
    network = stock_network()
    network.load_state_dict(start)
    settings = api.RunSettings(batch=8, micro_batch=micro_batch, deterministic=True)

    def loss(micro):
        return network(X[micro.index * micro.size :][: micro.size]).sin().mean()

    gradients = Stepper(settings, {"net": network}, world).gradients(loss, network)
    return dict(network.named_buffers()) | gradients


def test_stock_layers_move_as_they_do_in_plain_torch():
    plain = stock_network()
    ours = after_one_phase(plain.state_dict(), 8)
    plain(X).sin().mean().backward()
    gradients = {name: parameter.grad for name, parameter in plain.named_parameters()}
    torch.testing.assert_close(ours, dict(plain.named_buffers()) | gradients)


@pytest.mark.parametrize("ranks", [2, 3, 5])
def test_stock_layers_give_the_same_bits_on_any_number_of_ranks(ranks):
    start = stock_network().state_dict()
    alone = after_one_phase(start, 2)
    assert alone["1.num_batches_tracked"] == 1
    assert not torch.equal(alone["1.running_mean"], start["1.running_mean"])
    for of_rank in on_ranks(ranks, lambda world: after_one_phase(start, 2, world)):
        torch.testing.assert_close(of_rank, alone, rtol=0, atol=0)


def test_f07_a_preview_leaves_stock_layers_alone(train, tmp_path):
    for every in (0, 1):
        flags = ["--steps", 4, "--set", f"preview_every={every}"]
        train(*flags, trainer=MyTrainer, run_dir=tmp_path / str(every))
    assert_identical(tmp_path / "0", tmp_path / "1")
    assert tensors_of(tmp_path / "1")["model.2.num_batches_tracked"] == 4


def test_a_layer_that_talks_to_other_ranks_is_refused():
    layers, settings = {"net.norm": nn.SyncBatchNorm(2)}, api.RunSettings()
    require_usable_layers(layers, settings, api.World())
    with pytest.raises(api.Refusal, match=r"net\.norm is a SyncBatchNorm.*\nUse plain BatchNorm"):
        require_usable_layers(layers, settings, api.World(Placement(world_size=2)))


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
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1000)
        self.copies, self.harmless = [api.frozen_copy(self.model)], [self.model[1]]

    trainer = changed(build, lambda self: setattr(self, "late", torch.ones(1)))
    output = train("--steps", 3, "--save-every", 1, trainer=trainer)
    assert re.findall(r"Warning: self\.(\w+)", output) == ["copies", "schedule", "late"]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 1000

    def __getitem__(self, index):
        return torch.rand(1, 16, 16) + random.random() + np.random.rand()


def with_data(dataset):
    class Own(MyTrainer):
        open_data = classmethod(lambda cls, settings, world: dataset)

    return Own


def test_a_plain_datasets_draws_depend_on_position_alone(train, tmp_path):
    trainer = with_data(Noisy())
    train("--steps", 5, trainer=trainer, run_dir=tmp_path / "straight")
    for steps, workers in ((2, 3), (5, 2)):
        flags = ["--steps", steps, "--set", f"data.workers={workers}"]
        train(*flags, trainer=trainer, run_dir=tmp_path / "resumed")
    assert_identical(tmp_path / "resumed", tmp_path / "straight")
    first, second = (
        api.TorchData(Noisy()).read(np.arange(2), np.random.default_rng(n)) for n in (0, 1)
    )
    assert len({*first[:, 0, 0, 0].tolist(), *second[:, 0, 0, 0].tolist()}) == 4


def test_a_random_split_is_the_same_in_every_attempt(train, tmp_path):
    splits = []

    class Splitting(MyTrainer):
        @classmethod
        def open_data(cls, settings, world):
            splits.append(torch.utils.data.random_split(Noisy(), [0.5, 0.5])[0])
            return splits[-1]

    for steps in (1, 2):
        torch.seed()
        train("--steps", steps, trainer=Splitting)
    assert splits[0].indices == splits[1].indices


@pytest.mark.parametrize("data", [torch.utils.data.DataLoader(Noisy()), iter(()), None])
def test_data_that_cannot_be_indexed_is_refused(data, train):
    assert "cannot be read by index" in train(trainer=with_data(data), status=2)


def raise_unpicklable():
    class Odd(Exception):
        def __init__(self, first, second):
            super().__init__(f"{first} {second}")

    raise Odd("a", "b")


@pytest.mark.parametrize(
    ("mishap", "message"),
    [
        (lambda: 1 / 0, "in __getitem__"),
        (raise_unpicklable, "raised Odd: a b"),
        (lambda: os._exit(1), "reads the data was killed"),
    ],
)
def test_trouble_in_a_dataset_is_shown(mishap, message, train):
    class Broken(Noisy):
        def __getitem__(self, index):
            mishap()

    assert message in train(trainer=with_data(Broken()), status=1)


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


@pytest.mark.parametrize(
    ("hidden", "words"),
    [
        ("common", ["run", "biggan"]),
        ("trainers", ["run", "biggan"]),
        ("launch", ["submit", "--dry-run"]),
    ],
)
def test_commands_notice_a_package_that_hides_ours(hidden, words, own_folder):
    (own_folder / hidden).mkdir()
    anyrank("submit", "--dry-run")
    (own_folder / hidden / "__init__.py").touch()
    assert f"hides anyrank's own package `{hidden}`" in anyrank(*words, status=2).output


def test_so_do_a_trainer_and_the_api(processes, tmp_path):
    (tmp_path / "common.py").touch()
    for words, status in (
        (["-m", "trainers.biggan"], 2),
        (["-m", "anyrank", "status"], 2),
        (["-c", "from anyrank import bootstrap"], 1),
    ):
        assert "common.py hides anyrank's" in processes.start(PYTHON, *words).finish(status)


@pytest.mark.ranks
def test_f06_three_lines_serve_a_ddp_script(processes, tmp_path):
    shutil.copy(EXAMPLES / "ddp_script.py", tmp_path)
    fresh = processes.torchrun(2, "ddp_script").finish(0)
    resumed = processes.start(sys.executable, "ddp_script.py", "weights.pt").finish(0)
    before, after = (float(out.split("): loss ")[1].split()[0]) for out in (fresh, resumed))
    assert "on 2 rank(s)" in fresh
    assert after < before / 100


@pytest.mark.ranks
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_readers_outlast_a_warning_but_not_their_rank(number, processes, run_dir):
    flags = ["--nproc", 2, "--max-restarts", 0, "--run-dir", run_dir, "--steps", 10**6]
    job = processes.start(*ANYRANK, "run", "launch.template", *flags)
    job.until(lambda: is_training(run_dir))
    workers = list(job.workers().values())
    readers = [reader for worker in workers for reader in worker.children()]
    assert len(readers) == 2
    for process in workers + readers * (number == signal.SIGTERM):
        process.send_signal(number)
    job.finish(75 if number == signal.SIGTERM else 1)
    assert (status_of(run_dir)["state"] == "stopped") == (number == signal.SIGTERM)
    wait_for(lambda: not processes.alive(), 10)


def test_a_stock_layer_in_shared_work_moves_once_on_any_number_of_ranks():
    class Shared(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))

        def weight(self):
            return self.linear.weight

    plain = Shared()
    plain.linear.parametrizations.weight[0]._v.copy_(X[0])
    start = {key: value.clone() for key, value in plain.state_dict().items()}
    plain.weight()

    def after_a_phase(world):
        (network := Shared()).load_state_dict(start)
        stepper = Stepper(api.RunSettings(batch=8, micro_batch=2), {"net": network}, world)
        stepper.gradients(lambda micro: api.once_per_phase(network.weight).sum(), network)
        return network.state_dict()

    for state in (after_a_phase(None), *on_ranks(5, after_a_phase)):
        torch.testing.assert_close(state, plain.state_dict())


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
