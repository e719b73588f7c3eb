import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, default_collate

import anyrank
from launch.template import MyTrainer
from tests.support.runs import lines_of
from tests.support.scripts import X, start, tracked


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.scale = nn.Parameter(torch.tensor(1.5))
        self.register_buffer("seen", torch.zeros(()))

    def embed(self, x):
        return self.left(x), self.right(x.flip(1)), (x[:, 0] > 0).long()

    def loss(self, left, right, labels):
        self.seen += len(left)
        logits = self.scale * self.norm(left) @ right.T
        contrast = F.cross_entropy(logits, torch.arange(len(left)))
        return {"contrast": contrast, "pull": (left[:, 0] * labels).mean()}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters()}


@pytest.mark.parametrize(("precision", "atol"), [("fp32", 1e-6), ("bf16", 0.05), ("fp16", 0.01)])
def test_it_gives_the_gradient_and_buffers_of_one_whole_graph(precision, atol, run_dir):
    with start(run_dir, 9, precision=precision) as run:
        model, _ = tracked(run, Pair())
        plain = copy.deepcopy(model)
        for step in run.steps(anyrank.TorchData(X[:8], shuffle=False)):
            step.backward_whole(model.embed, model.loss)
            if not step.skipped:  # The first loss scale overflows.
                break
    terms = plain.loss(*plain.embed(X[:8]))
    sum(terms.values()).backward()
    torch.testing.assert_close(gradients(model), gradients(plain), atol=atol, rtol=atol)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), atol=atol, rtol=atol)
    logged = {name: lines_of(run_dir)[-1][name] for name in terms}
    assert logged == pytest.approx({name: t.item() for name, t in terms.items()}, abs=atol)
    assert step.loss == pytest.approx(sum(logged.values()))


def test_both_passes_have_the_same_noise_and_batch_norm_moves_once(run_dir):
    def embed(x):
        inputs.append(dropout(x))
        return model(inputs[-1])

    inputs, dropout = [], nn.Dropout()
    with start(run_dir, 1) as run:
        model, _ = tracked(run, nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)))
        plain = copy.deepcopy(model)
        for step in run.steps(X):
            step.backward_whole(embed, lambda rows: (rows @ rows.T).logsumexp(1).mean())
    assert torch.equal(torch.cat(inputs[:4]), torch.cat(inputs[4:]))
    rows = torch.cat(list(map(plain, inputs[:4])))
    (rows @ rows.T).logsumexp(1).mean().backward()
    torch.testing.assert_close(gradients(model), gradients(plain), atol=1e-4, rtol=1e-3)
    assert model[1].num_batches_tracked == 1


def test_dropped_items_leave_fewer_rows(run_dir):
    items = [None, None, X[0], None, *X[1:5]]
    loader = DataLoader(
        items, 8, collate_fn=lambda b: default_collate([x for x in b if x is not None])
    )
    with start(run_dir, 1) as run:
        model, _ = tracked(run, nn.Linear(4, 4))
        plain = copy.deepcopy(model)
        for step in run.steps(loader):
            step.backward_whole(model, torch.var)
    plain(X[:5]).var().backward()
    torch.testing.assert_close(gradients(model), gradients(plain))


def gathering(rows):
    parts = [torch.empty_like(rows) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, rows)
    dist.all_reduce(total := torch.ones(()))
    dist.barrier()
    assert (torch.equal(torch.cat(parts), rows), total, dist.get_rank()) == (True, 1, 0)
    return rows.var()


def test_the_loss_finds_a_world_of_one(run_dir):
    with start(run_dir, 1) as run:
        model, _ = tracked(run)
        for step in run.steps(X):
            step.backward_whole(model, gathering)
    assert step.loss > 0
    assert not dist.is_initialized()


@pytest.mark.parametrize(
    ("embed", "loss", "message"),
    [
        (lambda y: y + torch.is_grad_enabled(), torch.var, "gave other rows when it ran again"),
        (lambda y: {"rows": y}, torch.var, "embed returned a dict"),
        (lambda y: y[:, : 1 + int(y[0, 0] > y[1, 0])], torch.var, "Pad them"),
        (lambda y: y, lambda y: dist.all_gather([y.clone(), y.clone()], y), "world_size=1"),
    ],
)
def test_what_cannot_work_is_explained(embed, loss, message, run_dir, ends):
    def work():
        with start(run_dir) as run:
            model, _ = tracked(run)
            for step in run.steps(X):
                step.backward_whole(lambda x: embed(model(x)), loss)

    assert message in ends(1, work)


def test_a_trainer_has_it_too(train, run_dir):
    class Spreading(MyTrainer):
        def step(self, step):
            step.backward_whole(self.model, torch.var, self.optimizer, name="spread")
            self.optimizer.step()

    train("--steps=9", "--set=log_every=1", trainer=Spreading)
    first, *_, last = lines_of(run_dir)
    assert last["spread/loss"] < first["spread/loss"]
