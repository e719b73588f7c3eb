import pytest
import torch
import torch.nn.functional as F
from torch import nn

from common.nn.batch_norm import BatchNorm, use_standing_statistics
from common.nn.spectral import Conv, Linear, SpectralNorm
from common.settings.run import RunSettings
from common.state.state import State
from common.step.effects import report
from common.step.seeds import seeded
from tests.support.runs import lines_of, saved_steps, status_of, tensors_of
from tests.support.steps import Stepper
from tests.support.threads import on_ranks
from tests.support.toy import Toy

SETTINGS = RunSettings(batch=8, micro_batch=2)
X = torch.randn(8, 3, 4, 4, generator=torch.Generator().manual_seed(0))


def part(micro):
    return X[micro.index * micro.size :][: micro.size]


@pytest.mark.parametrize("micro_batch", [1, 2, 8])
def test_accumulation_gives_the_gradient_of_the_whole_batch(micro_batch):
    network = Conv(3, 2, 3, SpectralNorm(), resample="down")
    expected = torch.autograd.grad(3 * network(X).square().mean(), network.weight)[0]
    stepper = Stepper(RunSettings(batch=8, micro_batch=micro_batch), {"net": network})
    gradients = stepper.gradients(lambda m: network(part(m)).square().mean(), network, weight=3)
    torch.testing.assert_close(gradients["weight"], expected)


@pytest.mark.parametrize("resample", ["up", "down"])
def test_folded_convolutions_equal_the_plain_ones(resample):
    folded = Conv(3, 5, 3, None, resample=resample)
    x = F.interpolate(X, scale_factor=2) if resample == "up" else X
    plain = F.conv2d(x, folded.weight, folded.bias, padding=1)
    torch.testing.assert_close(folded(X), plain if resample == "up" else F.avg_pool2d(plain, 2))


def test_noise_depends_on_position_and_on_nothing_else():
    def draws(seed=0, step=0, name="a", earlier=()):
        stepper, seen = Stepper(SETTINGS.model_copy(update={"seed": seed}), {}), []
        stepper.progress.step = step
        current = stepper.step()
        for other in earlier:
            current.gather(other, lambda micro: torch.rand(100))
        current.gather(name, lambda micro: seen.append(torch.rand(()).item()))
        return seen

    assert draws() == draws(earlier=["b"])
    others = [
        draws(),
        draws(seed=1),
        draws(seed=2**32),
        draws(step=1),
        draws(name="b"),
        draws(earlier=["a"]),
    ]
    assert len({draw for of_run in others for draw in of_run}) == 4 * len(others)


def test_seeded_work_leaves_the_generators_where_they_were():
    before = torch.get_rng_state()
    with seeded(torch.device("cpu"), "preview"):
        torch.rand(3)
    assert torch.equal(torch.get_rng_state(), before)


def test_micro_batches_read_the_same_state_and_pool_into_one_update():
    norm, linear = BatchNorm(3), Linear(4, 4, SpectralNorm())
    u, seen = linear.u0.clone(), []

    def forward(micro):
        linear(norm(part(micro)))
        seen.append(norm.stored_mean.any() or not torch.equal(linear.u0, u))

    Stepper(SETTINGS, {"norm": norm, "linear": linear}).step().gather("forward", forward)
    assert seen == [False] * 4
    torch.testing.assert_close(norm.stored_mean, 0.1 * X.mean((0, 2, 3)))
    weight = linear.weight.detach()
    torch.testing.assert_close(linear.u0, F.normalize(F.normalize(u @ weight) @ weight.T))


def test_outside_a_phase_training_mode_changes_nothing():
    network = nn.Sequential(Conv(3, 3, 3, SpectralNorm()), BatchNorm(3))
    before = {key: value.clone() for key, value in network.state_dict().items()}
    network(X)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)


def test_an_untouched_parameter_keeps_no_gradient():
    network = nn.ModuleList([nn.Linear(4, 1), nn.Linear(4, 1)])
    gradients = Stepper(SETTINGS, {"net": network}).gradients(
        lambda m: network[0](part(m)).mean(), network
    )
    assert [name for name, g in gradients.items() if g is None] == ["1.weight", "1.bias"]


@pytest.mark.parametrize("poisoned", ["gradient", "report"])
def test_a_phase_commits_as_a_whole(poisoned):
    network = nn.Sequential(Conv(3, 3, 3, SpectralNorm()), BatchNorm(3))
    optimizer = torch.optim.Adam(network.parameters())
    before = {key: value.clone() for key, value in network.state_dict().items()}

    def loss(micro):
        y = network(part(micro))
        if micro.index == 2 and poisoned == "report":
            report(network[1].track, torch.full((1, 2, 3), torch.inf))
        return (y - y.detach()).abs().sqrt().mean() if poisoned == "gradient" else y.mean()

    stepper = Stepper(SETTINGS, {"net": network})
    assert not stepper.step().optimize("phase", loss, optimizer)
    torch.testing.assert_close(network.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state
    assert stepper.progress.skipped_updates == 1


def test_one_bad_update_is_skipped_and_counted(train, run_dir):
    output = train("--set", "fault=nan", "--set", "fault_rank=0")
    assert "Not finite at step 3: main/error" in output
    assert [line["skipped_updates"] for line in lines_of(run_dir)] == [0, 0, 1, 1, 1, 1, 1, 1]
    assert all(tensor.isfinite().all() for tensor in tensors_of(run_dir).values())


def test_persistent_trouble_stops_the_run_and_keeps_the_healthy_checkpoint(train, run_dir):
    settings = [
        "fault=nan",
        "fault_rank=0",
        "fault_steps=3,4,5,6",
        "max_skips=4",
        "keep_checkpoints=1",
    ]
    output = train("--save-every", 1, *(f"--set={s}" for s in settings), status=1)
    assert "Not finite 4 times in a row, up to step 6: main/error" in output
    assert saved_steps(run_dir) == [2]
    assert status_of(run_dir)["state"] == "failed"


def test_fp16_gradients_are_unscaled_and_survive_being_tiny():
    network = nn.Linear(4, 1)
    expected = torch.autograd.grad(1e-8 * network(X).mean(), network.weight)[0]
    stepper = Stepper(SETTINGS.model_copy(update={"precision": "fp16"}), {"net": network})
    gradients = stepper.gradients(lambda m: 1e-8 * network(part(m)).float().mean(), network)
    torch.testing.assert_close(gradients["weight"], expected, rtol=0.02, atol=1e-11)


def test_the_loss_scale_backs_off_and_is_saved(train, run_dir):
    settings = ["precision=fp16", "fault=nan", "fault_rank=0", "fault_steps=2,3", "max_skips=1"]

    class Gentle(Toy):
        """Its own gradients are too small to overflow, whatever is drawn."""

        def loss(self, micro):
            return {name: term / 64 for name, term in super().loss(micro).items()}

        def penalty(self, micro):
            return super().penalty(micro) / 64

    train("--steps", 4, *(f"--set={s}" for s in settings), trainer=Gentle)
    train("--steps", 5, trainer=Gentle)
    assert [line["loss_scale"] for line in lines_of(run_dir)] == [2**14, 2**13, 2**12, 2**12, 2**12]


def test_batch_norm_across_ranks_equals_batch_norm_of_the_whole_batch():
    def gradients(world, micro_batch):
        network = nn.Sequential(nn.Conv2d(3, 3, 1), BatchNorm(3))
        network[0].load_state_dict({"weight": X[:3, :, :1, :1], "bias": torch.zeros(3)})
        settings = RunSettings(batch=8, micro_batch=micro_batch, sync_batch_norm=True)
        stepper = Stepper(settings, {"net": network}, world)
        found = stepper.gradients(lambda m: (network(part(m)) * part(m)).sin().mean(), network)
        return found | dict(network.named_buffers())

    for of_rank in on_ranks(4, lambda world: gradients(world, 2)):
        torch.testing.assert_close(of_rank, gradients(None, 8))


def test_standing_statistics_average_batch_means_and_biased_variances():
    norm, batches = BatchNorm(3).eval(), iter(X.chunk(2))
    use_standing_statistics(norm, lambda: norm(next(batches)), 2)
    variances = [half.var((0, 2, 3), correction=0) for half in X.chunk(2)]
    torch.testing.assert_close(norm.stored_mean, X.mean((0, 2, 3)))
    torch.testing.assert_close(norm.stored_var, sum(variances) / 2)
    assert not norm.training


def test_moments_are_restored_into_the_strides_of_their_parameter():
    def state():
        network = nn.Conv2d(3, 2, 3).to(memory_format=torch.channels_last)
        return State(
            None, {"net": network, "adam": torch.optim.Adam(network.parameters(), fused=True)}
        )

    old, new = state(), state()
    old.parts["net"](X).sum().backward()
    old.parts["adam"].step()
    new.restore(
        {part: {k: v.contiguous() for k, v in of.items()} for part, of in old.tensors().items()}
    )
    assert new.tensors()["adam"]["net.weight/exp_avg"].stride() == new.parts["net"].weight.stride()
    torch.testing.assert_close(new.tensors(), old.tensors(), rtol=0, atol=0)


def test_one_float64_parameter_does_not_make_the_bits_depend_on_the_ranks():
    def gradients(world):
        network = nn.ParameterList([X[0].clone(), torch.tensor(0.3, dtype=torch.float64)])
        settings = RunSettings(batch=8, micro_batch=1, deterministic=True)
        return Stepper(settings, {"net": network}, world).gradients(
            lambda m: (part(m) * network[0] * network[1]).sin().mean(), network
        )

    for ranks in (2, 3):
        torch.testing.assert_close(on_ranks(ranks, gradients)[0], gradients(None), rtol=0, atol=0)
