"""The gradient that a script's phase leaves, against plain torch."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import anyrank as api
from tests.support.runs import assert_identical, lines_of, tensors_of
from tests.support.scripts import X, network, start, tracked


@pytest.mark.parametrize("plain_backward", [False, True])
def test_one_micro_batch_follows_plain_torch(plain_backward, run_dir):
    def parts_of(model):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        return model, optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)

    def update(model, optimizer, scheduler):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        scheduler.step()

    batches = DataLoader(X, 8)
    with start(run_dir, "3 epochs", micro_batch=8) as run:
        ours = parts_of(nn.Sequential(network(), nn.BatchNorm1d(4)))
        theirs = parts_of(copy.deepcopy(ours[0]))
        run.track(**dict(zip("mos", ours, strict=True)))
        for step in run.steps(batches):
            for x in step.micro_batches():
                loss = F.mse_loss(ours[0](x), x)
                loss.backward() if plain_backward else step.backward(loss)
            update(*ours)
    assert (step.index, step.epoch, step.is_last, step.every("1 epochs")) == (11, 2, True, True)
    for x in [*batches] * 3:
        theirs[1].zero_grad()
        F.mse_loss(theirs[0](x), x).backward()
        update(*theirs)
    torch.testing.assert_close(ours[0].state_dict(), theirs[0].state_dict())


@pytest.mark.parametrize("deterministic", [False, True])
def test_parameters_that_autograd_gives_one_gradient_are_weighted_once(deterministic, run_dir):
    with start(run_dir, 1, deterministic=deterministic) as run:
        pair = torch.nn.ParameterList([torch.ones(4), torch.ones(4)])
        run.track(pair=pair, optimizer=(optimizer := torch.optim.SGD(pair.parameters())))
        for step in run.steps(api.TorchData(X, shuffle=False)):
            for x in step.micro_batches():
                both = pair[0].view(1, 4) + pair[1].view(1, 4)
                step.backward((both * x).sum(1).mean(), weight=3)
            torch.testing.assert_close([p.grad for p in pair], [X[:8].mean(0)] * 2)
            optimizer.step()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_token_weights_give_the_whole_batchs_gradient(precision, run_dir):
    lengths = [4, 3, 0, 0, 1, 0, 2, 4]

    def losses_of(model, rows):
        return (model(X[rows]) - X[rows]).square()[
            torch.arange(4) < torch.tensor(lengths)[rows, None]
        ]

    with start(run_dir, 1, precision=precision) as run:
        model, optimizer = tracked(run)
        whole = losses_of(model, torch.arange(8)).mean()
        expected = torch.autograd.grad(whole, list(model.parameters()))
        for step in run.steps(api.TorchData(range(8), shuffle=False)):
            for rows in step.micro_batches():
                losses = losses_of(model, rows)
                step.log("again", losses.mean())
                step.backward(losses.mean(), weight=len(losses))
            close = {"atol": 2e-3, "rtol": 0} if precision == "fp16" else {}
            torch.testing.assert_close(
                [p.grad for p in model.parameters()], list(expected), **close
            )
            optimizer.step()
    (line,) = lines_of(run_dir)
    assert [step.loss, line["loss"], line["again"]] == pytest.approx(
        [whole.item()] * 3, rel=1e-3 if close else 1e-6
    )


def test_a_phase_gives_gradients_to_its_own_optimisers_only(run_dir):
    with start(run_dir, 1) as run:
        G, D = network(), network()
        g, d = (torch.optim.SGD(net.parameters(), 0.1) for net in (G, D))
        run.track(G=G, D=D, g=g, d=d)
        for step in run.steps(X):
            for x in step.micro_batches(d):
                step.backward(D(x).mean() * 0 + 1)
                step.backward(D(G(x)).mean() * 0 + 2)
            assert (G[0].weight.grad, step.loss) == (None, 3)
            assert D[0].weight.grad is not None
    assert lines_of(run_dir)[0]["d/loss"] == 3


def test_what_is_not_finite_leaves_no_gradient(run_dir):
    with start(run_dir, 2) as run:
        model, optimizer = tracked(run)
        for step in run.steps(X):
            for x in step.micro_batches():
                step.backward(model(x).mean() / (step.index + step.micro.index != 4))
            assert step.skipped == (step.index == 1) == (model[0].weight.grad is None)
            optimizer.step()
    assert tensors_of(run_dir)["optimizer.model.0.weight/step"] == 1


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_changes_nothing(reentrant, tmp_path):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            normed = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
            self.body = nn.Sequential(normed, nn.BatchNorm1d(4), nn.Dropout(0.2))
            self.gain, self.seen = nn.Parameter(torch.ones(4)), nn.Buffer(torch.zeros(()))

        def shared(self):
            return self.gain.exp().sin()

        def count(self, rows):
            self.seen += len(rows)

        def forward(self, x):
            api.report(self.count, x)
            return self.body(x) * api.once_per_phase(self.shared)

    for name in ("plain", "checkpointed"):
        with start(tmp_path / name, 3, micro_batch=4) as run:
            model, optimizer = tracked(run, Layer())
            for step in run.steps(X):
                for x in step.micro_batches():
                    x.requires_grad_()
                    y = (
                        model(x)
                        if name == "plain"
                        else checkpoint(model, x, use_reentrant=reentrant)
                    )
                    step.backward((y - x).square().mean())
                optimizer.step()
    assert (model.seen, model.body[1].num_batches_tracked) == (24, 3)
    assert_identical(tmp_path / "checkpointed", tmp_path / "plain")
