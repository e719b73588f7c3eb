"""The variants of StyleGAN2-ADA, and the failures of their originals."""

from collections import Counter

import pytest
import torch

from tests.support.insgen import MOVING, assert_moved
from tests.support.runs import assert_identical, lines_of, tensors_of
from trainers.diffusion_gan.chain import Chain
from trainers.diffusion_gan.settings import ChainSettings
from trainers.diffusion_gan.trainer import DiffusionGAN
from trainers.diffusion_insgen.trainer import DiffusionInsGen
from trainers.insgen.heads import Queue
from trainers.insgen.trainer import InsGen
from trainers.stylegan2.discriminator import Epilogue, Trunk
from trainers.stylegan2.trainer import StyleGAN2

SMOKE = ("--preset", "smoke")


def test_heads_queues_and_chain_come_back_and_keep_learning(train, run_dir, tmp_path):
    flags = [*SMOKE, "--set", "strength.target=1"]
    train(*flags, "--steps", 5, trainer=DiffusionInsGen, run_dir=tmp_path / "straight")
    train(*flags, "--steps", 3, trainer=DiffusionInsGen)
    assert "resuming from step 3" in train(*flags, "--steps", 5, trainer=DiffusionInsGen)
    assert_identical(run_dir, tmp_path / "straight")
    assert_moved(tensors_of(run_dir, 3), tensors_of(run_dir, 5), (*MOVING, "chain.pool"))
    assert [line["chain_length"] for line in lines_of(run_dir)] == [206, 206, 167, 167, 128]


def test_insgen_trains_saves_and_resumes_on_one_process(train, run_dir):
    train(*SMOKE, "--steps", 1, trainer=InsGen)
    train(*SMOKE, "--steps", 3, trainer=InsGen)
    state = tensors_of(run_dir)
    assert_moved(tensors_of(run_dir, 1), state)
    assert not [key for key in state if "module." in key]
    # One step of each head per iteration, although there are four micro-batches.
    assert {int(state[f"{h}_optimizer.{h}.mlp.0.weight/step"]) for h in ("DHead", "GHead")} == {3}
    assert not [key for key in state if "optimizer" in key and "momentum" in key]


def test_the_slow_copies_follow_once_per_use(train, run_dir):
    train(*SMOKE, "--steps", 2, "--save-every", 1, trainer=InsGen)
    before, after = tensors_of(run_dir, 1), tensors_of(run_dir, 2)
    for slow, fast, uses in [
        ("D_ema.b8.conv0.bias", "D.b8.conv0.bias", 1),
        ("DHead.momentum_mlp.2.bias", "DHead.mlp.2.bias", 1),
        ("GHead.momentum_mlp.2.bias", "GHead.mlp.2.bias", 2),
    ]:
        assert torch.allclose(after[slow], before[fast].lerp(before[slow], 0.9**uses), atol=1e-7)


@pytest.mark.parametrize(
    ("setting", "live", "slow"),
    [("shared_query=false", 6, 3), ("shared_query=true", 3, 3), ("generator_weight=0", 5, 2)],
)
def test_no_pass_is_wasted(train, monkeypatch, setting, live, slow):
    pictures = Counter()

    def counting(method):
        def counted(self, x, *rest):
            pictures[type(self).__name__] += len(x)
            return method(self, x, *rest)

        return counted

    monkeypatch.setattr(Trunk, "features", counting(Trunk.features))
    monkeypatch.setattr(Epilogue, "forward", counting(Epilogue.forward))
    train(*SMOKE, "--steps=1", "--set=r1.gamma=0", f"--set=contrast.{setting}", trainer=InsGen)
    assert pictures == {"Discriminator": 8 * live, "Trunk": 8 * slow, "Epilogue": 8 * 3}


def test_default_queues_are_a_twentieth_of_the_data(train, run_dir):
    queues = "--set=contrast={real_queue: null, fake_queue: 7}"
    train(*SMOKE, "--steps=1", "--set=subset=510", queues, trainer=InsGen)
    state = tensors_of(run_dir)
    assert [state[f"{kind}_queue.keys"].shape[1] for kind in ("real", "fake")] == [50, 7]


def test_too_many_keys_replace_the_queue_and_leave_its_pointer():
    queue, keys = Queue(3), torch.randn(6, 128)
    queue.push(keys[:1])
    queue.push(keys[1:])
    assert torch.equal(queue.keys.T, keys[1:4])
    assert queue.pointer == 1


@pytest.mark.parametrize(
    ("timesteps", "lowest", "mean"), [("priority", 2, 22 / 3), ("uniform", 1, 5.5)]
)
def test_half_of_the_pictures_are_diffused_at_the_drawn_timesteps(timesteps, lowest, mean):
    torch.manual_seed(0)
    chain, images, drawn = Chain(ChainSettings(timesteps=timesteps), 0), torch.ones(50, 1, 2, 2), []
    for _ in range(200):
        chain.rebuild(0)
        diffused, t = chain(images)
        assert torch.equal((diffused == images).flatten(1).all(1), t[:, 0] == 0)
        drawn += t[t > 0].tolist()
    assert len(drawn) / 10_000 == pytest.approx(0.5, abs=0.02)
    assert (min(drawn), max(drawn)) == (lowest, 10)
    assert sum(drawn) / len(drawn) == pytest.approx(mean, abs=0.2)


def test_a_fixed_strength_sets_the_chains_length(train, run_dir):
    train(*SMOKE, "--steps=3", "--set=strength={control: fixed, p: 0.2}", trainer=DiffusionGAN)
    assert [line["chain_length"] for line in lines_of(run_dir)] == [208] * 3


def test_a_conditional_run_keeps_its_labels_when_the_chain_is_added(train, run_dir, tmp_path):
    train(*SMOKE, "--steps=1", trainer=StyleGAN2, run_dir=tmp_path / "plain")
    flags = ["--steps=1", "--set=d_optimizer.lr=1e-9", "--init-from", tmp_path / "plain"]
    assert "afresh:" not in train(*SMOKE, *flags, trainer=DiffusionGAN)
    ours, theirs = (
        tensors_of(run)["D.mapping.embed.weight"] for run in (run_dir, tmp_path / "plain")
    )
    assert torch.allclose(ours, torch.nn.functional.pad(theirs, (0, 1)), atol=1e-6)


@pytest.mark.parametrize(
    ("trainer", "assignment", "message"),
    [
        (InsGen, "augment=none", "two views"),
        (DiffusionInsGen, "contrast={shared_query: true, view_p: null}", "inputs are diffused"),
        (DiffusionGAN, "chain.t_max=5", "below t_min"),
    ],
)
def test_what_cannot_work_is_refused(train, trainer, assignment, message):
    assert message in train(*SMOKE, "--set", assignment, trainer=trainer, status=2)


def test_the_variants_have_their_published_defaults():
    plain, both = DiffusionGAN.schema(), DiffusionInsGen.schema()
    assert (plain.augment, plain.augment_limit, plain.chain.timesteps) == ("none", 0.25, "priority")
    assert (both.augment, both.augment_limit, both.chain.t_max) == ("bgc", 1, 500)
    assert plain.data.mirror and both.data.mirror
    assert plain.strength.kimg == both.strength.kimg == 100
