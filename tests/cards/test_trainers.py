"""The bundled trainers on simulated cards. tests/gpu has what real ones can run too."""

import collections
import dataclasses
import json
import pkgutil

import pytest
import torch

from common.checks import witness
from common.data.dataset import Dataset
from common.data.loader import Loader
from common.distributed.bootstrap import refuse_together
from common.distributed.world import Member, World
from common.engine.loop import Loop
from common.engine.scoring import Scoring
from common.errors import Refusal
from common.settings.run import RunSettings
from common.step.phase import Phase
from tests import simulated_cuda
from tests.support.commands import anyrank
from tests.support.runs import losses_of
from trainers import TRAINERS

pytestmark = pytest.mark.cards

SMOKE = ["--preset", "smoke", "--micro-batch", 4]


def trainer_called(name):
    return pkgutil.resolve_name(TRAINERS[name])


@pytest.fixture(autouse=True)
def first_card_afterwards():
    with torch.cuda.device(0):
        yield


@pytest.mark.parametrize("name", TRAINERS)
def test_a_run_moves_to_its_own_card_and_waits_once_a_phase(
    name, train, run_dir, tmp_path, monkeypatch
):
    trainer, steps = trainer_called(name), [{"phases": 0, "waits": 0}]
    train(*SMOKE, "--steps", 1, "--deterministic", "--device", "cpu", trainer=trainer)
    finish_step, run_phase = Loop.finish_step, Phase.compute

    def counted_step(loop):
        steps[-1]["waits"] += simulated_cuda.waits()
        finish_step(loop)
        steps.append({"phases": 0, "waits": -simulated_cuda.waits()})

    def uncounted(method):
        """For what comes only with a save: scores, and the next step's witness."""

        def call(*arguments, **keywords):
            before, result = simulated_cuda.waits(), method(*arguments, **keywords)
            steps[-1]["waits"] -= simulated_cuda.waits() - before
            return result

        return call

    def counted_phase(*arguments):
        steps[-1]["phases"] += 1
        return run_phase(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Loop, "finish_step", counted_step)
        patch.setattr(Phase, "compute", counted_phase)
        patch.setattr(Scoring, "evaluate", uncounted(Scoring.evaluate))
        for name in ("__init__", "begin", "end"):
            patch.setattr(witness._Look, name, uncounted(getattr(witness._Look, name)))
        for variable, value in {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "1"}.items():
            patch.setenv(variable, value)
        torch.cuda.reset_peak_memory_stats(0)
        held = torch.cuda.max_memory_allocated(0)
        assert "cuda:1" in train("--steps", 5, trainer=trainer)
    assert torch.cuda.max_memory_allocated(0) == held
    # An attempt's first step may also read what it keeps on the host from then on.
    assert [step["waits"] for step in steps[1:-1]] == [step["phases"] for step in steps[1:-1]]
    train("--steps", 6, "--device", "cpu", trainer=trainer)
    assert len(losses_of(run_dir)) == 6


@pytest.mark.parametrize("name", ["biggan", "icgan", "stylegan2", "stylenerf", "audio2motion"])
def test_a_run_starts_on_a_card_and_is_used_there(name, train, run_dir, tmp_path):
    if name == "audio2motion":
        words = ["evaluate", run_dir, "--set", "scores.repetitions=2"]
    else:
        words = ["sample", run_dir, "--count", 2, "--out", tmp_path / "out", "--frames", 2]
        words += ["--interpolation", tmp_path / "blend.png"]
        words += ["--depth", "--normals", "--orbit", tmp_path / "o.png"] * (name == "stylenerf")
    train(*SMOKE, "--steps", 1, trainer=trainer_called(name))
    before = simulated_cuda.launches()
    anyrank(*words, "--device", "cuda")
    assert simulated_cuda.launches() > before


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], (True, True, False)),
        (["--deterministic"], (False, True, False)),
        (["--set", "cuda={tf32: none, autotune: false}"], (False, False, False)),
        (["--set", "cuda.tf32=all"], (True, True, True)),
    ],
)
def test_the_cuda_settings_reach_torch(flags, expected, train):
    with torch.backends.cudnn.flags(enabled=True):
        train(*SMOKE, "--steps", 1, *flags, trainer=trainer_called("audio2motion.vq"))
        cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
        assert (cudnn.benchmark, cudnn.allow_tf32, matmul.allow_tf32) == expected
    matmul.allow_tf32 = False


def test_ranks_share_a_card_only_by_the_setting(train, monkeypatch):
    second = {"RANK": 1, "LOCAL_RANK": 1, "WORLD_SIZE": 2, "MASTER_ADDR": "a", "MASTER_PORT": 1}
    for variable, value in second.items():
        monkeypatch.setenv(variable, str(value))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert "would share 1 GPU" in train("--dry-run", status=2)
    plan = json.loads(train("--dry-run", "--set", "cuda.share=true"))
    assert (plan["device"], plan["backend"]) == ("cuda:0", "gloo")
    sharing = Member(device="cuda:0", gpu_uuid="a", shares_gpu=True)
    refuse_together([sharing, sharing])
    with pytest.raises(Refusal, match=r"different cuda\.share"):
        refuse_together([sharing, Member(device="cuda:0", gpu_uuid="b")])


def test_every_kind_of_batch_reaches_the_card():
    @dataclasses.dataclass(frozen=True)
    class Pair:
        left: torch.Tensor
        name: str

    class Mixed(Dataset):
        def __len__(self):
            return 16

        def read(self, indices, rng):
            return collections.UserDict(pair=[Pair(torch.ones(2), "a")])

    with torch.cuda.device(1):
        world = World(device=torch.device("cuda:1"))
        loader = Loader(Mixed(), world, RunSettings(batch=16), 1, 0)
        (pair,) = loader.next_step()[0][0]["pair"]
        loader.close()
        assert (pair.left.device, pair.name) == (world.device, "a")
