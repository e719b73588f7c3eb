"""What of sharding can be checked in one process."""

import itertools

import pytest
import torch
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree
from torch import nn

from common.distributed import activity
from common.distributed.environment import Placement
from common.distributed.world import World
from common.errors import Refusal
from common.monitoring.advice import with_advice
from common.settings.run import RunSettings
from common.sharding.disk import OnDisk
from common.sharding.optimizers import require_elementwise
from common.sharding.sharding import Sharding
from common.sharding.subworlds import group_size_for
from common.state.digests import summary_of, summary_of_slice
from tests.support.sharded import Block, Net


@pytest.mark.parametrize("size", [5, 2008, 4019, 9001])
def test_the_slices_summaries_add_up_to_the_wholes(size):
    raw = torch.randint(256, (size,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    edges = [0, 0, 3, size // 2, size - 1, size, size]
    parts = [summary_of_slice(raw[a:b], a, size) for a, b in itertools.pairwise(sorted(edges))]
    columns, tail = (torch.stack(of_ranks).sum(0) for of_ranks in zip(*parts, strict=True))
    assert torch.equal(torch.cat([columns.view(torch.uint8), tail[:-1].byte()]), summary_of(raw))


def test_groups_are_equal_and_share_out_every_micro_batch_once():
    assert [group_size_for(n, 6) for n in range(9)] == [6, 1, 2, 3, 6, 6, 6, 6, 6]
    for count, group_size in itertools.product((1, 4, 7, 13), (1, 2, 3, 6)):
        worlds = [World(Placement(rank=rank, world_size=6)) for rank in range(6)]
        for world in worlds:
            world.group_size = group_size
        shares = [world.micro_batches(count) for world in worlds]
        assert sorted(itertools.chain(*shares)) == list(range(count))
        assert max(map(len, shares)) == -(-count // 6)


def test_a_model_that_is_built_on_disk_has_its_usual_weights():
    def build():
        torch.manual_seed(0)
        layer = nn.TransformerEncoderLayer(128, 2, 256)
        nn.init.orthogonal_(layer.linear1.weight)
        copies = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        return nn.ModuleList([Net(), copies.bfloat16()]).state_dict()

    with OnDisk() as disk:
        ours = build()
    disk.release()
    assert not ours["1.layers.1.linear1.weight"].untyped_storage().resizable()
    assert all(torch.equal(ours[name], tensor) for name, tensor in build().items())


class Signs(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= self.param_groups[0]["lr"] * weight.grad.sign()


@pytest.mark.parametrize(
    "kind", [torch.optim.Muon, torch.optim.Adafactor, torch.optim.LBFGS, Prodigy]
)
def test_optimisers_that_need_more_than_a_slice_are_refused(kind):
    with pytest.raises(Refusal, match=f"mine is {kind.__name__}"):
        require_elementwise("mine", kind([nn.Parameter(torch.ones(3, 3))]))


@pytest.mark.parametrize("kind", [Signs, AdamWScheduleFree])
def test_other_optimisers_are_tried_and_left_as_they_were(kind):
    optimizer = kind([nn.Parameter(torch.ones(3, 3))], 0.1)
    before = repr(optimizer.state_dict())
    require_elementwise("mine", optimizer)
    assert repr(optimizer.state_dict()) == before


def test_one_process_leaves_the_model_alone_but_refuses_what_several_would():
    shard, model = Sharding(World(), RunSettings()).shard, Net()
    parameters = list(model.parameters())
    assert shard(model, [model.blocks]) is model and type(model) is Net
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    with torch.device("meta"):
        empty = Net()
    for arguments, message in (
        ((model, [Block()]), "no part of the model"),
        ((model, [nn.Conv2d]), "Conv2d that is no part"),
        ((model, [model.tokens]), "tokens.weight and logits.weight are one parameter"),
        ((empty, [Block]), "Give a function that builds it"),
    ):
        with pytest.raises(Refusal, match=message):
            shard(*arguments)


@pytest.mark.parametrize(
    ("doing", "advice"),
    [("updating after the step", "shard()"), ("computing the step", "--micro-batch 8")],
)
def test_sharding_is_advised_when_the_state_does_not_fit(doing, advice, monkeypatch):
    monkeypatch.setattr(activity, "current", activity.Activity(label=doing))
    failure = with_advice(MemoryError(), "Rank 0", World(), RunSettings())
    assert advice in failure.remedy and ("shard" in failure.remedy) == ("shard" in advice)
